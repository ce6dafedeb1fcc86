"""Read users' text files: their bytes, their encoding, and a CSV file's delimiter."""

import csv
import gzip
import io
import math
import re
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from charset_normalizer import from_bytes

from unmask.errors import InputError, first_line

# A file may be cut inside its last character, so that character is evidence of the encoding only if nothing else is.
_EVIDENCE = re.compile(rb"\xff\xfe|\xfe\xff|.*[\x80-\xff](?=[^\x80-\xbf])|.*", re.DOTALL)


@contextmanager
def opened(path: Path, *, unzip: bool) -> Iterator[io.BufferedIOBase]:
    """A file to read bytes from, whose faults become refusals. `unzip` allows gzip."""
    try:
        with path.open("rb") as file:
            yield gzip.GzipFile(fileobj=file) if unzip and file.peek(2)[:2] == b"\x1f\x8b" else file
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(f"{path} is a damaged gzip file ({first_line(error)}): save it again") from error
    except OSError as error:
        raise InputError(f"cannot read {path} ({error.strerror}): check the path") from error


def read_bytes(path: Path, limit: int, advice: str, *, unzip: bool = False) -> bytes:
    """A file of at most `limit` bytes. `advice` ends the refusal of a larger one."""
    with opened(path, unzip=unzip) as file:
        raw = io.BytesIO()  # in blocks, since a single read sets the whole limit aside
        while raw.tell() <= limit and raw.write(file.read(1 << 20)):
            pass
    if raw.tell() > limit:
        raise InputError(f"{path} is larger than {limit:,} bytes: {advice}")
    return raw.getvalue()


def as_text(file: Any, newline: str | None = None) -> io.TextIOWrapper:
    """A binary file as text, from UTF-8, UTF-16 with a byte-order mark, or else Windows-1252."""
    file.seek(0)
    blocks = (block for block in iter(lambda: file.read(4096), b"") if not block.isascii())  # ASCII need not be held
    evidence = _EVIDENCE.findall(b"".join(blocks))[0]
    # Windows-1252 is no candidate: by plausibility it would win over short UTF-8 files, and lose on its unused bytes.
    match = from_bytes(
        evidence, cp_isolation=["utf_8", "utf_16"], threshold=math.inf, preemptive_behaviour=False
    ).best()
    encoding = {"utf_8": "utf-8-sig", "utf_16": "utf-16"}[match.encoding] if match else "cp1252"
    file.seek(0)
    return io.TextIOWrapper(file, encoding, "replace", newline)


def delimiter_of(lines: Sequence[str], *, skip_spaces: bool = False) -> str:
    """The delimiter that gives the largest share of rows the same width. `csv.Sniffer` fails on titles and notes."""

    def share(delimiter: str) -> float:
        rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=skip_spaces and delimiter != "\t")
        widths = Counter(len(row) for row in rows if row)
        return max((count / widths.total() for width, count in widths.items() if width > 1), default=0)

    shares = {delimiter: share(delimiter) for delimiter in "\t;|,"}  # decimal commas look regular too, so "," is last
    return max(shares, key=shares.__getitem__) if any(shares.values()) else ","
