"""Lines, warnings and tracebacks on the terminal. Any of them may quote a user's files or model."""

import sys
import traceback
import warnings
from typing import Any

from unmask.text import printable, printable_lines

_format_warning = warnings.formatwarning


def say(line: str, *, stderr: bool = False) -> None:
    print(printable(line), file=sys.stderr if stderr else sys.stdout, flush=True)


def format_warning(*details: Any, **options: Any) -> str:
    return printable_lines(_format_warning(*details, **options))


def print_traceback(*exception: Any) -> None:
    sys.stderr.write(printable_lines("".join(traceback.format_exception(*exception))))
