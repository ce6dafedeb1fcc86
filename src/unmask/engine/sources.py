"""Models and data as the caller gives them: as objects, or by name."""

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
import torch

from unmask.core.inputs import extent
from unmask.data.dataset import Dataset
from unmask.defenses import Chain, parts
from unmask.errors import InputError
from unmask.models.endpoints.credentials import public_name
from unmask.models.hubs import HubClassifier
from unmask.models.loading import load_model
from unmask.models.normalised import Normalised, NormalisedFunction
from unmask.options import Setup
from unmask.targets.state import global_randomness_kept, seed_model

AnySetup = TypeVar("AnySetup", bound=Setup)


def model_from(model: Any, **loading: Any) -> tuple[Any, str]:
    """The model and its name for the report. `loading` is as for `load_model`."""
    with global_randomness_kept():
        seed_model(torch.device("cpu"), "factory")  # so that `verify` builds the same model as `audit` did
        loaded = load_model(model, **loading)
    named = model.model if isinstance(model, Chain) else model
    name = str(model) if isinstance(model, str | os.PathLike) else getattr(named, "__name__", type(named).__name__)
    return loaded, public_name(name)


def defended(model: Any, stages: Sequence[Any] | None, data: Dataset, setup: Setup) -> Any:
    """The model in its chain, if it has one, as that is served."""
    low, high = extent(setup.bounds, data.x.shape[1:])
    if stages is not None and not isinstance(stages, list | tuple):
        raise InputError(f"defenses is {stages!r}: give a list of stages from unmask.defenses")
    inner = model.model if isinstance(model, Chain) else model
    if (
        (stages or inner is not model)
        and setup.criterion
        and setup.criterion.reads_probabilities
        and hasattr(inner, "predict_proba")
    ):
        raise InputError(
            f"a {setup.criterion.name} needs probabilities: put the stages around the estimator's predict_proba"
        )
    if stages:
        return Chain(
            model,
            stages,
            bounds=(low, high),
            output=setup.output,
            output_entry=setup.output_entry,
            gradient=setup.gradient,
        )
    if not isinstance(model, Chain):
        return model
    if setup.gradient is not None:
        raise InputError("a gradient function is that of the model within a chain: give it to Chain")
    if model.traits.approximate_gradient and not np.allclose(model.bounds, (low, high)):
        raise InputError(f"the chain rounds on {model.bounds} but the bounds are {(low, high)}: give both the same")
    return parts.as_served(model)


def unwrapped(model: Any) -> Any:
    """The model without the chain of defences or the normalisation that was put around it."""
    return unwrapped(model.model) if isinstance(model, Chain | Normalised | NormalisedFunction) else model


def as_model_knows(data: Dataset, model: Any) -> Dataset:
    """The data with column numbers for labels, if they are names and the model comes from a hub that names its own."""
    if (
        data.y.ndim > 1
        or not isinstance(model := unwrapped(model), HubClassifier)
        or (known := model.class_names) is None
    ):
        return data
    names = np.unique(data.y).tolist() if data.y.dtype.kind == "U" else []
    in_order = len(data.folders or ()) == len(known.names) and not any(map(known.knows, names))
    if names and not in_order:
        columns = {name: known.column(name) for name in names}
        data = replace(data, y=np.array([columns[name] for name in data.y.tolist()]), folders=None)
    return data if in_order else replace(data, class_names=known.shown)


def suited(data: Dataset, model: Any, setup: AnySetup) -> tuple[Dataset, AnySetup]:
    """The data and options, with what the data's format and the model say about the options that were left out."""
    bounds = data.bounds if setup.bounds is None else setup.bounds
    return as_model_knows(data, model) if setup.classes is None else data, replace(setup, bounds=bounds)
