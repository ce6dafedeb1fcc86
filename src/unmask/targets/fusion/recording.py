"""The operations that a function of one batch does, if they are the same for every batch."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

SHAPE_QUESTIONS = {"size", "dim", "shape", "ndim", "numel", "__len__", "dtype", "device"}
RESHAPES = {"view", "reshape", "flatten", "squeeze", "unsqueeze", "contiguous", "clone"}


class NotStraight(Exception):
    """What the function does depends on its input, or is more than operations on its rows."""


@dataclass(frozen=True)
class Value:
    """Stands for the input, which is number 0, or for the result of an operation."""

    number: int
    shape: tuple[int, ...]  # of one row


class Operation(NamedTuple):
    name: str  # without the underscores of an operator or of a variant that works in place
    function: Callable[..., Any] | None  # None for a reshape, whose arguments hold the size of the batch
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Value
    in_place: bool

    @property
    def inputs(self) -> list[Value]:
        return [leaf for leaf in tree_leaves((self.args, self.kwargs)) if isinstance(leaf, Value)]


def recorded(function: Callable[[Tensor], Any], row: Tensor) -> list[Operation] | None:
    """The last operation gives the result. Two calls must agree, which differ in their rows and in their gradient."""
    try:
        with torch.enable_grad():
            first = _record(function, row.detach()[None].clone().requires_grad_())
        with torch.no_grad():
            second = _record(function, torch.stack([row, row.flip(-1)]))
    except NotStraight:
        return None
    one, other = tree_leaves(first), tree_leaves(second)
    return first if len(one) == len(other) and all(map(_is_same, one, other)) else None


def _is_same(one: Any, other: Any) -> bool:
    if isinstance(one, Tensor) or isinstance(other, Tensor):
        return one is other or (isinstance(one, Tensor) and isinstance(other, Tensor) and one.equal(other))
    return bool(one == other)


def _record(function: Callable[[Tensor], Any], x: Tensor) -> list[Operation]:
    given = x.clone()  # no leaf, which could not be written to
    recorder = _Recorder(given)
    with recorder:
        result = function(given)
    if not recorder.operations or recorder.value_of(result) is not recorder.operations[-1].result:
        raise NotStraight
    if recorder.value_of(given).number != 0:  # its caller would see that it was written to
        raise NotStraight
    return recorder.operations


class _Recorder(TorchFunctionMode):
    def __init__(self, x: Tensor) -> None:
        super().__init__()
        self.rows = len(x)
        self.operations: list[Operation] = []
        # Each tensor is kept, so that no other gets its id.
        self.known = {id(x): (x, x._version, Value(0, tuple(x.shape[1:])))}

    def value_of(self, leaf: Any) -> Any:
        if id(leaf) not in self.known:
            return leaf
        _, version, value = self.known[id(leaf)]
        if leaf._version != version:  # it was written to through a view
            raise NotStraight
        return value

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, _name_of(function)
        if name in SHAPE_QUESTIONS:
            return function(*args, **kwargs)
        if name.endswith("_") and not name.endswith("__") and args and id(args[0]) not in self.known:
            raise NotStraight  # before a recording has changed the model's state
        with_values, settings = tree_map(self.value_of, (args, kwargs))
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        versions = [tensor._version for tensor in tensors]
        result = function(*args, **kwargs)
        written = [tensor for tensor, version in zip(tensors, versions, strict=True) if tensor._version != version]
        if any(tensor is not args[0] or id(tensor) not in self.known for tensor in written):
            raise NotStraight
        if any(id(tensor) in self.known for tensor in tensors):
            self._note(name, function, with_values, settings, result, in_place=bool(written))
        return result

    def _note(
        self, name: str, function: Callable[..., Any], args: Any, kwargs: Any, result: Any, *, in_place: bool
    ) -> None:
        if not isinstance(result, Tensor) or result.shape[:1] != (self.rows,) or result.dtype != torch.float32:
            raise NotStraight
        if id(result) in self.known and not in_place:  # as dropout leaves it
            return
        value = Value(len(self.operations) + 1, tuple(result.shape[1:]))
        self.known[id(result)] = result, result._version, value
        if name in RESHAPES and args and not in_place:
            self.operations.append(Operation("reshape", None, args[:1], {}, value, in_place=False))
        else:
            self.operations.append(Operation(name.strip("_"), function, args, kwargs, value, in_place))


def _name_of(function: Any) -> str:
    """That of a property's getter is the property's."""
    name: str = getattr(function, "__name__", "")
    return getattr(function.__self__, "__name__", "") if name == "__get__" else name
