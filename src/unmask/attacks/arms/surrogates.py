"""Ascents along a surrogate's gradient, with momentum (Dong et al. 2018) and varied inputs."""

from dataclasses import replace
from functools import partial
from typing import ClassVar

from torch import Tensor

from unmask.attacks.arms.base import Arm
from unmask.attacks.attempts import Label, attempt
from unmask.attacks.batch import SearchBatch, Trial
from unmask.attacks.calls import Steps, run_alone
from unmask.attacks.smoothed_ascent import SmoothedAscent
from unmask.attacks.surrogate_views import Varied
from unmask.core.needs import EACH_ROW
from unmask.core.notes import Transferred
from unmask.core.rivals import by_score
from unmask.core.stage import Need, Needs, Through
from unmask.threats.patch import PLACES
from unmask.threats.searches import ASCENT

STEPS = 12
VARIED_ASCENT = SmoothedAscent(steps=STEPS, first_step=0.6, last_step=0.2, momentum=0.9, loss="soft")
PLAIN_ASCENT = SmoothedAscent(steps=STEPS, momentum=0.5)  # for a surrogate that is nearly the model itself
# For each try, the rank of the wrong class that it heads for, if any, and whether its inputs are varied.
PLAN = ((None, True), (0, True), (None, False), (1, True), (2, True))


class FromSurrogate(Arm):
    """The user gave the surrogate, so it is followed also beside a named attack."""

    option = "surrogate"
    needs: ClassVar[Needs] = (EACH_ROW,)
    through = (Through.SURROGATE,)

    def opening(self, rows: Tensor) -> Tensor:
        return rows

    def floor(self) -> int:
        return 2

    def most_tries(self) -> float:
        return 2


class Transfer(FromSurrogate):
    """A try is a whole ascent on the surrogate and one query. The tries head for different classes."""

    name = "transfer from a surrogate"
    kind = ASCENT
    needs = (*FromSurrogate.needs, Need("a change with no place to choose", lambda facts: not facts.suits(PLACES)))

    def floor(self) -> int:
        return len(PLAN)

    def most_tries(self) -> float:
        return len(PLAN)

    def length(self, tries: int) -> int:
        return 1

    def search(self, rows: Tensor, tries: int, length: int) -> Steps[Trial]:
        label = Label("climb", "gradients", {"rule": "ascent on the surrogate with momentum", "steps": STEPS})
        trial = yield from attempt(self.shard, label, partial(self._transfer, *PLAN[tries]), rows, self.goal.eps)
        failed = trial[~self.shard.ledger.broken(self.goal.eps)[rows]]
        self.shard.notes.transfers.append(Transferred(failed.rows, failed.point, failed.margin))
        return trial

    def _transfer(self, rank: int | None, is_varied: bool, batch: SearchBatch) -> Steps[None]:
        surrogate, rivals = self.route.surrogate, None
        assert surrogate is not None
        if rank is not None and batch.goals is None:
            ranked = by_score(surrogate, surrogate.scores(batch.region.x), batch.labels)
            rivals = ranked[:, rank % ranked.shape[1]]
        view = Varied(surrogate, batch.region.space, batch.generator) if is_varied else surrogate
        on_surrogate = replace(batch, oracle=view, rivals=rivals, stop_early=False, reserve=0)
        ascent = VARIED_ASCENT if is_varied else PLAIN_ASCENT
        yield from batch.evaluate(run_alone(ascent.climb(on_surrogate, look_at_end=False)).delta)
