"""The time that an audit may take. Without `max_seconds` it never runs out, and no result depends on it."""

import math
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import pairwise

from unmask.errors import OutOfTime

FOR_PROBES = 0.1  # of all the time, after which the tests of the model that can be left out are
FOR_REPORT, MOST_FOR_REPORT = 0.1, 3.0  # a share, and seconds
LONGEST_CALL = 0.25  # of a share, that is kept back for one
REMEMBERED_CALLS = 32


@dataclass
class Clock:
    seconds: float | None = None
    began: float = field(default_factory=time.monotonic)
    deadline: float = math.inf  # of the work that is running
    allowed: float = math.inf  # the length of its share
    cuts: int = 0  # how often some work was stopped
    checks: deque[float] = field(default_factory=lambda: deque(maxlen=REMEMBERED_CALLS))

    @property
    def is_past_probes(self) -> bool:
        return self.seconds is not None and time.monotonic() - self.began > FOR_PROBES * self.seconds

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

    def check(self) -> None:
        """Raises unless there is time for another call that is as long as the longest of late."""
        if self.deadline == math.inf:
            return
        self.checks.append(now := time.monotonic())
        longest = max((later - earlier for earlier, later in pairwise(self.checks)), default=0)
        if now + min(longest, LONGEST_CALL * self.allowed) >= self.deadline:
            self.cuts += 1
            self.deadline = min(self.deadline, now)
            raise OutOfTime
