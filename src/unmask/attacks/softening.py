"""Give each hard unit a soft slope in the backward pass, while the forward pass stays exact.

A ReLU that is just off passes no gradient, though the budget could switch it on. A sigmoid slope, as wide as the
budget moves that layer, lets its gradient through. This does in one pass what noisy gradients do in several. Lee and
Chandrakasan (2020) first used soft slopes against switching units; the measured widths are ours.

A sign or a comparison has no slope until a repair gives it `soft_step`. That is as wide as the layer's values, which
spreads the gradient over units that the budget cannot flip. So searches narrow it to the measured width too.
A repaired rounding has a slope of 1 everywhere, which searches gather around its jumps in the same way.
"""

from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode, handle_torch_function, has_torch_function

from unmask.core.shard import Layer, Widths
from unmask.targets.base import Target
from unmask.targets.model import applied
from unmask.targets.slopes import LOWEST, Parts, passed_back, slope_inputs

RELU, STEP, STAIRS = "relu", "step", "stairs"
_IN_PLACE = {torch.relu_, Tensor.relu_, torch.ops.aten.relu_.default}
_RELUS = {F.relu, torch.relu, Tensor.relu, torch.ops.aten.relu.default, *_IN_PLACE}

LEAST_STRENGTH = {RELU: 0, STEP: 0.25, STAIRS: 0.25}  # a step has no slope of its own to fade to
FLAT = 1e-2, LOWEST  # a steepness and a lowest argument that give a lane's stairs an even slope


def soft_step(values: Tensor) -> Tensor:
    """A sigmoid wide enough that a typical entry lies on its slope, unless a search has softened it otherwise."""
    if has_torch_function((values,)):
        stepped: Tensor = handle_torch_function(soft_step, (values,), values)
        return stepped
    return (values * _usual_steepness(values)).sigmoid()


def soft_stairs(values: Tensor) -> Tensor:
    """Stands for a rounding that jumps at each whole number. Its slope is 1, unless a search has softened it."""
    if has_torch_function((values,)):
        climbed: Tensor = handle_torch_function(soft_stairs, (values,), values)
        return climbed
    return values.clone()


_UNITS: dict[object, str] = {soft_step: STEP, soft_stairs: STAIRS, **dict.fromkeys(_RELUS, RELU)}


def _usual_steepness(values: Tensor) -> Tensor:
    return 2 / values.detach().abs().nan_to_num(0, 0, 0).mean().clamp(min=1e-30)


class Slopes(NamedTuple):
    widths: Widths
    strength: float  # the slopes are this many times as wide as measured

    def steepness(self, layer: Layer, turn: int) -> float | None:
        """For the layer of this sort whose turn it is. One query may call the model often, so layers come round."""
        widths = self.widths.get(layer)
        width = widths[turn % len(widths)] if widths else 0
        width *= max(self.strength, LEAST_STRENGTH[layer.unit])
        return 1 / width if width > 1e-20 else None


class HardUnits(TorchFunctionMode, ABC):
    """Within this context `unit` takes the place of every ReLU, step and rounding."""

    @abstractmethod
    def unit(self, layer: Layer, x: Tensor) -> Tensor | None:
        """Where it returns None, the unit itself runs."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _UNITS and args:
            out = self.unit(Layer(_UNITS[func], tuple(args[0].shape[1:])), args[0])
            if out is not None:
                return args[0].copy_(out) if func in _IN_PLACE or kwargs.get("inplace") else out
        return func(*args, **kwargs)


def measure_widths(oracle: Target, x: Tensor, moved: Tensor) -> Widths:
    """Returns the root mean square change of each hard unit's input between two batches."""
    widths = defaultdict(list)
    for (layer, old), (_, new) in zip(_inputs_of_units(oracle, x), _inputs_of_units(oracle, moved), strict=False):
        if old.shape == new.shape:
            widths[layer].append(float((new - old).square().mean().sqrt().nan_to_num(0, 0)))
    return dict(widths)


class _Watched(HardUnits):
    def __init__(self) -> None:
        super().__init__()
        self.inputs: list[tuple[Layer, Tensor]] = []

    def unit(self, layer: Layer, x: Tensor) -> None:
        self.inputs.append((layer, x.detach().to(torch.float32, copy=True)))


def _inputs_of_units(oracle: Target, x: Tensor) -> list[tuple[Layer, Tensor]]:
    # The model runs as searches run it: without gradients it gets no repairs, and may not run in torch at all.
    with (watched := _Watched()), torch.enable_grad():
        oracle.forward(oracle.batching.sized(x).detach().requires_grad_())
    return watched.inputs


class Softened(HardUnits):
    """A context that gives each search in a batch its own slopes. Each comes with its number of lanes."""

    def __init__(self, searches: Sequence[tuple[int, Slopes | None]]) -> None:
        super().__init__()
        self.lanes = [count for count, _ in searches]
        self.slopes = [slopes for _, slopes in searches]
        self.turns = Counter[Layer]()

    def relu_slopes(self, shape: tuple[int, ...], rows: int) -> Parts | None:
        return self._parts(Layer(RELU, shape), rows)

    def unit(self, layer: Layer, x: Tensor) -> Tensor | None:
        # In too narrow a format, the lanes cannot have slopes of their own.
        rows = len(x) if x.ndim and x.dtype != torch.float16 else None
        if not x.requires_grad or (parts := self._parts(layer, rows)) is None:
            return None
        if layer.unit == RELU:
            return applied(_SoftRelu, x, parts)
        function = {STEP: _SoftStep, STAIRS: _SoftStairs}[layer.unit]
        if len(parts) == 1:
            return applied(function, x, parts[0][1], LOWEST)
        usual = FLAT if layer.unit == STAIRS else (float(_usual_steepness(x)), LOWEST)
        pairs = [(steepness, LOWEST) if steepness else usual for count, steepness in parts for _ in range(count)]
        return applied(function, x, *x.new_tensor(pairs).T.reshape(2, -1, *[1] * len(layer.shape)))

    def _parts(self, layer: Layer, rows: int | None) -> Parts | None:
        each = [slopes and slopes.steepness(layer, self.turns[layer]) for slopes in self.slopes]
        self.turns[layer] += 1
        soft = [steepness for steepness in each if steepness]
        if not soft:
            return None
        if rows != sum(self.lanes):  # in a batch that has been rearranged, the lanes cannot be told apart
            return [(0, sum(soft) / len(soft))]
        return [*zip(self.lanes, each, strict=True)]


class _SoftRelu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, parts: Parts) -> Tensor:
        ctx.kept, ctx.parts = slope_inputs(x, parts), parts
        return x.relu()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return passed_back(gradient, ctx.kept, ctx.parts), None


class _SoftUnit(torch.autograd.Function):
    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient * ctx.saved_tensors[0], None, None


class _SoftStep(_SoftUnit):
    @staticmethod
    def forward(ctx: Any, x: Tensor, steepness: Any, lowest: Any) -> Tensor:
        level: Tensor = (x * steepness).clamp_(lowest, -lowest).sigmoid_()
        ctx.save_for_backward(steepness * level * (1 - level))
        return level


class _SoftStairs(_SoftUnit):
    @staticmethod
    def forward(ctx: Any, x: Tensor, steepness: Any, lowest: Any) -> Tensor:
        """The slope of the nearest jump's sigmoid, scaled to a mean of 1 between two jumps."""
        level = ((x - x.round()) * steepness).clamp_(lowest, -lowest).sigmoid_()
        rise = torch.as_tensor(steepness / 4).tanh().clamp(min=1e-30)
        ctx.save_for_backward(steepness / rise * level * (1 - level))
        return x.clone()
