"""transformers saves some tensors under older names than its models have, and only `from_pretrained` renames them."""

from typing import Any

import torch
from torch import nn

from unmask.models.nesting import derives_from


def in_todays_names(model: nn.Module, entries: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """The entries, with those of each transformers model within `model` as its own loader reads them."""
    if not derives_from(model, "transformers.modeling_utils", "PreTrainedModel"):
        for name, child in model.named_children():
            entries = in_todays_names(child, entries, f"{prefix}{name}.")
        return entries
    saved = {name.removeprefix(prefix): value for name, value in entries.items() if name.startswith(prefix)}
    if saved.keys() <= model.state_dict().keys():
        return entries
    others = {name: value for name, value in entries.items() if not name.startswith(prefix)}
    return others | {prefix + name: value for name, value in _renamed(model, saved).items()}


def _renamed(model: Any, saved: dict[str, Any]) -> dict[str, Any]:
    """What does not fit is passed on as such, for `load_state_dict` to refuse."""
    loaded, outcome = type(model).from_pretrained(
        None,
        config=model.config,
        state_dict=dict(saved),
        torch_dtype=model.dtype,
        output_loading_info=True,
        ignore_mismatched_sizes=True,
    )
    found = {name: value for name, value in loaded.state_dict().items() if name not in outcome["missing_keys"]}
    misshapen = {name: torch.empty(shape, device="meta") for name, shape, _ in outcome["mismatched_keys"]}
    return found | misshapen | {name: saved.get(name, torch.empty(0)) for name in outcome["unexpected_keys"]}
