"""What an arm's next try at a row is likely to bring, from what its earlier tries brought.

Towards a budget, the chance of a break is

    luck * fade ** tries / (1 + (2 * gap / reach) ** 2)

The `gap` is how far the row is from breaking, and the `reach` the largest drop in a gap that the arm has achieved on
its latest tries. The chance falls slowly with the gap, since a rough loss has cliffs. `luck` is the breaks that the arm
has had over those that the other factors foretold, so an arm whose drops lead nowhere is given up, and one that breaks
rows against the odds gets more. Until an arm has a record of its own, it shares any bad luck of the others.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from statistics import fmean, pstdev
from typing import NamedTuple

import torch
from torch import Tensor

from unmask.attacks.arms.base import Arm
from unmask.attacks.arms.goal import Gauge, Wanted
from unmask.attacks.batch import Trial

AGEING = 0.5  # what a drop still counts for, one try later
OWN_WEIGHT = 0.8  # of a row's own latest shrinking, beside that of all rows


class Start(NamedTuple):
    """Where some rows stood when a try began."""

    rows: Tensor
    state: Tensor
    is_guessed: Tensor


@dataclass
class Luck:
    """The breaks that have come, beside those that were foretold."""

    broke: int = 0
    foretold: float = 0

    def add(self, broke: int, foretold: float) -> None:
        self.broke += broke
        self.foretold += foretold

    def ratio(self, expected: float = 1) -> float:
        """What was `expected` of it counts as much as one foretold break."""
        return (self.broke + expected) / (self.foretold + 1)


@dataclass
class Forecast(ABC):
    arm: Arm

    @staticmethod
    def of(arm: Arm, luck_of_all: Luck) -> "Forecast":
        return SizeForecast(arm) if arm.goal.wanted is Wanted.SIZES else BreakForecast(arm, luck_of_all)

    @abstractmethod
    def gains(self, rows: Tensor, tries: int) -> Tensor | None:
        """What a try is expected to bring for each row, or None if the arm has not yet shown what it can do."""

    @abstractmethod
    def state(self, rows: Tensor) -> Tensor:
        """Where these rows stand."""

    def start(self, rows: Tensor) -> Start:
        return Start(rows, self.state(rows), self.arm.goal.is_guessed(self.arm.gauge, rows))

    def reached(self, rows: Tensor, trial: Trial | None) -> Tensor:
        """The `state` to which a try has brought these rows, whatever others have done meanwhile."""
        if trial is None or self.arm.gauge is Gauge.SIZE:
            return self.state(rows)
        margins = torch.full_like(self.arm.shard.ledger.size, torch.inf)
        return margins.scatter_reduce(0, trial.rows, trial.margin.double(), "amin")[rows].clamp(min=0)

    @abstractmethod
    def learn(self, tries: int, start: Start, after: Tensor, fallen: int, was_taken: Tensor) -> None:
        """Takes in a try that moved some rows from one `state` to another, and was the first to break `fallen`.

        A row that `was_taken` by another job meanwhile is no failure of this one.
        """


@dataclass
class BreakForecast(Forecast):
    luck_of_all: Luck  # the arms at its goal
    luck: Luck = field(default_factory=Luck)
    drops: dict[int, float] = field(default_factory=dict)  # the largest, on each try

    def gains(self, rows: Tensor, tries: int) -> Tensor | None:
        if not any(seen <= tries for seen in self.drops):
            return None
        luck = self.luck.ratio(expected=min(1, self.luck_of_all.ratio()))
        return (luck * self._chances(self.state(rows), tries)).clamp(max=1)

    def state(self, rows: Tensor) -> Tensor:
        return self.arm.goal.gaps(self.arm.gauge, rows)

    def learn(self, tries: int, start: Start, after: Tensor, fallen: int, was_taken: Tensor) -> None:
        before = start.state
        is_opening = self.arm.most_tries() <= 1
        if not is_opening:  # any search would improve on a guess, so that speaks only for an opening
            after = torch.where(start.is_guessed & (after > 0), before, after)
        measured = before.isfinite()  # also a gap of 0, which on a random model can be a lucky draw
        if not measured.any():
            return
        before, after = before[measured], after[measured]
        self.drops[tries] = max(self.drops.get(tries, 0), float((before - after).max()))
        foretold = float(self._chances(before, tries)[~was_taken[measured]].sum())
        self.luck.add(fallen, foretold)
        if not is_opening:  # which takes the easy rows
            self.luck_of_all.add(fallen, foretold)

    def _chances(self, gaps: Tensor, tries: int) -> Tensor:
        latest = max(seen for seen in self.drops if seen <= tries)
        reach = max(drop * AGEING ** (latest - seen) for seen, drop in self.drops.items() if seen <= tries)
        return self.arm.fade**tries / (1 + (2 * gaps / max(reach, 1e-300)) ** 2)


@dataclass
class SizeForecast(Forecast):
    """The gain is the share by which an example shrinks. One that has just shrunk much is likely to go on."""

    shares: dict[int, list[float]] = field(default_factory=dict)  # on each try

    def __post_init__(self) -> None:
        self.latest = torch.full_like(self.arm.shard.ledger.size, torch.nan)  # each row's share

    def gains(self, rows: Tensor, tries: int) -> Tensor | None:
        earlier = [seen for seen in self.shares if seen <= tries]
        if not earlier:
            return None
        shares = self.shares[max(earlier)]
        hoped_for = fmean(shares) + pstdev(shares) / math.sqrt(len(shares))  # a pilot is small
        usual = hoped_for * self.arm.fade ** (tries - max(earlier))
        own = self.arm.fade * self.latest[rows]
        return torch.where(own.isnan(), usual, OWN_WEIGHT * own + (1 - OWN_WEIGHT) * usual)

    def state(self, rows: Tensor) -> Tensor:
        return self.arm.shard.ledger.size[rows]

    def learn(self, tries: int, start: Start, after: Tensor, fallen: int, was_taken: Tensor) -> None:
        self.latest[start.rows] = (1 - after / start.state).nan_to_num(0)
        self.shares.setdefault(tries, []).extend(self.latest[start.rows].tolist())
