"""The search at one budget: a short climb for every row, then longer searches where they can still pay.

Each search starts on a pilot: the rows nearest to breaking, and a fixed random sample of the others. The
largest drop in margin that it achieves says how far it reaches on this model, and it goes on to every row
within that reach. So a family of search that gains nothing costs one pilot, and a fall in the sample widens it.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from unmask.attacks import APGD, SigmaZero, Square
from unmask.attacks.arena import Trial
from unmask.attacks.climb import Climb
from unmask.attacks.siege import Siege
from unmask.schedule.effort import Plan

BLURS = (0.22, 0.3, 0.12)
QUERIES_PER_STEP = 4  # a backward pass costs about as much as three more forward ones


@dataclass
class Progress:
    """What the search at the audit's own budget found, summed over shards."""

    attacked: int = 0
    broken_by: Counter[str] = field(default_factory=Counter)  # by family
    late: int = 0  # rows broken in the last round that ran
    sampled: int = 0
    sample_fell: int = 0
    unbounded_tried: int = 0
    unbounded_failed: int = 0

    def shares(self) -> tuple[int, int, int, int]:
        """Rows attacked, and those first broken by plain gradients, by Square and by smoothed gradients."""
        by = self.broken_by
        return self.attacked, by["plain"] + by["rivals"] + by["sparse"], by["square"], by["jitter"] + by["wide"]


