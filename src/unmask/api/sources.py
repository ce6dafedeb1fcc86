"""Models and data as the caller gives them: as objects, or by name."""

import os
from pathlib import Path
from typing import Any

import torch

from unmask.data.dataset import Dataset, Rows
from unmask.errors import InputError
from unmask.targets.loading import load_model
from unmask.targets.state import global_randomness_kept, seed_model


def model_from(model: Any) -> tuple[Any, str]:
    """The model and its name for the report."""
    if isinstance(model, str):
        with global_randomness_kept():
            seed_model(torch.device("cpu"), "factory")  # so that `verify` builds the same model as `audit` did
            return load_model(model), model
    return model, getattr(model, "__name__", type(model).__name__)


def data_from(x: Any, y: Any, rows: Rows) -> tuple[Dataset, str | None]:
    if isinstance(x, str | os.PathLike):
        if y is not None:
            raise InputError(f"{x} holds its own labels: leave y out")
        return Dataset.from_file(Path(x), rows), str(x)
    if y is None:
        raise InputError("y is missing: give one label for each row")
    return Dataset.from_arrays(x, y, rows), None
