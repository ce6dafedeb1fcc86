"""Space out the requests to one server."""

import time


class Pace:
    """The time at which the next request may go. On a cluster, one of these serves all workers."""

    def __init__(self, rate: float | None) -> None:
        self.rate = rate  # requests a second
        self.interval = 1 / rate if rate else 0.0  # seconds
        self._next_time = 0.0

    def wait_for_turn(self) -> None:
        time.sleep(max(0, self._next_time - time.monotonic()))
        self._next_time = time.monotonic() + self.interval

    def hold(self, seconds: float) -> None:
        """Let no request go for this long."""
        self._next_time = max(self._next_time, time.monotonic() + seconds)
