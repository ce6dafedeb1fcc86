"""Tell what kind of data an argument is, and read it."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from unmask.data.array_files import read_arrays
from unmask.data.dataset import Dataset, Rows
from unmask.data.folders import read_folder
from unmask.data.layouts import Rearranged, candidates
from unmask.data.loaders import is_loader, read_loader
from unmask.data.table import Table
from unmask.data.table_files import SUFFIXES, read_frame
from unmask.errors import InputError, unknown, whole_number


def read_data(
    x: Any,
    y: Any,
    rows: Rows,
    *,
    keys: Sequence[str] | None = None,
    size: int | Sequence[int] | None = None,
    layout: str | None = None,
    split: str = "test",
) -> Dataset:
    path = Path(x) if isinstance(x, str | os.PathLike) else None
    if size is not None and (path is None or not path.is_dir()):
        raise InputError("size is for a folder of images or sounds: leave it out")
    if path is not None and path.is_dir():
        sides = None if size is None else [whole_number("size", side, 1) for side in np.atleast_1d(size).tolist()]
        data = read_folder(path, y, rows, sides)
    elif path is not None and path.suffix.lower() not in SUFFIXES:
        data = read_arrays(path, y, rows, keys, split)
    elif path is not None or (hasattr(x, "columns") and isinstance(y, str)):
        data = _numbers(Table.from_frame(x if path is None else read_frame(path)), y, rows)
    elif is_loader(x) and y is None:
        data = read_loader(x, rows, keys)
    elif y is None:
        raise InputError("y is missing: give one label for each row")
    else:
        data = Dataset.from_arrays(x, y, rows)
    return data if layout is None else laid_out(data, layout)


def laid_out(data: Dataset, layout: str) -> Dataset:
    if layout not in (fitting := candidates(data.x.shape[1:])):
        raise unknown(f"layout for rows of shape {data.x.shape[1:]}:", layout, fitting or ["none"])
    return replace(data, x=Rearranged(data.x, layout))


def _numbers(table: Table, label: Any, rows: Rows) -> Dataset:
    """A table as an array, for a norm."""
    if not isinstance(label, str):
        raise InputError(
            "a table needs a threat file (see unmask draft), or under a norm its column of labels (--labels)"
        )
    own = table.position(label, "labels")
    others = [at for at in range(len(table.columns)) if at != own]
    if text := [table.names[at] for at in others if table.columns[at].kind == "text"]:
        raise InputError(f"column {text[0]!r} holds text, which has no norm: use a threat file (see unmask draft)")
    return Dataset.from_arrays(
        table.values[:, others], np.asarray(table.columns[own].series(table.values[:, own])), rows
    )
