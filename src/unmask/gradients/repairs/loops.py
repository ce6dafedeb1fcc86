"""Proxies for a model that optimises while it predicts: the loop is cut before its first step, or unrolled."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from unmask.gradients.base import Repair, Watch
from unmask.gradients.experiment import Experiment
from unmask.gradients.networks import holds_classes
from unmask.gradients.proxy import Proxy, as_logits
from unmask.gradients.unrolling import Unrolling
from unmask.gradients.views import Repaired
from unmask.targets.devices import tensors_of

LEAST_AGREEMENT = 0.6  # of the first scores' answers with the final ones


@dataclass(frozen=True, eq=False, kw_only=True)
class Unrolled(Proxy):
    """Differentiates every step of the loop, through the gradients that the model takes itself."""

    kind, remedy = "shattered", "unroll the loop"

    @classmethod
    def propose(cls, experiment: Experiment, kept: frozenset[Repair]) -> Iterator[Repair]:
        graph, cause = experiment.graph, experiment.cause(kept)
        if graph is not None and cause is not None and graph.trace.differentiations:
            yield cls(graph.trace.differentiations[0], cause=cause)

    def logits(self, model: Repaired, x: Tensor) -> Tensor:
        plain = x.detach().clone()
        if not x.requires_grad:
            return self.read(model, plain)
        unrolling = Unrolling(plain, x, tensors_of(model.model.model))
        with unrolling:
            scores = self.read(model, plain)
        return unrolling.twin(scores)

    def read(self, model: Repaired, x: Tensor) -> Tensor:
        return model.model.forward(x)

    def describe(self) -> str:
        return f"the loop at {self.place}, unrolled,"


@dataclass(frozen=True, eq=False, kw_only=True)
class FirstScores(Unrolled):
    """Reads the earliest scores that the model computes, which are those from before it adapts."""

    watch: Watch

    remedy = "attack the scores from before the loop"

    @classmethod
    def propose(cls, experiment: Experiment, kept: frozenset[Repair]) -> Iterator[Repair]:
        graph, cause = experiment.graph, experiment.cause(kept)
        if graph is None or cause is None or not graph.trace.differentiations:
            return
        criterion, final = experiment.target.criterion, graph.trace.scores
        for node in (graph.nodes[index] for index in sorted(graph.parents)):
            values = node.value
            if values is None or values.shape[:-1] != (len(final),) or not holds_classes(values.shape[1], graph):
                continue
            readings = as_logits(values), criterion.ordering().decision_scores(as_logits(values))
            answers = torch.stack([criterion.answer(scores) for scores in readings])
            if (answers == criterion.answer(final)).float().mean(1).max() >= LEAST_AGREEMENT:
                watch = Watch(node.place, node.key)
                yield cls(node.place, cause=cause, repairs=frozenset([watch]), watch=watch)
                return

    def read(self, model: Repaired, x: Tensor) -> Tensor:
        self.watch.seen.clear()
        model.forward(x)
        return self.decided(model, self.watch.seen[0].to(x.device))

    def describe(self) -> str:
        return f"the first scores, from {self.place},"
