"""Ascent for the largest lead of a wrong class. It goes on past the first flip, since another model is to judge."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from unmask.attacks.ascent import State, annealed, ascend
from unmask.attacks.attempts import Label, attempt
from unmask.attacks.batch import SearchBatch, Trial
from unmask.attacks.calls import Steps
from unmask.attacks.losses import soft_margin
from unmask.attacks.smoothing import Smoothing
from unmask.core.shard import Shard


@dataclass(frozen=True, kw_only=True)
class LeadAscent:
    """Climbs the shard's oracle, and has the judge see the point of each lane once in `every` steps."""

    name = "lead"

    through: str  # what the oracle is, for the report
    steps: int
    every: int
    momentum: float
    soften: float = 0.0
    jitter: float = 0.0

    def stepwise(
        self, shard: Shard, rows: Tensor, eps: float, rivals: Tensor | None = None, start: Tensor | None = None
    ) -> Steps[Trial]:
        """The trial has each lane's last point, and `won` by the judge. Without `rivals` any wrong class pulls."""
        ledger, threat, space = shard.ledger, shard.case.threat, shard.case.space
        codes = threat.untouched(ledger.x[rows], space)
        fallen = torch.zeros_like(ledger.open)

        def loop(batch: SearchBatch) -> Steps[None]:
            running = batch.track(lanes=batch.all_lanes())

            def is_broken(state: State, step: int) -> Tensor | None:
                if (self.steps - 1 - step) % self.every:
                    return None
                code = threat.encode(state.delta, batch.region, threat.render(state.delta, batch.region))
                codes[running.lanes] = code
                before = ledger.broken()
                ledger.submit(batch.rows, threat.settle(code, batch.region.x, eps, space), self.name)
                fallen[ledger.broken() & ~before] = True
                return ledger.broken(eps)[batch.rows]

            first = threat.origin(batch.region, batch.generator) if batch.start is None else batch.project(batch.start)
            smoothing = Smoothing(
                batch, batch.region, self.steps, jitter=self.jitter, soften=self.soften, momentum=self.momentum
            ).with_even_stairs()  # a move that suits a proxy's exact jumps does less for the whole model
            rule = annealed(0.5, 0.03, smoothing=smoothing)
            yield from ascend(
                batch, soft_margin, rule, first, self.steps, smoothing=smoothing, done=is_broken, look_at_end=False
            )

        settings = {"rule": "cosine-annealed step, with momentum", "through": self.through, "steps": self.steps}
        label = Label(self.name, "gradients", settings)
        trial = yield from attempt(
            shard, label, loop, rows, eps, rivals=rivals, start=start, stop_early=False, fallen=fallen
        )
        return replace(trial, point=codes, won=ledger.broken(eps)[rows])
