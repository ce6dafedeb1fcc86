"""Read images and labels from a pair of idx files, plain or gzipped."""

import math
import re
from pathlib import Path
from typing import Any

import numpy as np

from unmask.data.dataset import Dataset, Rows
from unmask.data.npz import Array
from unmask.data.text_files import read_bytes
from unmask.errors import InputError

LARGEST_FILE = 1_000_000_000  # bytes, after unpacking
TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_NAME = re.compile(r"(.*?)(images|labels)[-._]idx\d[-._]\w+(\.gz)?", re.IGNORECASE)
_SPLITS = {"test": ("test", "t10k"), "train": ("train",)}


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
        own = [start for start in images if len(images) == 1 or any(word in start for word in _SPLITS[split])]
        if len(own) != 1:
            raise InputError(f"{path} has {len(images)} idx files of images: name the one to use")
        start, path = own[0], images[own[0]]
    elif name and name[2].lower() == "images":
        start = name[1].lower()
    else:
        raise InputError(f"{path} holds labels: name the file of images")
    x = _array(path)
    if (labels := _files(folder, "labels").get(start) if y is None else y) is None:
        raise InputError(f"{path} has no idx file of labels beside it: name that file with --labels")
    return Dataset.from_arrays(x, _array(Path(labels)) if isinstance(labels, str | Path) else labels, rows)


def _array(path: Path) -> Array:
    raw = read_bytes(path, LARGEST_FILE, "save the rows to audit on their own", unzip=True)
    if len(raw) < 4 or raw[:2] != b"\0\0" or raw[2] not in TYPES or len(raw) < (start := 4 + 4 * raw[3]):
        raise InputError(f"{path} does not begin as an idx file does: download it again")
    shape, dtype = np.frombuffer(raw[4:start], ">u4").tolist(), np.dtype(TYPES[raw[2]])
    if (size := start + math.prod(shape) * dtype.itemsize) != len(raw):
        raise InputError(f"{path} has {len(raw):,} bytes, but its header calls for {size:,}: download it again")
    return np.frombuffer(raw, dtype, offset=start).astype(dtype.newbyteorder("=")).reshape(shape)
