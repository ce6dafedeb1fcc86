"""How hard the default audit tries. Steps and queries are for one row."""

import math
from dataclasses import dataclass, replace

from unmask.targets.acceleration import LARGE_INPUT

RECIPE = "default-v1"  # rename when a change to the schedule can change its figures
FULL_SHARD = 400  # rows; a smaller shard gets smaller pilots and samples


def in_proportion(count: int, rows: int) -> int:
    return max(min(count, 4), round(count * math.sqrt(min(1, rows / FULL_SHARD))))


@dataclass(frozen=True)
class Plan:
    """The search at one budget."""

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
    exact: bool = True  # every row counts. Otherwise only a rough loss gets the searches that add the last few

    def scaled(self, rows: int) -> "Plan":
        return replace(self, pilot=in_proportion(self.pilot, rows), sample=in_proportion(self.sample, rows))


@dataclass(frozen=True)
class Preset:
    name: str
    rivals: int  # wrong classes that are ranked by reach
    survey: int  # steps of the first search for the smallest example
    polish: tuple[tuple[int, float], ...]  # steps of later ones, and the share by which a pilot's sizes must shrink
    main: Plan
    flank: Plan  # at half and twice the budget
    queries: int  # of each gradient-free search, where there are no gradients to trust
    distorted: tuple[int, ...]  # the steps of each round under a distortion
    checked_rows: int
    draws: int  # the most that one gradient of a random target is averaged over
    may_economise: bool = True  # on large inputs, with bfloat16 and with less care for examples far within the budget
    thrifty: bool = False  # an example within half the budget is left as it is

    def suited_to(self, features: int) -> "Preset":
        if features < LARGE_INPUT or not self.may_economise:
            return self
        return replace(self, thrifty=True, checked_rows=max(10, self.checked_rows // 2))


PRESETS = {
    preset.name: preset
    for preset in (
        Preset(
            "quick",
            rivals=2,
            survey=3,
            polish=(),
            main=Plan(6, (12, 0.25), ((12, 0),), repeats=0, pilot=10, sample=2, reach=1),
            flank=Plan(6, (10, 0.25), (), repeats=0, pilot=8, sample=0, reach=1, horizon=1.3, exact=False),
            queries=1000,
            distorted=(10, 25),
            checked_rows=10,
            draws=8,
        ),
        Preset(
            "standard",
            rivals=9,
            survey=10,
            polish=((20, 0.025), (30, 0.06)),
            main=Plan(10, (30, 1), ((20, 0), (40, 0.15), (70, 0.05)), 4, pilot=16, sample=6, reach=2, plain=0.1),
            flank=Plan(
                10, (15, 1), ((15, 0), (30, 0.1)), repeats=1, pilot=12, sample=0, reach=1, horizon=1.6, exact=False
            ),
            queries=3000,
            distorted=(10, 30, 50, 50),
            checked_rows=24,
            draws=16,
        ),
        Preset(
            "thorough",
            rivals=19,
            survey=20,
            polish=((40, 0.01), (60, 0.02), (100, 0.025)),
            main=Plan(
                40,
                (60, 1),
                ((40, 0), (50, 0.5), (100, 0.15), (300, 0.04)),
                6,
                pilot=32,
                sample=12,
                reach=4,
                plain=0.25,
                allowance=1500,
            ),
            flank=Plan(20, (30, 1), ((30, 0), (60, 0.15)), repeats=2, pilot=24, sample=4, reach=2),
            queries=15_000,
            distorted=(20, 50, 100, 100, 200, 200, 200, 200),
            checked_rows=64,
            draws=32,
            may_economise=False,
        ),
    )
}
