"""Searches of a distortion's variable. Each try draws the distortion's parameters afresh, and is longer."""

from typing import ClassVar

import torch
from torch import Tensor

from unmask.attacks.arms.base import Arm, Evidence
from unmask.attacks.arms.goal import Gauge, Wanted
from unmask.attacks.base import Search
from unmask.attacks.batch import Trial
from unmask.attacks.calls import Steps
from unmask.attacks.frank_wolfe import FrankWolfe
from unmask.attacks.random_search import RandomSearch
from unmask.attacks.smoothed_ascent import SmoothedAscent
from unmask.attacks.smoothing import SOFT
from unmask.core.stage import Through
from unmask.threats import Distortion
from unmask.threats.distortions.base import LEAST_SIZE, REDRAWS

HALVINGS = 5
WEAKER = (1 / 2, 1 / 4, 1 / 8)  # shares of the budget
AIMED_AT = 5  # of the nearest wrong classes


class Restarts(Arm):
    """Tries of the lengths that the effort lists, all of which are the floor. The curve gets the first half."""

    serves: ClassVar[tuple[Wanted, ...]] = (Wanted.BUDGET, Wanted.CURVE)
    evidence = Evidence.PLAIN

    def floor(self) -> int:
        tries = len(self.shard.effort.redraws)
        return tries if self.goal.wanted is Wanted.BUDGET else max(1, tries // 2)

    def length(self, tries: int) -> int:
        steps = self.shard.effort.redraws
        return steps[min(tries, len(steps) - 1)]


class RandomRestarts(Restarts):
    """The same without gradients. The tries of the floor share a row's queries."""

    through = (Through.SCORES, Through.LABELS)
    evidence = Evidence.QUERIES
    passes_per_point = 1

    def length(self, tries: int) -> int:
        return max(1, self.goal.queries * super().length(tries) // sum(self.shard.effort.redraws))


class Redraws(Restarts):
    name = "ascent on a distortion"
    insists = True
    kind = REDRAWS

    def search(self, rows: Tensor, tries: int, length: int) -> Steps[Trial]:
        shard, rivals = self.shard, None
        if tries >= 2 and tries % 4 and shard.ledger.goals is None:
            rivals = shard.rivals[rows, (tries - 2) % min(AIMED_AT, shard.rivals.shape[1])]
        return self.ascent(tries, length).stepwise(shard, rows, self.goal.eps, rivals=rivals)

    def ascent(self, tries: int, steps: int) -> Search:
        threat, is_odd = self.shard.case.threat, tries % 2 == 1
        if threat.name in FrankWolfe.norms and not is_odd:
            return FrankWolfe(steps=steps, loss="soft")
        return SmoothedAscent(
            steps=steps,
            first_step=threat.first_step,
            last_step=threat.first_step / 12,
            soften=SOFT if is_odd else 0.0,
            random_start=tries > 0,
            loss="soft" if tries else "margin",
        )


class RandomRedraws(RandomRestarts):
    name = "random search of a distortion"
    kind = REDRAWS

    def search(self, rows: Tensor, tries: int, length: int) -> Steps[Trial]:
        return RandomSearch(queries=length).stepwise(self.shard, rows, self.goal.eps)


class Weaker(Restarts):
    """A strength in a formula is used in full, so no search at the budget passes through a weaker distortion."""

    serves = (Wanted.BUDGET,)

    def sizes(self) -> list[float]:
        threat, eps = self.shard.case.threat, self.goal.eps
        weaker = [] if threat.bounds_variable else [share * eps for share in WEAKER]
        return [*weaker, min(eps, LEAST_SIZE)] if threat.at_rest else weaker

    def floor(self) -> int:
        return len(self.sizes())

    def most_tries(self) -> float:
        return len(self.sizes())

    def length(self, tries: int) -> int:
        return super().length(0) if self.sizes()[tries] > LEAST_SIZE else 1


class WeakerRedraws(Weaker, Redraws):
    name = "ascent on a weaker distortion"
    insists = False

    def search(self, rows: Tensor, tries: int, length: int) -> Steps[Trial]:
        return self.ascent(0, length).stepwise(self.shard, rows, self.sizes()[tries])


class WeakerRandomRedraws(Weaker, RandomRedraws):
    name = "random search of a weaker distortion"

    def search(self, rows: Tensor, tries: int, length: int) -> Steps[Trial]:
        return RandomSearch(queries=length).stepwise(self.shard, rows, self.sizes()[tries])


class Rescaling(Arm):
    """Weakens each example for as long as it works."""

    name = "rescaling"
    kind = REDRAWS
    through = (Through.GRADIENT, Through.LABELS)
    serves = (Wanted.SIZES,)
    gauge = Gauge.SIZE
    opens_anywhere = True

    def opening(self, rows: Tensor) -> Tensor:
        return rows[self.shard.ledger.loose()[rows]]

    def most_tries(self) -> float:
        return 0

    def length(self, tries: int) -> int:
        return 2 * HALVINGS  # the judge may ask twice

    def search(self, rows: Tensor, tries: int, length: int) -> Steps[None]:
        ledger, threat = self.shard.ledger, self.shard.case.threat
        assert isinstance(threat, Distortion)
        codes = ledger.example[rows]
        low, high = torch.zeros_like(codes[:, 0]), torch.ones_like(codes[:, 0])
        for _ in range(length // 2):
            middle, before = (low + high) / 2, ledger.size[rows]
            ledger.offer(rows, threat.scaled(codes, middle), "rescaled")
            works = ledger.size[rows] < before
            low, high = torch.where(works, low, middle), torch.where(works, middle, high)
        ledger.note_tightened(rows)
        yield from ()  # only the judge asks the model
