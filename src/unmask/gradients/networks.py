"""The networks that a model calls, as a trace shows them, and how the model's input reaches each."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from unmask.gradients.graph import Graph
from unmask.gradients.linear_maps import Layout, fit_affine_map, fit_linear_map
from unmask.gradients.trace import ModuleCall
from unmask.targets.devices import tensors_of

NOISY_COPIES = 0.95  # the correlation with a row of the mean of its copies, if they differ only by added noise


class Network(NamedTuple):
    """A module that turns something like the model's input into scores."""

    module: nn.Module
    calls: list[ModuleCall]
    prepared: Layout  # the model's input, in the layout and units of this module's
    in_pieces: bool = False  # a call has only some of the rows, as in a loop over them
    noise: float = 0.0  # the deviation of what is added to the copies of a row, in those units


def holds_classes(width: int, graph: Graph) -> bool:
    """Whether so many scores can be the model's classes. Its own answer may lack some, or have a column to reject."""
    target, columns = graph.case.target, graph.trace.scores.shape[1]
    if target.reader.form == "labels":
        return max(2, width) > int(graph.case.labels.max())
    return max(2, width) in (columns, columns - (target.reject_column == columns - 1))


def networks_in(graph: Graph) -> list[Network]:
    x, calls, found = graph.nodes[0].value, dict[nn.Module, list[ModuleCall]](), list[Network]()
    assert x is not None
    for call in graph.trace.calls:
        rows, width = graph.nodes[call.result].digest[0]
        is_inner = call.module is not graph.case.target.model and call.source in graph.parents
        if is_inner and rows > 0 and graph.nodes[call.source].digest[0][:1] == (rows,) and holds_classes(width, graph):
            calls.setdefault(call.module, []).append(call)
    for module, own in calls.items():
        if tensors_of(module) and _agrees(graph, own[0].result) and not _follows(graph, own[0], found):
            found += filter(None, [_network(module, own, x)])
    return found


def innermost(networks: list[Network]) -> list[Network]:
    def holds(outer: Network, inner: Network) -> bool:
        return outer is not inner and any(part is inner.module for part in outer.module.modules())

    return [own for own in networks if not any(holds(own, other) for other in networks)]


def _agrees(graph: Graph, result: int) -> bool:
    """Whether these scores mostly answer as the model does, on the traced rows with least noise."""
    values, final, target = graph.nodes[result].value, graph.trace.scores, graph.case.target
    if values is None or len(values) != len(final) or values.shape[1] == 1:
        return True
    quiet = slice(max(2, len(final) // 3))
    answers = target.criterion.answer(final[quiet])
    return bool(
        ((target.criterion.answer(values[quiet]) == answers) | (answers == target.reject_column)).float().mean() >= 0.5
    )


def _follows(graph: Graph, call: ModuleCall, networks: Iterable[Network]) -> bool:
    """Whether the call takes its input straight from another network's scores, as one layer does from the last."""
    results = {own.result for network in networks for own in network.calls}
    return bool(results & {call.source, *graph.nodes[call.source].parents})


def _network(module: nn.Module, calls: list[ModuleCall], x: Tensor) -> Network | None:
    """The network, if what it is given can be matched with the rows."""
    if (first := calls[0].given) is None:
        return None
    matches = [(_likeness(x, copies[:, 0]), pieces, copies) for pieces, copies in _copies_of_rows(calls, len(x))]
    likeness, in_pieces, copies = max(matches, key=lambda match: match[0], default=(0.0, True, first[:1, None]))
    if not matches:  # the rows have had different numbers of calls
        x, likeness = x[:1], _likeness(x[:1], first[:1])
    typical, noise = copies[:, 0], 0.0
    if copies.shape[1] > 1 and _likeness(x, copies.mean(1)) > max(NOISY_COPIES, likeness):
        typical, noise = copies.mean(1), float(copies.var(1).mean().sqrt())
    if prepared := fit_affine_map(x, typical):
        return Network(module, calls, prepared, in_pieces, noise)
    is_moved_about = first.shape[1:] == x.shape[1:] and x.ndim > 2  # as by a random crop
    return Network(module, calls, lambda inputs: inputs, in_pieces) if is_moved_about else None


def _copies_of_rows(calls: list[ModuleCall], rows: int) -> Iterator[tuple[bool, Tensor]]:
    """Each way to read the inputs as (rows, copies, ...), and whether it takes several calls to cover the rows."""
    first = calls[0].given
    assert first is not None
    if len(first) % rows == 0:
        yield False, first.unflatten(0, (-1, rows)).transpose(0, 1)
        yield False, first.unflatten(0, (rows, -1))
    alike = [call.given for call in calls if call.given is not None and call.given.shape[1:] == first.shape[1:]]
    if len(alike) > 1 and sum(map(len, alike)) % rows == 0:
        yield True, torch.cat(alike).unflatten(0, (rows, -1))


def _likeness(x: Tensor, given: Tensor) -> float:
    linear = fit_linear_map(x, given)
    return 0.0 if linear is None else round(linear.correlation, 3)
