"""Give each torch operation one name, whichever of its many spellings the model uses."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

ROUNDINGS = {"round", "floor", "ceil", "trunc", "fix"}
SAWTEETH = {"remainder", "fmod", "frac"}
COMPARISONS = {"gt": 1, "ge": 1, "lt": -1, "le": -1}
CASTS = {"to", "type", "type_as", "long", "int", "short", "byte", "char", "to_copy"}
CUTS = {"detach", "data", "tensor", "new_tensor", "detach_copy"}  # these cut the graph
PREPARING = CUTS | {"cpu", "clone", "contiguous"}  # for the way out
EXITS = {"numpy", "array", "tolist", "item", "dlpack"}  # values leave torch through these

# These read only the shape, type or device of their first, or of their other, arguments.
SHAPED_LIKE = {f"{maker}_like" for maker in ("zeros", "ones", "empty", "full", "rand", "randn", "randint")}
SHAPED_LIKE |= {f"new_{maker}" for maker in ("zeros", "ones", "empty", "full", "tensor")}
FIRST_ONLY = {"to", "type_as", "view_as", "reshape_as", "expand_as"}

_SYNONYMS = {
    "greater": "gt", "greater_equal": "ge", "less": "lt", "less_equal": "le", "clip": "clamp", "expit": "sigmoid",
    "floordiv": "floor_divide", "mod": "remainder", "truediv": "div", "true_divide": "div", "divide": "div",
    "rdiv": "div", "rtruediv": "div", "arctan": "atan", "multiply": "mul", "rmul": "mul", "subtract": "sub",
    "radd": "add", "logical_and": "and", "logical_or": "or", "logical_not": "invert", "bitwise_and": "and",
    "bitwise_or": "or", "bitwise_not": "invert", "bitwise_right_shift": "rshift", "bitwise_left_shift": "lshift",
    "index": "getitem",
}  # fmt: skip
_IN_PLACE = {f"__i{name}__" for name in ("add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow", "and", "or")}

Key = tuple[Any, ...]  # finds a tensor again in another pass


@dataclass(slots=True)
class Call:
    """A call of a torch operation, with `name` from the vocabulary above."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    name: str
    in_place: bool

    @classmethod
    def of(cls, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any] | None) -> "Call":
        kwargs = kwargs or {}
        if not args and "input" in kwargs:
            args, kwargs = (kwargs["input"],), {key: value for key, value in kwargs.items() if key != "input"}
        spelling = getattr(function, "__name__", "")
        if spelling in ("__get__", "__set__"):  # a property
            spelling = ("set_" if spelling == "__set__" else "") + function.__self__.__name__  # type: ignore[attr-defined]
        name, in_place = _name_and_in_place(spelling)
        if name == "div" and kwargs.get("rounding_mode"):
            name = "floor_divide"
        return cls(function, args, kwargs, name, in_place or kwargs.get("inplace") is True)

    def run(self) -> Any:
        return self.function(*self.args, **self.kwargs)

    def run_on(self, change: Callable[[Tensor], Any]) -> Any:
        args, kwargs = mapped(self.args, change), {key: mapped(value, change) for key, value in self.kwargs.items()}
        return self.function(*args, **kwargs)

    def argument(self, position: int, *names: str, default: Any = None) -> Any:
        given = (self.kwargs[name] for name in names if name in self.kwargs)
        return self.args[position] if len(self.args) > position else next(given, default)

    def inputs(self) -> list[Tensor]:
        """The tensors whose values the result depends on."""
        if self.name in SHAPED_LIKE:
            return list(tensors_in(self.args[1:]))
        if self.name in FIRST_ONLY:
            return list(tensors_in(self.args[:1]))
        return [*tensors_in(self.args), *tensors_in(list(self.kwargs.values()))]


@dataclass(frozen=True)
class TracedCall:
    """A call that has just run on real values, as the trace shows it to each kind of repair."""

    call: Call
    before: Tensor | None  # its first argument, if that is a tensor and some repair lists the operation
    result: Tensor
    in_function: bool  # it belongs to an autograd.Function

    @property
    def floats(self) -> Tensor | None:
        """`before`, if it holds several floats."""
        usable = self.before is not None and self.before.is_floating_point() and self.before.numel() > 1
        return self.before if usable else None


@cache
def _name_and_in_place(spelling: str) -> tuple[str, bool]:
    base = spelling.split(".")[0]  # aten overloads, such as round.default
    in_place = base in _IN_PLACE or base in ("__setitem__", "set_data") or (base[-1:] == "_" and base[-2:] != "__")
    name = (base[3:] if base in _IN_PLACE else base).strip("_").removeprefix("special_").removeprefix("linalg_")
    return _SYNONYMS.get(name, name), in_place


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            if isinstance(item, Tensor | list | tuple):
                yield from tensors_in(item)


def mapped(value: Any, change: Callable[[Tensor], Any]) -> Any:
    if isinstance(value, Tensor):
        return change(value)
    return type(value)(mapped(item, change) for item in value) if type(value) in (list, tuple) else value


def is_whole(tensor: Tensor) -> bool:
    """Whether a tensor holds integers or booleans, which cannot carry a gradient."""
    return not (tensor.is_floating_point() or tensor.is_complex())


def differentiates(call: Call) -> bool:
    """Whether the call runs a backward pass."""
    return call.function in (torch.autograd.grad, torch.autograd.backward, Tensor.backward)
