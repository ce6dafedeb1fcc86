"""The search at one budget: a short climb for every row, then longer searches where they can still pay.

Each family of search starts on a pilot: the rows nearest to breaking, and a random sample of the others. The
largest drop in margin that it achieves says how far it reaches on this model, and in the next round it gets the
rows within that reach. So a family that gains nothing costs one pilot, and a fall in the sample widens it.

Where smoothing gains much, the loss is rough and margins say little about which rows will fall. Every row then
gets a smoothed search before the rounds go on.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from unmask.attacks import APGD, Attack, SigmaZero, Square
from unmask.attacks.climb import Climb
from unmask.attacks.siege import Siege
from unmask.schedule.effort import Plan
from unmask.schedule.progress import Progress

BLURS = (0.22, 0.3, 0.12)
JITTER = 1.7
ROUGH = 0.08  # smoothing or Square lowers some margin by this share of the median one
LEAST_LANES = 24  # fewer make a call of the model no cheaper
QUERIES_PER_STEP = 10  # for Square; a query costs about a quarter of a gradient


class Ladder:
    def __init__(self, siege: Siege, eps: float, plan: Plan, rivals: Tensor | None, progress: Progress) -> None:
        self.siege, self.ledger, self.eps, self.plan, self.progress = siege, siege.ledger, eps, plan, progress
        self.threat = siege.ledger.case.threat
        self.rivals = rivals  # (shard rows, candidates), nearest first
        self.rivals_tried = torch.zeros_like(self.ledger.labels)
        self.margin = torch.full_like(self.ledger.x[:, 0], torch.inf)
        self.closest = torch.zeros_like(self.ledger.x)  # the change that reached that margin
        self.rows = self.sample = self.ledger.labels[:0]
        self.rough, self.round = False, 0

    def climb(self, rows: Tensor, start: Tensor) -> None:
        plan, self.rows = self.plan, rows
        self.closest[rows] = start
        self._attempt("plain", Climb(steps=plan.opening), rows, start=start)
        rest = self._standing()[plan.pilot :]
        order = torch.randperm(len(rest), generator=self.siege.generator("sample"), device=rest.device)
        self.sample = rest[order[: plan.sample]]

        families = [self._towards_rivals, self._square, self._afresh, self._onwards]
        families = [self._sparse, *families] if self.threat.order < 2 else families
        if self.siege.oracle.random:  # Square would compare margins that differ mostly by chance
            families.remove(self._square)
        gains = dict.fromkeys(families, 0.0)
        late = 0
        for self.round, (steps, share) in enumerate(plan.rounds + plan.rounds[-1:] * plan.repeats):
            before = len(self._standing())
            if not before or (self.round >= len(plan.rounds) and not late):
                break
            for family in families:
                if len(chosen := self._chosen(gains[family], share)):
                    gains[family] = max(self._gain(family, chosen, steps), gains[family] / 2)
                if self.round == 0 and family == self._afresh:
                    self._screen_if_rough(max(gains[family], gains.get(self._square, 0)), chosen)
            late = before - len(self._standing())
        self.progress.rough |= self.rough
        self.progress.late += late if len(self._standing()) else 0
        self.progress.sampled += len(self.sample)
        self.progress.sample_fell += len(self.sample) - len(self.ledger.standing(self.eps, self.sample))

    def _standing(self) -> Tensor:
        """Nearest to breaking first."""
        rows = self.ledger.standing(self.eps, self.rows)
        return rows[self.margin[rows].argsort(stable=True)]

    def _chosen(self, gain: float, share: float) -> Tensor:
        """The pilot; later, the rows within reach, up to a share of all. The sample goes wherever others do."""
        rows, sample = self._standing(), self.ledger.standing(self.eps, self.sample)
        if self.round:
            widened = 2 ** (len(self.sample) - len(sample))
            rows = rows[: max(self.plan.pilot, int(widened * share * len(rows)))]
            rows = rows if self.rough else rows[self.margin[rows] <= widened * self.plan.reach * gain]
        else:
            rows = rows[: self.plan.pilot]
        return torch.cat([rows, sample]).unique() if len(rows) else rows

    def _gain(self, family: Callable[[Tensor, int], None], rows: Tensor, steps: int) -> float:
        before = self.margin[rows]
        family(rows, steps)
        return float((before - self.margin[rows].clamp(min=0)).nan_to_num(0, 0, 0).max())

    def _screen_if_rough(self, gain: float, pilot: Tensor) -> None:
        rows = self._standing()
        self.rough = bool(len(rows)) and gain > ROUGH * float(self.margin[rows].median())
        if self.rough and len(rows := rows[~torch.isin(rows, pilot)]):
            self._afresh(rows, self.plan.screen)

    def _attempt(
        self, kind: str, search: Attack, rows: Tensor, start: Tensor | None = None, rivals: Tensor | None = None
    ) -> None:
        before = len(self.ledger.standing(self.eps))
        trial = self.siege.attempt(search, rows, self.eps, start=start, rivals=rivals)
        self.progress.broken_by[kind] += before - len(self.ledger.standing(self.eps))
        if search.minimal:  # it also looks beyond the budget
            trial = trial[trial.size <= self.eps]
        self.margin.scatter_reduce_(0, trial.rows, trial.margin, "amin")
        lanes = (trial.margin == self.margin[trial.rows]).nonzero()[:, 0]
        one_each = dict(zip(trial.rows[lanes].tolist(), lanes.tolist(), strict=True))
        rows, lanes = (rows.new_tensor(list(side)) for side in (one_each, one_each.values()))
        self.closest[rows] = trial.point[lanes] - self.ledger.x[rows]

    def _filled(self, rows: Tensor) -> Tensor:
        """With few rows, restarts ride along for nothing."""
        return rows.repeat(max(1, min(4, LEAST_LANES // len(rows))))

    def _towards_rivals(self, rows: Tensor, steps: int) -> None:
        """Each row's next wrong classes, nearest first. Other searches may all be drawn to the same one."""
        jitter = JITTER * (self.rough and self.threat.order >= 2)
        search = Climb(
            steps=steps if jitter else max(10, steps // 3),
            first_step=0.5 if jitter else 1,
            jitter=jitter,
            random_start=self.round > 1,
        )
        if self.rivals is None:
            return self._attempt("smoothed" if jitter else "plain", search, self._filled(rows))
        count = min(self.rivals.shape[1], max(2, LEAST_LANES // len(rows)))
        ranks = (self.rivals_tried[rows] + torch.arange(count, device=rows.device)[:, None]) % self.rivals.shape[1]
        self.rivals_tried[rows] += count if jitter or self.round else 0  # plain pilots are repeated on a rough loss
        rivals = self.rivals[rows, ranks].flatten()
        return self._attempt("smoothed" if jitter else "plain", search, rows.repeat(count), rivals=rivals)

    def _square(self, rows: Tensor, steps: int) -> None:
        """A short run from the closest point shows whether it can add anything. Long runs do better afresh."""
        if self.rough:
            rows = rows[self.margin[rows].argsort(stable=True)][: max(self.plan.pilot, len(rows) // 2)]
            self._attempt("square", Square(queries=QUERIES_PER_STEP * steps), rows)
        else:
            self._attempt("square", Square(queries=3 * steps), rows, start=self.closest[rows])

    def _afresh(self, rows: Tensor, steps: int) -> None:
        if self.threat.name == "linf":
            search = Climb(steps=steps, jitter=JITTER, random_start=True, loss="soft")
        else:
            search = Climb(steps=steps, blur=BLURS[self.round % len(BLURS)])
        self._attempt("smoothed", search, self._filled(rows))

    def _onwards(self, rows: Tensor, steps: int) -> None:
        """From the closest point so far."""
        search = Climb(steps=steps, first_step=0.3, jitter=1 if self.threat.order >= 2 else 0.3)
        self._attempt("smoothed", search, rows, start=self.closest[rows])

    def _sparse(self, rows: Tensor, steps: int) -> None:
        search = APGD(steps=steps, loss="margin") if self.threat.name == "l1" else SigmaZero(steps=2 * steps)
        self._attempt("plain", search, rows if search.minimal else self._filled(rows))
