"""Run code that was written for a GPU on a machine that has none."""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from unmask.targets.devices import set_until_exit

_TENSOR_TYPES = ("Float", "Double", "Half", "Long", "Int", "Byte", "Bool")
_HOUSEKEEPING = ("set_device", "synchronize")


@contextmanager
def cuda_calls_ignored() -> Iterator[None]:
    """Makes `.cuda()` and its like do nothing. They could only fail, and no other operation gets slower."""
    with ExitStack() as stack:
        if not torch.cuda.is_available():
            stack.enter_context(patch.object(Tensor, "cuda", lambda tensor, *device, **options: tensor))
            for name in _TENSOR_TYPES:
                set_until_exit(stack, torch.cuda, f"{name}Tensor", getattr(torch, f"{name}Tensor"))
            for name in _HOUSEKEEPING:
                set_until_exit(stack, torch.cuda, name, lambda device=None: None)
        yield


class CudaAsCpu(TorchFunctionMode):
    """Gives each operation the CPU where it names a GPU. That slows all of them, so it is only used where needed."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        options = {name: _on_cpu(value) if name == "device" else value for name, value in (kwargs or {}).items()}
        if getattr(function, "__name__", "") in ("to", "_parse_to", "type"):
            args = tuple(map(_on_cpu, args))
        return function(*args, **options)


@contextmanager
def on_any_machine() -> Iterator[None]:
    """Both of the above, for code that runs once. It may also load tensors that were saved on a GPU."""
    with ExitStack() as stack:
        if not torch.cuda.is_available():
            stack.enter_context(cuda_calls_ignored())
            stack.enter_context(CudaAsCpu())
            set_until_exit(stack, torch, "load", _loading_on_cpu(torch.load))
        yield


def _on_cpu(device: Any) -> Any:
    if type(device) is int or (isinstance(device, str | torch.device) and str(device).startswith("cuda")):
        return torch.device("cpu")
    return device.replace("torch.cuda.", "torch.") if isinstance(device, str) else device


def _loading_on_cpu(load: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(load)
    def load_on_cpu(file: Any, map_location: Any = None, *arguments: Any, **options: Any) -> Any:
        return load(file, "cpu", *arguments, **options)

    return load_on_cpu
