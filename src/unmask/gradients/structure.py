"""What a trace shows of a defence as a whole: inner optimisations, the networks that it calls, and a discrete head."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from torch import nn

from unmask.checks.places import Place
from unmask.gradients import operations as ops
from unmask.gradients.graph import Graph
from unmask.gradients.linear_maps import Layout, fit_affine_map
from unmask.gradients.trace import ModuleCall
from unmask.targets.devices import tensors_of

SELECTIONS = {"topk", "sort", "argsort", "argmax", "argmin", "max", "min"}


class Feature(NamedTuple):
    """One thing that a defence does, and where."""

    name: str  # completes "The model has ..."
    place: Place
    needs_proxy: bool = False  # the model's own gradient cannot vouch for an attack on it

    def __str__(self) -> str:
        return f"{self.name} at {self.place}"


class Network(NamedTuple):
    """A module that turns something like the model's input into scores."""

    module: nn.Module
    calls: list[ModuleCall]
    prepared: Layout  # the model's input, in the layout and units of this module's


@dataclass(frozen=True)
class Structure:
    features: list[Feature]  # the most telling first
    networks: list[Network]
    ensemble: list[Network]  # those that hold no other; mostly there is one
    head: int | None  # the node of the last tensor before a discrete or opaque head
    selections: list[int]  # the nodes of the indices that are picked, if the head is discrete

    @classmethod
    def of(cls, graph: Graph) -> "Structure":
        networks, head, features = _networks(graph), _head(graph), []
        if graph.trace.differentiations:
            features.append(Feature("an inner optimisation", graph.trace.differentiations[0], needs_proxy=True))
        selections = [index for index in graph.path if _selects(graph, index)]
        # A pick among more choices than there are classes is a search for neighbours or prototypes.
        searches = [
            index
            for index in selections
            if index > graph.last_weights and choices(graph, index) > graph.trace.scores.shape[1]
        ]
        searches = [index for index in searches if graph.nodes[index].digest[0] != graph.nodes[0].digest[0]]
        if head is None and searches:
            features.append(Feature("a discrete head", graph.nodes[searches[0]].place))
        elif head is None:
            selections = []
        else:
            features.append(
                Feature("a discrete head", graph.nodes[_first_break(graph, max(head, graph.last_weights))].place)
            )
        ensemble = [own for own in networks if not any(_contains(own, other) for other in networks)]
        return cls([*features, *_around(ensemble, graph)], networks, ensemble, head, selections)


def holds_classes(width: int, graph: Graph) -> bool:
    """Whether so many scores can be the model's classes. Its own answer may lack some, or have a column to reject."""
    target, columns = graph.case.target, graph.trace.scores.shape[1]
    if target.reader.form == "labels":
        return max(2, width) > int(graph.case.labels.max())
    return max(2, width) in (columns, columns - (target.reject_column == columns - 1))


def _networks(graph: Graph) -> list[Network]:
    x, found = graph.nodes[0].value, dict[nn.Module, Network]()
    assert x is not None
    for call in graph.trace.calls:
        source, (rows, width) = graph.nodes[call.source], graph.nodes[call.result].digest[0]
        is_whole_model = call.module is graph.case.target.model
        is_each_row = rows > 0 and rows % len(x) == 0 and source.digest[0][:1] == (rows,)
        if is_whole_model or call.source not in graph.parents or not is_each_row or not holds_classes(width, graph):
            continue
        if call.module in found:
            found[call.module].calls.append(call)
        elif not tensors_of(call.module) or not _agrees(graph, call.result) or _follows(graph, call, found.values()):
            continue
        elif prepared := _preparation(graph, call.source):
            found[call.module] = Network(call.module, [call], prepared)
        elif source.digest[0][1:] == x.shape[1:] and x.ndim > 2:  # moved about, as by a random crop
            found[call.module] = Network(call.module, [call], lambda inputs: inputs)
    return list(found.values())


def _agrees(graph: Graph, result: int) -> bool:
    """Whether these scores mostly answer as the model does, on the traced rows with least noise."""
    values, final, answer = graph.nodes[result].value, graph.trace.scores, graph.case.target.criterion.answer
    if values is None or len(values) != len(final) or values.shape[1] == 1:
        return True
    quiet = slice(max(2, len(final) // 3))
    return bool((answer(values[quiet]) == answer(final[quiet])).float().mean() >= 0.5)


def _follows(graph: Graph, call: ModuleCall, networks: Iterable[Network]) -> bool:
    """Whether the call takes its input straight from another network's scores, as one layer does from the last."""
    results = {own.result for network in networks for own in network.calls}
    return bool(results & {call.source, *graph.nodes[call.source].parents})


def _preparation(graph: Graph, source: int) -> Layout | None:
    x, given = graph.nodes[0].value, graph.nodes[source].value
    if x is None or given is None:
        return None
    # A batch of several copies of each row has them either in turn or side by side.
    copies = given[: len(x)], given[:: len(given) // len(x)]
    return next(filter(None, (fit_affine_map(x, rows) for rows in copies[: 1 + (len(given) > len(x))])), None)


def _around(innermost: list[Network], graph: Graph) -> list[Feature]:
    """What the model does with its networks, beyond calling one of them once."""
    calls, rows = [call for own in innermost for call in own.calls], len(graph.trace.scores)
    if len(innermost) > 1:
        return [Feature(f"an ensemble of {len(innermost)} networks", calls[0].place, needs_proxy=True)]
    if sum(graph.nodes[call.result].digest[0][0] for call in calls) > rows:
        return [Feature("a network that it calls several times for each row", calls[0].place, needs_proxy=True)]
    learnt = [index for index in graph.path if calls and index <= calls[0].source and graph.learns(index)]
    return [Feature("a learnt stage in front of its network", graph.nodes[index].place) for index in learnt[:1]]


def _contains(outer: Network, inner: Network) -> bool:
    return outer is not inner and any(part is inner.module for part in outer.module.modules())


def _head(graph: Graph) -> int | None:
    """The start of the stages after the last weights, if all that the output knows turns discrete or opaque there."""
    if not (last := graph.last_weights):
        return None
    reached = {index for index in graph.path if index <= last}
    for index in (index for index in graph.path if index > last and not _breaks(graph, index)):
        if any(parent in reached for parent in graph.parents[index]):
            reached.add(index)
    if graph.output in reached:
        return None
    rows, first = len(graph.trace.scores), _first_break(graph, last)
    before = [index for index in graph.boundaries if 0 < index < first and graph.nodes[index].name not in ops.CUTS]
    shapes = {index: graph.nodes[index].digest[0] for index in before}
    return max((index for index, shape in shapes.items() if shape[0] == rows and math.prod(shape) > rows), default=None)


def _selects(graph: Graph, index: int) -> bool:
    node = graph.nodes[index]
    return node.whole and node.name in SELECTIONS and not graph.nodes[node.parents[0]].whole


def choices(graph: Graph, index: int) -> int:
    """How many choices a selection has, which is taken to be the longest axis of a row."""
    return int(max(graph.nodes[graph.nodes[index].parents[0]].digest[0][1:], default=0))


def _breaks(graph: Graph, index: int) -> bool:
    node = graph.nodes[index]
    return node.whole or node.untraced or node.name in ops.EXITS


def _first_break(graph: Graph, after: int) -> int:
    return next(index for index in graph.path if index > after and _breaks(graph, index))
