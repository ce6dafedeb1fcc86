"""How hard the default audit tries. Steps and queries are for one row."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

SOME_WEIGHTS = 100_000
FULL_SHARD = 400  # rows; a smaller shard gets smaller pilots and samples


def in_proportion(count: int, rows: int) -> int:
    return max(min(count, 4), round(count * math.sqrt(min(1, rows / FULL_SHARD))))


@dataclass(frozen=True)
class BudgetEffort:
    """The effort of the gradient searches at one budget."""

    opening: int  # steps that every standing row gets
    screen: tuple[int, float]  # steps, and the share of the standing rows, for a fresh start that gains much
    rounds: tuple[tuple[int, float], ...]  # steps, and the largest share of the standing rows; the first is the pilot
    repeats: int  # of the last round, while it still breaks rows
    pilot: int  # the closest rows, which get every search
    sample: int  # other rows, drawn at random, which get every search too
    reach: float  # a row is tried if its margin is at most this many times the largest gain seen
    allowance: float = 130  # gradients a row, on average, after which no further search begins
    plain: float = 0.0  # the share of rows that first get the opening with plain gradients
    horizon: float = math.inf  # a row whose smallest example is this many budgets away gets no opening
    patient: bool = False  # even on a smooth loss, every family gets the long rounds
    exact: bool = True  # every row counts. Otherwise only a rough loss gets the searches that add the last few

    def scaled(self, rows: int) -> "BudgetEffort":
        return replace(self, pilot=in_proportion(self.pilot, rows), sample=in_proportion(self.sample, rows))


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


@dataclass(frozen=True)
class Preset:
    """One level of `--effort`."""

    name: str
    rivals: int  # wrong classes that are ranked by reach
    survey: int  # steps of the first search for the smallest example
    polish: tuple[tuple[int, float], ...]  # steps of later ones, and the share by which a pilot's sizes must shrink
    main: BudgetEffort
    curve: BudgetEffort  # at half and twice the budget
    queries: int  # of each gradient-free search, where there are no gradients to trust
    distorted: tuple[int, ...]  # the steps of each round under a distortion
    checked_rows: int
    draws: int  # the most that one gradient of a random target is averaged over
    lead: tuple[int, tuple[int, ...]]  # the steps of an ascent on a proxy, and the wrong classes in each round of them
    table: TableEffort
    proof: ProofEffort
    may_economise: bool = True  # on large models, with bfloat16 and with less care for examples far within the budget
    small_enough: float = 0.0  # an example within this share of the budget is left as it is
    nearest_first: bool = False  # only the rows that their runner-up class does not settle have the others ranked
    sparing: bool = False  # a pass of the model is dear, so the race of proxies does most of the work

    def for_large_model(self) -> "Preset":
        if not self.may_economise:
            return self
        return replace(self, small_enough=0.5, nearest_first=True, checked_rows=max(10, self.checked_rows // 2))

    def for_weak_model(self, weights: int) -> "Preset":
        """This effort for a model on which most rows fall at once. On a tiny one, exact sizes cost next to nothing."""
        if weights < SOME_WEIGHTS or not self.may_economise:
            return self
        return replace(self, small_enough=max(0.25, self.small_enough), nearest_first=True)

    def spared(self) -> "Preset":
        """This effort for a model that is random, or many times as dear as a proxy that works on it."""
        if not self.may_economise:
            return self
        quick = PRESETS["quick"]
        kept = replace(quick, name=self.name, lead=self.lead, draws=self.draws, distorted=self.distorted)
        kept = replace(kept, small_enough=self.small_enough, nearest_first=self.nearest_first)
        return replace(kept, queries=self.queries // 6, sparing=True)


PRESETS = {
    preset.name: preset
    for preset in (
        Preset(
            "quick",
            rivals=2,
            survey=3,
            polish=(),
            main=BudgetEffort(6, (12, 0.25), ((12, 0),), repeats=0, pilot=10, sample=2, reach=1),
            curve=BudgetEffort(6, (10, 0.25), (), repeats=0, pilot=8, sample=0, reach=1, horizon=1.3, exact=False),
            queries=1000,
            distorted=(10, 25),
            checked_rows=10,
            draws=8,
            lead=(20, (1, 1)),
            table=TableEffort(800, 1, rounds=5, listed=4000, nodes=50, solves=1, boxes=8, leaves=1500),
            proof=ProofEffort(4e10, steps=10),
        ),
        Preset(
            "standard",
            rivals=9,
            survey=10,
            polish=((10, 0.025), (20, 0.06)),
            main=BudgetEffort(
                10, (30, 1), ((20, 0), (40, 0.15), (70, 0.05)), 4, pilot=16, sample=6, reach=2, plain=0.1, horizon=2
            ),
            curve=BudgetEffort(
                10, (15, 1), ((15, 0), (30, 0.1)), repeats=1, pilot=12, sample=0, reach=1, horizon=1.6, exact=False
            ),
            queries=3000,
            distorted=(10, 30, 50, 50),
            checked_rows=24,
            draws=16,
            lead=(40, (1, 1, 2)),
            table=TableEffort(2000, 3, rounds=7, listed=20_000, nodes=1000, solves=16, boxes=64, leaves=6000),
            proof=ProofEffort(1.2e11, steps=20),
        ),
        Preset(
            "thorough",
            rivals=19,
            survey=20,
            polish=((40, 0.01), (60, 0.02), (100, 0.025)),
            main=BudgetEffort(
                40,
                (60, 1),
                ((40, 0), (50, 0.5), (100, 0.15), (300, 0.04)),
                6,
                32,
                12,
                4,
                allowance=1500,
                plain=0.25,
                patient=True,
            ),
            curve=BudgetEffort(20, (30, 1), ((30, 0), (60, 0.15)), repeats=2, pilot=24, sample=4, reach=2),
            queries=15_000,
            distorted=(20, 50, 100, 100, 200, 200, 200, 200),
            checked_rows=64,
            draws=32,
            lead=(100, (1, 2, 3, 4)),
            table=TableEffort(12_000, 6, rounds=8, listed=300_000, nodes=20_000, solves=200, boxes=2000, leaves=50_000),
            proof=ProofEffort(1.2e12, steps=20),
            may_economise=False,
        ),
    )
}
# On a table, the frozen recipe is the default searches at this effort.
FROZEN_TABLE_EFFORT = TableEffort(1000, 2, rounds=5, listed=5000, nodes=200, solves=4, boxes=16, leaves=3000)
