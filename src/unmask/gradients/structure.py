"""What a trace shows of a defence as a whole: inner optimisations, the networks that it calls, and a discrete head."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from unmask.checks.places import Place
from unmask.gradients import operations as ops
from unmask.gradients.graph import Graph, first_break
from unmask.gradients.networks import Network, innermost, networks_in

SELECTIONS = {"topk", "sort", "argsort", "argmax", "argmin", "max", "min"}


class Feature(NamedTuple):
    """One thing that a defence does, and where."""

    name: str  # completes "The model has ..."
    place: Place
    needs_proxy: bool = False  # the model's own gradient cannot vouch for an attack on it

    def __str__(self) -> str:
        return f"{self.name} at {self.place}"


@dataclass(frozen=True)
class Structure:
    features: list[Feature]  # the most telling first
    networks: list[Network]
    ensemble: list[Network]  # those that hold no other; mostly there is one
    head: int | None  # the node of the last tensor before a discrete or opaque head
    selections: list[int]  # the nodes of the indices that are picked, if the head is discrete

    @classmethod
    def of(cls, graph: Graph) -> "Structure":
        networks, features = networks_in(graph), []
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
        turn = _turn(graph)
        if turn is not None:
            place = _place_of(turn, graph)
            if not (graph.is_behind_arrays and place in graph.packaging()):
                features.append(Feature("a discrete head", place))
        elif searches:
            features.append(Feature("a discrete head", graph.nodes[searches[0]].place))
        else:
            selections = []
        ensemble, head = innermost(networks), None if turn is None else _head(graph, turn)
        return cls([*features, *_around(ensemble, graph)], networks, ensemble, head, selections)


def _around(networks: list[Network], graph: Graph) -> list[Feature]:
    """What the model does with its networks, beyond calling one of them once."""
    calls, rows = [call for own in networks for call in own.calls], len(graph.trace.scores)
    if len(networks) > 1:
        return [Feature(f"an ensemble of {len(networks)} networks", calls[0].place, needs_proxy=True)]
    if sum(graph.nodes[call.result].digest[0][0] for call in calls) > rows:
        return [Feature("a network that it calls several times for each row", calls[0].place, needs_proxy=True)]
    learnt = [index for index in graph.path if calls and index <= calls[0].source and graph.learns(index)]
    return [Feature("a learnt stage in front of its network", graph.nodes[index].place) for index in learnt[:1]]


def _turn(graph: Graph) -> int | None:
    """The node after the last weights at which all that the output knows turns discrete or opaque, if it does."""
    if not graph.last_weights:
        return None
    reached = set(filter(graph.learns, graph.path))
    for index in (index for index in graph.path if not _breaks(graph, index)):
        if any(parent in reached for parent in graph.parents[index]):
            reached.add(index)
    breaks = (index for index in graph.path if index > graph.last_weights and _breaks(graph, index))
    return None if graph.output in reached else next(breaks, None)


def _place_of(turn: int, graph: Graph) -> Place:
    node = graph.nodes[turn]
    return first_break(graph.between(turn - 1, graph.output)) if node.name in ops.EXITS else node.place


def _head(graph: Graph, turn: int) -> int | None:
    """The last tensor before the turn that has several values for each row."""
    rows = len(graph.trace.scores)
    before = [index for index in graph.boundaries if 0 < index < turn and graph.nodes[index].name not in ops.CUTS]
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
