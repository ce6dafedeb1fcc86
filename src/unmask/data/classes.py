"""Check `classes`, the list that names a model's output columns."""

from collections.abc import Collection, Sequence
from typing import Any

from unmask.data.limits import check_value
from unmask.errors import InputError
from unmask.text import quoted

LONGEST_NAME = 4000  # characters; Python reads no whole number of many more digits


def check_classes(classes: Any) -> None:
    """Refuse anything but a list, a vector or a column of names and whole numbers."""
    check_value("classes", entries := _plain(classes))
    listed = [*map(_plain, entries)] if isinstance(entries, Sequence) and not isinstance(entries, str | bytes) else []
    if all(isinstance(entry, list | tuple) and len(entry) == 1 for entry in listed):
        listed = [entry[0] for entry in listed]
    if not all(map(_is_label, listed)) or not any(str(name).strip() for name in listed):
        raise InputError(
            f"classes is {quoted(classes)}: list a name or a whole number for each output column, or leave it out"
        )
    if any(len(str(name)) > LONGEST_NAME for name in listed):
        raise InputError(f"classes has a name of more than {LONGEST_NAME:,} characters: shorten it")


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def _is_label(name: object) -> bool:
    if isinstance(name, float):
        return name.is_integer() and abs(name) < 2**63
    return isinstance(name, str | bytes) or not (name is None or isinstance(name, Collection))
