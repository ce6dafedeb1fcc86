"""The exceptions that cross layers, and the wording of common refusals."""

from collections.abc import Iterable
from difflib import get_close_matches
from importlib import import_module
from numbers import Integral
from typing import Any

from unmask.text import abridged, printable_lines


class InputError(ValueError):
    """The model, data or options cannot be audited as given. The message names the cause and the mend."""

    def __str__(self) -> str:
        return printable_lines(abridged(super().__str__()))


class DataMismatch(InputError):
    """The data do not fit the rows, bounds, grid or classes that were stated. To `verify` they are other data."""


class ShapeRefused(InputError):
    """The model fails on rows of this shape. It may take them with their axes in another order."""


class ServiceError(RuntimeError):
    """An endpoint gave no usable answer. The rows finished before it did are kept."""

    def __str__(self) -> str:
        return printable_lines(abridged(super().__str__()))


class RequestRefused(ServiceError):
    """It is up, but will not take what it was sent."""


class DayIsOver(ServiceError):
    """The daily cap is spent."""


class OutOfQueries(BaseException):
    """The next call would pass `max_queries`.

    Not an `Exception`, so that code which survives a failing model does not swallow it.
    """


def unknown(what: str, given: object, choices: Iterable[str]) -> InputError:
    known = list(choices)
    close = get_close_matches(str(given).lower(), known, n=1)
    hint = f"did you mean {close[0]!r}?" if close else f"choose one of {', '.join(known)}"
    return InputError(f"unknown {what} {given!r}: {hint}")


def other_version(source: object, found: object, known: int, kind: str = "format") -> InputError:
    return InputError(f"{source} has {kind} version {found!r}; this release reads {known}: upgrade unmask")


def imported(module: str, extra: str | None = None) -> Any:
    """A library that is loaded on use, and may belong to an extra."""
    try:
        return import_module(module)
    except ImportError as error:
        install = f'pip install ".[{extra}]"' if extra else "pip install ."
        raise InputError(f"this needs {module} ({first_line(error)}): run {install} in unmask's folder") from error


def first_line(error: BaseException) -> str:
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0]}" if lines else type(error).__name__


def whole_number(name: str, value: object, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise InputError(f"{name} is {value!r}: give a whole number, {least} or more")
    return int(value)
