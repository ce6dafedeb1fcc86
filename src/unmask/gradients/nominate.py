"""Read suspects off a trace.

Besides single operations there are stages. A waist is a tensor through which everything passes that the
output knows about the input, and a stage runs from one waist to the next. A stage that resembles the identity
can be passed straight through, whatever it is made of. A waist that already holds the decision can be read
in place of the output.
"""

from collections import Counter
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from unmask.gradients import operations as ops
from unmask.gradients import places
from unmask.gradients.alignment import Alignment, align
from unmask.gradients.places import Place
from unmask.gradients.suspects import Suspect
from unmask.gradients.trace import Key, Node, Trace
from unmask.targets.base import typical_gap
from unmask.targets.model import ModelTarget

RESEMBLANCE = 0.3  # the least correlation of a stage's output with its input
_PREPARING = ops.CUTS | {"cpu", "clone", "contiguous"}
_PLAIN = {"add", "sub", "rsub", "mul", "div", "neg", "to", "float", "clone", "contiguous", "view", "reshape"}
_PLAIN |= {"flatten", "permute", "transpose", "squeeze", "unsqueeze", "flip", "cpu", "getitem", "normalize"}
_PLAIN |= {"reshape_as", "view_as", "sound_step"}


@dataclass(frozen=True)
class Bypass:
    starts: tuple[Key, ...]  # several where the stage is the body of a loop
    alignment: Alignment
    inside: tuple[Suspect, ...]


@dataclass(frozen=True)
class Readout:
    order: int
    gap: float
    probabilities: bool

    def scores(self, values: Tensor) -> Tensor:
        scores = values.reshape(len(values), -1).to(torch.float64 if values.dtype == torch.float64 else torch.float32)
        if scores.shape[1] == 1:
            scores = torch.cat([1 - scores if self.probabilities else torch.zeros_like(scores), scores], 1)
        return scores.clamp(min=torch.finfo(scores.dtype).tiny).log() if self.probabilities else scores


class Graph:
    """The part of a trace that leads from the input to the output. `other` is a pass on other inputs."""

    def __init__(self, trace: Trace, other: Trace) -> None:
        self.trace, self.nodes = trace, trace.nodes
        constants = {node.digest for node in other.nodes if node.stranger}
        self.parents: dict[int, list[int]] = {0: []}
        exits: list[int] = []
        for index, node in enumerate(self.nodes):
            if node.stranger and node.digest not in constants:  # it depends on the input by a way that we cannot see
                self.parents[index] = list(exits) or [max(self.parents)]
            elif parents := [parent for parent in node.parents if parent in self.parents]:
                self.parents[index] = parents
                if node.name in ops.EXITS:
                    # What has come back is spent, and single numbers are mostly logged.
                    back = any(self.nodes[i].stranger for i in self.parents if exits and i > exits[-1])
                    exits = [index] if back else [*exits, index]
        self.path = sorted(_ancestors({trace.output} & self.parents.keys(), self.parents))
        self.waists = self._waists()

    def operations(self, *, singular: bool) -> list[Suspect]:
        found = [suspect for index in self.path for suspect in self.nodes[index].suspects]
        found += [suspect for index, suspect in self.trace.hooks if index in self.path]
        return [suspect for suspect in dict.fromkeys(found) if singular or suspect.family != "singular"]

    def stages(self) -> list[Suspect]:
        found: dict[Key, Suspect] = {}
        waists, position = self.waists, 0
        while (position := position + 1) < len(waists):
            first, body = position - 1, self._between(waists[position - 1], waists[position])
            if outside := any(node.stranger for node in body):
                # A detour takes in the detaches around it. It may change the layout in steps, so try other ends too.
                while first > 0 and self.nodes[waists[first]].name in _PREPARING:
                    first -= 1
                while position + 1 < len(waists) and self.nodes[waists[position + 1]].name in ops.CUTS:
                    position += 1
                body = self._between(waists[first], waists[position])
                pairs = [(start, end) for end in waists[position:][:3] for start in waists[first::-1][:3]]
            elif len(body) == 1 and body[0].name in _PLAIN | ops.CUTS:
                continue
            else:
                like_input = _resembles(self.nodes[0], self.nodes[waists[position]])
                pairs = [(waists[first], waists[position])] if like_input else []
            for start, end in pairs:
                if alignment := _resembles(self.nodes[start], self.nodes[end]):
                    key = self.nodes[end].key
                    starts = (*(found[key].detail.starts if key in found else ()), self.nodes[start].key)
                    bypass = Bypass(starts, alignment, _suspects_of(body))
                    place = _first_break(body) if outside else body[-1].place
                    found[key] = Suspect("outside" if outside else "stage", place, key, bypass)
                    break
        return list(found.values())

    def detours(self) -> list[Place]:
        bodies = (self._between(start, end) for start, end in pairwise(self.waists))
        return [_first_break(body) for body in bodies if any(node.stranger for node in body)]

    def readouts(self, target: ModelTarget, classes: int) -> list[Suspect]:
        """Waists that decide as the output does, earliest first."""
        final, found = self.trace.scores, list[Suspect]()
        labels_only = target.reader.form == "labels"
        for start, end in zip(self.waists[-2::-1], self.waists[:0:-1], strict=True):
            if end == self.trace.output and self.nodes[end].parents == [start] and not self.nodes[start].stranger:
                continue  # the output itself, before the copy that `returned` makes
            if self.nodes[start].name in ops.CUTS:
                continue
            values = self.nodes[start].value
            if values is None or len(values) != len(final) or sum(size > 1 for size in values.shape[1:]) > 1:
                break
            flat = values.reshape(len(values), -1)
            in_unit_range = bool(((flat >= 0) & (flat <= 1)).all())
            sums_to_one = flat.shape[1] == 1 or bool(((flat.sum(1) - 1).abs() < 1e-3).all())
            scores = Readout(start, 0, in_unit_range and sums_to_one).scores(flat)
            fits = scores.shape[1] >= classes if labels_only else scores.shape[1] == final.shape[1]
            chosen = scores.argmax(1, keepdim=True).clamp(max=final.shape[1] - 1)
            agreement = (final.gather(1, chosen)[:, 0] == final.amax(1)).float().mean()
            if fits and agreement >= (0.7 if target.random else 1) and start > 0:
                readout = Readout(start, typical_gap(scores), in_unit_range and sums_to_one)
                found.insert(
                    0, Suspect("readout", _first_break(self._between(start, end)), self.nodes[start].key, readout)
                )
            elif flat.shape[1] > 1:
                break
        return found

    def _between(self, start: int, end: int) -> list[Node]:
        return [self.nodes[index] for index in self.path if start < index <= end]

    def _waists(self) -> list[int]:
        waists, earliest_source = [], len(self.nodes)
        for index in reversed(self.path):
            # A later node that reads an earlier one passes this one by.
            if earliest_source >= index and (self.nodes[index].value is not None or index == self.trace.output):
                waists.append(index)
            earliest_source = min([earliest_source, *self.parents[index]])
        # Neither a tensor on its way out of torch nor the result of a Function can be given another gradient.
        return [index for index in reversed(waists) if self.nodes[index].name not in {*ops.EXITS, "apply"}]


