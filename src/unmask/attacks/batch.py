"""The batch that one search runs on.

A search works on lanes: each is a row with a budget, and a row may fill several. Every query goes through
the batch, which remembers each lane's best point and retires a lane once it has won. So a search is only
its own loop, and it cannot lose a success that it walked through. The methods that query are steps (calls.py),
so a search calls them with `yield from`.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from types import SimpleNamespace

import torch
from torch import Tensor

from unmask.attacks.calls import Question, Steps
from unmask.attacks.softening import Slopes
from unmask.core.shard import Widths
from unmask.criteria.base import Criterion, unusable
from unmask.picking import overwrite, rows_of
from unmask.targets.base import Objective, Target
from unmask.targets.objectives import ClosedForm
from unmask.threats import ArrayThreat, Norm, Region


@dataclass(frozen=True)
class Aim:
    """What a loss may need to know about a batch of lanes, besides the scores."""

    labels: Tensor
    goals: Tensor | None  # the class that counts as a win, under a targeted threat
    rivals: Tensor | None  # the class that this search heads for; any wrong class still wins
    x: Tensor
    x_adv: Tensor
    lanes: slice
    criterion: Criterion = field(default_factory=Criterion)  # the scores are those of classes by now


Loss = Callable[[Tensor, Aim], Tensor]


@dataclass(frozen=True)
class ClosedLoss:
    """A loss that also knows its gradient by the scores."""

    loss: Loss
    # Scores, labels, goals and rivals -> the loss and that gradient.
    differentiated: Callable[[Tensor, Tensor, Tensor | None, Tensor | None], tuple[Tensor, Tensor]]

    def __call__(self, scores: Tensor, aim: Aim) -> Tensor:
        return self.loss(scores, aim)


@dataclass
class Trial:
    """One search's raw outcome, a lane at a time."""

    rows: Tensor
    point: Tensor  # as a code: the smallest that fooled, for a minimum-norm search; else the one with the lowest margin
    size: Tensor  # of that smallest point
    margin: Tensor  # at `point`
    last_margin: Tensor  # at the last point tried, for better or worse
    won: Tensor
    unusable: Tensor
    rejected: Tensor  # the target rejected some point within the audit's budget
    forward: Tensor  # points tried
    backward: Tensor

    @classmethod
    def joined(cls, trials: "list[Trial]") -> "Trial":
        return cls(*map(torch.cat, zip(*(vars(trial).values() for trial in trials), strict=True)))

    def __getitem__(self, lanes: Tensor) -> "Trial":
        lanes = lanes.nonzero()[:, 0] if lanes.dtype == torch.bool else lanes
        return Trial(*(column.index_select(0, lanes) for column in vars(self).values()))

    def __setitem__(self, lanes: Tensor, other: "Trial") -> None:
        for column, values in zip(vars(self).values(), vars(other).values(), strict=True):
            column.index_copy_(0, lanes, values)


