"""Apply a set of repairs to one forward pass. Every value stays as it was; only the graph behind it changes."""

from collections import OrderedDict
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function
from torch.overrides import TorchFunctionMode
from torch.utils.hooks import RemovableHandle

from unmask.gradients import operations as ops
from unmask.gradients import places, surrogates
from unmask.gradients.functions import Backward, Forward, true_backward
from unmask.gradients.operations import Call
from unmask.gradients.shadows import Shadows
from unmask.gradients.surrogates import graft
from unmask.gradients.suspects import Family, Suspect
from unmask.gradients.trace import INPUT, Key, arrival, key_of

_NAMES: dict[Family, Collection[str]] = {
    "step": surrogates.FLOAT_STEPS | surrogates.WHOLE_STEPS,
    "squash": ops.SQUASHES,
    "ripple": ops.RIPPLES,
    "singular": ops.SINGULAR,
    "cut": ops.CUTS,
    "hook": {"register_hook"},
}


class Repairer(TorchFunctionMode):
    def __init__(self, repairs: Collection[Suspect]) -> None:
        super().__init__()
        self.repairs = repairs
        families = {repair.family for repair in repairs}
        self._family_of = {name: family for family in _NAMES.keys() & families for name in _NAMES[family]}
        self._lifts_no_grad = "no_grad" in families
        self._bypasses = {repair.key: repair.detail for repair in repairs if repair.family in ("stage", "outside")}
        self._watched = {repair.key for repair in repairs if repair.family == "readout"} | self._bypasses.keys()
        self._watched |= {start for bypass in self._bypasses.values() for start in bypass.starts}
        self._watched_shapes = {key[:2] for key in self._watched}
        self._watched_names = {key[0] for key in self._watched}
        self._busy, self._unwrapping = False, 0
        self.hooks: list[Suspect] = []  # met on the way: code often adds one only to a tensor that has a gradient
        self.begin(None)

    def begin(self, inputs: Tensor | None) -> None:
        """Forget the last pass."""
        self.seen: dict[Key, Tensor] = {} if inputs is None else {INPUT: inputs.clone()}  # latest last
        self._shadows = Shadows()

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        call = Call.of(function, args, kwargs)
        if self._busy:
            return call.run()
        if not torch.is_grad_enabled() and self._needs_gradients(call):
            with torch.inference_mode(False), torch.enable_grad():
                return self._watch(call)
        return self._watch(call)

    def through_function(
        self, cls: type[Function], forward: Forward, args: tuple[Any, ...]
    ) -> tuple[Any, Backward | None]:
        if Suspect("function", places.here(), cls) not in self.repairs:
            return forward(*args), None
        with torch.enable_grad():
            self._busy = True
            leaves = [ops.mapped(arg, lambda t: t.detach().requires_grad_(t.requires_grad)) for arg in args]
            copies = [ops.mapped(leaf, Tensor.clone) for leaf in leaves]
            self._busy, self._unwrapping = False, self._unwrapping + 1
            result = forward(*copies)
        self._busy, self._unwrapping = True, self._unwrapping - 1
        values = ops.mapped(result, lambda tensor: tensor.detach().clone())
        # A forward pass that leaves torch has no derivative but the hand-written one.
        differentiable = any(tensor.requires_grad for tensor in ops.tensors_in(result))
        self._busy = False
        return values, true_backward(leaves, result) if differentiable else None

    def _needs_gradients(self, call: Call) -> bool:
        if not (self._lifts_no_grad or self._unwrapping):
            return False
        computed = any(tensor.grad_fn is not None or tensor in self._shadows for tensor in call.inputs())
        if not computed and not torch.is_inference_mode_enabled():  # whose constants autograd would refuse
            return False
        return bool(self._unwrapping) or Suspect("no_grad", places.where_gradients_stop()) in self.repairs

    def _watch(self, call: Call) -> Any:
        """Note the tensors at which stages start, and give those at which they end the gradient of the start."""
        if arrival(call.name) in self._watched_names:
            for tensor in call.inputs():
                self._at_waist(arrival(call.name), tensor, in_place=True)
        result = self._repaired(call)
        if call.name in self._watched_names:
            if call.in_place:
                self._at_waist(call.name, call.args[0], in_place=True)
            else:
                result = ops.mapped(result, lambda tensor: self._at_waist(call.name, tensor, in_place=False))
        return result

    def _at_waist(self, name: str, tensor: Tensor, *, in_place: bool) -> Tensor:
        if (name, tuple(tensor.shape[1:])) not in self._watched_shapes or ops.is_whole(tensor):
            return tensor
        if (key := key_of(name, tensor)) not in self._watched:
            return tensor
        with torch.enable_grad():
            bypass = self._bypasses.get(key)
            starts = [value for start, value in self.seen.items() if bypass and start in bypass.starts]
            if bypass and starts and len(starts[-1]) == len(tensor):
                repaired = graft(tensor, bypass.alignment(starts[-1]))
                if in_place and tensor.is_leaf:  # a leaf that wants a gradient cannot be written to
                    tensor.requires_grad_(False)
                tensor = tensor.copy_(repaired) if in_place else repaired
            self.seen.pop(key, None)
            self.seen[key] = tensor.clone()
        return tensor

    def _repaired(self, call: Call) -> Any:
        name, first = call.name, call.argument(0)
        if name == "register_hook" and (hook := Suspect("hook", places.here())) not in self.hooks:
            self.hooks.append(hook)
        if name in ops.EXITS:
            return call.run_on(Tensor.detach)
        if isinstance(first, Tensor) and first.grad_fn is not None and name in _LEAF_ONLY:
            return _LEAF_ONLY[name](call)
        if self._shadows and any(tensor in self._shadows for tensor in call.inputs()):
            return self._shadowed(call)
        family = "cut" if self._unwrapping and name in ops.CUTS else self._family_of.get(name)
        if family is None or not any(tensor.requires_grad for tensor in call.inputs()):
            return call.run()
        if not (self._unwrapping and family == "cut") and Suspect(family, places.here()) not in self.repairs:
            return call.run()
        if family == "hook":
            return RemovableHandle(OrderedDict())
        if family == "singular":
            return call.run() if call.in_place else call.run_on(_scrubbed)
        if family == "cut":
            source = call.inputs()[0]
            return source.view_as(source) if name in ("detach", "data") else graft(call.run_on(Tensor.detach), source)
        return self._smoothed(call, family)

    def _smoothed(self, call: Call, family: Family) -> Any:
        if call.name in surrogates.WHOLE_STEPS:
            result = call.run()
            whole = [tensor for tensor in ops.tensors_in(result) if ops.is_whole(tensor)]
            if whole and torch.is_grad_enabled() and (soft := surrogates.for_whole_step(call)):
                self._shadows.attach(whole[0], *soft)
            return result
        value = call.run_on(lambda tensor: tensor.detach().clone())
        if family == "step":
            stand_in = surrogates.for_float_step(call)
        else:
            stand_in = surrogates.for_squash(call, value) if family == "squash" else 0 * call.args[0]
        return call.args[0].copy_(graft(value, stand_in)) if call.in_place else graft(value, stand_in)

    def _shadowed(self, call: Call) -> Any:
        stand_in, weights = self._shadows.stand_in(call), self._shadows.weights_after(call)
        result = call.run()
        made = list(ops.tensors_in(call.args[0] if call.in_place else result))
        pairs = zip(made, ops.tensors_in(stand_in), strict=False)
        grafted = {}
        for tensor, soft in (pair for pair in pairs if pair[1].requires_grad):
            if ops.is_whole(tensor):
                self._shadows.attach(tensor, soft, weights)
            elif soft.numel() == tensor.numel():
                grafted[id(tensor)] = graft(tensor, soft.reshape(tensor.shape))
                if call.in_place:
                    tensor.copy_(grafted.pop(id(tensor)))
        return ops.mapped(result, lambda tensor: grafted.get(id(tensor), tensor))


def _scrubbed(tensor: Tensor) -> Tensor:
    if not tensor.requires_grad or not torch.is_grad_enabled():
        return tensor
    alias = tensor.view_as(tensor)
    alias.register_hook(lambda gradient: None if gradient is None else gradient.nan_to_num(0, 0, 0))
    return alias


def _as_leaf(call: Call) -> Tensor:
    tensor: Tensor = call.args[0]
    with suppress(RuntimeError):
        tensor.retain_grad()
    return tensor


# A tensor that the model believes to be detached may now hang in our graph. It must still act as a leaf,
# and the model's own backward passes must leave that graph standing.
_LEAF_ONLY: dict[str, Callable[[Call], Any]] = {
    "requires_grad": lambda call: _as_leaf(call) if call.in_place else call.run(),
    "set_requires_grad": _as_leaf,
    "deepcopy": lambda call: call.args[0].clone(),
    "backward": lambda call: call.function(*call.args[:2], **{**call.kwargs, "retain_graph": True}),
}
