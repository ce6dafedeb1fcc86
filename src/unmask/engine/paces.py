"""How many more queries a search without gradients seems to need for a row.

A row's *distance* is the logarithm of the budget that it seems to need, in budgets: by labels that of its smallest
example, and by scores that at which its margin would reach 0 if it went on falling in a straight line. Each time that
the row's queries grow e-fold, a search takes about the same share off that distance plus the median row's. That share
is its *pace*, so the queries must still grow e-fold this many times:

    log(1 + distance / median distance) / pace

A pace is measured on all rows that have had about as many queries, and corrected by the row's own luck.
"""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

from unmask.attacks.arms.base import QueryArm
from unmask.attacks.arms.goal import Gauge

FIRST_STRETCH = 27  # queries
FARTHEST, FIRST_GUESS, LEAST_SCALE = math.log(100), 0.5, 0.02
HOPED_PACE, HOPE_WEIGHT, HOPE_LASTS = 0.4, 0.7, 300  # hope wanes after so many queries
NEAR_IN_QUERIES = 0.7  # how far a measured pace holds, in their logarithm
STALLED, PATIENCE = 0.98, 3  # after so many stalls a row counts as a median distance further off, however near it seems
AGEING = 0.7  # what a row's stretch still counts for, one stretch later
LUCK_SHOWS_FROM = 60  # queries; a short stretch says little
LUCK_WEIGHT, OTHER_SEARCHES = 0.2, 0.5  # of the usual pace, and of other searches' luck with the row


@dataclass(eq=False)
class Track:
    """The runs of the searches with one gauge, which a row's best point so far is common to."""

    arm: QueryArm  # any of those
    paces: list["Pace"] = field(default_factory=list)
    scale: float = 1.0  # the median distance

    def __post_init__(self) -> None:
        self.spent = torch.zeros_like(self.arm.shard.ledger.size)
        self.distances = torch.full_like(self.spent, FARTHEST)  # as they were last looked at
        self.stalls = torch.zeros_like(self.spent)  # the latest stretches that have gained next to nothing
        self.first = torch.full_like(self.spent, torch.nan)  # after each row's first stretch

    def look(self, rows: Tensor) -> None:
        self.distances[rows] = self.measure(rows)
        begun = rows[self.spent[rows] > 0]
        if len(begun):
            self.scale = float(self.distances[begun].clamp(LEAST_SCALE, 1).median())

    def measure(self, rows: Tensor) -> Tensor:
        goal = self.arm.goal
        gaps = goal.gaps(self.arm.gauge, rows)
        if self.arm.gauge is not Gauge.SIZE:
            gaps = (1 - gaps / goal.clean_margins(self.arm.gauge)[rows]).clamp(min=0).log().neg()
        distances = gaps.nan_to_num(FARTHEST).clamp(1e-3, FARTHEST)
        return distances.masked_fill(goal.shard.ledger.broken(goal.eps)[rows], 0)

    def guess(self, rows: Tensor, lead: "Track") -> Tensor:
        """The distances after a first stretch: as on other rows, and no less than those of the track that leads."""
        usual = (float(self.first.nansum()) + FIRST_GUESS) / (int((self.spent > 0).sum()) + 1)
        known = lead.distances[rows]
        return known.masked_fill(known == FARTHEST, 0).clamp(min=usual)


class Pace:
    """Of one search."""

    def __init__(self, track: Track) -> None:
        self.track = track
        self.spent = torch.zeros_like(track.spent)
        self.gained, self.foretold = torch.zeros_like(track.spent), torch.zeros_like(track.spent)
        # For each row of each stretch: the logarithm of its queries, that one's growth, the distance and the gain.
        self.stretches: Tensor = track.spent.new_zeros(0, 4)
        track.paces.append(self)

    def learn(self, rows: Tensor, queries: Tensor) -> None:
        """Takes in a stretch that has just ended."""
        track = self.track
        spent, before, after = track.spent[rows], track.distances[rows], track.measure(rows)
        track.spent[rows] += queries
        self.spent[rows] += queries
        track.first[rows[spent == 0]] = after[spent == 0]
        track.stalls[rows] = torch.where((spent > 0) & (after > STALLED * before), track.stalls[rows] + 1, 0)
        columns = torch.stack([spent.log(), (queries / spent).log1p(), before, (before - after).clamp(min=0)], 1)
        rows, (_, growth, before, gain) = rows[spent > 0], columns[spent > 0].T
        self.stretches = torch.cat([self.stretches, columns[spent > 0]])
        self.gained[rows] = AGEING * self.gained[rows] + gain / (before + track.scale)
        self.foretold[rows] = AGEING * self.foretold[rows] + growth * self._usual(spent[spent > 0], hopeful=True)

    def needed(self, rows: Tensor, lead: Track, *, hopeful: bool, cliffs: bool = True) -> Tensor:
        """A `hopeful` forecast takes a search of which little is known to be fast.

        One that allows for `cliffs`, as a rough loss has them, is far less sure that a distant row is dear.
        """
        track = self.track
        is_new = track.spent[rows] == 0
        distances = torch.where(is_new, track.guess(rows, lead), track.distances[rows])
        scale = track.scale if track.spent.any() else float(distances.clamp(LEAST_SCALE, 1).median())
        queries = track.spent[rows].clamp(min=FIRST_STRETCH)
        pace = self._usual(queries, hopeful=hopeful) * self._luck(rows)
        growth = (distances / scale + (track.stalls[rows] / PATIENCE).square()).log1p() / pace.clamp(min=1e-3)
        factor = growth * (1 + growth / 2) if cliffs else growth.clamp(max=50).expm1()
        return queries * factor + FIRST_STRETCH * (0.5 + is_new)

    def _usual(self, queries: Tensor, *, hopeful: bool) -> Tensor:
        at, growth, distance, gain = self.stretches.unbind(1)
        likeness = ((queries.log()[:, None] - at).abs() / -NEAR_IN_QUERIES).exp()
        hoped = hopeful * HOPED_PACE * (1 + queries / HOPE_LASTS).rsqrt()
        shares = gain / (distance + self.track.scale)
        return (likeness @ shares + HOPE_WEIGHT * hoped) / (likeness @ growth + HOPE_WEIGHT)

    def _luck(self, rows: Tensor) -> Tensor:
        weights = [(pace, 1 if pace is self else OTHER_SEARCHES) for pace in self.track.paces]
        gained = torch.stack([weight * pace.gained[rows] for pace, weight in weights]).sum(0)
        foretold = torch.stack([weight * pace.foretold[rows] for pace, weight in weights]).sum(0)
        weight = LUCK_WEIGHT + LUCK_SHOWS_FROM / self.track.spent[rows].clamp(min=FIRST_STRETCH)
        return (gained + weight) / (foretold + weight)
