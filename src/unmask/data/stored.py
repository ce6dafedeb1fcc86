"""Rows that stay on disk until a shard asks for them."""

import io
import math
import tempfile
import weakref
from collections.abc import Iterable
from pathlib import Path
from typing import IO, Any

import numpy as np

from unmask.data.npz import Archive, Array
from unmask.errors import InputError

IN_MEMORY = 1 << 22  # bytes; smaller sets are simply read


class StoredRows:
    """It reads the file instead of mapping it, since mapped pages would count as the process's memory."""

    def __init__(self, file: IO[bytes], offset: int, places: Array, shape: tuple[int, ...], dtype: np.dtype[Any]):
        self._file, self._offset, self._places = file, offset, places
        self.shape, self.dtype = (len(places), *shape), dtype
        weakref.finalize(self, file.close)

    @classmethod
    def of(cls, pieces: Iterable[Array], shape: tuple[int, ...], dtype: np.dtype[Any]) -> "StoredRows":
        """In a nameless temporary file."""
        file, count = tempfile.TemporaryFile(), 0  # noqa: SIM115
        for piece in pieces:
            file.write(np.ascontiguousarray(piece, dtype).tobytes())
            count += len(piece)
        return cls(file, 0, np.arange(count), shape, dtype)

    def only(self, rows: Array) -> "StoredRows":
        """From now on."""
        self._places = self._places[rows]
        self.shape = (len(rows), *self.shape[1:])
        return self

    def __len__(self) -> int:
        return len(self._places)

    def __array__(self, dtype: Any = None, copy: Any = None) -> Array:
        return np.asarray(self[:], dtype)

    def __getitem__(self, rows: slice | Array) -> Array:
        places, size = self._places[rows], math.prod(self.shape[1:]) * self.dtype.itemsize
        contents = io.BytesIO()
        for run in np.split(places, np.flatnonzero(np.diff(places) != 1) + 1) if len(places) else ():
            self._file.seek(self._offset + int(run[0]) * size)
            if contents.write(self._file.read(len(run) * size)) != len(run) * size:
                raise InputError("the data file has become shorter while it was being read: run the audit again")
        return np.frombuffer(contents.getbuffer(), self.dtype).reshape(len(places), *self.shape[1:])


class Window:
    """Stands for all rows, and holds one run of them."""

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        self.shape, self.dtype, self.rows, self.values = shape, dtype, slice(0, 0), np.empty(0)

    def __getitem__(self, rows: slice | Array) -> Array:
        assert isinstance(rows, slice) and rows == self.rows
        return self.values


def rows_of(archive: Archive, name: str, rows: Array) -> Array | StoredRows:
    shape, _, dtype = archive.header(name)
    if len(rows) * math.prod(shape[1:]) * dtype.itemsize <= IN_MEMORY:
        return archive.read(name, rows)
    if (offset := archive.offset(name)) is not None:
        return StoredRows(Path(archive.path).open("rb"), offset, rows, shape[1:], dtype)
    return StoredRows.of(archive.chosen(name, rows), shape[1:], dtype.newbyteorder("="))
