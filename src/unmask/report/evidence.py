"""The files beside report.json: examples, bounds and a line for each row."""

import csv
from collections.abc import Callable, Iterator
from dataclasses import astuple, fields
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import TypeAdapter, ValidationError

from unmask.core.results import Spool
from unmask.core.rows import Row
from unmask.data import npz
from unmask.data.cells import escaped, unescaped
from unmask.data.images import png
from unmask.data.npz import Archive, Array, Stream
from unmask.errors import InputError, first_line

_COLUMNS = [field.name for field in fields(Row)]
_OPTIONAL = ("size", "target_hit")
_NAMES = ("label", "answer", "target")


class Examples:
    """Examples in rising order of `row`. They stay on disk until `x_adv` or `pieces` is read."""

    def __init__(self, row: Array, shape: tuple[int, ...], dtype: np.dtype[Any], read: Callable[[], Iterator[Array]]):
        self.row, self._shape, self._dtype, self._read = row, shape, dtype, read
        self._hidden: Examples | None = None

    def __len__(self) -> int:
        return len(self.row)

    def __getitem__(self, name: str) -> Array:
        """The arrays of examples.npz by name."""
        if name not in ("row", "x_adv", "hidden") or (array := getattr(self, name)) is None:
            raise KeyError(f"{name!r}: examples have 'row' and 'x_adv', and under a distortion 'hidden'")
        return np.asarray(array)

    def __iter__(self) -> Iterator[tuple[int, Array]]:
        """Each row's number with its example."""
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
        """`row` and `x_adv` a few megabytes at a time."""
        start = 0
        for piece in self._read():
            yield self.row[start : start + len(piece)], piece.copy()
            start += len(piece)


def spooled(spool: Spool) -> Examples:
    examples = Examples(spool.rows, spool.shape, spool.dtype, spool.pieces)
    examples._hidden = None if spool.hidden is None else spooled(spool.hidden)
    return examples


def read_examples(path: Path) -> Examples:
    archive = Archive(path)
    row = archive.read("row")

    def stream(name: str) -> Examples:
        shape, _, dtype = archive.header(name)
        if row.ndim != 1 or row.dtype.kind not in "iu" or shape[:1] != row.shape or dtype.kind not in "iuf":
            raise InputError(f"{path} must hold whole numbers in 'row', and one example in {name!r} for each")
        return Examples(row, shape[1:], dtype, lambda: archive.pieces(name))

    examples = stream("x_adv")
    examples._hidden = stream("hidden") if "hidden" in archive.names else None
    return examples


def write_examples(path: Path, examples: Examples) -> None:
    streams = {
        name: Stream((len(part), *part._shape), part._dtype, part._read())
        for name, part in (("x_adv", examples), ("hidden", examples._hidden))
        if part is not None
    }
    npz.write(path, {"row": Stream.of(examples.row), **streams})


def write_uploads(folder: Path, examples: Examples, extent: tuple[float, float]) -> None:
    folder.mkdir()
    for row, example in examples:
        (folder / f"{row}.png").write_bytes(png(example, extent))


def read_bounds(path: Path) -> tuple[Array, Array]:
    archive = Archive(path)
    return archive.read("lower"), archive.read("upper")


def write_bounds(path: Path, bounds: tuple[Array, Array]) -> None:
    npz.write(path, {"lower": Stream.of(bounds[0]), "upper": Stream.of(bounds[1])})


def write_rows(path: Path, rows: list[Row]) -> None:
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(_COLUMNS)
        writer.writerows([escaped(cell) if isinstance(cell, str) else cell for cell in astuple(row)] for row in rows)


def read_rows(path: Path) -> list[Row]:
    try:
        with path.open(newline="", encoding="utf-8-sig") as file:
            lines = [
                line
                | {name: line[name] or None for name in _OPTIONAL}
                | {name: unescaped(line[name] or "") for name in _NAMES}
                for line in csv.DictReader(file)
            ]
        return TypeAdapter(list[Row]).validate_python(lines)
    except (OSError, KeyError, UnicodeError, csv.Error, ValidationError) as error:
        raise InputError(f"{path} is not as the audit wrote it ({first_line(error)}): restore the file") from error
