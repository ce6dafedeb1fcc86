"""A short hash of any value that an audit is given, which is the same in every process that gives the same value."""

import functools
import hashlib
import inspect
import json
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import fields, is_dataclass
from numbers import Number
from types import CodeType, FunctionType, MethodType
from typing import Any

import numpy as np
from torch import Tensor, nn

from unmask.targets.fingerprint import arrays_hash, weights_hash

DEEPEST = 8
_PLAIN = (type(None), str, bytes, Number, np.generic, os.PathLike)


def digest(value: Any) -> str:
    return _hashed(_described(value, DEEPEST))


def code_digest(model: Any) -> str:
    """A hash of what a model's weights do not show: its code, and the plain settings of its parts."""
    parts = list(model.modules()) if isinstance(model, nn.Module) else [model]
    return _hashed([_described(part, DEEPEST, whole=False) for part in parts])


def _hashed(description: Any) -> str:
    return hashlib.sha256(json.dumps(description).encode()).hexdigest()[:16]


def _described(value: Any, depth: int, *, whole: bool = True) -> Any:
    """The value as lists of text. Unless it is wanted `whole`, a module is described without its weights and parts."""
    if isinstance(value, _PLAIN):
        return str(value)
    if not depth:
        return type(value).__name__
    inner = functools.partial(_described, depth=depth - 1)
    if isinstance(value, Tensor | np.ndarray):
        return _array(value)
    if isinstance(value, Mapping):
        return sorted([str(key), inner(entry)] for key, entry in value.items())
    if isinstance(value, list | tuple):
        return [inner(entry) for entry in value]
    if isinstance(value, frozenset):
        return sorted(map(str, value))
    if isinstance(value, functools.partial):
        return inner([value.func, value.args, value.keywords])
    if isinstance(value, MethodType):
        return inner([value.__func__, value.__self__])
    if isinstance(value, FunctionType):
        return [_code(value.__code__), {name: inner(entry) for name, entry in _surroundings(value).items()}]
    if is_dataclass(value) and not isinstance(value, type):  # without its defaults, so that it may gain fields
        settings = {field.name: getattr(value, field.name) for field in fields(value) if field.compare}
        defaults = {field.name: field.default for field in fields(value)}
        changed = {name: entry for name, entry in settings.items() if inner(entry) != inner(defaults[name])}
        return [type(value).__name__, inner(changed)]
    settings = {name: entry for name, entry in getattr(value, "__dict__", {}).items() if _is_setting(name, entry)}
    weights = weights_hash(value) if whole and not inspect.isclass(value) and not inspect.ismodule(value) else None
    kind: type = type(value)
    return [kind.__name__, weights, inner(settings), _methods(kind)]


def _array(value: Tensor | np.ndarray[Any, Any]) -> str:
    if isinstance(value, np.ndarray) and value.dtype.hasobject:
        return repr(value.tolist())
    return f"{tuple(value.shape)} {arrays_hash(value)}"


def _code(code: CodeType) -> list[Any]:
    constants = [
        _code(entry) if isinstance(entry, CodeType) else _described(entry, DEEPEST) for entry in code.co_consts
    ]
    return [code.co_code.hex(), code.co_names, constants]


def _surroundings(function: FunctionType) -> dict[str, Any]:
    """The values that a function reads from around it, but for lists and dicts, which keep counts and logs."""
    values = {"defaults": function.__defaults__, **(function.__kwdefaults__ or {})}
    with suppress(ValueError):  # a variable that it would read is not bound yet
        seen = inspect.getclosurevars(function)
        values |= {**seen.globals, **seen.nonlocals}
    return {name: value for name, value in sorted(values.items()) if _is_fixed(value, function.__module__)}


def _is_fixed(value: Any, module: str) -> bool:
    if isinstance(value, FunctionType):
        return value.__module__ == module
    return isinstance(value, (*_PLAIN, tuple, Tensor, np.ndarray, nn.Module)) or hasattr(value, "get_params")


def _is_setting(name: str, value: Any) -> bool:
    is_plain = isinstance(value, (*_PLAIN, tuple, FunctionType, MethodType, functools.partial, Tensor, np.ndarray))
    return is_plain and name != "training" and not name.startswith("_")


@functools.cache
def _methods(kind: type) -> list[Any]:
    """The code of the class's own methods. Torch's are left out, since they run alike for every module."""
    classes = [base for base in kind.__mro__ if not base.__module__.startswith(("torch.", "builtins"))]
    members = [member for base in classes for member in vars(base).values()]
    return [_code(member.__code__) for member in members if isinstance(member, FunctionType)]
