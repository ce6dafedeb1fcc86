"""Trained weights and checkpoints as safetensors files, with what they came from in their metadata."""

import json
from pathlib import Path
from typing import Any

from torch import Tensor

from unmask.data.files import replacing
from unmask.errors import InputError, first_line, imported, other_version

FORMAT_VERSION = 1


def save(path: Path, tensors: dict[str, Tensor], notes: dict[str, Any]) -> None:
    metadata = {"unmask": json.dumps({"format_version": FORMAT_VERSION, **notes})}
    with replacing(path) as draft:
        draft.write_bytes(imported("safetensors.torch").save(tensors, metadata))


def notes_of(path: Path) -> dict[str, Any]:
    """The notes that training saved in a file; empty if training did not write it."""
    try:
        with imported("safetensors").safe_open(path, "pt") as file:
            notes = dict(json.loads((file.metadata() or {}).get("unmask", "{}")))
    except Exception as error:  # the library's own error has no base but this
        raise InputError(f"{path} is no safetensors file ({first_line(error)}): remove it, or name another") from error
    if notes and (version := notes.get("format_version")) != FORMAT_VERSION:
        raise other_version(path, version, FORMAT_VERSION)
    return notes


def load(path: Path) -> dict[str, Tensor]:
    return dict(imported("safetensors.torch").load(path.read_bytes()))
