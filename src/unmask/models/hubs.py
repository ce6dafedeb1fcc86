"""Image classifiers by name, with their own preprocessing inside, so that a budget is in pixels on [0, 1]."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from unmask.data.refusals import refuse_on_error
from unmask.errors import InputError, ShapeRefused, imported
from unmask.targets.traits import sound

_PILLOW_FILTERS = {0: "nearest-exact", 2: "bilinear", 3: "bicubic"}


class Photographic(nn.Module):
    """A hub's classifier behind its resize, centre crop and normalisation. A single `size` is the short side's."""

    mean: Tensor
    std: Tensor

    def __init__(
        self,
        network: nn.Module,
        size: int | Sequence[int] | None,
        crop: Sequence[int] | None,
        interpolation: str,
        mean: Sequence[float],
        std: Sequence[float],
        columns_by_name: dict[str, int],  # the output column of each class
        halve: Callable[[float], int] = math.floor,  # where an odd margin's extra pixel goes
    ) -> None:
        super().__init__()
        self.network, self.size, self.crop, self.interpolation = network.eval(), size, crop, interpolation
        self.halve, self.columns_by_name = halve, columns_by_name
        self.register_buffer("mean", torch.tensor(mean).view(-1, 1, 1))
        self.register_buffer("std", torch.tensor(std).view(-1, 1, 1))

    def forward(self, x: Tensor) -> Any:
        if x.ndim != 4 or x.shape[1] not in (1, 3):
            raise ShapeRefused(f"the data have rows of shape {tuple(x.shape[1:])}: give (channels, height, width)")
        own = list(x.shape[2:])
        size = [self.size * side // min(own) for side in own] if isinstance(self.size, int) else list(self.size or own)
        if size != own:
            x = _resized(x, size, self.interpolation)
        if self.crop is not None:
            top, left = (max(0, self.halve((side - kept) / 2)) for side, kept in zip(size, self.crop, strict=True))
            x = x[..., top : top + self.crop[0], left : left + self.crop[1]]
        output = self.network((x - self.mean) / self.std)
        return getattr(output, "logits", output)


@sound
def _resized(x: Tensor, size: list[int], interpolation: str) -> Tensor:
    return F.interpolate(x, size, mode=interpolation, antialias=interpolation != "nearest-exact").clamp(0, 1)


def names_a_hub(spec: str) -> bool:
    return spec.startswith(("timm:", "hf:"))


def from_hub(spec: str) -> Photographic:
    hub, _, name = spec.partition(":")
    with refuse_on_error(f"{spec} cannot be loaded", "check its name and the network"):
        return _from_timm(name) if hub == "timm" else _from_transformers(name)


def _from_timm(name: str) -> Photographic:
    timm = imported("timm", "hub")
    network = timm.create_model(name, pretrained=True)
    settings = timm.data.resolve_model_data_config(network)
    crop = settings["input_size"][1:]
    size = [int(side / settings["crop_pct"]) for side in crop]
    keeps_aspect = settings["crop_mode"] != "squash" and size[0] == size[1]
    is_imagenet = timm.data.infer_imagenet_subset(network) == "imagenet-1k"
    names = timm.data.ImageNetInfo().label_names() if is_imagenet else []
    return Photographic(
        network,
        size[0] if keeps_aspect else size,
        crop,
        settings["interpolation"],
        settings["mean"],
        settings["std"],
        {name: at for at, name in enumerate(names)},
        round,
    )


def _from_transformers(name: str) -> Photographic:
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
    names = list(network.config.id2label.values())
    return Photographic(
        network.float(),
        size,
        [crop, crop] if isinstance(crop, int) else crop,
        _PILLOW_FILTERS.get(settings.get("resample", 2), "bicubic"),
        [value / scale for value in mean],
        [value / scale for value in std],
        {name: int(at) for at, name in network.config.id2label.items() if names.count(name) == 1},
    )


def _sides(size: Any) -> int | list[int]:
    if isinstance(size, int):
        return size
    return int(size["shortest_edge"]) if size.get("shortest_edge") else [size["height"], size["width"]]
