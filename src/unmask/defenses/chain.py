"""A model with its defences, as one module."""

import hashlib
import json
import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from unmask.data.images import Bounds
from unmask.data.limits import check_value
from unmask.defenses.pipeline import Caller, Pipeline
from unmask.defenses.postprocessors import LabelOnly
from unmask.defenses.stage import DetectingStage, ModelStage, OutputStage, Stage
from unmask.errors import InputError
from unmask.targets.base import Access
from unmask.targets.fingerprint import weights_hash
from unmask.targets.model import GradientFunction, prediction_function
from unmask.targets.outputs import Form, Screened
from unmask.targets.traits import Traits, traits_of


class _Shared(NamedTuple):
    """What a variant of a chain is given in place of the model."""

    caller: Caller
    transformed: Any = None  # the model after the transformers; None to run them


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
        shared = model if isinstance(model, _Shared) else _Shared(Caller(model, output, output_entry, gradient))
        self.caller = shared.caller
        _check(self.caller.original, self.stages, self.bounds)
        self.model = self.caller.original if shared.transformed is None else shared.transformed
        if shared.transformed is None:
            for stage in self.pipeline().only(ModelStage):
                self.model = stage.transform(self.model, lambda x: self.pipeline("training").inputs(x)[-1])
        functions = (getattr(stage, "function", None) for stage in self.stages)
        self.helpers = nn.ModuleList(function for function in functions if isinstance(function, nn.Module))

    def forward(self, x: Tensor) -> Any:
        pipeline = self.pipeline("training" if self.training else "inference")
        inputs = pipeline.inputs(x)
        answer = output = self.caller.call(self.model, inputs[-1])
        if postprocessors := pipeline.only(OutputStage):
            answer = self.caller.logits(self.model, output, x).softmax(1)
            for stage in postprocessors:
                answer = stage.apply(answer)
        if not pipeline.only(DetectingStage):
            return answer
        return Screened(answer, ~(pipeline.rejection_score(inputs, output) <= 0))  # a NaN is rejected too

    def pipeline(self, phase: str = "inference") -> Pipeline:
        stages = [stage for stage in self.stages if stage.runs in (phase, "both")]
        return Pipeline(self.model, self.caller, stages, self.bounds)

    def calibrated(self, x: Tensor) -> "Chain":
        """A copy in which each detector without a threshold has the one that gives its false-positive rate on `x`."""
        pipeline = self.pipeline()
        with torch.no_grad():
            batches = [pipeline.detector_scores(pipeline.inputs(part)) for part in x.split(64)]
        pairs = zip(pipeline.only(DetectingStage), zip(*batches, strict=True), strict=True)
        return thresholded(self, (_threshold(stage, torch.cat(scores)) for stage, scores in pairs))

    @property
    def classes_(self) -> Any:
        return getattr(self.model, "classes_", None)

    @property
    def feature_names_in_(self) -> Any:
        return getattr(self.model, "feature_names_in_", None)

    @property
    def traits(self) -> Traits:
        inner, served = traits_of(self.model), self.pipeline()
        access: Access = inner.access if self.caller.differentiates(self.model) else "scores"
        functions = [stage.function for stage in served.stages if hasattr(stage, "function")]
        return replace(
            inner,
            access="labels" if served.only(LabelOnly) else access,
            output="probabilities" if served.only(OutputStage) else inner.output,
            digest=self._digest,
            approximate_gradient=any(stage.rounds_input for stage in served.stages),
            # A plain function may hold tensors that nothing can move.
            movable=inner.movable and all(isinstance(part, nn.Module) for part in (self.model, *functions)),
        )

    def _digest(self) -> str:
        settings = [(stage.name, stage.settings()) for stage in self.pipeline().stages]
        contents = json.dumps([weights_hash(self.model), weights_hash(self.helpers), settings])
        return hashlib.sha256(contents.encode()).hexdigest()


def variant(chain: Chain, stages: Sequence[Stage], *, transform: bool = False) -> Chain:
    """A chain of other stages around the same model, in eval mode. Transformers run again only if asked to."""
    return Chain(_Shared(chain.caller, None if transform else chain.model), stages, bounds=chain.bounds)


def thresholded(chain: Chain, thresholds: Iterable[Any]) -> Chain:
    """A variant whose detectors of inference take these thresholds in order, unless they have their own."""
    pairs = zip(chain.pipeline().only(DetectingStage), thresholds, strict=False)
    fitted = {id(stage): replace(stage, threshold=value) for stage, value in pairs if stage.threshold is None}
    return variant(chain, [fitted.get(id(stage), stage) for stage in chain.stages])


def _threshold(stage: DetectingStage, scores: Tensor) -> float:
    """A detector's threshold, halfway between two clean rows, so that neither changes sides with the batch size."""
    falling = np.sort(stage.sign * scores.cpu().numpy())[::-1]
    allowed = min(int(stage.false_positive_rate * len(falling) + 1e-9), len(falling) - 1)
    above = falling[allowed - 1] if allowed else falling[0] + 1e-3 * (falling[0] - falling[-1])
    threshold = stage.sign * float(above + falling[allowed]) / 2
    return max(0.0, threshold) if stage.sign < 0 else threshold


def _check(model: Any, stages: tuple[Stage, ...], bounds: Bounds) -> None:
    prediction_function(model)
    if others := [stage for stage in stages if not isinstance(stage, Stage)]:
        raise InputError(f"{others[0]!r} is no stage: give instances from unmask.defenses, such as JPEG(75)")
    if isinstance(model, Chain):
        raise InputError("the model is a chain already: put all the stages in one")
    if traits_of(model).remote:
        raise InputError("an endpoint is audited as it is: put the defences around a local model, and use --served")
    if any(stage.rounds_input for stage in stages) and not -math.inf < bounds[0] < bounds[1] < math.inf:
        raise InputError(f"bounds are {bounds}, but a stage that rounds the input needs a finite range: give one")
    own_weights = isinstance(model, nn.Module) and traits_of(model).digest is None
    for stage in (stage for stage in stages if isinstance(stage, ModelStage)):
        if not own_weights:
            raise InputError(f"{stage.name} needs a torch module: leave it out")
        if stage.runs == "training":
            raise InputError(f"{stage.name} makes the model that is served, so it cannot run in training alone")
