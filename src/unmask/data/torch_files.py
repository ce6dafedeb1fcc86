"""Read a safetensors file or one from `torch.save`, without running any code in it."""

import argparse
import pickle
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import torch

from unmask.data.npz import ALWAYS_UNPACKED, MOST_EXPANSION
from unmask.errors import imported

# Training scripts save their options and their best score beside the weights. These types only hold values.
_NUMPY_BUILDERS = {"scalar": np.float64(0).__reduce__()[0], "_reconstruct": np.zeros(0).__reduce__()[0]}
_HARMLESS: list[Any] = [
    argparse.Namespace,
    np.ndarray,
    np.dtype,
    *(type(np.dtype(code)) for code in "?bBhHiIlLqQefd"),
    *(
        (builder, f"numpy.{core}.multiarray.{name}")
        for name, builder in _NUMPY_BUILDERS.items()
        for core in ("core", "_core")  # NumPy 1's name, and NumPy 2's
    ),
]


class NeedsUnpickling(pickle.UnpicklingError):
    """The file is a whole pickle, but holds objects whose loading could run code."""


def read_torch_file(path: Path, *, allow_pickle: bool = False) -> Any:
    """The file's contents. A damaged file raises whatever its library raises."""
    with path.open("rb") as file:
        if file.read(9)[8:] == b"{":  # the header of safetensors, whatever the file is called
            return imported("safetensors.torch").load_file(path)
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            unpacked = sum(member.file_size for member in archive.infolist())
        if unpacked > max(ALWAYS_UNPACKED, MOST_EXPANSION * path.stat().st_size):
            raise ValueError(f"it would unpack to {unpacked:,} bytes")
    try:
        with torch.serialization.safe_globals(_HARMLESS), path.open("rb") as file:
            return torch.load(file, "cpu", weights_only=not allow_pickle)
    except pickle.UnpicklingError as error:
        _, named, rest = str(error).partition("GLOBAL ")
        if named:
            raise NeedsUnpickling(rest.split()[0]) from error
        raise ValueError("it is no file from torch.save, and no safetensors file") from error
