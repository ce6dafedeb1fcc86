"""What a running audit tells its listener: the rows finished, the phase, the search, and the time left."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Self

from unmask.core.case import Case
from unmask.core.effort import Effort
from unmask.engine.audit import Audit
from unmask.threats.searches import ASCENT

PHASES = {
    "probes": "testing the model",
    "gradients": "diagnosing",
    "attack": "attacking",
    "checks": "checking",
    "curve": "finding the curve",
    "exact": "proving",
    "report": "writing the report",
}
EVERY = 2.0  # seconds, after which a long search is announced again


class Activity(str):
    """The name of the running search, with the `phase` that it belongs to and a guess at the `seconds_left`."""

    phase: str
    seconds_left: float | None

    def __new__(cls, name: str, phase: str = "", seconds_left: float | None = None) -> Self:
        activity = super().__new__(cls, name)
        activity.phase, activity.seconds_left = phase, seconds_left
        return activity


Listener = Callable[[int, int, str], None]  # rows finished, rows in all, what is running


def usual_passes(case: Case[Any], effort: Effort) -> float:
    """A rough figure for one row, by which the time left is guessed until a shard has finished."""
    if ASCENT not in case.threat.searches:
        return effort.table.queries
    gradients = effort.rivals + effort.survey + 3 * effort.budget.opening
    return 2 * case.target.query_cost * (gradients if case.target.access == "gradients" else effort.queries)


def passes_within(cap: int | None, audit: Audit) -> float:
    """The most passes that fit a cap on queries. That of a service says nothing about its wrapper's."""
    if cap is None or audit.case.target.meter is not audit.judged.target.meter:
        return math.inf
    return 2 * cap if audit.case.target.access == "gradients" else cap


@dataclass
class Progress:
    """Guesses the time left from the pace of the passes so far, and from the passes that finished rows took."""

    listener: Listener | None
    rows: int
    usual_passes: float  # for a row, until a shard has finished
    clock: Callable[[], float] = time.monotonic
    most_passes: float = math.inf  # that a cap leaves for the whole audit
    most_today: float = math.inf  # and a daily cap for this run
    finished: int = field(init=False, default=0)

    def __post_init__(self) -> None:
        self.name, self.phase = "", PHASES["probes"]
        self.began = self.told = self.clock()
        self.timed = self.in_shard = self.of_finished = 0  # passes: in this run, in this shard, and of finished rows
        self.in_surrogate = 0

    def announce(self, name: str) -> None:
        self.name, self.phase, self.told = name, PHASES.get(name, self.phase), self.clock()
        if self.listener is not None:
            self.listener(self.finished, self.rows, Activity(name, self.phase, self.seconds_left()))

    def passed(self, passes: int) -> None:
        self.timed += passes
        self.in_shard += passes * (self.phase != PHASES["gradients"])
        if self.clock() - self.told >= EVERY:
            self.announce(self.name)

    def passed_in_surrogate(self, passes: int) -> None:
        """They take time, but are no queries."""
        self.in_surrogate += passes
        self.passed(0)

    def shard_ended(self, rows: int, passes: int, *, elsewhere: bool) -> None:
        self.finished, self.of_finished, self.in_shard = self.finished + rows, self.of_finished + passes, 0
        self.timed += passes * elsewhere

    def seconds_left(self) -> float | None:
        if not self.timed or self.phase in (PHASES["report"], PHASES["exact"]):  # those take no passes
            return None
        each = self.of_finished / self.finished if self.finished else self.usual_passes
        passes = max((self.rows - self.finished) * each - self.in_shard, 0.1 * self.in_shard)
        allowed = min(self.most_passes - self.of_finished - self.in_shard, self.most_today - self.timed)
        return max(0, min(passes, allowed)) * (self.clock() - self.began) / (self.timed + self.in_surrogate)
