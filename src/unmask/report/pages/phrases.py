"""Figures, small tables and numbers as they are shown."""

from collections.abc import Sequence
from typing import NamedTuple

from rich.text import Text

from unmask.record import Counts, Interval
from unmask.text import printable


class Figure(NamedTuple):
    name: str
    value: str
    basis: str  # its denominator and interval


class Table(NamedTuple):
    head: list[str]
    rows: Sequence[Sequence[object]]
    title: str = ""
    note: str = ""


def styled(words: str, style: str = "") -> Text:
    """Text for Rich, which would obey markup in a plain string and pass its escape codes on."""
    return Text(printable(words), style)


def percent(share: float | None) -> str:
    return "undefined" if share is None else f"{share:.1%}"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def duration(seconds: float) -> str:
    if seconds > 7200:
        return f"{seconds / 3600:,.0f} hours"
    return f"{seconds / 60:.0f} minutes" if seconds > 120 else plural(max(1, round(seconds)), "second")


def number(value: float | None) -> str:
    if value is None:
        return "undefined"
    return f"{value:,.0f}" if 9999 < abs(value) < 1e9 else f"{value:.4g}"


def share(name: str, count: int, total: int, of: str, interval: Interval | None) -> Figure:
    return Figure(name, percent(count / total if total else None), f"{count} of {total} {of}{within(interval)}")


def in_doubt(counts: Counts) -> list[Figure]:
    """The figure, where the audit has an estimate and some row stands."""
    if counts.doubtful is None or not counts.robust:
        return []
    return [share("In doubt", counts.doubtful, counts.attacked, "rows that were right; an estimate", None)]


def within(interval: Interval | None) -> str:
    return "" if interval is None else f"; 95% interval {100 * interval[0]:.1f} to {100 * interval[1]:.1f}"
