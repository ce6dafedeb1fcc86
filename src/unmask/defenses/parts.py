"""A chain as an audit sees it: its layers, and its classifier and detectors as models of their own."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import MISSING, fields
from typing import Any

from torch import Tensor, nn

from unmask import defenses
from unmask.defenses.chain import Chain
from unmask.defenses.stage import DetectingStage, OutputStage, Stage
from unmask.errors import InputError, unknown
from unmask.record import Layer
from unmask.targets.traits import Traits

STAGES: dict[str, Any] = {
    kind.name: kind for kind in (getattr(defenses, name) for name in defenses.__all__) if issubclass(kind, Stage)
}


class Suspicion(nn.Module):
    """One logit a row, above 0 where the chain rejects."""

    def __init__(self, chain: Chain) -> None:
        super().__init__()
        self.chain = chain
        self.traits = Traits(output="logits", approximate_gradient=chain.traits.approximate_gradient)

    def forward(self, x: Tensor) -> Tensor:
        stages = self.chain._of("inference")
        return self.chain._suspicion(stages, self.chain._inputs(stages, x))


class InTraining(nn.Module):
    """The model behind the preprocessors of training, whatever mode it is in."""

    def __init__(self, chain: Chain) -> None:
        super().__init__()
        self.chain = chain

    def forward(self, x: Tensor) -> Tensor:
        chain = self.chain
        return chain._core.logits(
            chain.model, chain._core.call(chain.model, chain._inputs(chain._of("training"), x)[-1]), x
        )


def detectors(model: Any) -> list[DetectingStage]:
    return model._only(DetectingStage, model._of("inference")) if isinstance(model, Chain) else []


def has_own_rules(chain: Chain) -> bool:
    """Only the user's own postprocessor can overrule the model by much."""
    return bool(chain._only(defenses.Postprocessor, chain._of("inference")))


def serving(chain: Chain) -> Chain:
    """A twin that runs the stages of inference whatever mode the user's chain is in."""
    return chain._with(chain.stages)


def classifier(model: Any) -> Chain | None:
    """The part that gradients can attack as a whole, if that is less than the chain."""
    if not isinstance(model, Chain) or not model._core.differentiates(model.model):
        return None
    kept = [stage for stage in model._of("inference") if not isinstance(stage, DetectingStage | OutputStage)]
    return model._with(kept) if len(kept) < len(model._of("inference")) else None


def ablated(chain: Chain) -> Iterator[tuple[str, Any]]:
    """The name of each stage that the audit covers, and the model without it; then the bare model."""
    positions = [position for position, stage in enumerate(chain.stages) if stage.runs != "training"]
    names = [chain.stages[position].name for position in positions]
    for position, name in zip(positions, names, strict=True):
        yield f"{name} (stage {position + 1})" if names.count(name) > 1 else name, chain._without(position)
    if len(positions) > 1:
        bare = Chain(chain._given[0], [])
        bare._core = chain._core
        yield "every stage", bare


def layers(model: Any) -> list[Layer]:
    return [
        Layer(name=stage.name, kind=stage.kind, runs=stage.runs, settings=stage.settings())
        for stage in (model.stages if isinstance(model, Chain) else ())
    ]


def rebuilt(recorded: Sequence[Layer]) -> list[Stage]:
    """From a report, which may come from anyone, and so can name no code."""
    served = [layer for layer in recorded if layer.runs != "training"]
    if own := [layer.name for layer in served if layer.settings.keys() & {"function", "x"}]:
        raise InputError(f"the report's {own[0]} cannot be built from the report: give the defences too (--config)")
    return [stage_from(layer.name, layer.settings | {"runs": layer.runs}) for layer in served]


def with_thresholds(model: Any, recorded: Sequence[Layer]) -> Any:
    """Detectors that have no threshold take those that were recorded, in order."""
    if not isinstance(model, Chain):
        return model
    served = (layer for layer in recorded if layer.kind == "detector" and layer.runs != "training")
    return model._with_thresholds(layer.settings.get("threshold") for layer in served)


def stage_from(name: Any, settings: Mapping[str, Any]) -> Stage:
    if not isinstance(name, str) or name not in STAGES:
        raise unknown("type of defence", name, STAGES)
    known = {field.name: field for field in fields(STAGES[name])}
    if strangers := [key for key in settings if key not in known]:
        raise unknown(f"setting of {name}:", strangers[0], known)
    if missing := [key for key, field in known.items() if field.default is MISSING and key not in settings]:
        raise InputError(f"{name} needs {missing[0]}: set it")
    stage: Stage = STAGES[name](**settings)
    return stage
