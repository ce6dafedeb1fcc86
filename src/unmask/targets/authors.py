"""Whose code a line is, and at which line of the user's own an error arose."""

import linecache
import sysconfig
import traceback
from functools import cache
from pathlib import Path

import torch

from unmask.errors import first_line

USER, LIBRARY, TORCH = range(3)  # in order of distance from the user
PACKAGE = Path(__file__).parents[1]
_TORCH = str(Path(torch.__file__).parent / "_")[:-1]
_STANDARD_LIBRARY = (sysconfig.get_path("stdlib"), "<frozen")


@cache
def author(file: str) -> int:
    if file.startswith(_TORCH):
        return TORCH
    return LIBRARY if "site-packages" in file or "dist-packages" in file or file.startswith(_STANDARD_LIBRARY) else USER


def raising_line(error: BaseException) -> tuple[str, int] | None:
    """The innermost line of the user's own that the error passed; failing that, of a library or of torch."""
    passed = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    theirs = [pair for pair in passed if not pair[0].startswith((str(PACKAGE / "_")[:-1], "<frozen"))]
    return min(reversed(theirs), key=lambda pair: author(pair[0]), default=None)


def own_source(error: BaseException) -> str:
    """The text of the user's line that raised, or nothing if it was none of theirs."""
    raised = raising_line(error)
    return linecache.getline(*raised).strip() if raised and author(raised[0]) == USER else ""


def where_raised(error: BaseException, cause: str | None = None) -> str:
    """The error in brackets, after the user's line if it has one. It is worded to follow "fails"."""
    raised, said = raising_line(error), f"({cause or first_line(error)})"
    return f"at {raised[0]}:{raised[1]} {said}" if raised and author(raised[0]) == USER else said
