"""The default schedule for a distortion: searches of growing length, each with freshly drawn parameters."""

from collections import Counter
from contextlib import suppress

import torch
from torch import Tensor

from unmask.attacks import FrankWolfe
from unmask.attacks.base import Search
from unmask.attacks.random_search import RandomSearch
from unmask.attacks.runner import Runner
from unmask.attacks.smoothed_ascent import SmoothedAscent
from unmask.attacks.smoothing import SOFT
from unmask.core.effort import Preset
from unmask.core.judge import read
from unmask.core.results import ShardResult
from unmask.errors import OutOfQueries
from unmask.options import Options
from unmask.schedule.base import Schedule
from unmask.threats import Distortion
from unmask.threats.distortions.base import LEAST_SIZE

HALVINGS = 5
WEAKER = (1 / 2, 1 / 4, 1 / 8)  # shares of the budget


class DistortionSchedule(Schedule):
    """Searches a distortion's variable by its gradient."""

    judging = 3

    def at_budget(self) -> None:
        if not (eps := self.eps):
            return
        rounds, late = self.preset.distorted, 0
        for number, steps in enumerate(rounds + rounds[-1:] * self.preset.main.repeats):
            if not len(rows := self.ledger.standing(eps, self.rows)) or (number >= len(rounds) and not late):
                break
            self._round(number, steps, rows, eps, share=0.4)
            late = len(rows) - len(self.ledger.standing(eps, rows))
        self._weaker()
        standing = len(self.ledger.standing(eps, self.rows))
        fallen = Counter(plain=len(self.rows) - standing)
        self.counts.add(attacked=len(self.rows), broken_by=fallen, late=late * bool(standing))

    def curve(self) -> None:
        if not (eps := self.eps):
            return
        self.shrink(self.ledger.broken().nonzero()[:, 0])
        for budget, among in ((2 * eps, self.rows), (eps / 2, self.rows[self.ledger.broken()[self.rows]])):
            before = self.ledger.size.clone()
            for number, steps in enumerate(self.preset.distorted[: max(1, len(self.preset.distorted) // 2)]):
                self._round(number, steps, self.ledger.standing(budget, among), budget, share=0.25)
            self.shrink((self.ledger.size < before).nonzero()[:, 0])

    def shrink(self, rows: Tensor) -> None:
        """Weaken each example for as long as it works."""
        if not len(rows) or self.affordable(rows, 2 * HALVINGS, 0.5) < 2 * HALVINGS:
            return
        assert isinstance(self.threat, Distortion)
        codes = self.ledger.example[rows]
        low, high = torch.zeros_like(codes[:, 0]), torch.ones_like(codes[:, 0])
        for _ in range(HALVINGS):
            middle, before = (low + high) / 2, self.ledger.size[rows]
            self.ledger.offer(rows, self.threat.scaled(codes, middle), "rescaled")
            works = self.ledger.size[rows] < before
            low, high = torch.where(works, low, middle), torch.where(works, middle, high)

    def _weaker(self) -> None:
        """A strength in a formula is used in full, so no search at the budget passes through a weaker distortion."""
        for share in () if self.threat.bounds_variable else WEAKER:
            rows = self.ledger.standing(self.eps, self.rows)
            self._round(0, self.preset.distorted[0], rows, share * self.eps, share=0.1)
        if self.threat.at_rest:
            self._round(0, 1, self.ledger.standing(self.eps, self.rows), min(self.eps, LEAST_SIZE), share=0.05)

    def _round(self, number: int, steps: int, rows: Tensor, eps: float, share: float) -> None:
        if not len(rows):
            return
        # Later rounds each head for one of the nearest wrong classes.
        aimed = number >= 2 and number % 4 and self.ledger.goals is None
        rivals = self.runner.rivals[rows, (number - 2) % min(5, self.runner.rivals.shape[1])] if aimed else None
        search: Search = SmoothedAscent(
            steps=steps,
            first_step=self.threat.first_step,
            last_step=self.threat.first_step / 12,
            soften=SOFT * (number % 2),
            random_start=number > 0,
            loss="soft" if number else "margin",
        )
        if self.threat.name in FrankWolfe.norms and not number % 2:
            search = FrankWolfe(steps=steps, loss="soft")
        search.attempt(self.runner, rows, eps, rivals=rivals)


class DistortionQuerySchedule(DistortionSchedule):
    """Searches a distortion's variable at random."""

    def _round(self, number: int, steps: int, rows: Tensor, eps: float, share: float) -> None:
        wanted = self.preset.queries * steps // sum(self.preset.distorted)
        if len(rows) and (queries := self.affordable(rows, wanted, share)) > 0:
            RandomSearch(queries=queries).attempt(self.runner, rows, eps)


def count_wrong_at_rest(runner: Runner, preset: Preset, options: Options, result: ShardResult | None) -> None:
    """Count the right rows that the distortion turns at a size of next to 0, if it changes them at all."""
    ledger, case = runner.ledger, runner.ledger.case
    if result is None or not len(rows := ledger.standing(0)):
        return
    threat, generator, x, labels = case.threat, case.generator("at rest"), ledger.x[rows], ledger.labels[rows]
    region = threat.opening(case.space, x, LEAST_SIZE, generator)[0]
    if ((images := threat.render(threat.origin(region, generator), region)) - x).abs().max() >= 1e-4 * case.space.span:
        with suppress(OutOfQueries):
            result.count("wrong at rest", read(case.target, images, labels, None).wrong.sum())
            result.count("tried at rest", len(rows))
