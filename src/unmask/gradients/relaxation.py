"""Carry gradients through integers and booleans.

Such a tensor cannot hold a gradient, so it gets a relaxation: a float tensor that does. Operations on it are repeated
on the relaxation, and a result that is a float again takes its gradient from there.
"""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from unmask.attacks.softening import soft_step
from unmask.gradients import operations as ops
from unmask.gradients.operations import Call
from unmask.gradients.surrogates import straight_through

_VIEWS = {"view", "reshape", "flatten", "squeeze", "unsqueeze", "contiguous", "clone", "cpu", "cuda", "detach"}
_CASTS = ops.CASTS | {"float", "double", "half", "bfloat16", "bool"}


@dataclass
class Relaxation:
    value: Tensor
    weights: Tensor | None = None  # for an index that was chosen: (entries, choices)


class Relaxations(dict[Tensor, Relaxation]):
    """The relaxations of the integer and boolean tensors of one forward pass."""

    def __contains__(self, value: object) -> bool:
        return isinstance(value, Tensor) and super().__contains__(value)  # other arguments may have no hash

    def attach(self, tensor: Tensor, stand_in: Tensor, weights: Tensor | None = None) -> None:
        if stand_in.requires_grad and stand_in.numel() == tensor.numel():
            exact = straight_through(tensor.to(stand_in.dtype), stand_in.reshape(tensor.shape))
            weights = None if weights is None else weights.reshape(tensor.numel(), -1)
            self[tensor] = Relaxation(exact, weights)

    def run(self, call: Call) -> Any:
        """Runs a call on tensors that have relaxations, and passes their gradients on to its results."""
        first, stand_in = call.argument(0), None
        # Most operations have no meaning for floats, and then the gradient simply ends.
        with suppress(RuntimeError, TypeError, IndexError, ValueError, AttributeError):
            stand_in = self._stand_in(call)  # before the call, which may work in place
        weights = self[first].weights if first in self and call.name in _VIEWS | _CASTS else None
        result, repaired = call.run(), {}
        made = list(ops.tensors_in(first if call.in_place else result))
        pairs = zip(made, ops.tensors_in(stand_in), strict=False)
        for tensor, soft in (pair for pair in pairs if pair[1].requires_grad):
            if ops.is_whole(tensor):
                self.attach(tensor, soft, weights)
            elif soft.numel() == tensor.numel():
                repaired[tensor] = straight_through(tensor, soft.reshape(tensor.shape))
                if call.in_place:
                    tensor.copy_(repaired.pop(tensor))
        return ops.mapped(result, lambda tensor: repaired.get(tensor, tensor))

    def _float(self, value: Any) -> Any:
        if value in self:
            return self[value].value
        return value.float() if isinstance(value, Tensor) and ops.is_whole(value) else value

    def _stand_in(self, call: Call) -> Any:
        name, first, second = call.name, call.argument(0), call.argument(1)
        a, b = self._float(first), self._float(second)
        logical = isinstance(first, Tensor) and first.dtype == torch.bool
        if name in _CASTS or name in ops.CUTS:
            return a if first in self else None
        if name in ("and", "or"):
            return (a * b if name == "and" else a + b - a * b) if logical else a + b  # a mask of bits is a rounding
        if name == "invert":
            return -a
        if name in ("rshift", "lshift"):
            return a * 2.0 ** (b if name == "lshift" else -b)
        if name == "floor_divide":
            return a / b
        if name in ops.SAWTEETH:
            return None
        if name in ops.COMPARISONS:
            return soft_step(ops.COMPARISONS[name] * (a - b))
        if name == "eq":
            return 1 / (1 + (a - b + 1e-3).square())
        if name == "where":
            condition, chosen = (a, b) if logical else (b, a)  # the method takes its condition second
            return _blend(condition, chosen, self._float(call.argument(2, "other")))
        if name == "masked_fill":
            return _blend(b, call.argument(2, "value"), a)
        if name == "setitem" and second in self and second.dtype == torch.bool:
            is_scalar = not isinstance(call.args[2], Tensor) or call.args[2].ndim == 0
            return _blend(b, call.args[2], a.clone()) if is_scalar else None
        if name == "one_hot":
            return self._choice_weights(first, call.argument(1, "num_classes"))
        if (lookup := self._lookup(call)) is not None:
            return lookup
        index_at = 1 if name in ("getitem", "setitem") else 2 if name in ("gather", "index_select") else None
        indices = set(ops.tensors_in(call.argument(index_at, "index"))) if index_at else set()
        if call.in_place and name == "setitem":
            (filled := a.clone())[second] = self._float(call.args[2])
            return filled
        return call.run_on(lambda tensor: tensor if tensor in indices else self._float(tensor).clone())

    def _choice_weights(self, index: Tensor, count: int) -> Tensor:
        relaxed = self[index]
        if relaxed.weights is not None:
            padded = torch.nn.functional.pad(relaxed.weights, (0, count - relaxed.weights.shape[1]))
            return padded.reshape(*index.shape, count)
        levels = torch.arange(count).to(relaxed.value)
        return (-(relaxed.value[..., None] - levels).square()).softmax(-1)

    def _lookup(self, call: Call) -> Tensor | None:
        """Reads a table at a relaxed index, as a blend of its entries or as the entry plus the table's local trend."""
        if call.name == "embedding":  # the function and the aten operator order these differently
            index, table = sorted(call.args[:2], key=Tensor.is_floating_point)
        elif call.name in ("getitem", "take") or (call.name in ("index_select", "gather") and call.args[1] == 0):
            table, index = call.args[0], call.args[-1]
            index = index[0] if isinstance(index, list | tuple) and len(index) == 1 else index
        else:
            return None
        if index not in self or index.dtype == torch.bool:
            return None
        relaxed, table = self[index], self._float(table)
        table = table.flatten() if call.name == "take" else table
        if relaxed.weights is not None:
            blend: Tensor = relaxed.weights.to(table.dtype) @ table.reshape(len(table), -1)
            return blend.reshape(*index.shape, *table.shape[1:])
        reach = max(1, len(table) // 8)  # wide enough to see past the steps of the table itself
        index = index.long()
        low, high = (index - reach).clamp(min=0), (index + reach).clamp(max=len(table) - 1)
        spread = (..., *[None] * (table.ndim - 1))
        trend = (table[high] - table[low]).detach() / (high - low).clamp(min=1)[spread]
        read: Tensor = table[index] + trend * relaxed.value[spread]
        return read


def _blend(share: Tensor, chosen: Any, other: Any) -> Tensor:
    """`where`, with a gradient for the condition. The branch not taken may be NaN or infinite."""
    taken, left = (torch.as_tensor(side, device=share.device) for side in (chosen, other))
    return torch.where(share > 0.5, taken, left) + share * (taken - left).detach().nan_to_num(0, 0, 0)
