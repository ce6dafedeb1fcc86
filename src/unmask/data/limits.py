"""Limits on values from callers and settings files, and on the cells of a table of results."""

import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Rational

import numpy as np

from unmask.data.cells import Line
from unmask.errors import InputError

DEEPEST = 100  # levels of tables and lists
MOST_CELLS = 200_000
LONGEST_CELL = 131_072  # characters, as in Python's csv
MOST_DIGITS = 100

_MANY_DIGITS = re.compile(rf"(?<!\d)\d{{{MOST_DIGITS + 1}}}")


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


@dataclass
class CellCount:
    """Checks the lines of one file of results as they are read, so that a refusal does not wait for its end."""

    source: str
    cells: int = 0

    def checked(self, number: int, cells: list[str]) -> Line:
        self.cells += len(cells)
        if self.cells > MOST_CELLS:
            raise InputError(f"{self.source} has more than {MOST_CELLS:,} cells: give only the table of results")
        place = f"line {number} of {self.source}"
        for cell in set(cells):
            check_cell(place, cell)
            check_digits(place, cell)
        return number, cells
