"""How hard the default audit tries: a floor of work for every row, and the price up to which more is bought.

Steps and queries are for one row.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from unmask.targets.model import ModelTarget

SOME_WEIGHTS = 100_000
FULL_SHARD = 400  # rows; a smaller shard gets smaller pilots and samples


def in_proportion(count: int, rows: int) -> int:
    return max(min(count, 4), round(count * math.sqrt(min(1, rows / FULL_SHARD))))


class Pace(NamedTuple):
    """What the allocator buys for one goal."""

    price: float  # the least that a pass must promise: rows broken, or the share by which an example shrinks
    steps: tuple[int, ...]  # of an ascent on each try at a row; the last holds from then on
    pilot: int  # the rows on which an arm is first tried
    sample: int = 0  # other rows, drawn at random, that join each pilot
    opening: int = 10  # the steps of the ascent that is every row's floor
    horizon: float = math.inf  # a row whose smallest example is this many budgets away gets no such ascent


class TableEffort(NamedTuple):
    """The effort on one row of a table."""

    queries: int  # of the searches at the budget; the others get shares of it
    repeats: int  # of the last search, while it still evades rows
    rounds: int  # of trimming, each six times as fine
    listed: int  # the most changes that are enumerated
    nodes: int  # of branch and bound, in one solve
    solves: int
    boxes: int
    leaves: int  # the most that a program may have


class ProofEffort(NamedTuple):
    """The effort on the proof for one row of a network."""

    work: float  # in multiplications, for each prover
    steps: int  # that optimise the bounds of an inner neuron


@dataclass(frozen=True, kw_only=True)
class Effort:
    """One level of `--effort`."""

    name: str
    budget: Pace
    curve: Pace  # at the other budgets
    sizes: Pace  # for smaller examples
    rivals: int  # wrong classes that the survey ranks
    survey: int  # the steps of its search for the smallest example
    queries: int  # that every row gets, where there is no gradient to trust
    redraws: tuple[int, ...]  # the steps of each try that every row gets under a distortion or a patch
    lead_steps: int  # of an ascent on a proxy
    lead_tries: int  # that every row gets on the first proxy
    draws: int  # the most that one gradient of a random model is averaged over
    checked_rows: int
    least_reach: float  # the share by which a stronger search along gradients may always do better
    last_share: float  # of the passes so far, that the doubtful rows then get
    table: TableEffort
    proof: ProofEffort
    economises: bool = True  # where a pass is dear, with bfloat16 and with less care for sizes far from the budget

    def small_enough(self, target: ModelTarget) -> float:
        """The share of the budget within which an example is left as it is. On a tiny model exact sizes are cheap."""
        if not self.economises:
            return 0
        if target.large:
            return 0.5
        return 0.25 if target.weights >= SOME_WEIGHTS else 0


QUICK = Effort(
    name="quick",
    budget=Pace(price=4e-3, steps=(12,), pilot=10, sample=2, opening=6),
    curve=Pace(price=1e-2, steps=(10,), pilot=0, opening=6, horizon=1.3),
    sizes=Pace(price=1, steps=(3,), pilot=0),
    rivals=2,
    survey=3,
    queries=1000,
    redraws=(10, 25),
    lead_steps=20,
    lead_tries=3,
    draws=8,
    checked_rows=10,
    least_reach=0.25,
    last_share=0.08,
    table=TableEffort(800, 1, rounds=5, listed=4000, nodes=50, solves=1, boxes=8, leaves=1500),
    proof=ProofEffort(4e10, steps=10),
)
STANDARD = Effort(
    name="standard",
    budget=Pace(price=6e-5, steps=(20, 40, 70), pilot=16, sample=6, opening=10, horizon=2),
    curve=Pace(price=1.2e-3, steps=(15, 30), pilot=10, sample=4, opening=10, horizon=1.6),
    sizes=Pace(price=8e-4, steps=(10, 20), pilot=16),
    rivals=9,
    survey=10,
    queries=3000,
    redraws=(10, 30, 50, 50),
    lead_steps=40,
    lead_tries=3,
    draws=16,
    checked_rows=24,
    least_reach=0.07,
    last_share=0.07,
    table=TableEffort(2000, 3, rounds=7, listed=20_000, nodes=1000, solves=16, boxes=64, leaves=6000),
    proof=ProofEffort(1.2e11, steps=20),
)
THOROUGH = Effort(
    name="thorough",
    budget=Pace(price=1e-5, steps=(40, 50, 100, 300), pilot=32, sample=12, opening=40),
    curve=Pace(price=3e-4, steps=(30, 60), pilot=24, sample=4, opening=20),
    sizes=Pace(price=1.3e-4, steps=(40, 60, 100), pilot=16),
    rivals=19,
    survey=20,
    queries=15_000,
    redraws=(20, 50, 100, 100, 200, 200, 200, 200),
    lead_steps=100,
    lead_tries=8,
    draws=32,
    checked_rows=64,
    least_reach=0.04,
    last_share=0.12,
    table=TableEffort(12_000, 6, rounds=8, listed=300_000, nodes=20_000, solves=200, boxes=2000, leaves=50_000),
    proof=ProofEffort(1.2e12, steps=20),
    economises=False,
)
EFFORTS = {effort.name: effort for effort in (QUICK, STANDARD, THOROUGH)}
# On a table, the frozen recipe is the default searches at this effort.
FROZEN_TABLE_EFFORT = TableEffort(1000, 2, rounds=5, listed=5000, nodes=200, solves=4, boxes=16, leaves=3000)
