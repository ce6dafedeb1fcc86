"""Build a model from `file.py:factory` or `package.module:factory`."""

import importlib
import importlib.util
import inspect
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import nn

from unmask.errors import InputError, first_line
from unmask.targets.state import keyed_seed


def from_factory(spec: str) -> Any:
    source, _, name = spec.rpartition(":")
    if not source or not name.isidentifier():
        raise InputError(
            f"model {spec!r} names no factory: write file.py:factory or package.module:factory, or name an .onnx, .pt2 "
            "or endpoint .toml file, or a hub model such as timm:resnet18"
        )
    if source.endswith(".py") and not Path(source).is_file():
        raise InputError(f"{source} does not exist: check the path before the colon")
    try:
        module = _import(source)
    except (Exception, SystemExit) as error:
        raise InputError(f"importing {source} failed ({first_line(error)}): make it importable") from error
    if not hasattr(module, name):
        offered = [key for key, value in vars(module).items() if callable(value) and not key.startswith("_")]
        raise InputError(f"{source} has no {name!r}: name one of {', '.join(offered) or 'its functions'}")
    factory = getattr(module, name)
    if isinstance(factory, nn.Module) or not callable(factory):
        return factory
    try:
        inspect.signature(factory).bind()
    except TypeError:
        raise InputError(f"{spec} takes arguments: name a function without any that returns the model") from None
    try:
        return factory()
    except Exception as error:
        raise InputError(f"{spec}() failed ({first_line(error)}): it must return the model") from error


def _import(source: str) -> ModuleType:
    """Import a file or a module. As when Python runs it, the file's folder or the working one is on the path."""
    path = Path(source).resolve() if source.endswith(".py") else None
    if (folder := str(Path.cwd() if path is None else path.parent)) not in sys.path:
        sys.path.insert(0, folder)
    if path is None:
        return importlib.import_module(source)
    name = f"{path.stem}_{keyed_seed(str(path)):x}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
