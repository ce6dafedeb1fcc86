"""What a model's weights do not show: its author's code, and plain settings such as a threshold."""

import functools
import inspect
import sysconfig
from collections import defaultdict
from collections.abc import Iterator, Mapping
from types import FunctionType, MethodType
from typing import Any

import numpy as np
from torch import Tensor, nn

from unmask.targets.digests import PLAIN, code_of, digest, surroundings
from unmask.targets.traits import traits_of

DEEPEST, MOST_ENTRIES = 6, 1000
_LIBRARIES = (sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"), sysconfig.get_path("platlib"))


def settings_of(model: Any) -> dict[str, str]:
    """A digest for each name, such as `Net.threshold`. An endpoint shows none."""
    found = defaultdict[str, list[Any]](list)
    for name, value in () if traits_of(model).remote else _walk("the model", model, DEEPEST, {}):
        found[name].append(digest(value))
    return {name: digest(values) for name, values in found.items()}


def steady(before: Mapping[str, str], after: Mapping[str, str]) -> dict[str, str]:
    """The settings that some calls of the model have left alone. The others are counts, logs and caches."""
    return {name: text for name, text in after.items() if before.get(name) == text}


def changed(earlier: Mapping[str, str], later: Mapping[str, str]) -> list[str]:
    return [name for name, text in later.items() if earlier.get(name, text) != text]


def _walk(name: str, value: Any, depth: int, seen: dict[int, Any]) -> Iterator[tuple[str, Any]]:
    if isinstance(value, (*PLAIN, Tensor, np.ndarray)):
        yield name, value
    elif depth and id(value) not in seen and not inspect.ismodule(value):
        seen[id(value)] = value  # kept, so that no other value gets its id
        if _is_authors(value):
            yield name, digest(code_of(inspect.unwrap(value).__code__))
        for inner_name, inner in _parts(name, value):
            yield from _walk(inner_name, inner, depth - 1, seen)


def _parts(name: str, value: Any) -> list[tuple[str, Any]]:
    """What a value holds. An entry of a container goes under the container's name, and adds its count."""
    if isinstance(value, Mapping | list | tuple):
        entries = list(value.values() if isinstance(value, Mapping) else value)
        return [(name, len(entries)), *((name, entry) for entry in entries[:MOST_ENTRIES])]
    if isinstance(value, functools.partial):
        return [(name, (value.func, value.args, value.keywords))]
    if isinstance(value, MethodType):
        return [(name, value.__func__), (name, value.__self__)]
    if isinstance(value, FunctionType):
        return list(surroundings(inspect.unwrap(value)).items()) if _is_authors(value) else []
    if inspect.isclass(value):
        return _members(value)
    if not isinstance(value, nn.Module):
        return _attributes(value)
    weights = [("the weights", tensor) for tensor in value.state_dict().values()] if name != "the model" else []
    return [*weights, *(attribute for part in value.modules() for attribute in _attributes(part))]


def _attributes(value: Any) -> list[tuple[str, Any]]:
    """Of a library's object only the plain ones, since the rest is its weights and its workings."""
    kind, attributes = type(value), getattr(value, "__dict__", {})
    members = _members(kind)
    public = {name: entry for name, entry in attributes.items() if name != "training" and name not in _TORCHS_OWN}
    kept = {name: entry for name, entry in public.items() if members or _is_plain_setting(name, entry)}
    return [*members, *((f"{kind.__name__}.{name}", entry) for name, entry in kept.items())]


def _is_plain_setting(name: str, value: Any) -> bool:
    return isinstance(value, (*PLAIN, tuple, FunctionType)) and not name.startswith("_") and name != "name"


def _members(kind: type) -> list[tuple[str, Any]]:
    """The methods and constants of the classes that the model's author wrote."""
    bases = [base for base in kind.__mro__ if any(map(_is_authors, vars(base).values()))]
    return [
        (f"{base.__name__}.{name}", member)
        for base in bases
        for name, member in vars(base).items()
        if name not in _ABOUT_CLASS
    ]


def _is_authors(value: Any) -> bool:
    if not isinstance(value, FunctionType):
        return False
    function = inspect.unwrap(value)
    is_ours = str(function.__module__).partition(".")[0] == "unmask"
    return (
        isinstance(function, FunctionType)
        and not is_ours
        and not function.__code__.co_filename.startswith((*_LIBRARIES, "<frozen"))
    )


_TORCHS_OWN = frozenset(vars(nn.Module())) - {"_forward_hooks", "_forward_pre_hooks"}
_ABOUT_CLASS = ("__module__", "__doc__", "__firstlineno__", "__dict__", "__weakref__", "__annotations__")
