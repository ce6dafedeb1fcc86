"""The first call of a model: find the way in which it wants to be called, or else say why it fails."""

import re
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from unmask.errors import InputError, ServiceError, ShapeRefused, first_line
from unmask.targets.base import out_of_memory
from unmask.targets.model import ModelTarget
from unmask.targets.modules import DecidedModule
from unmask.targets.own_predict import UnreadPredict

_ABOUT_TYPES = re.compile(r"dtype|scalar type|input type|\b(Long|Double|Half|Byte|u?int\d+)\b", re.IGNORECASE)


def first_answer(target: ModelTarget, x: Tensor) -> tuple[ModelTarget, Any]:
    """Call the model in each way that it might expect, the usual one first. Returns the way that worked."""
    is_module = isinstance(target.model, nn.Module)
    ways = [(True, False), (True, True)] if is_module else [(False, False)]
    if not is_module and target.function is target.model:
        ways.append((True, False))
    errors = []
    for takes_tensors, needs_autograd in ways:
        target = replace(target, takes_tensors=takes_tensors, needs_autograd=needs_autograd)
        try:
            with torch.no_grad():
                output = target.call(target.shaped(x))
            return _with_predict_read(target), output
        except (InputError, ServiceError):
            raise
        except Exception as error:
            if out_of_memory(error) and len(x) > 1:
                raise
            errors.append(error)
    if missing := re.search(r"missing (?:\d+ required .*arguments?:|value for argument) ('\w+'.*)", str(errors[0])):
        raise InputError(
            f"the model takes further inputs ({missing[1][:80]}), but an audit changes one array and passes it alone: "
            "wrap the model in one that supplies the others, or that splits them off the rows, and name that"
        )
    dtype = str(target.dtype).removeprefix("torch.")
    advice = "check that the data have the shape and axis order that it expects"
    if _ABOUT_TYPES.search(_cause(errors[0])):
        advice = (
            "an attack needs floats, so cast them inside the model to the type that it expects; "
            "if those are 8-bit pixels, add --bounds 0,255 --levels 256"
        )
    elif len(target.shape) == 3:
        advice += "; --layout moves the axes, and --size resizes a folder's images"
    raise ShapeRefused(
        f"the model fails on a {dtype} batch of shape {(len(x), *target.shape)} ({_cause(errors[0])}): {advice}"
    ) from errors[0]


def _with_predict_read(target: ModelTarget) -> ModelTarget:
    """The target that asks a module in the way that its first call has shown to be right."""
    if not isinstance(unread := target.function, UnreadPredict) or unread.function is None:
        return target
    target = replace(target, function=unread.function, calls=2 if isinstance(unread.function, DecidedModule) else 1)
    message = "The module's forward was audited. If the service calls its predict, audit a function that does."
    return target if unread.understood else target.with_remark("assumption", message)


def _cause(error: Exception) -> str:
    """The error's first line, or for Keras, whose first line only names the layer, the one in bold."""
    bold = re.search(r"\x1b\[1m(.*?)\x1b\[0m", str(error), re.DOTALL)
    return " ".join(bold[1].split()) if bold else first_line(error)
