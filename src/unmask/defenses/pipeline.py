"""How a chain runs: the stages of one phase, around a call of the model."""

from contextlib import nullcontext
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from unmask.data.images import Bounds
from unmask.defenses.stage import DetectingStage, InputStage, Stage
from unmask.errors import InputError
from unmask.targets.model import GradientFunction, prediction_function, with_supplied_gradient
from unmask.targets.modules import forward_of
from unmask.targets.outputs import Form, Reader, choose_entry, entry_values, guess_form
from unmask.targets.traits import traits_of
from unmask.targets.work import Work, watched


@dataclass
class Caller:
    """Calls the model in a chain and reads its answer. It learns how on first use, for all variants of the chain."""

    original: Any  # the model before any transformer
    output: Form | None
    entry: int | str | None
    gradient: GradientFunction | None
    takes_tensors: bool | None = None  # of a plain function
    runs_torch: bool = False  # that function calls a torch network
    reader: Reader | None = None

    def differentiates(self, model: Any) -> bool:
        return isinstance(model, nn.Module) or self.gradient is not None or bool(self.takes_tensors) or self.runs_torch

    def call(self, model: Any, x: Tensor) -> Any:
        """The model's answer. It and the input are copied, since detectors read both after another call."""
        return tree_map_only((Tensor, np.ndarray), _copied, self._answer(model, x))

    def _answer(self, model: Any, x: Tensor) -> Any:
        if self.gradient is not None:
            return with_supplied_gradient(x, model, self.gradient)
        if isinstance(model, nn.Module) or self.takes_tensors:
            return (forward_of(model) if isinstance(model, nn.Module) else model)(x.clone())
        try:
            with watched() if self.takes_tensors is None else nullcontext(Work()) as work:
                output = prediction_function(model)(x.detach().cpu().numpy().copy())
            self.runs_torch |= work.has_layers
        except Exception:
            if self.takes_tensors is not None or prediction_function(model) is not model:
                raise
            output, self.takes_tensors = model(x.clone()), True
        self.takes_tensors = bool(self.takes_tensors)
        return output

    def logits(self, model: Any, output: Any, like: Tensor) -> Tensor:
        if self.reader is None:
            entry = choose_entry(output, self.entry, len(like), lambda values: 0)
            values = entry_values(output, entry, len(like))
            form = traits_of(model).output or self.output or guess_form(values, lambda: values)
            if form == "labels":
                raise InputError("this chain has a stage that needs scores, but the model gives labels: leave it out")
            self.reader = Reader(form, entry)
        return self.reader.scores(output, like)


@dataclass(frozen=True)
class Pipeline:
    """The stages that run in training, or those that run in inference, with their model."""

    model: Any
    caller: Caller
    stages: list[Stage]
    bounds: Bounds

    def only(self, kind: Any) -> list[Any]:
        return [stage for stage in self.stages if isinstance(stage, kind)]

    def inputs(self, x: Tensor, start: int = 0) -> list[Tensor]:
        """The input of each stage from `start` on, and last the model's input."""
        inputs = [x]
        for stage in self.stages[start:]:
            inputs.append(stage.apply(inputs[-1], self.bounds) if isinstance(stage, InputStage) else inputs[-1])
        return inputs

    def logits(self, x: Tensor, start: int = 0) -> Tensor:
        """The model's logits behind the preprocessors from `start` on."""
        return self.caller.logits(self.model, self.caller.call(self.model, self.inputs(x, start)[-1]), x)

    def detector_scores(self, inputs: list[Tensor], output: Any = None) -> list[Tensor]:
        """Each detector's score. The model's `output` saves a call, where it is known."""
        x, end = inputs[-1], len(self.stages)
        logits = cache(lambda: self.logits(x, end) if output is None else self.caller.logits(self.model, output, x))
        return [
            stage.score(inputs[at], logits, partial(self.logits, start=at), self.bounds)
            for at, stage in enumerate(self.stages)
            if isinstance(stage, DetectingStage)
        ]

    def rejection_score(self, inputs: list[Tensor], output: Any = None) -> Tensor:
        """One number a row, above 0 where some detector rejects."""
        detectors = self.only(DetectingStage)
        if unset := [stage.name for stage in detectors if stage.threshold is None]:
            raise InputError(f"{unset[0]} has no threshold: give one, or use chain.calibrated(clean_rows)")
        pairs = zip(detectors, self.detector_scores(inputs, output), strict=True)
        return torch.stack([stage.sign * (score - stage.threshold) for stage, score in pairs]).max(0).values


def _copied(values: Any) -> Any:
    return values.clone() if isinstance(values, Tensor) else values.copy()
