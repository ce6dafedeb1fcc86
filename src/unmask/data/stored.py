"""Rows that stay on disk until a shard asks for them."""

import copy
import io
import math
import tempfile
import weakref
from collections.abc import Iterable
from typing import IO, Any

import numpy as np

from unmask.data.npz import Archive, Array
from unmask.errors import InputError

IN_MEMORY = 1 << 22  # bytes; smaller sets are simply read


class StoredRows:
    """An array whose rows are read from a file on demand. Mapped pages would count as the process's memory."""

    def __init__(self, file: IO[bytes], offset: int, positions: Array, shape: tuple[int, ...], dtype: np.dtype[Any]):
        self._file, self._offset, self._positions = file, offset, positions
        self.shape, self.dtype = (len(positions), *shape), dtype
        weakref.finalize(self, file.close)

    @classmethod
    def of(cls, pieces: Iterable[Array]) -> "StoredRows":
        """Store blocks of rows in a nameless temporary file. There must be at least one, and all must be alike."""
        file, count = tempfile.TemporaryFile(), 0  # noqa: SIM115
        for piece in pieces:
            file.write(np.ascontiguousarray(piece, piece.dtype.newbyteorder("=")).tobytes())
            count += len(piece)
        return cls(file, 0, np.arange(count), piece.shape[1:], piece.dtype.newbyteorder("="))

    def only(self, rows: Array) -> "StoredRows":
        """A view of these rows."""
        view = copy.copy(self)
        vars(view).update(_positions=self._positions[rows], shape=(len(rows), *self.shape[1:]), _owner=self)
        return view

    def __len__(self) -> int:
        return len(self._positions)

    def __array__(self, dtype: Any = None, copy: Any = None) -> Array:
        return np.asarray(self[:], dtype)

    def __getitem__(self, rows: slice | Array) -> Array:
        positions, size = self._positions[rows], math.prod(self.shape[1:]) * self.dtype.itemsize
        contents = io.BytesIO()
        for run in np.split(positions, np.flatnonzero(np.diff(positions) != 1) + 1) if len(positions) else ():
            self._file.seek(self._offset + int(run[0]) * size)
            if contents.write(self._file.read(len(run) * size)) != len(run) * size:
                raise InputError("the data file has become shorter while it was being read: run the audit again")
        return np.frombuffer(contents.getbuffer(), self.dtype).reshape(len(positions), *self.shape[1:])


class Window:
    """A stand-in with the shape of all rows, which holds the values of one slice of them."""

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        self.shape, self.dtype, self.rows, self.values = shape, dtype, slice(0, 0), np.empty(0)

    def show(self, rows: slice, values: Array) -> None:
        self.rows, self.values = rows, values

    def __getitem__(self, rows: slice | Array) -> Array:
        assert isinstance(rows, slice) and rows == self.rows
        return self.values


def rows_of(archive: Archive, name: str, rows: Array) -> Array | StoredRows:
    """The given rows of an array in an .npz file: in memory if they are small, and otherwise on disk."""
    shape, _, dtype = archive.header(name)
    if len(rows) * math.prod(shape[1:]) * dtype.itemsize <= IN_MEMORY:
        return archive.read(name, rows)
    if (offset := archive.offset(name)) is not None:
        return StoredRows(archive.path.open("rb"), offset, rows, shape[1:], dtype)
    return StoredRows.of(archive.chosen(name, rows))
