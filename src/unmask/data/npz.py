"""Read and write `.npz` archives a few rows at a time, never as pickles."""

import math
import struct
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from unmask.data.zips import open_zip
from unmask.errors import InputError, first_line, refuse_on_error

Array = NDArray[Any]

PIECE_BYTES, HEADER_BYTES = 1 << 22, 1 << 20
MOST_AXES = 32  # as in NumPy 1
ALWAYS_UNPACKED, MOST_EXPANSION = 1 << 28, 100
READ_ERRORS = (OSError, ValueError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error, struct.error)


class _ShortReads(NamedTuple):
    """NumPy reads a header of any stated length before it refuses a long one."""

    file: IO[bytes]

    def read(self, size: int) -> bytes:
        if size > HEADER_BYTES:
            raise ValueError(f"it claims {size:,} bytes")
        return self.file.read(size)


class Header(NamedTuple):
    shape: tuple[int, ...]
    fortran_order: bool
    dtype: np.dtype[Any]

    @classmethod
    def read(cls, file: IO[bytes]) -> "Header":
        try:
            read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
            header = cls(*read_header(_ShortReads(file)))  # type: ignore[arg-type]
        except Exception as error:  # NumPy gives it to Python's own parser
            raise ValueError(f"its header is damaged: {first_line(error)[:100]}") from error
        if min(header.shape, default=0) < 0:
            raise ValueError("its shape is negative")
        if len(header.shape) > MOST_AXES:
            raise ValueError(f"it has more than {MOST_AXES} axes")
        return header

    @property
    def size(self) -> int:
        """The array's size in bytes."""
        return math.prod(self.shape) * self.dtype.itemsize


class Stream(NamedTuple):
    """An array to be written, given as consecutive blocks of rows."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    pieces: Iterable[Array]

    @classmethod
    def of(cls, array: Array) -> "Stream":
        return cls(array.shape, array.dtype, [array])


def rows_per_piece(shape: tuple[int, ...], dtype: np.dtype[Any]) -> int:
    return max(1, PIECE_BYTES // max(1, math.prod(shape[1:]) * dtype.itemsize))


def write(path: Path, arrays: dict[str, Stream]) -> None:
    with zipfile.ZipFile(path, "w") as archive:
        for name, (shape, dtype, pieces) in arrays.items():
            # A fixed date keeps equal evidence equal byte for byte.
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
                header = {"descr": npy.dtype_to_descr(dtype), "fortran_order": False, "shape": shape}
                npy.write_array_header_1_0(member, header)
                for piece in pieces:
                    member.write(np.ascontiguousarray(piece, dtype).tobytes())


class Archive:
    """An `.npz` file, opened anew for each read."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with self._open() as archive:
            self.names = [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]

    def header(self, name: str) -> Header:
        with self._member(name) as (header, _):
            return header

    def pieces(self, name: str) -> Iterator[Array]:
        with self._member(name) as ((shape, fortran_order, dtype), member):
            if not shape:
                raise InputError(f"{name!r} in {self.path} is a single value: store one entry for each row")
            step = max(1, shape[0]) if fortran_order else rows_per_piece(shape, dtype)
            for start in range(0, shape[0], step):
                part = (min(step, shape[0] - start), *shape[1:])
                values = np.frombuffer(member.read(math.prod(part) * dtype.itemsize), dtype)
                yield values.reshape(part, order="F" if fortran_order else "C")

    def read(self, name: str, rows: Array | None = None) -> Array:
        """The whole array, or the given rows, which must be in rising order."""
        shape, _, dtype = self.header(name)
        if rows is None:
            rows = np.arange(shape[0] if shape else 0)
        result, done = np.empty((len(rows), *shape[1:]), dtype.newbyteorder("=")), 0
        for piece in self.chosen(name, rows):
            result[done : (done := done + len(piece))] = piece
        return result

    def chosen(self, name: str, rows: Array) -> Iterator[Array]:
        start = 0
        for piece in self.pieces(name):
            first, last = np.searchsorted(rows, [start, start + len(piece)])
            yield piece[rows[first:last] - start]
            start += len(piece)
            if last == len(rows):
                break

    def offset(self, name: str) -> int | None:
        """Where the array's rows lie in the file, if they lie there as they would in memory."""
        with self._member(name) as (header, member), self._open() as archive, self.path.open("rb") as file:
            entry, start = archive.getinfo(f"{name}.npy"), member.tell()
            is_plain = not header.fortran_order and header.dtype.isnative and entry.file_size == start + header.size
            if entry.compress_type != zipfile.ZIP_STORED or not is_plain:
                return None
            file.seek(entry.header_offset + 26)  # to the lengths of the name and the extra field
            return int(entry.header_offset + 30 + sum(struct.unpack("<HH", file.read(4))) + start)

    @contextmanager
    def _open(self) -> Iterator[zipfile.ZipFile]:
        with refuse_on_error(f"{self.path} is not a readable .npz file", "write it with numpy.savez", *READ_ERRORS):
            if not self.path.exists():
                raise InputError(f"{self.path} does not exist: check the path")
            with open_zip(self.path) as archive:
                yield archive

    @contextmanager
    def _member(self, name: str) -> Iterator[tuple[Header, IO[bytes]]]:
        if name not in self.names:
            raise InputError(f"{self.path} has no array {name!r}, only {self.names}: save it under that name")
        with self._open() as archive, archive.open(f"{name}.npy") as member:
            header = Header.read(member)
            if header.dtype.hasobject:
                raise InputError(f"{name!r} in {self.path} holds pickled objects: save numbers or plain strings")
            entry, size = archive.getinfo(f"{name}.npy"), header.size
            size = size or 8 * max(header.shape, default=0)  # rows without values still get numbers
            if size > max(ALWAYS_UNPACKED, MOST_EXPANSION * min(entry.compress_size, self.path.stat().st_size)):
                raise InputError(
                    f"{name!r} in {self.path} would unpack to {size:,} bytes, over {MOST_EXPANSION} times its size: "
                    "if that is meant, save it with numpy.savez"
                )
            if header.size > entry.file_size:
                raise InputError(f"{name!r} in {self.path} lacks some of its rows: save it again")
            yield header, member
