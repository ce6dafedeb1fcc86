"""A goal of the allocator, and how near each row has come to it."""

from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property

import torch
from torch import Tensor

from unmask.attacks.batch import Trial
from unmask.core.effort import Pace
from unmask.core.ledger import lowest_of_each
from unmask.core.shard import Shard


class Wanted(Enum):
    BUDGET = auto()  # an example within the audit's budget
    CURVE = auto()  # one within another budget
    SIZES = auto()  # smaller examples
    NEAR = auto()  # one within a budget again, once the sizes say which rows are near


class Gauge(Enum):
    """What tells an arm how far a row is from breaking. Two gauges cannot be compared."""

    MARGIN = auto()  # the lowest in the scores that searches are given
    JUDGED_MARGIN = auto()  # the lowest in the unmodified model's scores
    SIZE = auto()  # the logarithm of the smallest example's size in budgets


class Closest:
    """Each row's lowest margin within the budget, or its smallest example beyond it, and the code that has that."""

    def __init__(self, shard: Shard) -> None:
        self.value = torch.full_like(shard.ledger.size, torch.inf)
        self.code: Tensor = shard.ledger.example.clone()

    def note(self, rows: Tensor, codes: Tensor, values: Tensor) -> None:
        lanes = lowest_of_each(rows, values)
        lanes = lanes[values[lanes] < self.value[rows[lanes]]]
        self.value[rows[lanes]] = values[lanes].double()
        self.code[rows[lanes]] = codes[lanes]


@dataclass(eq=False)
class Goal:
    """To bring `rows` within `eps`. For `SIZES`, that is the size below which an example is left as it is."""

    shard: Shard
    wanted: Wanted
    eps: float
    rows: Tensor
    queries: int = 0  # that searches without gradients may count on for each row
    least: int = 0  # that their race gives every open row

    @property
    def pace(self) -> Pace:
        effort = self.shard.effort
        return {Wanted.CURVE: effort.curve, Wanted.SIZES: effort.sizes}.get(self.wanted, effort.budget)

    @property
    def defers_judging(self) -> bool:
        """Whether examples beyond it wait for the judge until the end, since most are soon bettered."""
        return self.wanted is Wanted.BUDGET and not self.shard.case.target.random

    def open_rows(self) -> Tensor:
        ledger = self.shard.ledger
        rows = ledger.standing(self.eps, self.rows)
        is_covered_by_proofs = self.wanted is not Wanted.SIZES and self.eps <= self.shard.eps
        return rows[~ledger.safe()[rows]] if is_covered_by_proofs else rows

    def gaps(self, gauge: Gauge, rows: Tensor) -> Tensor:
        """How far these rows are from the goal. It is 0 for a row that has reached it."""
        if gauge is Gauge.SIZE:
            diameter = self.shard.case.threat.diameter(self.shard.case.space)
            gaps = (self.sizes(rows).clamp(max=diameter) / self.eps).log()
        else:
            gaps = self._closest[gauge].value[rows]
        if gauge is Gauge.MARGIN and gaps.isinf().any():
            gaps = torch.where(gaps.isinf(), self._guessed_margins(rows), gaps)
        return gaps.clamp(min=0).masked_fill(self.shard.ledger.broken(self.eps)[rows], 0)

    def clean_margins(self, gauge: Gauge) -> Tensor:
        """Those of all rows, before any change."""
        return self._judged_margins if gauge is Gauge.JUDGED_MARGIN else self.shard.clean_margins

    def is_guessed(self, gauge: Gauge, rows: Tensor) -> Tensor:
        """Which of these rows have had no try, so that their gap is only a guess."""
        return self._closest[gauge].value[rows].isinf() if gauge is Gauge.MARGIN else torch.zeros_like(rows).bool()

    def nearest_first(self, gauge: Gauge, rows: Tensor) -> Tensor:
        return rows[self.gaps(gauge, rows).argsort(stable=True)]

    def note(self, gauge: Gauge, trial: Trial) -> None:
        if gauge is not Gauge.SIZE:
            self._closest[gauge].note(trial.rows, trial.point, trial.margin)
        elif self.defers_judging:  # the ledger has the others
            beyond = trial.size.masked_fill(trial.size <= self.shard.case.limit(self.eps), torch.inf)
            self._closest[gauge].note(trial.rows, trial.point, beyond)

    def begin_at_transfers(self) -> None:
        for transfer in self.shard.notes.transfers:
            self._closest[Gauge.MARGIN].note(*transfer)

    def hand_over(self, finder: str) -> None:
        """Has the judge see the examples that have waited."""
        ledger, rows = self.shard.ledger, self.open_rows()
        rows = rows[self.sizes(rows) < ledger.size[rows]]
        if len(rows):
            ledger.offer_boundary(rows, self._closest[Gauge.SIZE].code[rows], finder)

    def sizes(self, rows: Tensor) -> Tensor:
        """Those of the smallest examples, whether or not the judge has seen them yet."""
        sizes = self.shard.ledger.size[rows]
        return sizes.minimum(self._closest[Gauge.SIZE].value[rows]) if Gauge.SIZE in self._closest else sizes

    def closest_start(self, gauge: Gauge, rows: Tensor) -> Tensor:
        """Under a norm, the change that came nearest, or for a row that has had no try its `smallest_start`."""
        closest = self._closest[gauge]
        change = closest.code[rows] - self.shard.ledger.x[rows]
        return torch.where(closest.value[rows, None].isfinite(), change, self.smallest_start(rows))

    def smallest_start(self, rows: Tensor) -> Tensor:
        """Under a norm, the change of the smallest example, or else the best guess at one."""
        guess = self.shard.notes.linear_move
        change = self.smallest_change(rows)
        return change if guess is None else torch.where(self.sizes(rows)[:, None].isfinite(), change, guess[rows])

    def smallest_change(self, rows: Tensor) -> Tensor:
        """Under a norm, that of the smallest example, or else 0."""
        ledger = self.shard.ledger
        examples: Tensor = ledger.example[rows]
        if Gauge.SIZE in self._closest:
            is_judged = self.sizes(rows) == ledger.size[rows]
            examples = torch.where(is_judged[:, None], examples, self._closest[Gauge.SIZE].code[rows])
        return examples - ledger.x[rows]

    @cached_property
    def _closest(self) -> dict[Gauge, Closest]:
        return _ClosestByGauge(self.shard)

    @cached_property
    def _judged_margins(self) -> Tensor:
        target = self.shard.case.target
        return self.shard.margins(target, target.scores(self.shard.ledger.x))

    def _guessed_margins(self, rows: Tensor) -> Tensor:
        """The margins at the budget, if each fell in a straight line from the row to its smallest example."""
        sizes = self.shard.ledger.size[rows]
        return self.shard.clean_margins[rows] * (1 - self.eps / sizes).clamp(min=1e-9)


class _ClosestByGauge(dict[Gauge, Closest]):
    """Each holds a copy of all rows, so it is made only for a gauge that is used."""

    def __init__(self, shard: Shard) -> None:
        self.shard = shard

    def __missing__(self, gauge: Gauge) -> Closest:
        return self.setdefault(gauge, Closest(self.shard))
