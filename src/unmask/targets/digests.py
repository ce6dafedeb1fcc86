"""A short hash of any value that an audit is given, which is the same in every process that gives the same value."""

import dis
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
PLAIN = (type(None), str, bytes, Number, np.generic, os.PathLike)


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(_described(value, DEEPEST)).encode()).hexdigest()[:16]


def _described(value: Any, depth: int) -> Any:
    """The value as lists of text."""
    if isinstance(value, PLAIN):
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
        fixed = {name: entry for name, entry in surroundings(value).items() if _is_fixed(entry, value.__module__)}
        return [code_of(value.__code__), inner(fixed)]
    if is_dataclass(value) and not isinstance(value, type):  # without its defaults, so that it may gain fields
        settings = {field.name: getattr(value, field.name) for field in fields(value) if field.compare}
        defaults = {field.name: field.default for field in fields(value)}
        changed = {name: entry for name, entry in settings.items() if inner(entry) != inner(defaults[name])}
        return [type(value).__name__, inner(changed)]
    return [type(value).__name__, None if inspect.isclass(value) else weights_hash(value)]


def _array(value: Tensor | np.ndarray[Any, Any]) -> str:
    if isinstance(value, np.ndarray) and value.dtype.hasobject:
        return repr(value.tolist())
    return f"{tuple(value.shape)} {arrays_hash(value)}"


def code_of(code: CodeType) -> list[Any]:
    constants = [
        code_of(entry) if isinstance(entry, CodeType) else _described(entry, DEEPEST) for entry in code.co_consts
    ]
    return [code.co_code.hex(), code.co_names, constants]


def surroundings(function: FunctionType) -> dict[str, Any]:
    """The values that a function reads from around it, by name."""
    defaults = {f"the defaults of {function.__name__}": (function.__defaults__, function.__kwdefaults__)}
    known = {name: function.__globals__[name] for name in _names(function.__code__) if name in function.__globals__}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # it is not bound yet
            known[name] = cell.cell_contents
    return defaults | known


def _names(code: CodeType) -> list[str]:
    """The global names that this code reads, also in the functions and comprehensions within it."""
    inner = [name for entry in code.co_consts if isinstance(entry, CodeType) for name in _names(entry)]
    return [step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"] + inner


def _is_fixed(value: Any, module: str) -> bool:
    """Lists and dicts are not, since a function may keep counts and logs in them."""
    if isinstance(value, FunctionType):
        return value.__module__ == module
    return isinstance(value, (*PLAIN, tuple, Tensor, np.ndarray, nn.Module))
