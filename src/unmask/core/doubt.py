"""The estimate of which standing rows a stronger search may well break.

Each sort of search gives its opinion. For a row, that is a `shortfall`: how much more the search would have had to
achieve, as a share of what it did achieve. On a linear model, a row with a shortfall of 0.1 has its smallest example at
1.1 budgets. The search's `reach` is how much more a stronger one may well achieve. A row is in doubt if it is within
the reach in any opinion, and also if none was given, so a new search can never give comfort by being silent.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from unmask.record import DoubtBasis

SIZE_WEIGHT = 0.4  # of the smallest example's size, beside the margin
LEAST_DROP = 0.25  # of the median row's, that each row is taken to be capable of
FEW_SURPRISES = 0.03  # of the rows in an opinion; one is always allowed
BEYOND_SURPRISES = 1.5


def shortfalls(clean: Tensor, left: Tensor) -> Tensor:
    """Returns the margin that is left, in units of its drop so far. It is 0 if the margins have not moved."""
    drop = (clean - left).nan_to_num(0, 0, 0)
    drop = drop.clamp(min=LEAST_DROP * float(drop.median())) if len(drop) else drop
    return torch.where(drop > 0, left.clamp(min=0) / drop, 0).nan_to_num(0, 0, 0).double()


class Opinion(NamedTuple):
    basis: DoubtBasis
    shortfall: Tensor  # NaN for a row that it is silent on. One that falls later keeps its last value
    reach: float

    def covers(self, broken: Tensor, beyond: Tensor) -> Tensor:
        """The rows within its reach. Each row's smallest example lies the share `beyond` past the budget.

        That size alone would not do: where accuracy collapses just past the budget, it is small for every row.
        """
        with_size = self.shortfall ** (1 - SIZE_WEIGHT) * beyond.clamp(min=0) ** SIZE_WEIGHT
        return self.shortfall.fmin(with_size) <= self._widened(broken)

    def _widened(self, broken: Tensor) -> float:
        """The reach, or a wider one if rows beyond it have fallen since."""
        surprises = self.shortfall[broken & (self.shortfall > self.reach) & self.shortfall.isfinite()]
        if len(surprises) <= max(1, FEW_SURPRISES * int((~self.shortfall.isnan()).sum())):
            return self.reach
        return BEYOND_SURPRISES * float(surprises.median())


@dataclass
class Doubt:
    settled: Tensor  # the rows that are known to be out of any search's reach
    opinions: dict[str, Opinion] = field(default_factory=dict)  # by their source

    def say(
        self, source: str, basis: DoubtBasis, rows: Tensor, shortfall: Tensor | float = 0, reach: float = 0
    ) -> None:
        """Takes in an opinion on these rows, in place of the source's earlier one. By default they are in doubt."""
        earlier = self.opinions.get(source)
        values = torch.full_like(self.settled, torch.nan, dtype=torch.float64) if earlier is None else earlier.shortfall
        values[rows] = torch.as_tensor(shortfall).to(values)
        self.opinions[source] = Opinion(basis, values, reach)

    def withdraw(self, source: str) -> None:
        self.opinions.pop(source, None)

    def settle(self, rows: Tensor) -> None:
        self.settled[rows] = True

    def absorb(self, other: "Doubt", rows: Tensor, *, wider: float = 0) -> None:
        """Takes in the opinions on these rows from another ledger, whose silence puts a row in doubt."""
        name = f"ledger {len(self.opinions)}"
        self.say(name, "none", rows[~other._is_judged()[rows]])
        for source, (basis, shortfall, reach) in other.opinions.items():
            basis = "stand-in" if wider and basis == "gradient" else basis
            self.say(f"{name}, {source}", basis, rows, shortfall[rows], reach + wider)

    def rows(self, broken: Tensor, beyond: Tensor) -> Tensor:
        """Which rows would be in doubt if they stood. The arguments are those of `Opinion.covers`."""
        in_doubt = ~self._is_judged()
        for opinion in self.opinions.values():
            in_doubt |= opinion.covers(broken, beyond)
        return in_doubt & ~self.settled

    def basis(self, doubtful: Tensor, broken: Tensor, beyond: Tensor) -> DoubtBasis:
        """That of the opinion which covers most of the `doubtful` rows, and of equals the latest."""
        counts = {own.basis: 0 for own in reversed(self.opinions.values())}
        for own in self.opinions.values():
            counts[own.basis] = max(counts[own.basis], int((own.covers(broken, beyond) & doubtful).sum()))
        counts["none"] = max(counts.get("none", 0), int((doubtful & ~self._is_judged()).sum()))
        return max(counts, key=counts.__getitem__)

    def _is_judged(self) -> Tensor:
        judged = self.settled.clone()
        for opinion in self.opinions.values():
            judged |= ~opinion.shortfall.isnan()
        return judged
