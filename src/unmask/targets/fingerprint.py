"""What tells one model from another: its weights, its parameters and its answers."""

import hashlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from unmask.targets.devices import is_frozen, tensors_of
from unmask.targets.traits import traits_of


def weights_hash(model: Any) -> str | None:
    """SHA-256 of a module's parameters and buffers or an estimator's arrays. None for a function: it shows none."""
    if (traits := traits_of(model)).digest is not None or traits.remote:
        return traits.digest and traits.digest()
    if isinstance(model, nn.Module):
        # Quantised layers keep their weights out of parameters().
        packed = [value for value in model.state_dict().values() if not isinstance(value, Tensor) or value.is_quantized]
        frozen: list[Any] = [part for part in model.modules() if is_frozen(part)]
        constants = [part.code_with_constants[1].const_mapping for part in frozen]
        return arrays_hash([*tensors_of(model), *packed, *constants])
    return arrays_hash(model) if hasattr(model, "predict") else None


def arrays_hash(value: Any) -> str:
    """SHA-256 of all the tensors and arrays that a value holds."""
    digest = hashlib.sha256()
    for content in _arrays(value, set()):
        digest.update(content)
    return digest.hexdigest()


def parameters_of(model: Any) -> dict[str, str] | None:
    """An estimator's plain settings, also within a chain. Some change its answers but none of its arrays."""
    estimator = model if hasattr(model, "get_params") else getattr(model, "model", None)
    try:
        settings = dict(estimator.get_params())  # type: ignore[union-attr]
    except (AttributeError, TypeError, ValueError):
        return None
    return {name: repr(value) for name, value in settings.items() if isinstance(value, int | float | str | None)}


def answers_agree(one: Sequence[float], other: Sequence[float]) -> bool:
    """Whether two lists of scores agree over their common length, allowing for the rounding of another device."""
    count = min(len(one), len(other))
    return bool(np.allclose(one[:count], other[:count], rtol=1e-3, atol=1e-4))


def _arrays(value: Any, seen: set[int], depth: int = 0) -> Iterator[bytes]:
    if isinstance(value, Tensor):
        dense = value.dequantize() if value.is_quantized else value.detach().to_dense()
        yield f"{dense.dtype}{tuple(dense.shape)}".encode()
        yield dense.cpu().contiguous().reshape(-1).view(torch.uint8).numpy().tobytes()
    elif hasattr(value, "save_raw"):  # boosters keep their trees outside Python
        yield bytes(value.save_raw())
    elif hasattr(value, "model_to_string"):
        yield value.model_to_string().partition("end of trees")[0].encode()
    elif hasattr(value, "get_leaf_values") and value.is_fitted():
        yield value.get_leaf_values().tobytes()
        yield repr((value.get_borders(), value.get_scale_and_bias())).encode()
    elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
        # The padding between the fields of a record is arbitrary.
        for field in [value[name] for name in value.dtype.names] if value.dtype.names else [value]:
            yield np.ascontiguousarray(field).tobytes()
    elif depth < 12 and id(value) not in seen and not isinstance(value, type | str | np.random.RandomState):
        if isinstance(value, list | tuple | np.ndarray):
            children = list(value)
        elif isinstance(value, dict):
            children = list(value.values())
        else:
            seen.add(id(value))
            children = [value.__getstate__()] if hasattr(value, "__dict__") or hasattr(value, "node_count") else []
        for child in children:
            yield from _arrays(child, seen, depth + 1)
