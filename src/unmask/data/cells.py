"""What the text of a cell means, and how a value is written so that it means the same again."""

import math
import re
import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np

from unmask.errors import InputError

MISSING = {"", "na", "n/a", "#n/a", "nan", "null", "none", "?", "<na>"}  # among numbers; among text, only ""
EXACT = 2**53  # whole numbers from here on do not survive as floats

_PLAIN = re.compile(r"[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|inf(inity)?)", re.ASCII)
_COMMA = re.compile(r"[+-]?((\d+|[1-9]\d{0,2}([. ]\d{3})+)(,\d+)?(e[+-]?\d+)?|inf(inity)?)", re.ASCII)
_GROUPED = re.compile(r"[+-]?((\d+|[1-9]\d{0,2}([, ]\d{3})+)(\.\d+)?(e[+-]?\d+)?|inf(inity)?)", re.ASCII)
_ADDRESS = re.compile(r"\d{1,3}(\.(1\d\d|2[0-5]\d)){3}")  # 192.168.100.147 is no number with thousands separators
_TIDY = str.maketrans({"−": "-", "∞": "inf"})


def numbers(cells: Sequence[str], column: str, *, decimal_comma: bool | None) -> list[Any] | None:
    """The cells as numbers or truth values, or None if they are text. `decimal_comma` is what the file suggests."""
    tidy = [*map(_tidied, cells)]
    present = [cell for cell in tidy if cell not in MISSING]
    if present and set(present) <= {"true", "false"}:
        return [math.nan if cell in MISSING else cell == "true" for cell in tidy]
    if (not present and any(tidy)) or any(re.fullmatch(r"0\d+", cell) for cell in present):  # a code, such as 007
        return None
    if present and all(map(_ADDRESS.fullmatch, present)):
        return None
    readings, ways = [], [(_PLAIN, ""), (_GROUPED, ", ")]
    if decimal_comma or any("," in cell for cell in present):
        ways.append((_COMMA, ". "))
    for pattern, marks in ways:
        if all(pattern.fullmatch(cell) for cell in present):
            table = {**dict.fromkeys(map(ord, marks)), **({ord(","): "."} if pattern is _COMMA else {})}
            readings.append([math.nan if cell in MISSING else _number(cell.translate(table)) for cell in tidy])
            if pattern is _PLAIN and not decimal_comma:
                break
    if len(readings) > 1 and not np.array_equal(readings[0], readings[-1], equal_nan=True):
        if decimal_comma is None:
            example = next(cell for cell in present if "," in cell)
            raise InputError(
                f"column {column!r} has numbers like {example!r}, whose comma may mark decimals or thousands: "
                "save the table without thousands separators, with decimal points or with semicolons"
            )
        readings = readings[-1:] if decimal_comma else readings
    if not readings or any(isinstance(value, int) and abs(value) >= EXACT for value in readings[0]):
        return None
    return readings[0]


def is_number(cell: object) -> bool:
    return bool(_PLAIN.fullmatch(str(cell).strip().lower()))


def decimal_mark(cells: Sequence[str]) -> str:
    """The one that a column of numbers must have, or "?" if its commas could be either. Text says nothing."""
    present = [cell for cell in map(_tidied, cells) if cell not in MISSING]
    comma = all(map(_COMMA.fullmatch, present))
    point = all(_PLAIN.fullmatch(cell) or _GROUPED.fullmatch(cell) for cell in present)
    if comma and any("," in cell for cell in present):
        return "?" if point else ","
    return "." if point and not comma else ""


def _tidied(cell: str) -> str:
    return unicodedata.normalize("NFKC", cell).translate(_TIDY).strip().lower()


def _number(text: str) -> int | float:
    return int(text) if len(text) < 400 and text.lstrip("+-").isdecimal() else float(text)


def escaped(text: str) -> str:
    """A spreadsheet would run some text as a formula, unless it follows an apostrophe. A lone dash is safe."""
    return f"'{text}" if _could_run(text.lstrip("'")) else text


def unescaped(text: str) -> str:
    return text[1:] if text.startswith("'") and _could_run(text.lstrip("'")) else text


def _could_run(text: str) -> bool:
    text = text.strip()
    return text[:1] in tuple("=+-@") and bool(text.strip("=+-@")) and not is_number(text)


def composed(name: object) -> str:
    """macOS keeps an accent in a file's name apart from its letter, where a person types the two as one."""
    return unicodedata.normalize("NFC", str(name))


def folded(name: object) -> str:
    """A header without what people vary in it: case, spaces and underscores."""
    return re.sub(r"[\s_]+", "_", composed(name).strip().casefold())
