"""Image classifiers by name, with their own preprocessing inside, so that a budget is in pixels on [0, 1]."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from unmask.errors import InputError, ShapeRefused, imported, refuse_on_error
from unmask.targets.traits import sound

_PILLOW_FILTERS = {0: "nearest-exact", 2: "bilinear", 3: "bicubic"}

Resize = Callable[[Tensor], Tensor]


class HubClassifier(nn.Module):
    """A hub's classifier behind its resize, centre crop and normalisation. `columns` has each class's output column."""

    mean: Tensor
    std: Tensor

    def __init__(
        self, network: nn.Module, resize: Resize, mean: Sequence[float], std: Sequence[float], columns: dict[str, int]
    ) -> None:
        super().__init__()
        self.network, self.resize, self.columns_by_name = network.eval(), resize, columns
        self.register_buffer("mean", torch.tensor(mean).view(-1, 1, 1))
        self.register_buffer("std", torch.tensor(std).view(-1, 1, 1))

    def forward(self, x: Tensor) -> Any:
        if x.ndim != 4 or x.shape[1] not in (1, 3):
            raise ShapeRefused(f"the data have rows of shape {tuple(x.shape[1:])}: give (channels, height, width)")
        # torch cannot compile the backward pass of a resize with antialiasing
        resize = torch.compiler.disable(self.resize) if torch.compiler.is_compiling() else self.resize
        output = self.network((resize(x) - self.mean) / self.std)
        return getattr(output, "logits", output)


def _resize_and_crop(size: Any, crop: Any, interpolation: str, rounding: Callable[[float], int], x: Tensor) -> Tensor:
    """Resize images and crop their centre. A single `size` is the short side's; `rounding` splits an odd margin."""
    own = list(x.shape[2:])
    sides = [size * side // min(own) for side in own] if isinstance(size, int) else list(size or own)
    if sides != own:
        x = _resized(x, sides, interpolation)
    if crop is None:
        return x
    top, left = (max(0, rounding((side - kept) / 2)) for side, kept in zip(sides, crop, strict=True))
    return x[..., top : top + crop[0], left : left + crop[1]]


@sound
def _resized(x: Tensor, size: list[int], interpolation: str) -> Tensor:
    return F.interpolate(x, size, mode=interpolation, antialias=interpolation != "nearest-exact").clamp(0, 1)


def names_a_hub(spec: str) -> bool:
    return spec.startswith(("timm:", "hf:"))


def from_hub(spec: str) -> HubClassifier:
    hub, _, name = spec.partition(":")
    with refuse_on_error(f"{spec} cannot be loaded", "check its name and the network"):
        return _from_timm(name) if hub == "timm" else _from_transformers(name)


def _from_timm(name: str) -> HubClassifier:
    timm = imported("timm", "hub")
    network = timm.create_model(name, pretrained=True)
    settings = timm.data.resolve_model_data_config(network)
    crop = settings["input_size"][1:]
    size = [int(side / settings["crop_pct"]) for side in crop]
    keeps_aspect = settings["crop_mode"] != "squash" and size[0] == size[1]
    is_imagenet = timm.data.infer_imagenet_subset(network) == "imagenet-1k"
    columns = {name: at for at, name in enumerate(timm.data.ImageNetInfo().label_names())} if is_imagenet else {}
    resize = partial(_resize_and_crop, size[0] if keeps_aspect else size, crop, settings["interpolation"], round)
    return HubClassifier(network, resize, settings["mean"], settings["std"], columns)


def _from_transformers(name: str) -> HubClassifier:
    transformers = imported("transformers", "hub")
    settings = transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False).to_dict()
    network, loaded = transformers.AutoModelForImageClassification.from_pretrained(
        name, use_safetensors=True, trust_remote_code=False, output_loading_info=True
    )
    if missing := [key for key in loaded["missing_keys"] if "num_batches_tracked" not in key]:
        raise InputError(f"hf:{name} has no weights for {min(missing)}: name a trained image classifier")
    size = _sides(settings["size"]) if settings.get("do_resize") else None
    crop = _sides(settings["crop_size"]) if settings.get("do_center_crop") else None
    if isinstance(size, int) and settings.get("crop_pct"):  # ConvNeXt's processor, which ResNets share
        size, crop = (int(size / settings["crop_pct"]), size) if size < 384 else ([size, size], None)
    if settings.get("do_flip_channel_order") or settings.get("include_top") or settings.get("rescale_offset"):
        raise InputError(f"hf:{name} has unusual preprocessing: put it in a module of your own, and name a factory")
    mean, std = (settings["image_mean"], settings["image_std"]) if settings.get("do_normalize") else ([0.0], [1.0])
    scale = 255 * (settings["rescale_factor"] if settings.get("do_rescale") else 1)
    mean, std = ([value / scale for value in values] for values in (mean, std))
    interpolation = _PILLOW_FILTERS.get(settings.get("resample", 2), "bicubic")
    resize = partial(_resize_and_crop, size, [crop, crop] if isinstance(crop, int) else crop, interpolation, math.floor)
    names = list(network.config.id2label.values())
    columns = {name: int(at) for at, name in network.config.id2label.items() if names.count(name) == 1}
    return HubClassifier(network.float(), resize, mean, std, columns)


def _sides(size: Any) -> int | list[int]:
    if isinstance(size, int):
        return size
    return int(size["shortest_edge"]) if size.get("shortest_edge") else [size["height"], size["width"]]
