"""Tell what a module's `predict` does beyond its `forward`, by comparing the torch calls that the two make.

Answers on a few rows cannot show that `predict` is the top score, since it may abstain in a narrow band. Its calls can:
they must be those of `forward`, followed only by steps such as a softmax and an argmax.
"""

import inspect
import re
import traceback
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

_ABOUT_FORM = {"shape", "size", "dim", "ndim", "numel", "__len__", "device", "dtype", "is_cuda", "is_floating_point"}
_COPIES = {"to", "type", "float", "double", "cpu", "detach", "data", "clone", "contiguous", "as_tensor", "tensor"}
_CARRIES = _COPIES | {"long", "int", "view", "reshape", "squeeze", "unsqueeze", "flatten", "ravel", "numpy", "tolist"}
_WRITES = re.compile(r"__(setitem|i(add|sub|mul|truediv|and|or))__|.*[a-z]_")
_FULL_FLOATS = (torch.float32, torch.float64)


class Step(NamedTuple):
    name: str
    sources: tuple[int, ...]  # the numbers of the values that it reads
    settings: tuple[Any, ...]  # its other arguments; a constant tensor is there by its identity


class Recording(TorchFunctionMode):
    """The torch calls of one run. Values are numbered as they are made, from 0 for the input."""

    def __init__(self, x: Any, watched: Callable[..., Any]) -> None:
        super().__init__()
        self.input, self.code = x, getattr(inspect.unwrap(watched), "__code__", None)
        self.entered = False  # whether the watched function has run
        self.steps: list[Step] = []
        self.makers: list[tuple[int, int, Any]] = [(-1, 0, None)]  # each value's step, place in its results, and dtype
        self.numbers, self.kept = {id(x): 0}, list[Any]()
        self.constants: dict[int, Tensor] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        named = [value for key, value in sorted((kwargs or {}).items()) if not key.startswith("_")]
        given = tree_leaves([args, named])
        made = [value for value in tree_leaves(result) if isinstance(value, Tensor)]
        if name in _ABOUT_FORM or not (made or any(isinstance(value, Tensor) for value in given)):
            return result
        stack = traceback.walk_stack(inspect.currentframe())
        self.entered = self.entered or any(frame.f_code is self.code for frame, _ in stack)
        number = self.number(given[0]) if given else None
        if name in _COPIES and number is not None and made and _keeps_values(given[0], result):
            self._name(result, number)
            return result
        if name == "numpy":
            result = _Exported.of(result, self)
        self.add(name, given, [result] if name in ("numpy", "tolist") else made)
        return result

    def number(self, value: Any) -> int | None:
        from_input = isinstance(value, Tensor) and isinstance(self.input, np.ndarray) and id(value) not in self.numbers
        if from_input and (value.data_ptr(), value.shape) == (self.input.ctypes.data, self.input.shape):
            return 0  # made by `from_numpy`, which no mode sees
        return self.numbers.get(id(value))

    def add(self, name: str, given: list[Any], made: list[Any]) -> None:
        numbers = [self.number(value) for value in given]
        settings = [self._setting(value) for value, number in zip(given, numbers, strict=True) if number is None]
        self.steps.append(Step(name, tuple(number for number in numbers if number is not None), tuple(settings)))
        for place, value in enumerate(made):
            self._name(value, len(self.makers))
            self.makers.append((len(self.steps) - 1, place, getattr(value, "dtype", None)))

    def _setting(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            self.constants[id(value)] = value
            return ("constant", id(value))
        return value if isinstance(value, int | float | None) else repr(value)

    def _name(self, value: Any, number: int) -> None:
        self.numbers[id(value)] = number
        if isinstance(value, Tensor):  # activations are not kept, so their ids come free again
            weakref.finalize(value, self.numbers.pop, id(value), None)
        else:
            self.kept.append(value)


class _Exported(np.ndarray[Any, Any]):
    """A tensor's values in NumPy, where no call is seen. They cannot be changed, and only their argmax is followed."""

    recording: Recording | None = None

    @classmethod
    def of(cls, values: Any, recording: Recording) -> "_Exported":
        exported: _Exported = np.asarray(values).view(cls)
        exported.recording, exported.flags.writeable = recording, False
        return exported

    def argmax(self, axis: Any = None, *args: Any, **kwargs: Any) -> Any:
        result = np.asarray(self).argmax(axis, *args, **kwargs)
        if self.recording is not None:
            result = _Exported.of(result, self.recording)
            self.recording.add("argmax", [self, axis], [result])
        return result


def _keeps_values(source: Any, result: Tensor) -> bool:
    floats = isinstance(source, np.ndarray) or source.is_floating_point()
    return result.dtype == source.dtype or (floats and result.dtype in _FULL_FLOATS)


def last_steps(forward: Recording, scores: Any, predict: Recording, output: Any, answer: Any) -> str | None:
    """A word for each step that turns the `scores` into the `answer` in predict's `output`, if that is all it does.

    If `forward` itself ends in a sigmoid or a softmax, that comes first, with a colon.
    """
    shared, start = len(forward.steps), forward.number(scores)
    if start is None or predict.steps[:shared] != forward.steps:
        return None
    further = predict.steps[shared:]
    making = {step for step, _, _ in predict.makers}
    if any(_WRITES.fullmatch(step.name) or at not in making for at, step in enumerate(further, shared)):
        return None  # it writes into a tensor, or reads a number on which it can branch
    if sum(step.name in ("numpy", "tolist") for step in further) > (len(output) if isinstance(output, tuple) else 1):
        return None
    if any(step.name == "tolist" for step in further) and output is not answer:  # a list cannot be made read-only
        return None
    words, number = list[str](), predict.number(answer)
    while number != start:
        if number is None or predict.makers[number][0] < shared:
            return None
        at, place, dtype = predict.makers[number]
        step = predict.steps[at]
        words.insert(0, _word(step, place, dtype, predict) if len(step.sources) == 1 else "other")
        number = step.sources[0] if step.sources else None
    return _ending(forward, start) + "".join(f"{word} " for word in words if word)


def _ending(forward: Recording, number: int) -> str:
    while number and (step := forward.steps[forward.makers[number][0]]).sources:
        if step.name not in _CARRIES:
            return f"{step.name}: " if step.name in ("sigmoid", "softmax", "log_softmax") else ""
        number = step.sources[0]
    return ""


def _word(step: Step, place: int, dtype: Any, recording: Recording) -> str:
    """What a step does to the order of a row's scores. It is empty if the step only carries them."""
    numbers = [setting for setting in step.settings if type(setting) in (int, float)]
    constants = [recording.constants[setting[1]] for setting in step.settings if isinstance(setting, tuple)]
    numbers += [float(constant.detach()) if constant.numel() == 1 else np.nan for constant in constants]
    along_classes = numbers in ([1], [-1])
    if step.name in _CARRIES:
        return "" if dtype in _FULL_FLOATS or not isinstance(dtype, torch.dtype) else "cast"
    if step.name in ("softmax", "log_softmax") and (along_classes or not numbers):
        return "softmax"
    if along_classes and (step.name, place) in (("argmax", 0), ("max", 1)):
        return "top"
    if step.name in ("div", "__truediv__", "mul", "__mul__", "__rmul__") and len(numbers) == 1 and numbers[0] > 0:
        return "scale"
    if step.name.strip("_") in ("gt", "ge") and numbers in ([0], [0.5]):
        return "positive" if numbers == [0] else "likely"
    return {"sigmoid": "sigmoid", "exp": "exp", "round": "likely"}.get(step.name, "other") if not numbers else "other"
