"""The device that a model runs on: which to choose, how much to send it at once, and how it must compute."""

import copy
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from unmask.errors import InputError, first_line
from unmask.targets.quantised import is_quantised
from unmask.targets.traits import traits_of

BATCH_ROWS, BATCH_VALUES = 128, 1 << 20  # on the CPU
MEMORY_FOR_A_BATCH = 4 << 30  # bytes; a GPU gets as many such batches at once as its memory has room for

Model = TypeVar("Model")


def tensors_of(model: Any) -> list[Tensor]:
    return [*model.parameters(), *model.buffers()] if isinstance(model, nn.Module) else []


def held_tensors(model: nn.Module) -> list[Tensor]:
    """The model's weights and buffers, or where it has none, the plain tensors that its modules hold."""
    plain = (value for module in model.modules() for value in vars(module).values() if type(value) is Tensor)
    return tensors_of(model) or list(plain)


def is_frozen(module: nn.Module) -> bool:
    """Whether it is a frozen TorchScript module, whose weights are constants and which has no training mode."""
    return isinstance(module, torch.jit.ScriptModule) and not hasattr(module, "training")


def spare_gpu() -> torch.device | None:
    """The GPU that a model may be moved to without being asked."""
    return torch.device("cuda") if torch.cuda.is_available() else None


def choose_device(model: Any, asked: str | torch.device | None, rows: Tensor | None = None) -> torch.device:
    """The device that was asked for; else the model's own accelerator; else a GPU on which it answers these `rows`."""
    if asked is None:
        asked = own = next((tensor.device for tensor in tensors_of(model)), torch.device("cpu"))
        movable = isinstance(model, nn.Module) and traits_of(model).movable
        movable = movable and not any(is_frozen(part) or is_quantised(part) for part in model.modules())
        if rows is not None and movable and own.type == "cpu" and (gpu := spare_gpu()) and _runs_on(gpu, model, rows):
            asked = gpu
    try:
        return torch.zeros(1, dtype=torch.float64, device=asked).device
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        raise InputError(f"device {str(asked)!r} cannot be used ({first_line(error)}): try cpu") from error


def _runs_on(device: torch.device, model: nn.Module, rows: Tensor) -> bool:
    """Whether nothing ties the model to the CPU, as a global tensor or a call of `numpy()` does."""
    try:
        there = moved(model, device).eval()
    except Exception:  # it cannot be copied, or does not fit
        return False
    try:
        with torch.random.fork_rng([]):
            there(rows.to(device))
    except Exception as error:  # any other fault is for the probes to explain
        return not re.search(f"device|memory|{device.type}", str(error), re.IGNORECASE)
    return True


def copy_of(model: Model) -> Model:
    """A deep copy, also of layers that keep a weight computed from others, as pruning and `weight_norm` do."""
    modules = model.modules() if isinstance(model, nn.Module) else ()
    held = [value for module in modules for value in vars(module).values() if isinstance(value, Tensor)]
    return copy.deepcopy(model, {id(tensor): tensor.detach().clone() for tensor in held if not tensor.is_leaf})


def moved(model: nn.Module, device: torch.device) -> nn.Module:
    """A copy of the model on `device`, with the plain tensors that its modules hold, which `to` leaves behind."""
    model = copy_of(model).to(device)
    for module in model.modules():
        for name, value in vars(module).items():
            if type(value) is Tensor:
                setattr(module, name, value.to(device))
            elif type(value) in (list, tuple) and value and all(type(part) is Tensor for part in value):
                setattr(module, name, type(value)(part.to(device) for part in value))
    return model


def usual_batch(features: int, device: torch.device) -> int:
    """The rows in a call of the model, until memory runs out."""
    rows = max(1, min(BATCH_ROWS, BATCH_VALUES // features))
    if device.type != "cuda":
        return rows
    room: int = torch.cuda.get_device_properties(device).total_memory // MEMORY_FOR_A_BATCH
    return min(4 * BATCH_ROWS, rows * max(1, room))


@contextmanager
def exact_arithmetic(model: Any) -> Iterator[None]:
    """Compute float32 in full and repeatably. TF32 would move margins by far more than the judge allows."""
    backends = torch.backends
    cuda, cudnn, mkldnn = (getattr(backends, name) for name in ("cuda", "cudnn", "mkldnn"))
    with ExitStack() as stack:
        operations = cuda.matmul, cudnn.conv, cudnn.rnn, mkldnn.matmul, mkldnn.conv, mkldnn.rnn
        for operation in operations:
            stack.callback(setattr, operation, "fp32_precision", operation.fp32_precision)
        # Torch has older switches for the same, and refuses to read them once they disagree with the newer ones.
        with suppress(RuntimeError):
            stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("highest")
        with suppress(RuntimeError):
            set_until_exit(stack, cudnn, "allow_tf32", False)
        for operation in operations:
            operation.fp32_precision = "ieee"
        set_until_exit(stack, cudnn, "deterministic", True)
        set_until_exit(stack, cudnn, "benchmark", False)
        set_until_exit(stack, cudnn, "enabled", cudnn.enabled and not _is_recurrent(model))
        yield


def _is_recurrent(model: Any) -> bool:
    """Whether the model has a layer of which cuDNN computes the backward pass only in training mode."""
    for part in model.modules() if isinstance(model, nn.Module) else ():
        code = getattr(part, "original_name", "").lower()  # of a scripted layer
        if isinstance(part, torch.jit.ScriptModule | torch.fx.GraphModule):
            with suppress(RuntimeError):  # it has no forward
                code += f" {part.graph}"
        if isinstance(part, nn.RNNBase) or re.search(r"(^|aten::|aten\.)(lstm|gru|rnn|rnn_tanh|rnn_relu)\b", code):
            return True
    return False


def set_until_exit(stack: ExitStack, owner: Any, name: str, value: Any) -> None:
    stack.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)
