"""Read images and labels from a pair of idx files, plain or gzipped."""

import math
import re
from pathlib import Path
from typing import Any

import numpy as np

from unmask.data.dataset import Dataset, Rows
from unmask.data.npz import MOST_AXES, Array
from unmask.data.splits import files_for
from unmask.data.text_files import opened
from unmask.errors import InputError

LARGEST_FILE = 1_000_000_000  # bytes, after unpacking
TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_NAME = re.compile(r"(.*?)(images|labels)[-._]idx\d[-._]\w+(\.gz)?", re.IGNORECASE)


def _files(folder: Path, kind: str) -> dict[str, Path]:
    """The files of images or of labels, by what their names begin with. An unpacked file wins over its archive."""
    paths = sorted([*folder.glob("*idx*"), *folder.glob("*idx*/*idx*"), *folder.glob("raw/*idx*")], reverse=True)
    found = ((_NAME.fullmatch(path.name), path) for path in paths if path.is_file() and path.name[0] != ".")
    return {name[1].lower(): path for name, path in found if name and name[2].lower() == kind}


def holds_idx(path: Path) -> bool:
    return bool(_files(path, "images") if path.is_dir() else _NAME.fullmatch(path.name))


def read_idx(path: Path, y: Any, rows: Rows, split: str) -> Dataset:
    """`path` is the file of images or its folder. The labels are `y`, or else the file that is named like it."""
    folder, name = path if path.is_dir() else path.parent, _NAME.fullmatch(path.name)
    if path.is_dir():
        images = _files(folder, "images")
        chosen = files_for(split, images.values(), folder)
        if len(chosen) != 1:
            raise InputError(f"{path} has {len(images)} idx files of images: name the one to use")
        start, path = next((start, file) for start, file in images.items() if file in chosen)
    elif name and name[2].lower() == "images":
        start = name[1].lower()
    else:
        raise InputError(f"{path} holds labels: name the file of images")
    x = _array(path)
    if (labels := _files(folder, "labels").get(start) if y is None else y) is None:
        raise InputError(f"{path} has no idx file of labels beside it: name that file with --labels")
    return Dataset.from_arrays(x, _array(Path(labels)) if isinstance(labels, str | Path) else labels, rows)


def _array(path: Path) -> Array:
    with opened(path, unzip=True) as file:
        magic = file.read(4)
        if len(magic) < 4 or magic[:2] != b"\0\0" or magic[2] not in TYPES or len(sizes := file.read(4 * magic[3])) % 4:
            raise InputError(f"{path} does not begin as an idx file does: download it again")
        shape, dtype = np.frombuffer(sizes, ">u4").tolist(), np.dtype(TYPES[magic[2]])
        if not 0 < len(shape) <= MOST_AXES or 0 in shape:
            raise InputError(f"{path} declares an array that is empty or has over {MOST_AXES} axes: download it again")
        start, size = file.tell(), math.prod(shape) * dtype.itemsize
        if start + size > LARGEST_FILE:
            raise InputError(f"{path} declares more than {LARGEST_FILE:,} bytes: save the rows to audit on their own")
        raw = file.read(size + 1)
    if len(raw) != size:
        has = "more bytes" if len(raw) > size else f"{start + len(raw):,} bytes"
        raise InputError(f"{path} has {has}, but its header calls for {start + size:,}: download it again")
    return np.frombuffer(raw, dtype).astype(dtype.newbyteorder("=")).reshape(shape)
