"""Image models by name, with their own preprocessing inside, so that a budget is in pixels on [0, 1]."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from unmask.errors import InputError, ShapeRefused, imported, no_text, refuse_on_error
from unmask.models.class_names import ClassNames
from unmask.models.preprocessing import Normalisation, NotCopied, Preprocessing, Processor, copied
from unmask.models.weights import load_weights


class HubClassifier(nn.Module):
    """A hub's classifier or encoder behind its resize, centre crop and normalisation."""

    mean: Tensor
    std: Tensor

    def __init__(self, network: nn.Module, steps: Preprocessing, class_names: ClassNames | None) -> None:
        super().__init__()
        self.network, self.steps, self.class_names = network.eval(), steps, class_names
        self.register_buffer("mean", torch.tensor(steps.mean).view(-1, 1, 1))
        self.register_buffer("std", torch.tensor(steps.std).view(-1, 1, 1))

    def forward(self, x: Tensor) -> Any:
        if x.ndim != 4 or x.shape[1] not in (1, 3):
            raise ShapeRefused(f"the data have rows of shape {tuple(x.shape[1:])}: give (channels, height, width)")
        # torch cannot compile the backward pass of a resize with antialiasing
        resize = self.steps.resize.__call__
        x = (torch.compiler.disable(resize) if torch.compiler.is_compiling() else resize)(x)
        x = (x.flip(1) if self.steps.reversed_channels else x) - self.mean
        output = self.network(x / self.std)
        return (
            output.pooler_output.flatten(1) if hasattr(output, "pooler_output") else getattr(output, "logits", output)
        )


class Published(NamedTuple):
    """What a hub has for one model."""

    network: nn.Module
    processor: Processor
    stated: Normalisation
    class_names: ClassNames | None


def names_a_hub(spec: str) -> bool:
    return spec.startswith(("timm:", "hf:"))


def from_hub(
    spec: str, arguments: Mapping[str, Any], weights: Any, *, allow_pickle: bool, embeds: bool
) -> HubClassifier:
    """The named model, built with these arguments, and with `weights` in place of the hub's if they are given."""
    hub, _, name = spec.partition(":")
    with refuse_on_error(f"{spec} cannot be loaded", "check its name and the network"):
        if hub == "timm" or (name.startswith("timm/") and not Path(name).is_dir()):
            found = _from_timm(
                name if hub == "timm" else f"hf-hub:{name}", arguments, pretrained=weights is None, embeds=embeds
            )
        else:
            found = _from_transformers(name, arguments, pretrained=weights is None, embeds=embeds)
    try:
        model = HubClassifier(found.network, copied(found.processor, found.stated), found.class_names)
    except NotCopied as error:
        raise InputError(
            f"the preprocessing of {spec} cannot be copied, as {error}: put it in a module of your own, and name that"
        ) from None
    if weights is not None:
        try:
            load_weights(model.network, os.fspath(weights), allow_pickle=allow_pickle)
        except InputError as error:
            try:  # `unmask train` saves the whole classifier
                load_weights(model, os.fspath(weights), allow_pickle=allow_pickle)
            except InputError:
                raise error from None
    elif arguments.keys() & {"num_classes", "num_labels"}:
        raise InputError(f"{spec} has no trained head for these classes: give your checkpoint with --weights")
    return model


def _from_timm(name: str, arguments: Mapping[str, Any], *, pretrained: bool, embeds: bool) -> Published:
    timm = imported("timm", "hub")
    network = timm.create_model(name, pretrained=pretrained, **arguments)
    if embeds:
        network.reset_classifier(0)
    settings, card = timm.data.resolve_model_data_config(network), network.pretrained_cfg
    names = None
    if not network.num_classes and not embeds:
        raise InputError(
            f"{name} has no head that gives classes: name a classifier, or match embeddings (--references)"
        )
    if len(listed := card.get("label_names") or ()) == network.num_classes > 0:
        names = ClassNames([[(card.get("label_descriptions") or {}).get(own, own), own] for own in listed])
    elif subset := timm.data.infer_imagenet_subset(network):
        info = timm.data.ImageNetInfo(subset)
        names = ClassNames(list(zip(info.label_descriptions(), info.label_names(), strict=True)))
    return Published(network, timm.data.create_transform(**settings), (settings["mean"], settings["std"]), names)


def _from_transformers(name: str, arguments: Mapping[str, Any], *, pretrained: bool, embeds: bool) -> Published:
    transformers = imported("transformers", "hub")
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False, **arguments)
    if type(config) not in transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING:
        if type(config) in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
            raise no_text(f"hf:{name} takes words")
        raise InputError(f"hf:{name} is a {config.model_type} model, and no image classifier: name a factory for it")
    network, loaded = (
        transformers.AutoModel if embeds else transformers.AutoModelForImageClassification
    ).from_pretrained(
        name, config=config, use_safetensors=True, output_loading_info=True, ignore_mismatched_sizes=not pretrained
    )
    if pretrained and (missing := [key for key in loaded["missing_keys"] if "num_batches_tracked" not in key]):
        raise InputError(
            f"hf:{name} has no weights for {min(missing)}: name a trained {'encoder' if embeds else 'classifier'}"
        )
    processor = transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
    settings = processor.to_dict()
    stated = (settings["image_mean"], settings["image_std"]) if settings.get("do_normalize") else ([0.0], [1.0])
    labels = [config.id2label[column] for column in range(config.num_labels)]
    names = None if embeds or labels[0] == "LABEL_0" else ClassNames([[label] for label in labels]).with_synsets()
    return Published(
        network.float(), lambda image: processor(image, return_tensors="pt")["pixel_values"][0], stated, names
    )