class Ladder:
    def __init__(self, siege: Siege, eps: float, plan: Plan, rivals: Tensor | None, progress: Progress) -> None:
        self.siege, self.ledger, self.eps, self.plan, self.progress = siege, siege.ledger, eps, plan, progress
        self.rivals = rivals  # (shard rows, candidates), nearest first
        self.margin = torch.full_like(self.ledger.x[:, 0], torch.inf)
        self.closest = torch.zeros_like(self.ledger.x)  # the change that reached that margin
        self.rows = self.sample = self.ledger.labels[:0]
        self.left = 0.0
        self.round = 0

    def open(self, rows: Tensor, start: Tensor) -> None:
        """The climb that no row is spared."""
        self.rows, self.left = rows, self.plan.allowance * max(len(self.ledger.standing(0)), 4 * self.plan.pilot)
        self.closest[rows] = start
        self._note("plain", lambda: self.siege.attempt(Climb(steps=self.plan.opening), rows, self.eps, start=start))

    def climb(self) -> None:
        plan, rest = self.plan, self._standing()[self.plan.pilot :]
        order = torch.randperm(len(rest), generator=self.siege.generator("sample"), device=rest.device)
        self.sample = rest[order[: plan.sample]]
        families = {
            "rivals": self._towards_rivals,
            "square": self._square,
            "jitter": self._jittered,
            "wide": self._wide,
        }
        if self.ledger.case.threat.order < 2:
            families = {"sparse": self._sparse, **families}
        gains = dict.fromkeys(families, torch.inf)
        late = 0
        for index, steps in enumerate(plan.rounds + plan.rounds[-1:] * plan.repeats):
            if index >= len(plan.rounds) and not late:
                break
            self.round, before = index, len(self._standing())
            for name, search in families.items():
                # A longer run may gain more than the last one did.
                if (self.margin[self._standing()[:1]] <= 2 * plan.reach * gains[name]).any():
                    gain = self._sweep(name, search, steps, pilot_only=name == "square" and index == 0)
                    gains[name] = max(gain, gains[name] / 4) if index else gain
            late = before - len(self._standing())
        self.progress.late += late if len(self._standing()) else 0
        self.progress.sampled += len(self.sample)
        self.progress.sample_fell += len(self.sample) - len(self.ledger.standing(self.eps, self.sample))

    def _standing(self) -> Tensor:
        """Nearest to breaking first."""
        rows = self.ledger.standing(self.eps, self.rows)
        return rows[self.margin[rows].argsort(stable=True)]

    def _sweep(self, name: str, search: Callable[[Tensor, int], Trial], steps: int, *, pilot_only: bool) -> float:
        """Returns the largest gain."""
        rows = torch.cat([self._standing()[: self.plan.pilot], self.ledger.standing(self.eps, self.sample)]).unique()
        tried, gain = torch.zeros_like(self.ledger.open), 0.0
        while len(rows) and self.left > 0:
            before = self.margin[rows]
            trial = self._note(name, lambda: search(rows, steps))  # noqa: B023
            self.left -= float(trial.forward.sum() + (QUERIES_PER_STEP - 1) * trial.backward.sum()) / QUERIES_PER_STEP
            gain = max(gain, float((before - self.margin[rows].clamp(min=0)).nan_to_num(0, 0, 0).max()))
            tried[rows] = True
            rows = self._standing()
            rows = rows[~tried[rows] & (self.margin[rows] <= self.plan.reach * gain)]
            rows = rows[: 0 if pilot_only else max(0, int(self.left / (3 * steps)))]
            if len(rows) and tried.sum() > self.plan.pilot + self.plan.sample:
                pilot_only = True  # one more batch at most: each costs a whole run of small calls
        return gain

    def _note(self, family: str, run: Callable[[], Trial]) -> Trial:
        before = len(self.ledger.standing(self.eps))
        trial = run()
        self.margin.scatter_reduce_(0, trial.rows, trial.margin, "amin")
        best = trial[trial.margin == self.margin[trial.rows]]
        for row, lane in dict(zip(best.rows.tolist(), range(len(best.rows)), strict=True)).items():
            self.closest[row] = best.point[lane] - self.ledger.x[row]
        self.progress.broken_by[family] += before - len(self.ledger.standing(self.eps))
        return trial

    def _towards_rivals(self, rows: Tensor, steps: int) -> Trial:
        """Two wrong classes a round, nearest first. The opening climb may have been drawn to the wrong one."""
        search = Climb(steps=max(10, steps // 2), first_step=1, random_start=self.round > 0)
        if self.rivals is None:
            return self.siege.attempt(search, rows, self.eps)
        ranks = sorted({rank % self.rivals.shape[1] for rank in (2 * self.round, 2 * self.round + 1)})
        return self.siege.attempt(
            search, rows.repeat(len(ranks)), self.eps, rivals=self.rivals[rows][:, ranks].T.flatten()
        )

    def _jittered(self, rows: Tensor, steps: int) -> Trial:
        """From the closest point so far. With few rows a random restart rides along at little cost."""
        start = self.closest[rows]
        if len(rows) <= self.plan.pilot + self.plan.sample:
            region = self.ledger.case.space.around(self.ledger.x[rows], self.eps)
            fresh = self.ledger.case.threat.sample(region, self.siege.generator("restart"))
            rows, start = rows.repeat(2), torch.cat([start, fresh])
        return self.siege.attempt(Climb(steps=steps, jitter=1.5), rows, self.eps, start=start)

    def _square(self, rows: Tensor, steps: int) -> Trial:
        return self.siege.attempt(Square(queries=QUERIES_PER_STEP * steps), rows, self.eps, start=self.closest[rows])

    def _wide(self, rows: Tensor, steps: int) -> Trial:
        """Afresh, and in another way: with another loss under L∞, and blurred under the other norms."""
        if self.ledger.case.threat.name == "linf":
            search = Climb(steps=steps, jitter=2, first_step=0.4, random_start=True, loss="ce")
        else:
            search = Climb(steps=steps, blur=BLURS[self.round % len(BLURS)])
        return self.siege.attempt(search, rows, self.eps)

    def _sparse(self, rows: Tensor, steps: int) -> Trial:
        if self.ledger.case.threat.name == "l1":
            return self.siege.attempt(APGD(steps=2 * steps, loss="margin"), rows, self.eps)
        trial = self.siege.attempt(SigmaZero(steps=3 * steps), rows, self.eps)
        trial.margin = torch.where(trial.size <= self.eps, trial.margin, torch.inf)  # it also looks beyond the budget
        return trial
