"""Read Parquet files with a column of encoded images, as Hugging Face's data sets have them."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from unmask.data.dataset import Dataset, Rows, as_array, choose_rows
from unmask.data.folders import LABEL_COLUMNS, dark_note
from unmask.data.media import Embedded, read_images
from unmask.data.parquet_sizes import check_size
from unmask.data.splits import files_for
from unmask.errors import InputError, imported, refuse_on_error, unknown

SUFFIXES = (".parquet", ".pq")
ROWS_AT_ONCE = 64


def _image_columns(file: Path) -> list[str]:
    types = imported("pyarrow.types")
    with refuse_on_error(f"{file} is not a readable Parquet file", "save it again"):
        schema = imported("pyarrow.parquet").read_schema(file)
    return [own.name for own in schema if types.is_struct(own.type) and own.type.get_field_index("bytes") >= 0]


def _files(path: Path) -> list[Path]:
    paths = sorted([*path.glob("*"), *path.glob("data/*")]) if path.is_dir() else [path]
    return [own for own in paths if own.suffix.lower() in SUFFIXES and own.is_file() and own.name[0] != "."]


def holds_parquet_images(path: Path) -> bool:
    return any(map(_image_columns, _files(path)[:1]))


def read_parquet_images(path: Path, y: Any, rows: Rows, size: Sequence[int] | None, split: str) -> Dataset:
    """`path` is one file, or a folder whose files for `split` are read in order. `y` names the column of labels."""
    parquet = imported("pyarrow.parquet")
    files = files_for(split, _files(path), path) if path.is_dir() else [path]
    if len(images := _image_columns(files[0])) != 1:
        raise InputError(f"{files[0]} has {len(images)} columns of images: save one of them with the labels")
    label = _label_column(files[0], [name for name in parquet.read_schema(files[0]).names if name not in images], y)
    with refuse_on_error(f"{path} is not readable Parquet", "save it again"):
        for file in files:
            check_size(file)
        columns = [parquet.read_table(file, columns=[label])[label].to_pylist() for file in files]
    labels = np.fromiter((value for column in columns for value in column), object)
    chosen = choose_rows(rows, len(labels))
    if unlabelled := [row for row in chosen.tolist() if labels[row] is None or labels[row] == -1]:
        raise InputError(f"row {unlabelled[0]} of {path} has no label: give a split whose labels are public")

    def embedded() -> Iterator[Embedded]:
        first = 0
        with refuse_on_error(f"{path} is not readable Parquet", "save it again"):
            for batch in (
                own for file in files for own in parquet.ParquetFile(file).iter_batches(ROWS_AT_ONCE, None, images)
            ):
                for row in chosen[(first <= chosen) & (chosen < first + len(batch))].tolist():
                    if not (contents := (batch[0][row - first].as_py() or {}).get("bytes")):
                        raise InputError(f"row {row} of {path} holds no image: save the data set with its images in it")
                    yield Embedded(contents, f"row {row} of {path}")
                if (first := first + len(batch)) > chosen[-1]:
                    return

    x, grey, dark = read_images(embedded(), size)
    names, notes = _class_names(files[0], label), dark_note(dark)
    return Dataset(
        x,
        as_array(labels[chosen].tolist(), label),
        chosen,
        grey=grey,
        from_image_files=True,
        class_names=names,
        assumptions=notes,
    )


def _class_names(file: Path, label: str) -> list[str] | None:
    """The names that Hugging Face's `datasets` keeps for a column of class numbers."""
    try:
        about = json.loads(imported("pyarrow.parquet").read_schema(file).metadata[b"huggingface"])
        return [str(name) for name in about["info"]["features"][label]["names"]]
    except (TypeError, KeyError, ValueError):
        return None


def _label_column(file: Path, names: list[str], given: Any) -> str:
    if isinstance(given, str):
        if given not in names:
            raise unknown(f"column in {file}:", given, names)
        return given
    known = [name for name in names if name.lower().removesuffix("s") in LABEL_COLUMNS or name.lower() == "class"]
    if given is not None or len(found := known or names) != 1:
        raise InputError(f"{file} has the columns {names[:8]} beside its images: name that of the labels with --labels")
    return found[0]
