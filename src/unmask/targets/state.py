"""Put a model and the global random state in order for an audit, and restore both afterwards."""

import copy
import hashlib
import itertools
import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from unmask.errors import InputError, first_line
from unmask.targets.checkpointing import without_checkpoints
from unmask.targets.quantised import is_quantised, with_float_gradients
from unmask.targets.traits import traits_of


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


def tensors_of(model: Any) -> list[Tensor]:
    return list(itertools.chain(model.parameters(), model.buffers())) if isinstance(model, nn.Module) else []


def is_frozen(module: nn.Module) -> bool:
    """Freezing a TorchScript module turns its weights into constants, and takes its mode away."""
    return isinstance(module, torch.jit.ScriptModule) and not hasattr(module, "training")


def choose_device(model: Any, asked: str | torch.device | None) -> torch.device:
    """The device that was asked for; else where the model is, if that is an accelerator; else CUDA where there is one."""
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
        stack.enter_context(global_randomness_kept(device))
        stack.enter_context(without_checkpoints())
        if device.type == "cuda":  # TF32 would move margins by far more than the judge allows
            stack.enter_context(torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False))
        if isinstance(model, nn.Module):
            if any(tensor.device != device or tensor.is_inference() for tensor in tensors_of(model)):
                model = copy.deepcopy(model).to(device)
            stack.enter_context(_restored(model))
            stack.enter_context(with_float_gradients(model))
            if not keep_mode:
                for module in _with_modes(model):
                    module.training = False
        yield model


def _with_modes(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if not is_frozen(module)]


@contextmanager
def _restored(model: nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in _with_modes(model)]
    buffers = [
        (module, name, buffer, buffer.clone())
        for module in model.modules()
        for name, buffer in module.named_buffers(recurse=False)
    ]
    parameters = [(parameter, parameter.grad) for parameter in model.parameters()]
    for parameter, _ in parameters:
        parameter.grad = None  # a defence that calls backward() itself would add to the user's gradients
    try:
        yield
    finally:
        for module, training in modes:
            module.training = training
        for module, name, buffer, saved in buffers:
            setattr(module, name, buffer)
            if not torch.equal(buffer, saved):
                buffer.data = saved
        for parameter, gradient in parameters:
            parameter.grad = gradient
