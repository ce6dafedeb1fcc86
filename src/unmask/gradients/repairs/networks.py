"""Proxies that attack the networks inside a defence (Croce et al. 2022; Athalye, Carlini and Wagner 2018)."""

from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from itertools import islice

import torch
from torch import Tensor, nn

from unmask.checks.places import Place
from unmask.gradients.base import Repair
from unmask.gradients.experiment import Experiment
from unmask.gradients.graph import nominated_in
from unmask.gradients.proxy import Proxy, pooled
from unmask.gradients.structure import Network, holds_classes
from unmask.gradients.surrogates import straight_through
from unmask.gradients.trace import scores_in
from unmask.gradients.views import Repaired

MOST_SUBMODULES = 32  # that are tried although the model never calls them
MOST_CALLS = 4  # of one network, whose gradients are pooled


def _scores(network: Network, inputs: Tensor, model: Repaired) -> Tensor:
    scores = scores_in(model.run(network.module, inputs))
    assert scores is not None
    return scores


@dataclass(frozen=True, eq=False, kw_only=True)
class InnerNetwork(Proxy):
    """Gives the input straight to the network, or to each of an ensemble, and leaves out all that is around it."""

    networks: list[Network]

    kind, remedy = "wrong", "attack the network inside"

    @classmethod
    def propose(cls, experiment: Experiment, kept: frozenset[Repair]) -> Iterator[Repair]:
        if (structure := experiment.structure) is None or (cause := experiment.cause(kept)) is None:
            return
        for group in [structure.ensemble] * (len(structure.ensemble) > 1) or [[own] for own in structure.networks]:
            yield cls(
                group[0].calls[0].place,
                cause=cause,
                networks=group,
                repairs=_inside(group, experiment),
                runs_model=False,
            )
        for name, network in () if structure.networks else _uncalled(experiment):
            yield cls(Place(node=name), cause=cause, networks=[network], runs_model=False)

    def logits(self, model: Repaired, x: Tensor) -> Tensor:
        inputs = model.model.shaped(x)
        members = [_scores(network, network.prepared(inputs), model) for network in self.networks]
        return pooled(torch.stack([self.decided(model, scores) for scores in members]))

    def describe(self) -> str:
        if not self.networks[0].calls:
            return f"the submodule {self.place} alone"
        return f"the network{'s' * (len(self.networks) > 1)} called at {self.place}"


@dataclass(frozen=True, eq=False, kw_only=True)
class BypassedNetwork(Proxy):
    """Takes the network's gradient at each input that the model gives it, as if all before it were the identity."""

    networks: list[Network]
    last_only: bool

    kind, remedy = "wrong", "pass straight through to the network inside"

    @classmethod
    def propose(cls, experiment: Experiment, kept: frozenset[Repair]) -> Iterator[Repair]:
        structure, cause = experiment.structure, experiment.cause(kept)
        if structure is not None and cause is not None and (networks := structure.ensemble):
            for last_only in (False, True)[: 1 + (len(networks[0].calls) > 1)]:
                place, repairs = networks[0].calls[-last_only].place, _inside(networks, experiment)
                yield cls(place, cause=cause, networks=networks, repairs=repairs, last_only=last_only)

    def logits(self, model: Repaired, x: Tensor) -> Tensor:
        inputs, members = x.reshape(len(x), *model.model.shape).to(model.model.dtype), []
        for network, given in zip(self.networks, self._inputs(model, x), strict=True):
            prepared = network.prepared(inputs)
            points = [rows for batch in given[-self.last_only :] for rows in _copies(batch, prepared)]
            for rows in points[:: -(-len(points) // MOST_CALLS)]:
                members.append(self.decided(model, _scores(network, straight_through(rows, prepared), model)))
        return pooled(torch.stack(members))

    def describe(self) -> str:
        which = "last input" if self.last_only else "inputs"
        return f"the network{'s' * (len(self.networks) > 1)} called at {self.place}, from the {which} given there,"

    def _inputs(self, model: Repaired, x: Tensor) -> list[list[Tensor]]:
        given: list[list[Tensor]] = [[] for _ in self.networks]
        with ExitStack() as hooks, torch.no_grad():
            for network, seen in zip(self.networks, given, strict=True):
                hook = lambda _, args, seen=seen: seen.append(args[0].detach().clone())  # noqa: E731
                hooks.enter_context(network.module.register_forward_pre_hook(hook))
            model.model.forward(x.detach())
        return given


def _inside(networks: list[Network], experiment: Experiment) -> frozenset[Repair]:
    """The candidates among the networks' own operations."""
    assert experiment.graph is not None
    bodies = (experiment.graph.nodes[call.source + 1 : call.result + 1] for own in networks for call in own.calls[:1])
    # Where gradients are off, that is mostly the doing of the code around the network, which does not run.
    return frozenset(own for body in bodies for own in nominated_in(body) if not own.enables_gradients)


def _copies(batch: Tensor, rows: Tensor) -> tuple[Tensor, ...]:
    """Splits a batch that holds several versions of each row, either in turn or side by side."""
    if batch.shape[1:] != rows.shape[1:] or len(batch) % len(rows):
        return ()
    ways = batch.unflatten(0, (-1, len(rows))), batch.unflatten(0, (len(rows), -1)).transpose(0, 1)
    return tuple(min(ways, key=lambda way: float((way - rows.detach()).square().mean())))


def _uncalled(experiment: Experiment) -> Iterator[tuple[str, Network]]:
    """Yields the submodules that map the input to scores, for a model that uses a network's layers one by one."""
    target, graph = experiment.target, experiment.graph
    assert graph is not None
    named = target.model.named_modules() if isinstance(target.model, nn.Module) else ()
    composite = ((name, part) for name, part in named if name and len([*islice(part.parameters(), 3)]) > 2)
    for name, module in islice(composite, MOST_SUBMODULES):
        scores, inputs = None, target.shaped(experiment.sample.x[:2])
        with suppress(Exception), torch.no_grad():  # most take something else than the input
            scores = scores_in(module(inputs))
        if scores is not None and len(scores) == len(inputs) and holds_classes(scores.shape[1], graph):
            yield name, Network(module, [], lambda x: x)
