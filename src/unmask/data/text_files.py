"""The encoding of a text file, and the delimiter of a CSV file."""

import csv
import io
import math
from collections import Counter
from collections.abc import Sequence

from charset_normalizer import from_bytes


def encoding_of(raw: bytes) -> str:
    """The codec for these bytes: UTF-8, UTF-16 with a byte-order mark, or else Windows-1252."""
    # Windows-1252 is no candidate: by plausibility it would win over short UTF-8 files, and lose on its unused bytes.
    match = from_bytes(raw, cp_isolation=["utf_8", "utf_16"], threshold=math.inf, preemptive_behaviour=False).best()
    return {"utf_8": "utf-8-sig", "utf_16": "utf-16"}[match.encoding] if match else "cp1252"


def decoded(raw: bytes) -> str:
    """A file's bytes as text, with Unix line ends."""
    return io.TextIOWrapper(io.BytesIO(raw), encoding_of(raw), "replace").read()


def delimiter_of(lines: Sequence[str], *, skip_spaces: bool = False) -> str:
    """The delimiter that gives the largest share of rows the same width. `csv.Sniffer` fails on titles and notes."""

    def share(delimiter: str) -> float:
        rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=skip_spaces and delimiter != "\t")
        widths = Counter(len(row) for row in rows if row)
        return max((count / widths.total() for width, count in widths.items() if width > 1), default=0)

    shares = {delimiter: share(delimiter) for delimiter in "\t;|,"}  # decimal commas look regular too, so "," is last
    return max(shares, key=shares.__getitem__) if any(shares.values()) else ","
