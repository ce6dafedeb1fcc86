"""Whether a module's code can do anything but call torch. If it cannot, nobody misses a call that is left out."""

import builtins
import dis
from collections.abc import Iterator
from functools import cache
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules import module as all_modules

from unmask.targets.work import STOCK_LIBRARIES

TORCH = ("torch", "torch.nn", "torch.nn.functional", "torch._C._nn")
BUILTINS = (len, range, zip, enumerate, reversed, isinstance, hasattr, tuple, list, int, float, min, max, sum, abs)
PLAIN = (Tensor, int, float, str, type(None), torch.dtype)
# Instructions that write outside the frame or enter a context, by how their names begin.
EFFECTS = ("STORE_ATTR", "STORE_SUBSCR", "STORE_SLICE", "STORE_GLOBAL", "STORE_DEREF", "DELETE_", "IMPORT_")
CONTEXTS = ("BEFORE_WITH", "WITH_EXCEPT", "PUSH_EXC_INFO")


class Names(NamedTuple):
    """Those that some code reads."""

    globals: frozenset[str]
    attributes: frozenset[str]
    has_effects: bool


def is_pure(module: nn.Module) -> bool:
    """The module's own hooks do not count, since they run around whatever replaces its `forward`."""
    parts = list(module.modules())
    if any(hooks_of_all()):
        return False
    if any("forward" in vars(part) or isinstance(part, torch.jit.ScriptModule) for part in parts):
        return False
    if any(any(hooks_of(part)) or not is_called_plainly(part) for part in parts[1:]):
        return False
    reach = _Reach(parts)
    held = [value for part in parts for value in vars(part).values() if callable(value)]  # a library may call these
    return all(map(reach.is_harmless, [*(type(part).forward for part in parts), *held]))


def is_called_plainly(module: nn.Module) -> bool:
    return type(module).__call__ is nn.Module.__call__


def hooks_of(module: nn.Module) -> list[dict[int, Any]]:
    return [module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks]


def hooks_of_all() -> list[dict[int, Any]]:
    return [
        all_modules._global_forward_hooks,
        all_modules._global_forward_pre_hooks,
        all_modules._global_backward_hooks,
        all_modules._global_backward_pre_hooks,
    ]


class _Reach:
    """Follows every name in some code to all that it can stand for."""

    def __init__(self, parts: list[nn.Module]) -> None:
        self.parts = parts
        self.seen: set[FunctionType] = set()

    def is_harmless(self, value: Any) -> bool:
        if isinstance(value, tuple):
            return all(map(self.is_harmless, value))
        if isinstance(value, nn.Module):
            return any(value is part for part in self.parts)
        if isinstance(value, ModuleType):
            return value.__name__ in TORCH
        if isinstance(value, MethodType):
            return self.is_harmless(value.__self__) and self.is_harmless(value.__func__)
        if isinstance(value, PLAIN) or any(value is each for each in BUILTINS):
            return True
        if isinstance(value, type) and issubclass(value, Exception):
            return True
        home = getattr(value, "__module__", None) or ""
        if callable(value) and (home in TORCH or home.startswith(STOCK_LIBRARIES)):
            return True
        return isinstance(value, FunctionType) and self._has_harmless_code(value)

    def _has_harmless_code(self, function: FunctionType) -> bool:
        if function in self.seen:
            return True
        self.seen.add(function)
        names = _names_in(function.__code__)
        return not names.has_effects and all(map(self.is_harmless, self._values(function, names)))

    def _values(self, function: FunctionType, names: Names) -> Iterator[Any]:
        yield from (function.__globals__.get(name, getattr(builtins, name, None)) for name in names.globals)
        yield from (cell.cell_contents for cell in function.__closure__ or ())
        yield from function.__defaults__ or ()
        yield from (function.__kwdefaults__ or {}).values()
        for part in self.parts:
            for name in names.attributes:  # looked up so that no property runs
                yield vars(part).get(name, getattr(type(part), name, None))


@cache
def _names_in(code: CodeType) -> Names:
    instructions = list(_instructions(code))
    global_names = frozenset(each.argval for each in instructions if each.opname == "LOAD_GLOBAL")
    attributes = frozenset(each.argval for each in instructions if each.opname in ("LOAD_ATTR", "LOAD_METHOD"))
    return Names(global_names, attributes, any(each.opname.startswith(EFFECTS + CONTEXTS) for each in instructions))


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):  # of a comprehension or an inner function
            yield from _instructions(constant)
