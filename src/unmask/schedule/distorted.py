"""The default schedule for a distortion: searches of growing length, each with freshly drawn parameters."""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

from unmask.attacks import Attack, FrankWolfe, Noise
from unmask.attacks.climb import Climb
from unmask.attacks.redraw import Redraw
from unmask.attacks.siege import Siege
from unmask.checks.comparisons import Result, check_order
from unmask.checks.sheet import Sheet
from unmask.ledger.book import Ledger
from unmask.ledger.judge import fooled
from unmask.schedule.effort import Preset
from unmask.schedule.families import SOFT
from unmask.schedule.progress import Progress
from unmask.schedule.sample import sample_rows
from unmask.threats import Distortion
from unmask.threats.distortions.base import LEAST_SIZE

HALVINGS = 5


@dataclass
class DistortionSchedule:
    siege: Siege
    preset: Preset
    gradients: bool
    progress: Progress = field(default_factory=Progress)
    ceiling: float = math.inf  # the meter reading at which this shard's queries are spent
    among: Tensor | None = None

    def __post_init__(self) -> None:
        self.ledger, threat = self.siege.ledger, self.siege.ledger.case.threat
        assert isinstance(threat, Distortion)
        self.threat, self.rows = threat, self.ledger.standing(0, self.among)

    def at_budget(self) -> None:
        if not (eps := self.threat.eps):
            return
        rounds, late = self.preset.distorted, 0
        for number, steps in enumerate(rounds + rounds[-1:] * self.preset.main.repeats):
            if not len(rows := self.ledger.standing(eps, self.rows)) or (number >= len(rounds) and not late):
                break
            self._round(number, steps, rows, eps, share=0.4)
            late = len(rows) - len(self.ledger.standing(eps, rows))
        standing = len(self.ledger.standing(eps, self.rows))
        self.progress.attacked += len(self.rows)
        self.progress.broken_by["plain"] += len(self.rows) - standing
        self.progress.late += late * bool(standing)

    def curve(self) -> None:
        if not (eps := self.threat.eps):
            return
        self.shrink(self.ledger.broken(eps).nonzero()[:, 0])
        for budget, among in ((2 * eps, self.rows), (eps / 2, self.rows[self.ledger.broken(eps)[self.rows]])):
            before = self.ledger.size.clone()
            for number, steps in enumerate(self.preset.distorted[: max(1, len(self.preset.distorted) // 2)]):
                self._round(number, steps, self.ledger.standing(budget, among), budget, share=0.25)
            self.shrink((self.ledger.size < before).nonzero()[:, 0])

    def shrink(self, rows: Tensor) -> None:
        """Weaken each example for as long as it works."""
        if not len(rows) or self._affordable(rows, 2 * HALVINGS, 0.5) < 2 * HALVINGS:
            return
        codes = self.ledger.example[rows]
        low, high = torch.zeros_like(codes[:, 0]), torch.ones_like(codes[:, 0])
        for _ in range(HALVINGS):
            middle, before = (low + high) / 2, self.ledger.size[rows]
            self.ledger.offer(rows, self.threat.scaled(codes, middle), "rescaled")
            works = self.ledger.size[rows] < before
            low, high = torch.where(works, low, middle), torch.where(works, middle, high)

    def _round(self, number: int, steps: int, rows: Tensor, eps: float, share: float) -> None:
        if not len(rows):
            return
        if not self.gradients:
            wanted = self.preset.queries * steps // sum(self.preset.distorted)
            if (queries := self._affordable(rows, wanted, share)) > 0:
                self.siege.attempt(Redraw(queries=queries), rows, eps)
            return
        # Later rounds each head for one of the nearest wrong classes.
        aimed = number >= 2 and number % 4 and self.ledger.goals is None
        rivals = self.siege.rivals[rows, (number - 2) % min(5, self.siege.rivals.shape[1])] if aimed else None
        search: Attack = Climb(
            steps=steps,
            first_step=self.threat.first_step,
            last_step=self.threat.first_step / 12,
            soften=SOFT * (number % 2),
            random_start=number > 0,
            loss="soft" if number else "margin",
        )
        if self.threat.name in FrankWolfe.norms and not number % 2:
            search = FrankWolfe(steps=steps, loss="soft")
        self.siege.attempt(search, rows, eps, rivals=rivals)

    def _affordable(self, rows: Tensor, wanted: int, share: float) -> int:
        if self.ceiling == math.inf:
            return wanted
        target = self.ledger.case.target
        each = share * (self.ceiling - target.meter.forward) / target.rows_sent(len(rows)) - 3 - 60 * target.random
        affordable = int(each / getattr(self.siege.oracle, "count", 1))
        self.siege.journal.starved |= affordable < wanted / 4
        return min(wanted, affordable)


def check_distortion(siege: Siege, sheet: Sheet, count: int) -> Ledger:
    """On a sample, the gradient searches must do as well as those without gradients."""
    ledger, eps = siege.ledger, siege.ledger.case.threat.eps
    trials = siege.beside("check", ledger=ledger.blank())
    if len(rows := sample_rows(trials, ledger.standing(0), count)):
        ours = Result("gradient searches", ledger.broken(eps)[rows].tolist())
        for name, code, search in (
            ("gradients-beat-noise", "noise-beats-gradients", Noise(queries=10)),
            ("gradients-beat-scores", "gradients-outdone", Redraw(queries=2 * count)),
        ):
            check_order(sheet, name, code, ours, Result(search.name, trials.attempt(search, rows, eps).won.tolist()))
    return trials.ledger


def wrong_at_rest(ledger: Ledger) -> tuple[int, int] | None:
    """Of the rows that are right, how many the distortion turns at a size of next to 0. None if it changes nothing."""
    case, rows = ledger.case, ledger.standing(0)
    if not len(rows):
        return None
    threat, generator, x, labels = case.threat, case.generator("at rest"), ledger.x[rows], ledger.labels[rows]
    region = threat.opening(case.space, x, LEAST_SIZE, generator)[0]
    if ((images := threat.render(threat.origin(region, generator), region)) - x).abs().max() < 1e-4 * case.space.span:
        return None
    return int(fooled(case.target.facing(case.target.scores(images), labels), labels).sum()), len(rows)