def _ancestors(ends: set[int], parents: dict[int, list[int]]) -> set[int]:
    found, pending = set(ends), list(ends)
    while pending:
        new = set(parents[pending.pop()]) - found
        found |= new
        pending += new
    return found


def _resembles(source: Node, result: Node) -> Alignment | None:
    if source.value is None or result.value is None:
        return None
    alignment = align(source.value, result.value)
    return alignment if alignment and alignment.correlation >= RESEMBLANCE else None


def _suspects_of(body: list[Node]) -> tuple[Suspect, ...]:
    return tuple(dict.fromkeys(suspect for node in body for suspect in node.suspects if suspect.family != "singular"))


def _first_break(body: list[Node]) -> Place:
    """Where the stage leaves torch; else its first suspect; else its end."""
    exits = [node.place for node in body if node.name in ops.EXITS]
    return [*exits, *(suspect.place for suspect in _suspects_of(body)), body[-1].place][0]


def module_hooks(model: Any) -> list[Suspect]:
    modules = model.modules() if isinstance(model, nn.Module) else ()
    return [
        Suspect("module_hook", places.registration(hook), number, table)
        for module in modules
        for table in (module._backward_hooks, module._backward_pre_hooks)
        for number, hook in table.items()
    ]


def random_places(trace: Trace, again: Trace) -> list[Place]:
    """Where two passes on the same input first part ways, and the output depends on it."""
    same = Counter((node.key, node.digest) for node in again.nodes)
    differs = {index for index, node in enumerate(trace.nodes) if (node.key, node.digest) not in same}
    parents = {index: node.parents for index, node in enumerate(trace.nodes)}
    sources = [
        trace.nodes[index]
        for index in sorted(_ancestors({trace.output}, parents) & differs)
        if not differs & set(parents[index]) or trace.nodes[index].name in _DRAWS
    ]
    return list(dict.fromkeys(node.place for node in sources if "empty" not in node.name))


_DRAWS = {"dropout", "dropout2d", "bernoulli", "normal", "uniform", "multinomial", "gumbel_softmax", "poisson"}
