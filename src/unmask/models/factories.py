"""Build a model from `file.py:factory` or `package.module:factory`, or take what is defined under that name."""

import functools
import importlib
import importlib.util
import inspect
import sys
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest.mock import patch

from unmask.errors import InputError
from unmask.models.stubs import stubbed
from unmask.targets.authors import where_raised
from unmask.targets.cuda_code import on_any_machine
from unmask.targets.state import keyed_seed

# A function with one such argument is the model itself. With any other, it is a factory that lacks its setting.
INPUT_NAMES = {"x", "xs", "input", "inputs", "image", "images", "img", "imgs", "batch", "data", "rows", "samples"}


def from_factory(spec: str, arguments: Mapping[str, Any], stubs: Sequence[str] = ()) -> Any:
    if spec.endswith(")"):
        raise InputError(f"model {spec!r} is a call: name the factory alone, and give its arguments with --model-args")
    if not is_code(spec):
        raise InputError(
            f"model {spec!r} names no factory: write file.py:factory or package.module:factory, or name an .onnx, .pt2 "
            "or endpoint .toml file, or a hub model such as timm:resnet18"
        )
    factory = defined(spec, stubs)
    if _is_model(factory):
        if arguments:
            raise InputError(f"{spec} is a model already, and no factory: leave model_args out")
        return factory
    try:
        inspect.signature(factory).bind(**arguments)
    except TypeError as error:
        raise InputError(
            f"{spec} takes other arguments ({error}): give them as in --model-args depth=18,num_classes=10. "
            "If it is the model itself, call its argument x"
        ) from None
    advice = "check model_args (--model-args)" if arguments else "it must return the model"
    with _as_a_script(spec, stubs, f"{spec}()", advice):
        return factory(**arguments)


def is_code(spec: str) -> bool:
    source, _, name = spec.rpartition(":")
    return bool(source) and all(part.isidentifier() for part in name.split("."))


def defined(spec: str, stubs: Sequence[str] = ()) -> Any:
    """What a file or module defines under a name, which may have dots, as in `defence.py:smoothed.predict`."""
    source, _, name = spec.rpartition(":")
    if source.endswith(".py") and not Path(source).is_file():
        raise InputError(f"{source} does not exist: check the path before the colon")
    with _as_a_script(spec, stubs, f"importing {source}", "make it importable"):
        module = _import(source)
    try:
        return functools.reduce(getattr, name.split("."), module)
    except AttributeError:
        offered = [key for key, value in vars(module).items() if callable(value) and not key.startswith("_")]
        raise InputError(f"{source} has no {name!r}: name one of {', '.join(offered) or 'its functions'}") from None


def _is_model(value: Any) -> bool:
    if inspect.isclass(value):
        return False
    if not inspect.isroutine(value) and (hasattr(value, "forward") or hasattr(value, "predict") or not callable(value)):
        return True
    required = [part.name for part in inspect.signature(value).parameters.values() if part.default is part.empty]
    return len(required) == 1 and required[0].lower() in INPUT_NAMES


@contextmanager
def _as_a_script(spec: str, stubs: Sequence[str], what: str, advice: str) -> Iterator[None]:
    """Research code reads its settings from the command line, which must be empty and not ours."""
    source = spec.rpartition(":")[0]
    try:
        with patch.object(sys, "argv", [source]), stubbed(stubs), on_any_machine():
            yield
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and error.name and not f"{source}.".startswith(f"{error.name}."):
            packages = ",".join(dict.fromkeys([*stubs, error.name]))
            advice = f"install {error.name}, or if the model never uses it, add --stub-imports {packages}"
        elif isinstance(error, ImportError | OSError) and (broken := _failed_import(error)):
            advice += f", or if the model never uses {broken}, add --stub-imports {','.join([*stubs, broken])}"
        elif isinstance(error, SystemExit):
            advice = "if it needs arguments on its command line, set sys.argv in your own file before you import it"
        raise InputError(f"{what} failed {where_raised(error)}: {advice}") from error


def _failed_import(error: BaseException) -> str | None:
    """The package whose own code failed as it was imported, or the module if its own package imported it."""
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__) if frame.f_code.co_name == "<module>")
    names: list[str] = [frame.f_globals["__name__"] for frame in frames][1:]
    if len(names) < 2:  # the first is the model's own code
        return None
    package = names[-1].partition(".")[0]
    return names[-1] if names[0].partition(".")[0] == package else package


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
