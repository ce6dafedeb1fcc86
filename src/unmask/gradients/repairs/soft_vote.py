"""A proxy for heads that pick the nearest neighbours, prototypes or codes (after Sitawarin and Wagner 2019).

Whatever the model does with its picks, the class of each choice shows when the model is made to pick that one. A
softmax over the choices then gives a vote that has a gradient.
"""

import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from unmask.checks import places
from unmask.gradients.base import Repair
from unmask.gradients.experiment import Experiment
from unmask.gradients.operations import Call, Key
from unmask.gradients.proxy import Proxy, pooled
from unmask.gradients.structure import SELECTIONS, Feature, choices
from unmask.gradients.views import Repaired

MOST_CHOICES = 65_536  # each costs a query
VOTERS = (1, 4)  # that the softmax spreads over, as multiples of the number picked
ROWS = 7  # of the probes, so that the batch's axis stands out
RULED_OUT = -1e4  # the score of a class that no choice has


class Selections(TorchFunctionMode):
    """Collects how close each choice is, at the given calls. With `forced`, each row is made to pick that choice."""

    def __init__(self, calls: Collection[Key], rows: int, forced: Tensor | None = None) -> None:
        super().__init__()
        self.calls, self.rows, self.forced = calls, rows, forced
        self.seen: dict[Key, list[Tensor]] = {}  # each is (voters, rows, choices), and higher is closer
        self.picked = 1

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        call = Call.of(function, args, kwargs)
        result = call.run()
        if call.name not in SELECTIONS or (key := (call.name, places.stack())) not in self.calls:
            return result
        values, (axis, sign) = call.args[0], _axis_and_sign(call)
        batch = next(at for at, size in enumerate(values.shape) if size == self.rows and at != axis % values.ndim)
        closeness = sign * values.movedim((batch, axis), (-2, -1))
        self.seen.setdefault(key, []).append(closeness.reshape(-1, *closeness.shape[-2:]).float())
        self.picked = max(self.picked, call.argument(1, "k") if call.name == "topk" else 1)
        if self.forced is None:
            return result
        indices = result if isinstance(result, Tensor) else result.indices
        batch -= indices.ndim < values.ndim and batch > axis % values.ndim
        forced = self.forced.view(-1, *[1] * (indices.ndim - batch - 1)).expand_as(indices).contiguous()
        return forced if isinstance(result, Tensor) else type(result)((result.values, forced))


def _axis_and_sign(call: Call) -> tuple[int, int]:
    if call.name == "topk":
        return call.argument(2, "dim", default=-1), 1 if call.argument(3, "largest", default=True) else -1
    highest = call.argument(2, "descending", default=False) if "sort" in call.name else "max" in call.name
    return call.argument(1, "dim", "axis", default=-1), 1 if highest else -1


@dataclass(frozen=True, eq=False, kw_only=True)
class SoftVote(Proxy):
    """Its `key` holds the calls that pick among the same choices."""

    members: list[Tensor]  # the choices of each class
    temperatures: Tensor  # one for each voter

    kind, fault, remedy = "shattered", "a head that picks the nearest choices", "soften the vote"

    @classmethod
    def propose(cls, experiment: Experiment, kept: frozenset[Repair]) -> Iterator[Repair]:
        graph, structure = experiment.graph, experiment.structure
        if graph is None or structure is None:
            return
        groups: dict[int, dict[Key, places.Place]] = {}
        for index in structure.selections:
            node = graph.nodes[index]
            groups.setdefault(choices(graph, index), {})[node.name, node.key[2]] = node.place
        for _, calls in sorted(groups.items(), reverse=True, key=lambda group: group[0])[:2]:
            yield from cls._among(calls, experiment)

    @classmethod
    def _among(cls, calls: dict[Key, places.Place], experiment: Experiment) -> Iterator["SoftVote"]:
        target, rows = experiment.target, experiment.sample.x
        x = target.batching.sized(rows[:ROWS])
        with torch.no_grad(), (selections := Selections(calls, len(x))):
            target.forward(x)
        closeness = torch.cat([part for parts in selections.seen.values() for part in parts])
        if (count := closeness.shape[2]) > MOST_CHOICES:
            return

        def classes_of(forced: Tensor, first_row: int = 0) -> Tensor:
            x = target.batching.sized(rows[(first_row + torch.arange(len(forced))) % len(rows)])
            with torch.no_grad(), Selections(calls, len(x), forced[torch.arange(len(x)) % len(forced)]):
                return target.criterion.answer(target.forward(x))[: len(forced)]

        some = torch.linspace(0, count - 1, ROWS, device=x.device).long()
        if not torch.equal(classes_of(some), classes_of(some, ROWS)):  # the picks do not settle the answer
            return
        size = min(target.batch_size, target.batching.most or target.batch_size)
        classes = torch.cat([classes_of(part) for part in torch.arange(count, device=x.device).split(size)])
        members = [(classes == column).nonzero()[:, 0] for column in range(int(classes.max()) + 1)]
        place = next(iter(calls.values()))
        for voters in {min(max(3, times * selections.picked), (count + 1) / 2) for times in VOTERS}:
            temperatures, cause = _temperatures(closeness, voters), Feature(cls.fault, place)
            key, repairs = frozenset(calls), experiment.exact
            yield cls(place, key, cause=cause, repairs=repairs, members=members, temperatures=temperatures)

    def logits(self, model: Repaired, x: Tensor) -> Tensor:
        with (selections := Selections(self.key, len(x))):
            model.forward(x)
        closeness = torch.cat([part for parts in selections.seen.values() for part in parts]) / self.temperatures
        absent = torch.full_like(closeness[..., 0], RULED_OUT)
        votes = torch.stack([closeness[..., own].logsumexp(2) if len(own) else absent for own in self.members], 2)
        return pooled(votes)

    def describe(self) -> str:
        return f"a soft vote in place of the choice at {self.place}"


def _temperatures(closeness: Tensor, voters: float) -> Tensor:
    """For each voter, the temperature at which a softmax spreads over about this many choices, by its entropy."""
    spread = closeness.nan_to_num(0, 0, 0).std((1, 2), keepdim=True).clamp(min=1e-30)
    tried = spread * torch.logspace(-3, 1, 33).to(spread).view(-1, 1, 1, 1)
    entropy = torch.stack([torch.special.entr((closeness / own).softmax(2)).sum(2).mean(1) for own in tried])
    return tried[(entropy - math.log(voters)).abs().argmin(0), torch.arange(len(spread))]
