"""A chain as an audit sees it: its layers, and its classifier and detectors as models of their own."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import MISSING, fields
from typing import Any

from torch import Tensor, nn

from unmask import defenses
from unmask.defenses.chain import Chain, thresholded, variant
from unmask.defenses.stage import DetectingStage, ModelStage, OutputStage, Stage
from unmask.errors import InputError, unknown
from unmask.record import Layer
from unmask.targets.traits import Traits

STAGES: dict[str, Any] = {
    kind.name: kind for kind in (getattr(defenses, name) for name in defenses.__all__) if issubclass(kind, Stage)
}


class Detectors(nn.Module):
    """A chain's detectors as a model with one logit a row, above 0 where the chain rejects."""

    def __init__(self, chain: Chain) -> None:
        super().__init__()
        self.chain = chain
        self.traits = Traits(output="logits", approximate_gradient=chain.traits.approximate_gradient)

    def forward(self, x: Tensor) -> Tensor:
        pipeline = self.chain.pipeline()
        return pipeline.rejection_score(pipeline.inputs(x))


class InTraining(nn.Module):
    """The model behind the preprocessors of training, whatever mode it is in."""

    def __init__(self, chain: Chain) -> None:
        super().__init__()
        self.chain = chain

    def forward(self, x: Tensor) -> Tensor:
        return self.chain.pipeline("training").logits(x)


def detectors(model: Any) -> list[DetectingStage]:
    return model.pipeline().only(DetectingStage) if isinstance(model, Chain) else []


def has_own_postprocessor(chain: Chain) -> bool:
    """Whether the chain has a postprocessor of the user's own, the only stage that can overrule the model by much."""
    return bool(chain.pipeline().only(defenses.Postprocessor))


def as_served(chain: Chain) -> Chain:
    """A copy of the chain that runs the stages of inference whatever mode the user's chain is in."""
    return variant(chain, chain.stages)


def classifier(model: Any) -> Chain | None:
    """The chain without detectors and postprocessors, if it has any and the rest has gradients."""
    if not isinstance(model, Chain) or not model.caller.differentiates(model.model):
        return None
    kept = [stage for stage in model.pipeline().stages if not isinstance(stage, DetectingStage | OutputStage)]
    return variant(model, kept) if len(kept) < len(model.pipeline().stages) else None


def ablated(chain: Chain) -> Iterator[tuple[str, Any]]:
    """Yields the name of each stage that the audit covers with the model without it, and last the bare model."""
    positions = [position for position, stage in enumerate(chain.stages) if stage.runs != "training"]
    names = [chain.stages[position].name for position in positions]
    for position, name in zip(positions, names, strict=True):
        rest = chain.stages[:position] + chain.stages[position + 1 :]
        without = variant(chain, rest, transform=isinstance(chain.stages[position], ModelStage))
        yield f"{name} (stage {position + 1})" if names.count(name) > 1 else name, without
    if len(positions) > 1:
        yield "every stage", variant(chain, [], transform=True)


def layers(model: Any) -> list[Layer]:
    return [
        Layer(name=stage.name, kind=stage.kind, runs=stage.runs, settings=stage.settings())
        for stage in (model.stages if isinstance(model, Chain) else ())
    ]


def rebuilt(recorded: Sequence[Layer]) -> list[Stage]:
    """The stages that a report lists. A report may come from anyone, so it can name no code."""
    served = [layer for layer in recorded if layer.runs != "training"]
    if own := [layer.name for layer in served if layer.settings.keys() & {"function", "x"}]:
        raise InputError(f"the report's {own[0]} cannot be built from the report: give the defences too (--config)")
    return [stage_from(layer.name, layer.settings | {"runs": layer.runs}) for layer in served]


def with_thresholds(model: Any, recorded: Sequence[Layer]) -> Any:
    """The model with the recorded thresholds, in order, for those of its detectors that have none."""
    if not isinstance(model, Chain):
        return model
    served = (layer for layer in recorded if layer.kind == "detector" and layer.runs != "training")
    return thresholded(model, (layer.settings.get("threshold") for layer in served))


def stage_from(name: Any, settings: Mapping[str, Any]) -> Stage:
    if not isinstance(name, str) or name not in STAGES:
        raise unknown("type of defence", name, STAGES)
    known = {field.name: field for field in fields(STAGES[name])}
    if others := [key for key in settings if key not in known]:
        raise unknown(f"setting of {name}:", others[0], known)
    if missing := [key for key, field in known.items() if field.default is MISSING and key not in settings]:
        raise InputError(f"{name} needs {missing[0]}: set it")
    stage: Stage = STAGES[name](**settings)
    return stage
