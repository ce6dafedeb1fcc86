"""The pieces of work that the allocator hands out, and what comes back."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from unmask.attacks.arms.base import Arm
from unmask.attacks.arms.goal import Wanted
from unmask.engine.forecast import Forecast, Start


@dataclass(eq=False)
class Prospect:
    """One arm at one goal, with its record."""

    arm: Arm
    forecast: Forecast
    tries: Tensor  # for each row
    has_opened: bool = False
    has_piloted: bool = False
    has_failed: bool = False


@dataclass(frozen=True, eq=False)
class Job:
    """One try of an arm at some rows."""

    prospect: Prospect
    rows: Tensor
    tries: int
    length: int
    worth: float = math.inf  # the best gain for a pass among its rows
    is_opening: bool = False
    is_floor: bool = False
    is_last: bool = False  # of the last effort

    @property
    def arm(self) -> Arm:
        return self.prospect.arm

    @property
    def runs_alone(self) -> bool:
        """At its goal. An opening is what the others start from, and two searches cannot share a smaller example."""
        return self.is_opening or self.arm.goal.wanted is Wanted.SIZES

    @property
    def priority(self) -> tuple[bool, float, float]:
        """Floors go first, and of those the earlier tries."""
        return self.is_floor, -self.tries if self.is_floor else 0, self.worth


class Outcome(NamedTuple):
    """What a job did."""

    job: Job
    fallen: Tensor  # the rows that it brought to its goal
    won: Tensor  # those on which its search found an example at all
    passes: int  # on its meter, when it ended
    began: Start
    reached: Tensor  # the state of each of its rows, by this job alone
