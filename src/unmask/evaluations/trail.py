"""Where an attack went with each row, as far as its calls of the model show."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from unmask.checks.places import Place
from unmask.core.ledger import Ledger, lowest_of_each
from unmask.evaluations.bindings import Binding, bindings
from unmask.threats.arrays import Norm

SLACK = 1e-3  # of the budget, for the attack's rounding
CANDIDATES = 4  # rows that are nearest by L2, among which the threat's own norm decides
FIRST_MOVES = 5  # that say which way it steps; later ones mostly slide along the edge of the budget
LOOKS = 12  # at the attack's variables
KEPT_ANSWERS, ROWS_OF_ANSWER = 3, 16


class Answer(NamedTuple):
    """What some module told the attack about some points."""

    rows: Tensor
    points: Tensor
    scores: Tensor
    place: Place
    module: nn.Module


@dataclass
class Call:
    rows: Tensor  # of the shard, one for each input
    sizes: Tensor
    margins: Tensor  # by the answer that the attack got
    runners_up: Tensor
    weights: Tensor | None = None  # the slope of the attack's loss in each score
    backward_passes: int = 0
    bindings: list[Binding] = field(default_factory=list)  # only in the first calls about a row


@dataclass
class Trail:
    """It keeps a few numbers for each call and a few points for each row, so a long attack needs little memory."""

    ledger: Ledger
    threat: Norm
    calls: list[Call] = field(default_factory=list)
    answers: list[Answer] = field(default_factory=list)  # the first few; with gradients, if any call has them
    looks: int = 0

    def __post_init__(self) -> None:
        x = self.ledger.x
        self.best, self.best_margin = x.clone(), x.new_full((len(x),), torch.inf)  # within the budget
        self.start, self.point, self.gradient = x.clone(), x.clone(), torch.zeros_like(x)  # of calls with gradients
        self.gradients, self.moves, self.draws = (torch.zeros_like(self.ledger.labels) for _ in range(3))
        self.agreement, self.first_move, self.last_sum = (x.new_zeros(len(x)) for _ in range(3))

    @property
    def steered(self) -> list[Call]:
        """The calls from which one gradient was taken. Searches that take one for each class have no single loss."""
        return [call for call in self.calls if call.backward_passes == 1]

    def sizes(self, points: Tensor, rows: Tensor) -> Tensor:
        return self.threat.size(points - self.ledger.x[rows])

    def fits(self, sizes: Tensor) -> Tensor:
        return sizes <= self.threat.eps * (1 + SLACK)

    def projected(self, points: Tensor, rows: Tensor) -> Tensor:
        region = self.ledger.case.space.around(self.ledger.x[rows], self.threat.eps)
        return region.x + self.threat.project((points - region.x).nan_to_num(), region)

    def rows_of(self, points: Tensor) -> Tensor:
        """The row that each point is an attempt on. An attack may take its rows in batches, or drop and repeat some."""
        x, every_row = self.ledger.x, self.ledger.every_row()
        if len(points) == len(x) and self.fits(self.sizes(points, every_row)).all():
            return every_row
        near = torch.cdist(points.nan_to_num(), x).topk(min(CANDIDATES, len(x)), largest=False).indices
        sizes = torch.stack([self.sizes(points, rows) for rows in near.T], 1)
        nearest = near.gather(1, sizes.argmin(1, keepdim=True))[:, 0]
        is_in_order = len(points) == len(x) and not self.fits(sizes.amin(1)).all()
        return every_row if is_in_order else nearest

    def add(self, rows: Tensor, points: Tensor, scores: Tensor) -> Call:
        labels = self.ledger.labels[rows, None]
        rival = scores.scatter(1, labels, -torch.inf).max(1)
        call = Call(rows, self.sizes(points, rows), scores.gather(1, labels)[:, 0] - rival.values, rival.indices)
        if not self.gradients[rows].any() and self.looks < LOOKS:
            call.bindings, self.looks = bindings(), self.looks + 1
        self.calls.append(call)
        better = (self.fits(call.sizes) & (call.margins < self.best_margin[rows])).nonzero()[:, 0]
        better = better[lowest_of_each(rows[better], call.margins[better])]
        self.best[rows[better]], self.best_margin[rows[better]] = points[better], call.margins[better]
        return call

    def keep(self, answer: Answer, *, has_gradient: bool) -> None:
        if has_gradient and not self.gradients.any():
            self.answers.clear()
        if len(self.answers) < KEPT_ANSWERS and (has_gradient or not self.gradients.any()):
            rows, points, scores = (part[:ROWS_OF_ANSWER].clone() for part in answer[:3])
            self.answers.append(answer._replace(rows=rows, points=points, scores=scores))

    def add_gradient(self, answer: Answer, gradient: Tensor) -> None:
        rows, points, gradient = answer.rows, answer.points, gradient.nan_to_num(0, 0, 0)
        is_first = self.gradients[rows] == 0
        self.start[rows[is_first]] = points[is_first]
        is_repeat = (points == self.point[rows]).all(1) & (answer.scores.sum(1) == self.last_sum[rows])
        self.last_sum[rows] = answer.scores.sum(1)
        self.move_to(rows, points)
        self.gradient[rows] = gradient
        self.gradients.index_add_(0, rows, torch.ones_like(rows))
        self.draws.index_add_(0, rows, (~is_repeat & gradient.any(1)).long())

    def move_to(self, rows: Tensor, points: Tensor) -> None:
        """Notes how the step to these points agrees with the last gradient."""
        step, gradient = points - self.point[rows], self.gradient[rows]
        has_moved = (step != 0).any(1) & (self.gradients[rows] > 0)
        cosines = F.cosine_similarity(step.double(), gradient.sign().double()).nan_to_num().to(step.dtype)
        is_early = has_moved & (self.moves[rows] < FIRST_MOVES)
        self.agreement[rows] += cosines * is_early
        is_first = has_moved & (self.moves[rows] == 0)
        self.first_move[rows[is_first]] = self.threat.size(step[is_first]).to(step.dtype)
        self.moves[rows] += has_moved
        self.point[rows] = points

    def heading(self) -> float:
        """The mean cosine between a step and its gradient's signs: above 0 where the attack raises its loss."""
        moves = self.moves.clamp(max=FIRST_MOVES)[self.agreement != 0]
        return float(self.agreement.sum() / moves.sum()) if len(moves) else 0.0

    def by_row(self, calls: list[Call], values: list[Tensor]) -> Tensor:
        """Values of these calls as (calls, rows), with NaN where a call did not have the row."""
        table = self.ledger.x.new_full((max(1, len(calls)), len(self.ledger.x)), torch.nan, dtype=torch.float64)
        for line, call, own in zip(table, calls, values, strict=False):
            line[call.rows] = own.double()
        return table
