"""Ascent for the largest lead of a wrong class. It goes on past the first flip, since another model is to judge."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from unmask.attacks.ascent import cosine
from unmask.attacks.batch import SearchBatch
from unmask.attacks.losses import soft_margin
from unmask.attacks.runner import Runner
from unmask.attacks.smoothing import Smoothing
from unmask.threats.lp import unit


@dataclass(frozen=True, kw_only=True)
class LeadAscent:
    """Climbs the runner's oracle, and has the judge see the point of each lane once in `every` steps."""

    name = "lead"

    through: str  # what the oracle is, for the report
    steps: int
    every: int
    momentum: float
    soften: float = 0.0
    jitter: float = 0.0

    def attempt(self, runner: Runner, rows: Tensor, eps: float, rivals: Tensor | None, start: Tensor | None) -> Tensor:
        """Returns each lane's last point. `rivals` are the classes to head for; without them any wrong one pulls."""
        ledger, threat, space = runner.ledger, runner.ledger.case.threat, runner.ledger.case.space
        settings = {"rule": "cosine-annealed step, with momentum", "through": self.through, "steps": self.steps}

        def judged(own: Tensor, codes: Tensor) -> Tensor:
            ledger.submit(own, threat.settle(codes, ledger.x[own], eps, space), self.name)
            return ledger.broken(eps)[own]

        options = {"rivals": rivals, "start": start, "stop_early": False, "offers": False}
        with runner.searching(self.name, "gradients", settings, rows, eps, **options) as batch:
            return self._search(batch, judged, threat.untouched(ledger.x[rows], space))

    def _search(self, batch: SearchBatch, judged: Callable[[Tensor, Tensor], Tensor], codes: Tensor) -> Tensor:
        threat, region = batch.threat, batch.region
        start = threat.origin(region, batch.generator) if batch.start is None else batch.project(batch.start)
        state = batch.track(delta=start, mean=torch.zeros_like(start), lane=batch.all_lanes())
        smoothing = Smoothing(batch, region, self.steps, jitter=self.jitter, soften=self.soften)
        for step in batch.steps(self.steps):
            point = smoothing.around(state.delta, step, batch.region)
            gradient = batch.gradient(point, soft_margin, slopes=smoothing.slopes(step))[1]
            direction = threat.direction(state.mean.mul_(self.momentum).add_(unit(gradient)), state.delta, batch.region)
            state.delta = batch.project(state.delta.add(direction, alpha=cosine(0.5, 0.03, step, self.steps)))
            if (self.steps - 1 - step) % self.every == 0:
                codes[state.lane] = threat.encode(state.delta, batch.region, threat.render(state.delta, batch.region))
                batch.retire(judged(batch.rows, codes[state.lane]))
        return codes
