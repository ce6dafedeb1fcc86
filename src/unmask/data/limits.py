"""Limits on values from callers and settings files, and on the cells of a table of results."""

import re
import sys
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from itertools import islice
from numbers import Rational

import numpy as np

from unmask.data.cells import Grid
from unmask.errors import InputError

DEEPEST = 100  # levels of tables and lists
MOST_CELLS = 200_000
LONGEST_CELL = 131_072  # characters, as in Python's csv
MOST_DIGITS = 100

_MANY_DIGITS = re.compile(rf"(?<!\d)\d{{{MOST_DIGITS + 1}}}")

LazyGrid = tuple[Iterable[tuple[int, Iterable[str]]], str]  # a `Grid` whose lines and cells are still to be read


def check_value(name: str, value: object, depth: int = 0) -> None:
    """Refuse a value that is nested too deeply, or that holds a number which no float can."""
    if depth > DEEPEST:
        raise InputError(f"{name} is nested deeper than {DEEPEST} levels: simplify it")
    if isinstance(value, np.ndarray) and value.dtype == object:
        value = value.tolist()
    if isinstance(value, Mapping | list | tuple):
        for entry in value.values() if isinstance(value, Mapping) else value:
            check_value(name, entry, depth + 1)
    elif isinstance(value, Rational) and abs(int(value.numerator) // int(value.denominator)) > sys.float_info.max:
        raise InputError(f"{name} holds a number too large for a float: give one below {sys.float_info.max:.2g}")


def check_cell(place: str, text: str) -> None:
    if len(text) > LONGEST_CELL:
        raise InputError(f"{place} has a cell of more than {LONGEST_CELL:,} characters: shorten it")


def check_digits(place: str, text: str) -> None:
    if _MANY_DIGITS.search(text):
        raise InputError(f"{place} has a number of more than {MOST_DIGITS} digits: shorten it")


def checked_grids(tables: Iterable[LazyGrid], source: str) -> list[Grid]:
    """Read the tables of one file of results, checking each line, so that a refusal does not wait for the end."""
    grids, count = [], 0
    for lines, title in tables:
        grids.append(Grid([], title))
        for number, unread in lines:
            cells, place = [*islice(unread, MOST_CELLS + 1)], f"line {number} of {source}"
            if (count := count + len(cells)) > MOST_CELLS:
                raise InputError(f"{source} has more than {MOST_CELLS:,} cells: give only the table of results")
            for cell in set(cells):
                check_cell(place, cell)
                check_digits(place, cell)
            grids[-1].lines.append((number, cells))
    return grids


def parsed_grids(tables: Iterable[LazyGrid], source: str, parse: Callable[[str], str]) -> list[Grid]:
    """The tables with each cell parsed. That is slow, so it waits until the whole file is within the limits."""
    grids, parse = checked_grids(tables, source), cache(parse)
    tables = (([(number, map(parse, cells)) for number, cells in lines], title) for lines, title in grids)
    return checked_grids(tables, source)  # without their markup, digits may run together
