"""Progress on standard error: a bar in a terminal, and plain lines in a pipe or a log."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from unmask.cli.output import say
from unmask.text import printable

FIRST_LINE, LONGEST_SILENCE = 5.0, 30.0  # seconds; the pauses between lines double from the first to the second


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{max(1, round(seconds))} s"
    return f"{round(seconds / 60)} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


@dataclass
class Status:
    """The latest news from a run."""

    unit: str
    done: int = 0
    total: int | None = None
    activity: str = "loading and testing the model"

    def doing(self) -> str:
        phase = getattr(self.activity, "phase", "")
        return printable(phase or self.activity)

    def left(self) -> str:
        seconds = getattr(self.activity, "seconds_left", None)
        return "" if seconds is None else f"about {duration(seconds)} left"

    def line(self, seconds: float) -> str:
        count = "" if self.total is None else f"{self.done} of {self.total} {self.unit}: "
        return count + ", ".join(filter(None, [self.doing(), f"{duration(seconds)} so far", self.left()]))


@contextmanager
def progress_bar(unit: str) -> Iterator[Callable[[int, int, str], None]]:
    errors, status = Console(stderr=True), Status(unit)
    with _bar(errors, status) if errors.is_terminal else _lines(status) as show:

        def progress(done: int, total: int, activity: str) -> None:
            status.done, status.total, status.activity = done, total, activity
            show()

        yield progress


@contextmanager
def _bar(console: Console, status: Status) -> Iterator[Callable[[], None]]:
    text, left = TextColumn("{task.description:18}", markup=False), TextColumn("{task.fields[left]}")
    columns = SpinnerColumn(), text, BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), left
    with Progress(*columns, console=console, transient=True) as bar:
        task = bar.add_task(status.doing(), total=None, left="")
        yield lambda: bar.update(
            task, completed=status.done, total=status.total, description=status.doing(), left=status.left()
        )


@contextmanager
def _lines(status: Status) -> Iterator[Callable[[], None]]:
    """Prints as rows finish, and from a thread in between, since one call of the model can take long."""
    began, ended, reported = time.monotonic(), threading.Event(), 0

    def print_line() -> None:
        say(status.line(time.monotonic() - began), stderr=True)

    def now_and_then() -> None:
        pause = FIRST_LINE
        while not ended.wait(pause):
            print_line()
            pause = min(2 * pause, LONGEST_SILENCE)

    def as_rows_finish() -> None:
        nonlocal reported
        if status.total and 0 < status.done < status.total and abs(status.done - reported) >= status.total / 50:
            reported = status.done
            print_line()

    (thread := threading.Thread(target=now_and_then, daemon=True)).start()
    try:
        yield as_rows_finish
    finally:
        ended.set()
        thread.join()
