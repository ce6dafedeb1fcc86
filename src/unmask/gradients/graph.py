"""The part of a trace that leads from the model's input to its output, divided into stages.

A boundary is a tensor through which everything passes that the output knows about the input. A stage runs from one
boundary to the next.
"""

from collections.abc import Sequence
from itertools import pairwise

import torch

from unmask.checks.places import Place
from unmask.core.case import Case
from unmask.gradients import operations as ops
from unmask.gradients.base import Repair
from unmask.gradients.sample import Sample
from unmask.gradients.trace import Node, Trace

_DRAWS = {"dropout", "dropout2d", "bernoulli", "normal", "uniform", "multinomial", "gumbel_softmax", "poisson"}


class Graph:
    """The stages of `trace`. `other` traces other inputs; `again`, for a random model, other draws on the same."""

    def __init__(self, case: Case, trace: Trace, other: Trace, again: Trace | None = None) -> None:
        self.case, self.trace, self.nodes, self.again = case, trace, trace.nodes, again
        self.output = len(self.nodes) - 1
        constants = {node.digest for node in other.nodes if node.untraced}
        self.parents: dict[int, list[int]] = {0: []}
        exits: list[int] = []
        for index, node in enumerate(self.nodes):
            if node.untraced and node.digest not in constants:  # it depends on the input by a way that we cannot see
                self.parents[index] = list(exits) or [max(self.parents)]
            elif parents := [parent for parent in node.parents if parent in self.parents]:
                self.parents[index] = parents
                if node.name in ops.EXITS:
                    # Exits whose values have come back are done with, and single numbers are mostly logged.
                    back = any(self.nodes[i].untraced for i in self.parents if exits and i > exits[-1])
                    exits = [index] if back else [*exits, index]
        self.path = sorted(_ancestors({self.output} & self.parents.keys(), self.parents))
        self.body = [self.nodes[index] for index in self.path]
        self.hooks = [place for index, place in trace.hooks if index in self.path]
        self.boundaries = self._boundaries()
        self.last_weights = max(filter(self.learns, self.path), default=0)  # the node of the last operation with any
        self.stages = list(pairwise(self.boundaries))

    def between(self, start: int, end: int) -> list[Node]:
        return [self.nodes[index] for index in self.path if start < index <= end]

    def learns(self, index: int) -> bool:
        """Whether the operation that made this node read a parameter."""
        return any(self.nodes[parent].parameter for parent in self.nodes[index].parents)

    def detours(self) -> list[Place]:
        """The places at which stages leave torch."""
        bodies = (self.between(start, end) for start, end in self.stages)
        return [first_break(body) for body in bodies if any(node.untraced for node in body)]

    def random_places(self) -> list[Place]:
        """The places at which two passes on the same input first differ, if the output depends on them."""
        same = {(node.key, node.digest) for node in (self.again or self.trace).nodes}
        differs = {index for index, node in enumerate(self.nodes) if (node.key, node.digest) not in same}
        parents = {index: node.parents for index, node in enumerate(self.nodes)}
        nodes = (self.nodes[index] for index in sorted(_ancestors({self.output}, parents) & differs))
        sources = (node for node in nodes if not differs & set(node.parents) or node.name in _DRAWS)
        return list(dict.fromkeys(node.place for node in sources if "empty" not in node.name))

    def _boundaries(self) -> list[int]:
        found, earliest_source = [], len(self.nodes)
        for index in reversed(self.path):
            # A later node that reads an earlier one passes this one by.
            if earliest_source >= index and (self.nodes[index].value is not None or index == self.output):
                found.append(index)
            earliest_source = min([earliest_source, *self.parents[index]])
        # Neither a tensor on its way out of torch nor the result of a Function can be given another gradient.
        return [index for index in reversed(found) if self.nodes[index].name not in {*ops.EXITS, "apply"}]


def traced_graph(sample: Sample, kinds: Sequence[type[Repair]]) -> Graph | None:
    """Traces real rows and noisy ones, so that the decisions vary and a chance agreement is unlikely."""
    case, target, space = sample.case, sample.case.target, sample.space
    if not target.takes_tensors or target.supplied_gradient is not None:
        return None
    rows = min(target.batch_size, max(4 if space.features <= 65_536 else 2, min(64, 65_536 // space.features)))
    x = target.batching.sized(sample.start[torch.arange(rows, device=sample.x.device) % len(sample.x)])
    strength = torch.linspace(-0.5, 0.8, len(x)).clamp(min=0).to(x)[:, None]
    noise, traces = space.around(x, 0).uniform(case.generator("trace")), list[Trace]()
    for seed, side in ((0, 1), (0, -1), (1, 1))[: 2 + target.random]:
        sample.reseed("trace", seed)
        try:
            points = space.clip(x + side * (strength + 0.05) * space.width * noise)
            traces.append(Trace(target, points, kinds, values=not traces))
        except Exception:  # the symptoms can still be measured on a model that cannot be traced
            return None
    return Graph(case, *traces)


def nominated_in(body: list[Node]) -> list[Repair]:
    """The candidates among these nodes' operations, without those that wait for a NaN."""
    return list(dict.fromkeys(repair for node in body for repair in node.candidates if not repair.only_if_not_finite))


def first_break(body: list[Node]) -> Place:
    """The place to blame for a stage: where it leaves torch; else its first candidate; else its end."""
    exits = [node.place for node in body if node.name in ops.EXITS]
    return [*exits, *(repair.place for repair in nominated_in(body)), body[-1].place][0]


def _ancestors(ends: set[int], parents: dict[int, list[int]]) -> set[int]:
    found, pending = set(ends), list(ends)
    while pending:
        new = set(parents[pending.pop()]) - found
        found |= new
        pending += new
    return found
