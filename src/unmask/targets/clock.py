"""The time that an audit may take. Without `max_seconds` it never runs out, and no result depends on it."""

import math
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from itertools import pairwise

from unmask.errors import OutOfTime

FOR_PROBES = 0.1  # of all the time, after which the tests of the model that can be left out are
FOR_REPORT, MOST_FOR_REPORT = 0.1, 6.0  # a share, and seconds
FOR_JUDGE = 0.05  # of a share, in which only the judge may ask, about what the searches have found
LONGEST_CALL = 0.25  # of a share, that is kept back for one
REMEMBERED_CALLS = 32


@dataclass
class Clock:
    seconds: float | None = None
    began: float = 0.0
    deadline: float = math.inf  # of the work that is running
    allowed: float = math.inf  # the length of its share
    cuts: int = 0  # how often some work was stopped
    is_judging: bool = False
    is_hurried: bool = False  # the model is too slow for a full diagnosis in the time
    checks: deque[float] = field(default_factory=lambda: deque(maxlen=REMEMBERED_CALLS))

    @property
    def is_past_probes(self) -> bool:
        return self.is_hurried or (self.seconds is not None and self.elapsed > FOR_PROBES * self.seconds)

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self.began

    @contextmanager
    def share(self, share: float) -> Iterator[None]:
        """Gives some work this share of the time that is left."""
        before, now = (self.deadline, self.allowed), time.monotonic()
        if self.seconds is not None:
            end = self.began + self.seconds - min(FOR_REPORT * self.seconds, MOST_FOR_REPORT)
            self.allowed = share * max(0, min(end, self.deadline) - now)
            self.deadline = now + self.allowed
        try:
            yield
        finally:
            self.deadline, self.allowed = before

    @contextmanager
    def judging(self) -> Iterator[None]:
        before, self.is_judging = self.is_judging, True
        try:
            yield
        finally:
            self.is_judging = before

    def check(self) -> None:
        """Raises unless there is time for another call that is as long as the longest of late."""
        if self.deadline == math.inf:
            return
        self.checks.append(now := time.monotonic())
        longest = max((later - earlier for earlier, later in pairwise(self.checks)), default=0)
        needed = 0 if self.is_judging else min(longest, LONGEST_CALL * self.allowed) + FOR_JUDGE * self.allowed
        if now + needed >= self.deadline:
            self.cuts += 1
            raise OutOfTime


_RUNNING = ContextVar[Clock | None]("clock", default=None)


def running_clock() -> Clock:
    """That of the audit in this thread, which all of its models and provers share."""
    return _RUNNING.get() or Clock()


@contextmanager
def timed(seconds: float | None) -> Iterator[None]:
    token = _RUNNING.set(Clock(seconds, time.monotonic()))
    try:
        yield
    finally:
        _RUNNING.reset(token)
