"""A repair for an opaque stage that is unlike the identity: a small map, fitted to it, gives the gradient."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from unmask.checks.places import Place
from unmask.gradients import operations as ops
from unmask.gradients.base import Repair, Watch
from unmask.gradients.experiment import Experiment
from unmask.gradients.graph import Graph, first_break
from unmask.gradients.operations import Key
from unmask.gradients.repairs.stages import Detour
from unmask.gradients.stand_ins import StandIn, fit_stand_in
from unmask.gradients.trace import INPUT, Node
from unmask.gradients.views import Repaired
from unmask.gradients.windows import find_windows

CLOSE_ENOUGH = 0.8  # a bridge whose linear map has this correlation with the stage needs no rival
MOST_STAGES = 2


@dataclass(frozen=True, eq=False, kw_only=True)
class FittedStage(Repair):
    """Gives the end of a stage, `key`, the gradient of a stand-in for it."""

    start: Key
    stand_in: StandIn

    kind, fault, remedy = "shattered", "an opaque stage", "fit a differentiable stand-in for the stage"
    rank, fitted = 0, True

    @classmethod
    def propose(cls, experiment: Experiment, kept: frozenset[Repair]) -> Iterator[Repair]:
        graph = experiment.graph
        bridges = {own.key: own for own in experiment.nominated if isinstance(own, Detour)}
        loose = any(own.linear_map.correlation < CLOSE_ENOUGH for own in bridges.values() if own in kept)
        if graph is None or (experiment.outcome(kept).descends and not loose):
            return
        if graph.trace.differentiations:  # what looks opaque is then a loop, which can be unrolled exactly
            return
        close = {own.place for own in bridges.values() if own.linear_map.correlation >= CLOSE_ENOUGH}
        stages = [stage for stage in _opaque_stages(graph) if stage[0] not in close]
        for place, start, end in stages[:MOST_STAGES]:
            stage, generator = _Stage(experiment, start, end), graph.case.generator("fitted stage")
            windows = find_windows(stage, experiment.sample.start[:1], graph.case.space, generator)
            if stand_in := fit_stand_in(stage, windows, experiment.rows, experiment.sample, generator):
                yield cls(place, end.key, start=start.key, stand_in=stand_in)

    def tensors(self) -> Collection[Key]:
        return {self.key, self.start}

    def for_tensor(self, key: Key, tensor: Tensor, recorded: Mapping[Key, Tensor]) -> Tensor | None:
        source = recorded.get(self.start) if key == self.key else None
        return None if source is None or len(source) != len(tensor) else self.stand_in(source)


class _Stage:
    """Runs the model on flat rows, and returns the input and the output of one of its stages."""

    def __init__(self, experiment: Experiment, start: Node, end: Node) -> None:
        self.target, self.watches = experiment.target, [Watch(node.place, node.key) for node in (start, end)]
        self.view = Repaired(self.target, self.watches)

    def __call__(self, x: Tensor) -> tuple[Tensor, Tensor]:
        size = min(self.target.batch_size, self.target.batching.most or len(x))
        inputs, outputs = zip(*map(self._batch, x.split(size)), strict=True)
        return torch.cat(inputs).float().nan_to_num(0, 0, 0), torch.cat(outputs).float().nan_to_num(0, 0, 0)

    def _batch(self, x: Tensor) -> tuple[Tensor, Tensor]:
        start, end = self.watches
        with torch.no_grad():
            self.view.forward(self.target.batching.sized(x))
        source = x.view(len(x), *self.target.shape) if start.key == INPUT else start.seen.pop()
        return source[: len(x)].detach().to(x.device), end.seen.pop()[: len(x)].detach().to(x.device)


def _opaque_stages(graph: Graph) -> Iterator[tuple[Place, Node, Node]]:
    """Yields the place, the input and the output of each stage that the trace cannot see into.

    Those after the last weights are left out: they are a head, or the whole model.
    """
    nodes, rows = graph.nodes, len(graph.trace.scores)
    usable = [at for at in graph.boundaries if nodes[at].value is not None and nodes[at].digest[0][0] == rows]
    for start, end in graph.stages:
        body, later = graph.between(start, end), [at for at in usable if end <= at < graph.last_weights]
        if any(node.untraced for node in body) and later:
            # The stage takes in the cut that comes shortly before it, with any reshaping between the two.
            earlier = [at for at in usable if at <= start]
            cuts = [at for at in earlier[-3:] if nodes[at].name in ops.CUTS]
            yield (
                first_break(body),
                nodes[earlier[earlier.index(cuts[0]) - 1] if cuts else earlier[-1]],
                nodes[later[0]],
            )
