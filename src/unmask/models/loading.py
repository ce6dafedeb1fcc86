"""Tell what kind of model a name or an object is, and load it."""

import copy
import os
import tempfile
import warnings
import weakref
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from unmask.data.torch_files import read_torch_file
from unmask.errors import InputError, imported, refuse_on_error
from unmask.models import boosted, exported, hubs
from unmask.models.endpoints.credentials import is_url
from unmask.models.factories import from_factory
from unmask.models.weights import load_weights

PICKLES = (".pkl", ".pickle", ".joblib", ".pt", ".pth")
WEIGHTS = (".safetensors", ".ckpt", ".tar")
FILES = (".onnx", ".pt2", ".toml", ".json", ".ubj", ".txt", *WEIGHTS, *PICKLES)
_UNPICKLABLE = (".onnx", ".pt2", ".pt", ".pth")
_SOURCE_FILES: dict[int, Path] = {}


def names_a_file(spec: str) -> bool:
    return spec.lower().endswith(FILES) and not hubs.names_a_hub(spec) and not is_url(spec)


def load_model(given: Any, *, weights: Any = None, allow_pickle: bool = False) -> Any:
    model = _load_by_name(os.fspath(given), allow_pickle) if isinstance(given, str | os.PathLike) else given
    if weights is not None:
        own = copy.deepcopy(model) if model is given else model
        model = load_weights(own, os.fspath(weights), allow_pickle=allow_pickle)
    if isinstance(model, torch.export.ExportedProgram):
        model = exported.Exported(model)
    if isinstance(given, str | os.PathLike) and weights is None and Path(given).suffix.lower() in _UNPICKLABLE:
        _SOURCE_FILES[id(model)] = Path(given).resolve()
        weakref.finalize(model, _SOURCE_FILES.pop, id(model), None)
    return boosted.from_booster(model) or model


def file_behind(model: Any) -> Path | None:
    """The file that a model was loaded from, if the model cannot be pickled for a worker."""
    return _SOURCE_FILES.get(id(model))


def from_contents(path: Path, contents: bytes) -> Any:
    """Load a model from its file's bytes, or from `path` if that has them, since it may name files beside it."""
    if path.is_file() and path.read_bytes() == contents:
        return load_model(path, allow_pickle=True)
    with tempfile.TemporaryDirectory() as folder:
        (copied := Path(folder, path.name)).write_bytes(contents)
        return load_model(copied, allow_pickle=True)


def _load_by_name(spec: str, allow_pickle: bool) -> Any:
    if hubs.names_a_hub(spec):
        return hubs.from_hub(spec)
    if is_url(spec):
        from unmask.models.endpoints.endpoint import Endpoint

        return Endpoint.from_url(spec)
    if not names_a_file(spec):
        return from_factory(spec)
    path = Path(spec)
    if not path.is_file():
        raise InputError(f"{path} does not exist: check the path")
    suffix = path.suffix.lower()
    if suffix in WEIGHTS or (suffix in (".pt", ".pth") and _holds_only_values(path)):
        raise _only_weights(path)
    if suffix in PICKLES and not allow_pickle:
        raise InputError(f"{path} is a pickle, which runs code when it is loaded: add --allow-pickle if you trust it")
    with refuse_on_error(f"{path} cannot be loaded", "save the model again"):
        if suffix == ".onnx":
            from unmask.models.onnx_graph import from_onnx

            return from_onnx(path)
        if suffix == ".toml":
            from unmask.models.endpoints.endpoint import Endpoint

            return Endpoint.from_file(path)
        if suffix == ".pt2":
            return exported.read_program(path, allow_pickle)
        return _unpickled(path) if suffix in PICKLES else boosted.read_booster(path)


def _unpickled(path: Path) -> Any:
    if not zipfile.is_zipfile(path):
        return imported("joblib").load(path)
    with zipfile.ZipFile(path) as archive:
        scripted = any(name.endswith("/constants.pkl") for name in archive.namelist())
    model = torch.jit.load(path, "cpu") if scripted else torch.load(path, "cpu", weights_only=False)
    if isinstance(model, dict):
        raise _only_weights(path)
    return model


def _holds_only_values(path: Path) -> bool:
    with suppress(Exception), warnings.catch_warnings(action="ignore"):
        return isinstance(read_torch_file(path), dict)
    return False


def _only_weights(path: Path) -> InputError:
    return InputError(f"{path} holds weights but no architecture: name a factory, and give this file with --weights")
