"""Turn a library's failure on a user's file or model into an `InputError`."""

from collections.abc import Iterator
from contextlib import contextmanager

from unmask.errors import InputError, first_line


@contextmanager
def refuse_on_error(problem: str, advice: str, *kinds: type[BaseException]) -> Iterator[None]:
    """Raise "problem (cause): advice" for an error of these kinds. By default any, since each library has its own."""
    caught = kinds or (Exception,)
    try:
        yield
    except InputError:
        raise
    except caught as error:
        raise InputError(f"{problem} ({first_line(error)}): {advice}") from error