@dataclass
class SearchBatch:
    """The lanes of one search, with the best point of each."""

    oracle: Target
    threat: ArrayThreat
    region: Region
    rows: Tensor
    labels: Tensor
    generator: torch.Generator
    goals: Tensor | None = None
    rivals: Tensor | None = None
    start: Tensor | None = None  # a change to begin from
    minimal: bool = False  # looks for the smallest example, inside the budget or not
    stop_early: bool = True
    within_audit: bool = True  # this search's budget is at most the audit's
    widths: dict[int, Widths] = field(default_factory=dict)  # of soft slopes, by size of budget; kept for the shard
    reserve: int = 0  # queries that must be left for the judge

    def __post_init__(self) -> None:
        self.best = Trial(  # the outcome so far of the lanes that are still running
            self.rows,
            self.threat.untouched(self.region.x, self.region.space),
            *(torch.full_like(self.region.radius[:, 0], torch.inf) for _ in range(3)),
            *(torch.zeros_like(self.rows, dtype=torch.bool) for _ in range(3)),
            *(torch.zeros_like(self.rows) for _ in range(2)),
        )
        self._lanes = self.all_lanes()
        self._result = self.best[self._lanes]
        self._tracked: list[SimpleNamespace] = []
        self._recording = True
        self._row_count = int(self.rows.max()) + 1
        can_reject = self.oracle.reject_column is not None or self.oracle.harmless_column is not None
        self._has_plain_margins = self.oracle.criterion.has_plain_margins and not can_reject
        self._may_have_won = self.minimal  # some lane, since winners were last retired

    def __len__(self) -> int:
        return self.rows.shape[0]

    @property
    def norm(self) -> Norm:
        """The threat, for a search that declares that it needs a norm."""
        assert isinstance(self.threat, Norm)
        return self.threat

    def all_lanes(self) -> Tensor:
        return torch.arange(len(self), device=self.rows.device)

    def track(self, **tensors: Tensor) -> SimpleNamespace:
        """Returns a state for the search's own tensors. Each has one entry a lane, and shrinks as lanes retire."""
        self._tracked.append(state := SimpleNamespace(**tensors))
        return state

    def steps(self, count: int) -> Iterator[int]:
        """Count steps for as long as any lane runs."""
        stride = 1 if self.rows.device.type == "cpu" else 8  # looking at results stalls an accelerator
        for step in range(count):
            if step % stride == 0 and self.stop_early and self._may_have_won:
                self._retire_winners()
            if not len(self):
                return
            yield step

    def project(self, delta: Tensor) -> Tensor:
        return self.threat.project(delta, self.region)

    def evaluate(
        self, delta: Tensor, lanes: Tensor | None = None, within: Region | None = None
    ) -> Steps[tuple[Tensor, Tensor]]:
        """Returns the margins and which are clear wins, for all lanes or for some (each at most once)."""
        region = within or (self.region if lanes is None else self.region[lanes])
        point = self.threat.render(delta, region, within_budget=self._within_budget(within))
        answer = yield Question(self.oracle, point, reserve=self.reserve)
        return self._observe(self.threat.encode(delta, region, point), region, answer.scores, lanes)

    def probe(self, delta: Tensor, lanes: Tensor) -> Steps[Tensor]:
        """Returns which points win. They are not remembered, and a lane may have many."""
        point = self.threat.render(delta, self.region[lanes], within_budget=self._within_budget(None))
        answer = yield Question(self.oracle, point, reserve=self.reserve)
        wins = self._margins(answer.scores, lanes)[1]
        self.best.forward.index_add_(0, lanes, torch.ones_like(lanes))
        return wins

    def scores_at(self, delta: Tensor, lanes: Tensor, *, is_candidate: bool) -> Steps[tuple[Tensor, Tensor]]:
        """Returns the changes as they were sent, and the scores there.

        A lane may have one candidate, which is remembered, or many other points, which may lie beyond the budget.
        """
        region = self.region[lanes]
        point = self.threat.render(region.clip(delta), region, within_budget=is_candidate)
        answer = yield Question(self.oracle, point, reserve=self.reserve)
        if is_candidate:
            self._observe(point, region, answer.scores, lanes)
        else:
            self.best.forward.index_add_(0, lanes, torch.ones_like(lanes))
        return point - region.x, answer.scores

    def gradient(
        self,
        delta: Tensor,
        loss: Loss,
        within: Region | None = None,
        slopes: Slopes | None = None,
    ) -> Steps[tuple[Tensor, Tensor]]:
        """Returns the loss and its gradient, whose non-finite entries are 0."""
        objective = self._objective(loss, self.rivals)
        region = within or self.region
        point, pull_back = self.threat.linearised(delta, region, within_budget=self._within_budget(within))
        answer = yield Question(self.oracle, point, objective, slopes, self.reserve)
        self.best.backward += 1
        self._observe(self.threat.encode(delta, region, point), region, answer.scores, None)
        return answer.values.to(delta.dtype).nan_to_num(-torch.inf), pull_back(answer.gradient).nan_to_num(0, 0, 0)

    def gradients_at_rows(self, loss: Loss, rivals: Sequence[Tensor | None]) -> Steps[tuple[Tensor, Tensor]]:
        """Under a norm, the same at the unchanged rows, along a second axis for each of `rivals`."""
        point = self.threat.render(self.region.blank(), self.region)
        objectives = [self._objective(loss, each) for each in rivals]
        answer = yield Question(self.oracle, point, reserve=self.reserve, objectives=objectives)
        self.best.backward += len(rivals)
        self._observe(point, self.region, answer.scores, None)
        return answer.values.to(point.dtype).nan_to_num(-torch.inf), answer.gradient.nan_to_num_(0, 0, 0)

    def best_of(self, deltas: Sequence[Tensor]) -> Steps[tuple[Tensor, Tensor]]:
        """Under a norm, tries several changes for each lane in one call. Returns the best of them, and its margin."""
        if len(deltas) == 1:
            return deltas[0], (yield from self.evaluate(deltas[0]))[0]
        lanes, count = self.all_lanes(), len(deltas)
        points = torch.cat([self.threat.render(delta, self.region) for delta in deltas])
        answer = yield Question(self.oracle, points, reserve=self.reserve)
        margins = self._margins(answer.scores, lanes.repeat(count))[0].view(count, -1)
        best = margins.nan_to_num(torch.inf).argmin(0) * len(self) + lanes
        self.best.forward += count - 1
        self.best.unusable |= margins.isnan().any(0) & self.within_audit
        return torch.cat([*deltas])[best], self._observe(points[best], self.region, answer.scores[best], None)[0]

    def prefer(self, chosen: Tensor, delta: Tensor, point: Tensor) -> None:
        """Hand these lanes' points to the judge in the end, whatever margins other points reach."""
        code = self.threat.encode(delta, self.region, point)
        overwrite(self.best.point, code, chosen)
        self.best.margin = self.best.margin.masked_fill(chosen, -torch.inf)

    def clearance(self) -> float:
        """Returns how far below 0 a margin should go for the judge to accept it."""
        return self._clearance

    @cached_property
    def _clearance(self) -> float:
        gap = torch.tensor(self.oracle.typical_gap)
        return 3 * float(self.oracle.tolerance(gap)) + self.oracle.noise / 2

    def retire(self, done: Tensor) -> None:
        if not done.any():
            return
        keep = (~done).nonzero()[:, 0]
        self._result[self._lanes] = self.best
        self.best, self._lanes = self.best[keep], self._lanes[keep]
        self.region, self.rows, self.labels = self.region[keep], self.rows[keep], self.labels[keep]
        self.goals, self.rivals, self.start = (
            None if column is None else column[keep] for column in (self.goals, self.rivals, self.start)
        )
        for state in self._tracked:
            vars(state).update({name: rows_of(value, keep) for name, value in vars(state).items()})

    @contextmanager
    def outside_budget(self, radius: Tensor) -> Iterator[None]:
        """Look outside the budget for a while, with balls of this radius. Nothing found there counts."""
        region = self.region
        self.region, self._recording = region.with_radius(radius), False
        try:
            yield
        finally:
            self.region, self._recording = region, True

    def finish(self) -> Trial:
        self._result[self._lanes] = self.best
        return self._result

    def _objective(self, loss: Loss, rivals: Tensor | None) -> Objective:
        def objective(scores: Tensor, x_adv: Tensor, part: slice) -> Tensor:
            labels, goals, aimed_at = self.labels[part], _part_of(self.goals, part), _part_of(rivals, part)
            scores, columns = self.oracle.criterion.as_classes(self.oracle.attacker_scores(scores, labels), labels)
            return loss(scores, Aim(columns, goals, aimed_at, self.region.x[part], x_adv, part))

        if not (isinstance(loss, ClosedLoss) and self._has_plain_margins):
            return objective

        def differentiated(scores: Tensor, part: slice) -> tuple[Tensor, Tensor]:
            labels, goals, aimed_at = self.labels, self.goals, rivals
            if scores.shape[0] < len(self):
                labels, goals, aimed_at = labels[part], _part_of(goals, part), _part_of(aimed_at, part)
            return loss.differentiated(scores, labels, goals, aimed_at)

        return ClosedForm(objective, differentiated)

    def _retire_winners(self) -> None:
        done = self.best.size <= self.region.radius[:, 0] if self.minimal else self.best.won
        self._may_have_won = self.minimal or not self._recording
        if self._recording and done.any():
            rows_done = done.new_zeros(self._row_count)
            rows_done[self.rows[done]] = True
            self.retire(rows_done[self.rows])

    def _within_budget(self, within: Region | None) -> bool:
        return self._recording and (within is not None or not self.minimal)

    def _margins(self, scores: Tensor, lanes: Tensor | None) -> tuple[Tensor, Tensor]:
        """Returns the margins, which are NaN where the scores are unusable, and which are clear wins."""
        return self._ruled(*self._leads(scores, lanes))

    def _leads(self, scores: Tensor, lanes: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the attacker's scores, the margins by those, and the score that must pass in each lane."""
        labels, goals = self.labels, self.goals
        if lanes is not None:
            labels, goals = labels[lanes], _part_of(goals, lanes)
        scores = self.oracle.attacker_scores(scores, labels)
        ahead, behind = self.oracle.criterion.competing_scores(scores, labels, goals)
        return scores, (ahead - behind).to(self.region.x.dtype), behind

    def _ruled(self, scores: Tensor, margins: Tensor, behind: Tensor) -> tuple[Tensor, Tensor]:
        margins.masked_fill_(unusable(scores), torch.nan)
        return margins, margins < self.oracle.tolerance(behind).mul_(-1.5).sub_(self.oracle.noise / 4)

    def _observe(self, point: Tensor, region: Region, scores: Tensor, lanes: Tensor | None) -> tuple[Tensor, Tensor]:
        seen = self.best if lanes is None else self.best[lanes]
        seen.forward += 1
        _, margins, _ = leads = self._leads(scores, lanes)
        if self._all_stand(margins):
            wins = torch.zeros_like(seen.won)
            if self._recording:
                overwrite(seen.point, point, margins < seen.margin)
                seen.margin, seen.last_margin = torch.minimum(margins, seen.margin), margins
        else:
            margins, wins = self._ruled(*leads)
            if self._recording:
                self._record(seen, point, region, scores, margins, wins)
            margins = margins.nan_to_num(torch.inf)
        if lanes is not None:
            self.best[lanes] = seen
        return margins, wins

    def _all_stand(self, margins: Tensor) -> bool:
        """Whether no lane has won or is unusable, as on most steps. It is False where to look would cost a wait."""
        can_tell = margins.is_cpu and self._has_plain_margins and not self.minimal
        return can_tell and all(0 < margin < torch.inf for margin in margins.tolist())

    def _record(
        self, seen: Trial, point: Tensor, region: Region, scores: Tensor, margins: Tensor, wins: Tensor
    ) -> None:
        if self.minimal:
            sizes = self.threat.size(point - region.x)
            better = wins & (sizes < seen.size)
            seen.size = torch.where(better, sizes, seen.size)
            within: Tensor | bool = sizes <= self.threat.eps
        else:
            better, within = margins < seen.margin, self.within_audit
        seen.unusable |= margins.isnan() & within
        if self.oracle.reject_column is not None:
            seen.rejected |= (self.oracle.criterion.answer(scores) == self.oracle.reject_column) & within
        overwrite(seen.point, point, better)
        seen.margin, seen.last_margin = torch.where(better, margins, seen.margin), margins
        seen.won |= wins
        self._may_have_won = True


def _part_of(column: Tensor | None, part: Tensor | slice) -> Tensor | None:
    return None if column is None else column[part]
