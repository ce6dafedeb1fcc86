"""A model with its defences, as one module."""

import hashlib
import json
import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cache, partial, reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from unmask.data.images import Bounds
from unmask.data.limits import check_value
from unmask.defenses.core import Core
from unmask.defenses.detectors import FeatureSqueezing
from unmask.defenses.postprocessors import LabelOnly
from unmask.defenses.stage import DetectingStage, InputStage, ModelStage, OutputStage, Stage
from unmask.errors import InputError
from unmask.targets.base import Access
from unmask.targets.fingerprint import weights_hash
from unmask.targets.model import GradientFunction, prediction_function
from unmask.targets.outputs import Form, Screened
from unmask.targets.traits import Traits, traits_of


class Chain(nn.Module):
    """Preprocessors and detectors meet the input in the order given, and postprocessors the output.

    It starts in eval mode, with the stages of inference. After `train()` it runs those of training. Transformers are
    applied once, here. With a detector the answer has `output` and `rejected`.

    Args:
        bounds: the range of the input, for stages that round it.
        output, output_entry, gradient: of the model, as for `unmask.audit`.
    """

    def __init__(
        self,
        model: Any,
        stages: Iterable[Stage],
        *,
        bounds: Bounds = (0, 1),
        output: Form | None = None,
        output_entry: int | str | None = None,
        gradient: GradientFunction | None = None,
    ) -> None:
        super().__init__()
        check_value("bounds", bounds)
        self.stages, self.bounds, self.training = tuple(stages), (float(bounds[0]), float(bounds[1])), False
        self._core, self._given = Core(output, output_entry, gradient), [model]
        _check(model, self.stages, self.bounds)
        for stage in self._only(ModelStage, self._of("inference")):
            model = stage.transform(model, lambda x: self._inputs(self._of("training"), x)[-1])
        self.model = model
        functions = (getattr(stage, "function", None) for stage in self.stages)
        self.helpers = nn.ModuleList(function for function in functions if isinstance(function, nn.Module))

    def forward(self, x: Tensor) -> Any:
        stages = self._of("training" if self.training else "inference")
        inputs = self._inputs(stages, x)
        answer = output = self._core.call(self.model, inputs[-1])
        if postprocessors := self._only(OutputStage, stages):
            answer = reduce(
                lambda p, stage: stage.apply(p), postprocessors, self._core.logits(self.model, output, x).softmax(1)
            )
        if not self._only(DetectingStage, stages):
            return answer
        return Screened(answer, ~(self._suspicion(stages, inputs, output) <= 0))  # NaN is no clean bill

    def calibrated(self, x: Tensor) -> "Chain":
        """A copy in which each detector without a threshold has the one that gives its false-positive rate on `x`."""
        stages = self._of("inference")
        with torch.no_grad():
            columns = zip(
                *(self._detector_scores(stages, self._inputs(stages, part)) for part in x.split(64)), strict=True
            )
        pairs = zip(self._only(DetectingStage, stages), columns, strict=True)
        return self._with_thresholds(_threshold(stage, torch.cat(scores)) for stage, scores in pairs)

    @property
    def classes_(self) -> Any:
        return getattr(self.model, "classes_", None)

    @property
    def traits(self) -> Traits:
        inner, stages = traits_of(self.model), self._of("inference")
        access: Access = inner.access if self._core.differentiates(self.model) else "scores"
        functions = [stage.function for stage in stages if hasattr(stage, "function")]
        return replace(
            inner,
            access="labels" if self._only(LabelOnly, stages) else access,
            output="probabilities" if self._only(OutputStage, stages) else inner.output,
            digest=self._digest,
            approximate_gradient=any(map(_rounds, stages)),
            # A plain function may hold tensors that nothing can move.
            movable=inner.movable and all(isinstance(part, nn.Module) for part in (self.model, *functions)),
        )

    def _digest(self) -> str:
        settings = [(stage.name, stage.settings()) for stage in self._of("inference")]
        contents = json.dumps([weights_hash(self.model), weights_hash(self.helpers), settings])
        return hashlib.sha256(contents.encode()).hexdigest()

    def _with_thresholds(self, thresholds: Iterable[Any]) -> "Chain":
        """The detectors of inference take them in order, unless they have their own."""
        pairs = zip(self._only(DetectingStage, self._of("inference")), thresholds, strict=False)
        fitted = {id(stage): replace(stage, threshold=value) for stage, value in pairs if stage.threshold is None}
        return self._with([fitted.get(id(stage), stage) for stage in self.stages])

    def _of(self, phase: str) -> list[Stage]:
        return [stage for stage in self.stages if stage.runs in (phase, "both")]

    @staticmethod
    def _only(kind: Any, stages: Iterable[Stage]) -> list[Any]:
        return [stage for stage in stages if isinstance(stage, kind)]

    def _with(self, stages: Sequence[Stage]) -> "Chain":
        """The same transformed model among other stages, in eval mode."""
        light = [stage for stage in stages if not isinstance(stage, ModelStage)]
        twin = Chain(self.model, light, bounds=self.bounds)
        twin.stages, twin._given, twin._core = tuple(stages), self._given, self._core
        return twin

    def _without(self, position: int) -> "Chain":
        rest = [stage for index, stage in enumerate(self.stages) if index != position]
        if not isinstance(self.stages[position], ModelStage):
            return self._with(rest)
        twin = Chain(self._given[0], rest, bounds=self.bounds)
        twin._core = self._core
        return twin

    def _inputs(self, stages: Sequence[Stage], x: Tensor) -> list[Tensor]:
        """What each stage is given, and last what the model is."""
        inputs = [x]
        for stage in stages:
            inputs.append(stage.apply(inputs[-1], self.bounds) if isinstance(stage, InputStage) else inputs[-1])
        return inputs

    def _detector_scores(self, stages: list[Stage], inputs: list[Tensor], output: Any = None) -> list[Tensor]:
        def classify(rest: list[Stage], x: Tensor) -> Tensor:
            return self._core.logits(self.model, self._core.call(self.model, self._inputs(rest, x)[-1]), x)

        x = inputs[-1]
        logits = cache(lambda: classify([], x) if output is None else self._core.logits(self.model, output, x))
        return [
            stage.score(inputs[at], logits, partial(classify, stages[at:]), self.bounds)
            for at, stage in enumerate(stages)
            if isinstance(stage, DetectingStage)
        ]

    def _suspicion(self, stages: list[Stage], inputs: list[Tensor], output: Any = None) -> Tensor:
        """Above 0 where some detector rejects."""
        detectors = self._only(DetectingStage, stages)
        if unset := [stage.name for stage in detectors if stage.threshold is None]:
            raise InputError(f"{unset[0]} has no threshold: give one, or use chain.calibrated(clean_rows)")
        pairs = zip(detectors, self._detector_scores(stages, inputs, output), strict=True)
        return torch.stack([stage.sign * (score - stage.threshold) for stage, score in pairs]).max(0).values


