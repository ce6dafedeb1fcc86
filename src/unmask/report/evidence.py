"""The files beside report.json: examples, bounds and a line for each row."""

import csv
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import fields
from functools import cached_property
from pathlib import Path
from typing import Any, TextIO

import numpy as np
from pydantic import TypeAdapter

from unmask.core.rows import Row
from unmask.core.totals import Spool
from unmask.data import npz
from unmask.data.cells import escaped, unescaped
from unmask.data.images import Bounds, decoded
from unmask.data.npz import Archive, Array, Stream
from unmask.data.uploads import FileType
from unmask.errors import InputError, first_line

NAMES, LABEL_NAMES = ("x_adv", "hidden"), ("code", "label")  # of the arrays in a file of examples


class Examples:
    """Examples in rising order of `row`. They stay on disk until `x_adv` or `pieces` is read."""

    def __init__(self, row: Array, shape: tuple[int, ...], dtype: np.dtype[Any], read: Callable[[], Iterator[Array]]):
        self.row, self._shape, self._dtype, self._read = row, shape, dtype, read
        self._hidden: Examples | None = None

    def __len__(self) -> int:
        return len(self.row)

    def __getitem__(self, name: str) -> Array:
        """Look up an array of examples.npz by its name."""
        if name not in ("row", "x_adv", "hidden") or (array := getattr(self, name)) is None:
            raise KeyError(f"{name!r}: examples have 'row' and 'x_adv', and under a distortion 'hidden'")
        return np.asarray(array)

    def __iter__(self) -> Iterator[tuple[int, Array]]:
        """Yield each row's number with its example."""
        for rows, examples in self.pieces():
            yield from zip(rows.tolist(), examples, strict=True)

    def __repr__(self) -> str:
        return f"<{len(self)} examples of shape {self._shape}>"

    @cached_property
    def x_adv(self) -> Array:
        return np.concatenate([np.empty((0, *self._shape), self._dtype), *self._read()])

    @property
    def hidden(self) -> Array | None:
        """Under a distortion, what each example was rendered from: its size, drawn parameters and variable."""
        return None if self._hidden is None else self._hidden.x_adv

    def pieces(self) -> Iterator[tuple[Array, Array]]:
        """Yield `row` and `x_adv` a few megabytes at a time."""
        start = 0
        for piece in self._read():
            yield self.row[start : start + len(piece)], piece.copy()
            start += len(piece)


def spooled(spool: Spool) -> Examples:
    examples = Examples(spool.rows, spool.shape, spool.dtype, spool.pieces)
    examples._hidden = None if spool.hidden is None else spooled(spool.hidden)
    return examples


def read_examples(path: Path, names: tuple[str, str] = NAMES) -> Examples:
    archive = Archive(path)
    row = archive.read("row")

    def stream(name: str) -> Examples:
        shape, _, dtype = archive.header(name)
        if row.ndim != 1 or row.dtype.kind not in "iu" or shape[:1] != row.shape or dtype.kind not in "iuf":
            raise InputError(f"{path} must hold whole numbers in 'row', and one example in {name!r} for each")
        return Examples(row, shape[1:], dtype, lambda: archive.pieces(name))

    examples = stream(names[0])
    examples._hidden = stream(names[1]) if names[1] in archive.names else None
    return examples


def read_images(folder: Path, rows: list[int], shape: tuple[int, ...], bounds: Bounds) -> Examples:
    """The examples of these rows, each in a PNG file that is named for it."""

    def pieces() -> Iterator[Array]:
        for path in (folder / f"{row}.png" for row in rows):
            if not path.is_file() or (example := decoded(path.read_bytes(), shape, bounds)) is None:
                raise InputError(f"{path} is missing, or not as the audit wrote it: restore the file")
            yield example[None]

    return Examples(np.array(rows, np.int64), shape, np.dtype(np.float64), pieces)


def write_images(folder: Path, examples: Examples, bounds: Bounds, kind: FileType) -> None:
    folder.mkdir()
    for row, example in examples:
        (folder / f"{row}{kind.suffix}").write_bytes(kind.written(example, bounds))


def write_examples(path: Path, examples: Examples, names: tuple[str, str] = NAMES) -> None:
    streams = {"row": Stream.of(examples.row)}
    for name, part in zip(names, (examples, examples._hidden), strict=True):
        if part is not None:
            streams[name] = Stream((len(part), *part._shape), part._dtype, part._read())
    npz.write(path, streams)


def read_bounds(path: Path) -> tuple[Array, Array]:
    archive = Archive(path)
    return archive.read("lower"), archive.read("upper")


def write_csv(path: Path, lines: Iterable[Iterable[Any]], ending: str) -> None:
    """Write cells so that no spreadsheet runs them as formulas."""
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file, lineterminator=ending)
        writer.writerows([escaped(cell) if isinstance(cell, str) else cell for cell in line] for line in lines)


@contextmanager
def reading_csv(path: Path) -> Iterator[TextIO]:
    """Open a CSV file of an audit. An error in reading or parsing it is reported as damage."""
    try:
        with path.open(newline="", encoding="utf-8-sig") as file:
            yield file
    except (OSError, KeyError, ValueError, OverflowError, csv.Error) as error:
        raise InputError(f"{path} is not as the audit wrote it ({first_line(error)}): restore the file") from error


def write_rows(path: Path, rows: list[Row]) -> None:
    write_csv(path, [[field.name for field in fields(Row)], *(row.cells for row in rows)], "\n")


def read_rows(path: Path) -> list[Row]:
    with reading_csv(path) as file:
        lines: list[dict[str, Any]] = list(csv.DictReader(file))
        for line in lines:
            line |= {name: line[name] or None for name in ("size", "target_hit")}
            line["doubtful"] = line.get("doubtful") or None
            line |= {name: unescaped(line[name] or "") for name in ("label", "answer", "target")}
        return TypeAdapter(list[Row]).validate_python(lines)
