"""The torch modules that a model holds, be it a module, a method, a function or any other object."""

import functools
import inspect
from collections.abc import Iterable
from itertools import islice
from types import FunctionType, MethodType
from typing import Any

from torch import nn

from unmask.targets.digests import surroundings

DEEPEST, MOST_ENTRIES = 4, 64
_TORCHS_OWN = frozenset(vars(nn.Module()))


def modules_behind(model: Any) -> list[nn.Module]:
    """Each once, with its submodules. It looks in attributes, lists, closures and the globals that a function reads."""
    found, level, seen = dict[int, nn.Module](), [model], set[int]()
    for _ in range(DEEPEST):
        fresh = [value for value in level if id(value) not in seen]
        seen.update(map(id, fresh))
        modules = [part for value in fresh if isinstance(value, nn.Module) for part in value.modules()]
        found |= {id(module): module for module in modules}
        level = [part for value in (*fresh, *modules) for part in _held_by(value)]
    return list(found.values())


def _held_by(value: Any) -> Iterable[Any]:
    if isinstance(value, list | tuple | dict):
        return islice(value.values() if isinstance(value, dict) else value, MOST_ENTRIES)
    if isinstance(value, MethodType):
        return [value.__self__]
    if isinstance(value, functools.partial):
        return [value.func, *value.args, *value.keywords.values()]
    if isinstance(value, FunctionType):
        return surroundings(inspect.unwrap(value)).values() if isinstance(inspect.unwrap(value), FunctionType) else ()
    if inspect.ismodule(value) or inspect.isclass(value) or hasattr(type(value), "get_params"):
        return ()
    return [part for name, part in getattr(value, "__dict__", {}).items() if name not in _TORCHS_OWN]