def _rounds(stage: Stage) -> bool:
    return isinstance(stage, FeatureSqueezing) or (isinstance(stage, InputStage) and stage.steps)


def _threshold(stage: DetectingStage, scores: Tensor) -> float:
    """Halfway between two clean rows, so that neither changes sides with the batch size."""
    falling = np.sort(stage.sign * scores.cpu().numpy())[::-1]
    allowed = min(int(stage.false_positive_rate * len(falling) + 1e-9), len(falling) - 1)
    above = falling[allowed - 1] if allowed else falling[0] + 1e-3 * (falling[0] - falling[-1])
    threshold = stage.sign * float(above + falling[allowed]) / 2
    return max(0.0, threshold) if stage.sign < 0 else threshold


def _check(model: Any, stages: tuple[Stage, ...], bounds: Bounds) -> None:
    prediction_function(model)
    if strangers := [stage for stage in stages if not isinstance(stage, Stage)]:
        raise InputError(f"{strangers[0]!r} is no stage: give instances from unmask.defenses, such as JPEG(75)")
    if isinstance(model, Chain):
        raise InputError("the model is a chain already: put all the stages in one")
    if traits_of(model).remote:
        raise InputError("an endpoint is audited as it is: put the defences around a local model, and use --served")
    if any(map(_rounds, stages)) and not -math.inf < bounds[0] < bounds[1] < math.inf:
        raise InputError(f"bounds are {bounds}, but a stage that rounds the input needs a finite range: give one")
    own_weights = isinstance(model, nn.Module) and traits_of(model).digest is None
    for stage in (stage for stage in stages if isinstance(stage, ModelStage)):
        if not own_weights:
            raise InputError(f"{stage.name} needs a torch module: leave it out")
        if stage.runs == "training":
            raise InputError(f"{stage.name} makes the model that is served, so it cannot run in training alone")
