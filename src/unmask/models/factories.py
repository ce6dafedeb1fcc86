"""Build a model from `file.py:factory` or `package.module:factory`, which is a function or a class."""

import importlib
import importlib.util
import inspect
import sys
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import nn

from unmask.errors import InputError, first_line
from unmask.targets.state import keyed_seed


def from_factory(spec: str, arguments: Mapping[str, Any]) -> Any:
    source, _, name = spec.rpartition(":")
    if spec.endswith(")"):
        raise InputError(f"model {spec!r} is a call: name the factory alone, and give its arguments with --model-args")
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
        if arguments:
            raise InputError(f"{spec} is a model already, and no factory: leave model_args out")
        return factory
    try:
        inspect.signature(factory).bind(**arguments)
    except TypeError as error:
        raise InputError(
            f"{spec} takes other arguments ({error}): give them as in --model-args depth=18,num_classes=10. "
            "If it is the model itself, name a function without arguments that returns it"
        ) from None
    try:
        return factory(**arguments)
    except Exception as error:
        advice = "check model_args (--model-args)" if arguments else "it must return the model"
        raise InputError(f"{spec}() failed ({first_line(error)}): {advice}") from error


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
