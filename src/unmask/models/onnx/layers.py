"""ONNX's layers in torch: convolutions, pools, norms, resizes, recurrent layers and scikit-learn's linear steps."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from unmask.errors import imported
from unmask.models.onnx.nodes import OPERATORS, Operator, listed, operator, session_for

Sizes = list[int] | tuple[int, ...]


def _padding(
    x: Tensor, kernel: Sizes, strides: Sizes, dilations: Sizes, pads: Sizes = (), auto_pad: str = "NOTSET"
) -> tuple[list[int], list[int]]:
    """The padding before and after each spatial axis."""
    if not auto_pad.startswith("SAME"):
        return [*pads[: len(kernel)]] or [0] * len(kernel), [*pads[len(kernel) :]] or [0] * len(kernel)
    totals = [
        max(0, (math.ceil(size / stride) - 1) * stride + (taps - 1) * dilation + 1 - size)
        for size, taps, stride, dilation in zip(x.shape[2:], kernel, strides, dilations, strict=True)
    ]
    less, more = [total // 2 for total in totals], [total - total // 2 for total in totals]
    return (less, more) if auto_pad == "SAME_UPPER" else (more, less)


def _padded(x: Tensor, before: Sizes, after: Sizes, value: float = 0) -> Tensor:
    return F.pad(x, [side for pair in zip(before[::-1], after[::-1], strict=True) for side in pair], value=value)


def _ones(given: Sizes, x: Tensor) -> list[int]:
    return [*given] or [1] * (x.ndim - 2)


@operator("Conv")
def _convolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    kernel_shape: Sizes = (),
    strides: Sizes = (),
    dilations: Sizes = (),
    group: int = 1,
    **padding: Any,
) -> Tensor:
    strides, dilations = _ones(strides, x), _ones(dilations, x)
    before, after = _padding(x, weight.shape[2:], strides, dilations, **padding)
    if before != after:
        x, before = _padded(x, before, after), [0] * len(before)
    return (F.conv1d, F.conv2d, F.conv3d)[x.ndim - 3](x, weight, bias, strides, before, dilations, group)


@operator("ConvInteger")
def _convolve_integers(x: Tensor, weight: Tensor, *zeros: Tensor, **settings: Any) -> Any:
    x_zero, weight_zero = (zero.float().reshape(-1, *[1] * (x.ndim - 1)) for zero in (*zeros, *x.new_zeros(2))[:2])
    return _convolve(x.float() - x_zero, weight.float() - weight_zero, **settings)


@operator("ConvTranspose")
def _convolve_transposed(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    kernel_shape: Sizes = (),
    strides: Sizes = (),
    dilations: Sizes = (),
    group: int = 1,
    pads: Sizes = (),
    output_padding: Sizes = (),
    auto_pad: str = "NOTSET",
) -> Tensor:
    if auto_pad.startswith("SAME"):
        raise NotImplementedError("automatic padding")
    function = (F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d)[x.ndim - 3]
    full = function(x, weight, bias, _ones(strides, x), 0, [*output_padding] or 0, group, _ones(dilations, x))
    before, after = _padding(x, weight.shape[2:], (), (), [-side for side in pads])
    return _padded(full, before, after)


@operator("MaxPool")
def _max_pool(
    x: Tensor,
    kernel_shape: Sizes,
    strides: Sizes = (),
    dilations: Sizes = (),
    ceil_mode: int = 0,
    storage_order: int = 0,
    **padding: Any,
) -> Any:
    strides, dilations = _ones(strides, x), _ones(dilations, x)
    before, after = _padding(x, kernel_shape, strides, dilations, **padding)
    if not _torch_pads(kernel_shape, before, after):
        x, before = _padded(x, before, after, torch.finfo(x.dtype).min), [0] * len(before)
    pool = (F.max_pool1d, F.max_pool2d, F.max_pool3d)[x.ndim - 3]
    return pool(x, kernel_shape, strides, before, dilations, ceil_mode=bool(ceil_mode))


@operator("AveragePool")
def _average_pool(
    x: Tensor,
    kernel_shape: Sizes,
    strides: Sizes = (),
    dilations: Sizes = (),
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    **padding: Any,
) -> Tensor:
    if max(dilations := _ones(dilations, x)) > 1:
        raise NotImplementedError("dilation")
    before, after = _padding(x, kernel_shape, strides := _ones(strides, x), dilations, **padding)
    function = (F.avg_pool1d, F.avg_pool2d, F.avg_pool3d)[x.ndim - 3]
    if _torch_pads(kernel_shape, before, after):
        return function(x, kernel_shape, strides, before, bool(ceil_mode), bool(count_include_pad))
    ones = torch.ones(1, 1, *x.shape[2:], dtype=x.dtype, device=x.device)
    means, inside = (
        function(_padded(own, before, after), kernel_shape, strides, 0, bool(ceil_mode)) for own in (x, ones)
    )
    return means if count_include_pad else means / inside


def _torch_pads(kernel: Sizes, before: Sizes, after: Sizes) -> bool:
    return before == after and all(2 * side <= taps for side, taps in zip(before, kernel, strict=True))


OPERATORS.update(
    GlobalAveragePool=lambda x: x.mean([*range(2, x.ndim)], keepdim=True),
    GlobalMaxPool=lambda x: x.amax([*range(2, x.ndim)], keepdim=True),
    InstanceNormalization=lambda x, scale, bias, epsilon=1e-5: F.group_norm(x, x.shape[1], scale, bias, epsilon),
    LpNormalization=lambda x, axis=-1, p=2: F.normalize(x, p, axis),
    LRN=lambda x, size, alpha=1e-4, beta=0.75, bias=1: F.local_response_norm(x, size, alpha, beta, bias),
)


@operator("BatchNormalization")
def _batch_norm(
    x: Tensor, *parts: Tensor, epsilon: float = 1e-5, momentum: float = 0.9, spatial: int = 1, training_mode: int = 0
) -> Tensor:
    scale, bias, *running = parts
    mean, variance = (None, None) if training_mode else running
    return F.batch_norm(x, mean, variance, scale, bias, bool(training_mode), eps=epsilon)


@operator("LayerNormalization")
def _layer_norm(
    x: Tensor, scale: Tensor, bias: Tensor | None = None, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    scaled = F.layer_norm(x, x.shape[axis:], eps=epsilon) * scale
    return scaled if bias is None else scaled + bias


@operator("Resize", "Upsample")
def _resize(x: Tensor, *inputs: Tensor | None, opset: int, axes: Sizes = (), **settings: Any) -> Tensor:
    """A resize is a matrix for each axis, whatever its mode."""
    if opset < 11:
        inputs = (None, settings.pop("scales", None) or inputs[0])
        settings |= {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    if {"tf_crop_and_resize", "not_larger", "not_smaller"} & {*settings.values()}:
        raise NotImplementedError("cropping, or keeping the aspect ratio")
    scales, sizes = (listed(own) for own in (*inputs, None, None)[1:3])
    for axis, goal in zip(axes or range(x.ndim), scales or sizes, strict=True):
        if goal != (1 if scales else x.shape[axis]):
            weights = _interpolation(x.shape[axis], goal, tuple(settings.items()))
            x = (x.movedim(axis, -1) @ torch.as_tensor(weights, dtype=x.dtype, device=x.device)).movedim(-1, axis)
    return x


@functools.lru_cache(maxsize=256)
def _interpolation(length: int, goal: float | int, settings: tuple[tuple[str, Any], ...]) -> Any:
    """What ONNX Runtime makes of each unit vector, at a scale (a float) or at a size (an int)."""
    by_scale = isinstance(goal, float)
    feed = {"x": np.eye(length, dtype=np.float32)}
    feed["goal"] = np.array([1, goal], np.float32) if by_scale else np.array([length, goal], np.int64)
    names = ["x", "", "goal"] if by_scale else ["x", "", "", "goal"]
    node = imported("onnx", "onnx").helper.make_node("Resize", names, ["y"], **dict(settings))
    return session_for(node, {"": 19}, feed).run(None, feed)[0]


@operator("GridSample")
def _sample(
    x: Tensor, grid: Tensor, mode: str = "linear", padding_mode: str = "zeros", align_corners: int = 0
) -> Tensor:
    mode = {"linear": "bilinear", "cubic": "bicubic"}.get(mode, mode)
    return F.grid_sample(x, grid, mode, padding_mode, bool(align_corners))


@operator("LSTM")
def _lstm(x: Tensor, *inputs: Tensor | None, input_forget: int = 0, **settings: Any) -> tuple[Tensor, ...]:
    def step(from_input: Tensor, weights: Tensor, bias: Tensor, hidden: Tensor, cell: Tensor) -> list[Tensor]:
        enter, leave, keep, new = (from_input + F.linear(hidden, weights, bias)).chunk(4, 1)
        cell = keep.sigmoid() * cell + enter.sigmoid() * new.tanh()
        return [leave.sigmoid() * cell.tanh(), cell]

    if input_forget:
        raise NotImplementedError("coupled gates")
    return _recur(step, 2, x, *inputs, **settings)


@operator("GRU")
def _gru(x: Tensor, *inputs: Tensor | None, linear_before_reset: int = 0, **settings: Any) -> tuple[Tensor, ...]:
    def step(from_input: Tensor, weights: Tensor, bias: Tensor, hidden: Tensor) -> list[Tensor]:
        given, own = from_input.chunk(3, 1), F.linear(hidden, weights, bias).chunk(3, 1)
        keep, reset = (given[0] + own[0]).sigmoid(), (given[1] + own[1]).sigmoid()
        last = slice(2 * hidden.shape[1], None)
        recalled = reset * own[2] if linear_before_reset else F.linear(reset * hidden, weights[last], bias[last])
        return [(1 - keep) * (given[2] + recalled).tanh() + keep * hidden]

    return _recur(step, 1, x, *inputs, **settings)


def _recur(
    step: Any, states: int, x: Tensor, *inputs: Any, hidden_size: int, direction: str = "forward", layout: int = 0
) -> tuple[Tensor, ...]:
    """Runs a recurrent layer's `step` over time. Returns every hidden state, and then the last of each kind."""
    (entering, recurrent), (biases, lengths, *initial) = inputs[:2], (*inputs, *[None] * 4)[2 : 4 + states]
    if layout or len(inputs) > 4 + states or any(length != len(x) for length in listed(lengths)):
        raise NotImplementedError("peepholes, batches first, or sequences of several lengths")
    outputs = []
    for side, order in enumerate({"forward": [1], "reverse": [-1], "bidirectional": [1, -1]}[direction]):
        first, second = (entering.new_zeros(2 * entering.shape[1]) if biases is None else biases[side]).chunk(2)
        state = [x.new_zeros(x.shape[1], hidden_size) if own is None else own[side] for own in initial]
        hidden = []
        for from_input in F.linear(x, entering[side], first).unbind()[::order]:
            hidden.append((state := step(from_input, recurrent[side], second, *state))[0])
        outputs.append((torch.stack(hidden[::order]), *state))
    every, *last = zip(*outputs, strict=True)
    return torch.stack(every, 1), *map(torch.stack, last)


# What skl2onnx writes for a linear model. The label is ONNX Runtime's to give.

_TRANSFORMS: dict[str, Operator] = {"NONE": lambda x: x, "LOGISTIC": torch.sigmoid, "SOFTMAX": lambda x: x.softmax(1)}


def _like(x: Tensor, values: Sequence[float]) -> Tensor:
    return torch.tensor(values, dtype=x.dtype, device=x.device)


@operator("LinearRegressor")
def _linear(
    x: Tensor, coefficients: Sequence[float], intercepts: Sequence[float] = (0,), post_transform: str = "NONE", **_: Any
) -> Any:
    return _TRANSFORMS[post_transform](x @ _like(x, coefficients).reshape(-1, x.shape[1]).T + _like(x, intercepts))


OPERATORS.update(
    LinearClassifier=lambda x, **settings: (None, _linear(x, **settings)),
    Scaler=lambda x, offset=(0,), scale=(1,): (x - _like(x, offset)) * _like(x, scale),
    Normalizer=lambda x, norm: F.normalize(x, {"L1": 1, "L2": 2}[norm]),
    ZipMap=lambda x, classlabels_int64s=(), classlabels_strings=(): x,
)
