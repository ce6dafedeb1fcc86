"""Put a model and the global random state in order for an audit, and restore both afterwards."""

import copy
import hashlib
import pickle
import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils import checkpoint

from unmask.errors import InputError, first_line
from unmask.targets.quantised import add_float_gradients, is_quantised
from unmask.targets.traits import traits_of


def _no_hooks(*arguments: Any, **options: Any) -> Iterator[None]:
    yield


# Activation checkpointing runs a function again in the backward pass, hidden from traces and repairs, and its reentrant
# kind refuses `autograd.grad`. A plain call has the same values and gradients, and only needs more memory.
# Models import `checkpoint` by name, so what it looks up at each call is replaced. The names vary with torch's version.
_WITHOUT_CHECKPOINTS = {
    "CheckpointFunction": SimpleNamespace(apply=lambda function, preserve_rng_state, *arguments: function(*arguments)),
    "_checkpoint_without_reentrant_generator": _no_hooks,
    "_checkpoint_without_reentrant_generator_impl": _no_hooks,
}


def keyed_seed(*keys: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(keys).encode()).digest()[:4], "little")


def seed_model(device: torch.device, *keys: object) -> None:
    """Seed the global generators, from which a random model draws. Only call this inside `audit_mode`."""
    seed = keyed_seed("model", *keys)
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        with torch.cuda.device(device):
            torch.cuda.manual_seed(seed)


def random_state(device: torch.device) -> bytes:
    """The state of the global generators, which changes whenever a model draws from one."""
    states = torch.get_rng_state(), *([torch.cuda.get_rng_state(device)] if device.type == "cuda" else [])
    return pickle.dumps((random.getstate(), np.random.get_state(), [state.numpy() for state in states]))


def tensors_of(model: Any) -> list[Tensor]:
    return [*model.parameters(), *model.buffers()] if isinstance(model, nn.Module) else []


def is_frozen(module: nn.Module) -> bool:
    """Whether it is a frozen TorchScript module, whose weights are constants and which has no training mode."""
    return isinstance(module, torch.jit.ScriptModule) and not hasattr(module, "training")


def choose_device(model: Any, asked: str | torch.device | None) -> torch.device:
    """The device that was asked for; else the model's own, if that is an accelerator; else CUDA where there is one."""
    if asked is None:
        own = next((tensor.device for tensor in tensors_of(model)), torch.device("cpu"))
        movable = isinstance(model, nn.Module) and traits_of(model).movable
        movable = movable and not any(is_frozen(part) or is_quantised(part) for part in model.modules())
        asked = "cuda" if movable and own.type == "cpu" and torch.cuda.is_available() else own
    try:
        return torch.zeros(1, dtype=torch.float64, device=asked).device
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        raise InputError(f"device {str(asked)!r} cannot be used ({first_line(error)}): try cpu") from error


@contextmanager
def global_randomness_kept(device: torch.device | None = None) -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng([device] if device is not None and device.type == "cuda" else []))
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        yield


@contextmanager
def audit_mode(model: Any, device: torch.device, *, keep_mode: bool) -> Iterator[Any]:
    """The model on `device`, in eval mode unless its mode is kept, with autograd on whatever the caller's context."""
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(torch.autocast(device.type, enabled=False))
        stack.enter_context(torch.autograd.set_detect_anomaly(False))  # it raises at a NaN that could be repaired
        stack.enter_context(global_randomness_kept(device))
        for name in _WITHOUT_CHECKPOINTS.keys() & vars(checkpoint):
            _set_until_exit(stack, checkpoint, name, _WITHOUT_CHECKPOINTS[name])
        if device.type == "cuda":  # TF32 would move margins by far more than the judge allows
            stack.enter_context(torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False))
        if isinstance(model, nn.Module):
            if any(tensor.device != device or tensor.is_inference() for tensor in tensors_of(model)):
                model = copy.deepcopy(model).to(device)
            for module in model.modules():
                add_float_gradients(module, stack)
                if not is_frozen(module):
                    _set_until_exit(stack, module, "training", keep_mode and module.training)
                for name, buffer in module.named_buffers(recurse=False):
                    stack.callback(_restore_buffer, module, name, buffer, buffer.clone())
            for parameter in model.parameters():  # a defence may call backward(), or adapt its weights
                _set_until_exit(stack, parameter, "grad", None)
                stack.callback(_restore_values, parameter, parameter.detach().clone())
        yield model


def _set_until_exit(stack: ExitStack, owner: Any, name: str, value: Any) -> None:
    stack.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)


def _restore_buffer(module: nn.Module, name: str, buffer: Tensor, saved: Tensor) -> None:
    setattr(module, name, buffer)
    _restore_values(buffer, saved)


def _restore_values(tensor: Tensor, saved: Tensor) -> None:
    if not torch.equal(tensor, saved):
        tensor.data = saved
