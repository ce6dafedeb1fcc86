"""A proxy for a random model: the same model with each draw at its mean, whose gradient needs no averaging."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from unmask.gradients.base import Repair
from unmask.gradients.experiment import Experiment
from unmask.gradients.operations import Call
from unmask.gradients.proxy import Proxy
from unmask.gradients.structure import Feature
from unmask.gradients.views import Repaired


def _mean(call: Call) -> Tensor | float | None:
    """The mean of a draw, or None for any other operation."""
    if call.name in ("randn", "randn_like"):
        return 0.0
    if call.name in ("rand", "rand_like"):
        return 0.5
    if call.name == "uniform":
        return float(call.argument(1, "from", "a", default=0) + call.argument(2, "to", "b", default=1)) / 2
    if call.name == "normal":
        return call.argument(int(call.in_place), "mean", default=0.0)  # type: ignore[no-any-return]
    if call.name == "bernoulli":
        return call.argument(1, "p", default=0.5 if call.in_place else call.args[0])  # type: ignore[no-any-return]
    return call.args[0] if call.name.startswith("dropout") or call.name == "poisson" else None


class MeanDraws(TorchFunctionMode):
    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        call = Call.of(function, args, kwargs)
        if (mean := _mean(call)) is None:
            return call.run()
        if call.name.startswith("dropout"):
            return mean
        drawn = call.run()
        expected = torch.zeros_like(drawn) + mean
        return drawn.copy_(expected) if call.in_place else expected


@dataclass(frozen=True, eq=False, kw_only=True)
class WithoutNoise(Proxy):
    kind, remedy = "stochastic", "attack the model with each draw at its mean"

    @classmethod
    def propose(cls, experiment: Experiment, kept: frozenset[Repair]) -> Iterator[Repair]:
        if experiment.graph is not None and experiment.target.random:
            for place in experiment.graph.random_places()[:1]:
                exact = kept & experiment.exact
                # A draw's chance may depend on the input, and be detached for the draw. The mean must follow it.
                for repairs in {exact, exact | {own for own in experiment.exact if own.place == place}}:
                    yield cls(place, cause=Feature("randomness", place), repairs=repairs)

    def logits(self, model: Repaired, x: Tensor) -> Tensor:
        with MeanDraws():
            return model.forward(x)

    def describe(self) -> str:
        return "the model with each draw at its mean"
