"""The part of a trace that leads from the model's input to its output, divided into stages.

A boundary is a tensor through which everything passes that the output knows about the input. A stage runs from one
boundary to the next.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch

from unmask.checks.places import Place
from unmask.core.case import Case
from unmask.gradients import operations as ops
from unmask.gradients.base import Repair
from unmask.gradients.outside import Effect, Line
from unmask.gradients.sample import Sample
from unmask.gradients.trace import Node, Trace
from unmask.targets.authors import author

FEW_ROWS, MOST_ROWS = 4, 64  # that are traced
_DRAWS = {"dropout", "dropout2d", "bernoulli", "normal", "uniform", "multinomial", "gumbel_softmax", "poisson"}


class Graph:
    """The stages of `trace`. `other` traces other inputs; `again`, for a random model, other draws on the same."""

    def __init__(self, case: Case, trace: Trace, other: Trace, again: Trace | None = None) -> None:
        self.case, self.trace, self.nodes, self.again = case, trace, trace.nodes, again
        self.output = len(self.nodes) - 1
        constants = {node.digest for node in other.nodes if node.untraced}
        self.parents = _dependence(self.nodes, constants)
        if self.output not in self.parents:  # a few labels that come back from NumPy may well be the same both times
            left = max((index for index in self.parents if self.nodes[index].name in ops.EXITS), default=self.output)
            self.parents = _dependence(self.nodes, constants - {node.digest for node in self.nodes[left:]})
        for index, sources in self.parents.items():
            if self.nodes[index].untraced:
                self.nodes[index].outside = self._line_between(min(sources), index)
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
        parents |= {index: sources for index, sources in self.parents.items() if self.nodes[index].untraced}
        sources = (
            index
            for index in sorted(_ancestors({self.output}, parents) & differs)
            if not differs & set(parents[index]) or self.nodes[index].name in _DRAWS
        )
        return list(dict.fromkeys(self._drawn_at(index) for index in sources if "empty" not in self.nodes[index].name))

    @property
    def is_behind_arrays(self) -> bool:
        """Whether it is unmask that turns the rows into NumPy's, since the model takes no others."""
        return any(node.name in ops.EXITS and node.place == Place() and not node.whole for node in self.body[:12])

    def packaging(self) -> set[Place]:
        """The places that only carry values out of torch, or that switch gradients off around the whole network."""
        found = {repair.place for repair in self.nodes[self.last_weights].candidates if repair.enables_gradients}
        for index in (index for index in self.path if self.nodes[index].name in ops.EXITS):
            found.add(self.nodes[index].place)
            while self.nodes[index := self.parents[index][0]].name in ops.PREPARING:
                found.add(self.nodes[index].place)
        wraps = any(node.untraced or node.whole for node in (*self.body[1:2], *self.body[-2:]))
        if self.trace.ends_in_torch and not any(node.outside or node.whole for node in self.body[-3:]):
            wraps = False  # it goes out and back for no step that could be named instead
        if not (wraps or self.is_behind_arrays):
            return set()
        acting = {node.place for node in self.body if node.whole and not self._copies_whole(node)}
        return (found | {Place()}) - acting - {node.outside.place for node in self.body if node.outside}

    def _copies_whole(self, node: Node) -> bool:
        return node.untraced or all(self.nodes[parent].whole for parent in node.parents)

    def _line_between(self, start: int, end: int) -> Line | None:
        """Of the lines outside torch between two nodes, the one to blame: the user's own before a library's."""
        lines = (line for line in self.trace.lines.seen if start < line.position <= end)
        acting = (line for line in lines if line.effect is not Effect.DRAW or self.again is not None)
        return min(acting, key=lambda line: (line.effect, author(line.place.file or "")), default=None)

    def _drawn_at(self, index: int) -> Place:
        draws = [line.place for line in self.trace.lines.seen if line.effect is Effect.DRAW and line.position <= index]
        return draws[-1] if draws and self.nodes[index].untraced else self.nodes[index].place

    def _boundaries(self) -> list[int]:
        found, earliest_source = [], len(self.nodes)
        for index in reversed(self.path):
            # A later node that reads an earlier one passes this one by.
            if earliest_source >= index and (self.nodes[index].value is not None or index == self.output):
                found.append(index)
            earliest_source = min([earliest_source, *self.parents[index]])
        # Neither a tensor on its way out of torch nor the result of a Function can be given another gradient.
        return [index for index in reversed(found) if self.nodes[index].name not in {*ops.EXITS, "apply"}]


def traced_graph(sample: Sample, kinds: Sequence[type[Repair]], *, few: bool = False) -> Graph | None:
    """Traces real rows and noisy ones, so that the decisions vary and a chance agreement is unlikely."""
    case, target, space = sample.case, sample.case.target, sample.space
    if not (target.takes_tensors or target.is_followed) or target.supplied_gradient is not None:
        return None
    most = FEW_ROWS if few or target.is_spared else MOST_ROWS
    rows = min(target.batch_size, max(FEW_ROWS if space.features <= 65_536 else 2, min(most, 65_536 // space.features)))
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
    """The place to blame for a stage. If it stays in torch, that is its first candidate, or else its end."""
    exits = [node for node in body if node.name in ops.EXITS]
    if not exits:
        return [*(repair.place for repair in nominated_in(body)), body[-1].place][0]
    if exits[0].whole:  # it had picked or rounded by then
        return next(node.place for node in body if node.whole)
    line = next((node.outside for node in body if node.outside), None)
    # Code that leaves torch to call a smooth filter has cut the gradient where it left.
    is_own_exit = line is not None and line.effect is Effect.OPAQUE and line.place.file == exits[0].place.file
    return exits[0].place if line is None or is_own_exit else line.place


def _dependence(nodes: list[Node], constants: set[tuple[Any, ...]]) -> dict[int, list[int]]:
    """The nodes that depend on the input, each with those of its sources that do."""
    found: dict[int, list[int]] = {0: []}
    exits, is_back = list[int](), False
    for index, node in enumerate(nodes):
        if node.untraced and node.digest not in constants:  # it depends on the input by a way that we cannot see
            found[index], is_back = list(exits) or [max(found)], True
        elif parents := [parent for parent in node.parents if parent in found]:
            found[index] = parents
            if node.name in ops.EXITS:
                # Exits whose values have come back are done with, and single numbers are mostly logged.
                exits, is_back = [index] if is_back else [*exits, index], False
    return found


def _ancestors(ends: set[int], parents: dict[int, list[int]]) -> set[int]:
    found, pending = set(ends), list(ends)
    while pending:
        new = set(parents[pending.pop()]) - found
        found |= new
        pending += new
    return found
