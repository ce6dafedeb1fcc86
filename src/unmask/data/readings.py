"""The ways in which a cell of a text file may have reached a model in training, since the file keeps no types."""

import math
from collections.abc import Iterable
from typing import Any

from unmask.data.cells import MISSING, PANDAS_MISSING, is_number, numbers, unescaped
from unmask.data.table import Column
from unmask.errors import InputError

StandIns = dict[str, Any]  # what the model is given for a cell, by the cell's text

MOST_WHOLE_DIGITS = 20  # of a 64-bit number


def as_numbers(words: Iterable[str]) -> StandIns:
    """The numbers or truth values that pandas makes of a column, such as 7 of 007. Empty if it keeps the text."""
    stand_ins = {word: _meaning(word) for word in words}
    return {} if any(isinstance(value, str) for value in stand_ins.values()) else stand_ins


def as_listed(column: Column, categories: list[Any]) -> StandIns:
    """The cells as a model that lists these categories for the column had them."""
    if column.kind != "text":
        return _numbers_as_listed(column, categories)
    by_meaning, exact, stand_ins = _by_meaning(categories), set(categories), StandIns()
    has_words = any(isinstance(category, str) for category in categories)
    if "" in exact and all(isinstance(category, str) for category in categories):  # as by keep_default_na=False
        stand_ins[""] = ""
    for word in (word for word in map(str, column.words) if word not in exact):
        meaning = _meaning(word)
        if word in PANDAS_MISSING or (not has_words and word.strip().lower() in MISSING):
            stand_ins[word] = math.nan
        elif meaning in by_meaning:
            stand_ins[word] = _only(by_meaning[meaning], column)
        elif not has_words and not isinstance(meaning, str):
            stand_ins[word] = meaning
    return stand_ins


def _numbers_as_listed(column: Column, categories: list[Any]) -> StandIns:
    """For a column that looks like numbers, but that the model knows as words, or as truth values with gaps."""
    if not any(isinstance(category, str | bool) for category in categories):
        return {}
    by_text = dict[str, list[Any]]()
    for category in (category for category in categories if isinstance(category, str | bool)):
        if str(category).strip().lower() in MISSING:
            by_text.setdefault("", []).append(category)
        elif values := numbers([str(_meaning(str(category)))], column.name, decimal_comma=False):
            by_text.setdefault(column.text(float(values[0])), []).append(category)
    if not by_text.keys() - {""}:
        raise InputError(
            f"column {column.name!r} looks like numbers, but the model knows it as words such as {categories[0]!r}: "
            "spell its values as in training, and list it under text in the threat file"
        )
    if "" in by_text and any(category != category for category in categories):  # empty cells are another category
        by_text[""].append(math.nan)
    return {text: _only(found, column) for text, found in by_text.items()}


def _by_meaning(categories: list[Any]) -> dict[Any, list[Any]]:
    groups = dict[Any, list[Any]]()
    for category in categories:
        groups.setdefault(_meaning(str(category)), []).append(category)
    return groups


def _only(categories: list[Any], column: Column) -> Any:
    if len(distinct := [*dict.fromkeys(categories)]) > 1:
        raise InputError(
            f"a cell of column {column.name!r} could be any of the model's categories {distinct[:5]}: "
            "list the column under text in the threat file, and spell its values as in training"
        )
    return distinct[0]


def _meaning(word: str) -> Any:
    """A word as a truth value or a number if it is one, and else without the spaces around it."""
    text = unescaped(word).strip()
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    if not is_number(text):
        return text
    if text.lstrip("+-").isdecimal():
        return int(text) if len(text) <= MOST_WHOLE_DIGITS else text
    return float(text)
