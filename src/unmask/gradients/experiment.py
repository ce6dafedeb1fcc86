"""Compare sets of repairs by short attacks, and find a smallest set that the attack needs."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import torch
from torch import Tensor

from unmask.checks.places import Place
from unmask.core.case import Case
from unmask.errors import InputError
from unmask.gradients.base import Readout, Repair
from unmask.gradients.graph import Graph, traced_graph
from unmask.gradients.sample import Outcome, Sample
from unmask.gradients.structure import Feature, Structure
from unmask.gradients.views import Averaged, Repaired
from unmask.record import Finding
from unmask.targets.base import Target

MATERIAL = 0.1  # a repair shows masking when the attack loses this share of its drop without it
DRAWS = 4  # of a random model, for each gradient of a short attack
SAME_STEP = 0.98  # the share of features on which two gradients agree in sign, if they are as good as one
STEADY = 0.95  # with this cosine between two gradients, one draw will do

Repairs = frozenset[Repair]


@dataclass(frozen=True)
class Solution:
    """The repaired view so far, a short attack through it, and what each of its repairs gains."""

    view: Target
    outcome: Outcome
    gains: dict[Repair, float]


class Experiment:
    """Measures the unrepaired gradient (`before`, `stock`), then attacks the sample under any set of repairs."""

    def __init__(
        self,
        case: Case,
        rows: Tensor,
        labels: Tensor,
        kinds: Sequence[type[Repair]],
        most_draws: int,
        *,
        classifies: bool,
    ) -> None:
        self.target, self.rows, self.most_draws = case.target, rows, most_draws
        draws = min(DRAWS // 2 if case.target.is_spared else DRAWS, most_draws // 4)
        sample = Sample.of(case, rows, labels, few=case.target.is_spared or (case.target.random and draws < DRAWS))
        self.graph = traced_graph(sample, kinds)
        self.structure = Structure.of(self.graph) if self.graph is not None and classifies else None
        self.nominated = [] if self.graph is None else _nominated(self.graph, kinds)
        self.readouts = [repair for repair in self.nominated if isinstance(repair, Readout)]
        # The candidates that skip nothing. A proxy runs the model with all of them.
        self.exact = frozenset(own for own in self.nominated if not (own.approximate or own.only_if_not_finite))
        # Every detector of two stages has cuts and steps that mean nothing, and its passes are dear.
        may_glance = case.target.briefly_probed and (self._plain() or case.target.decoder is not None)
        if may_glance and self._glance(case, labels):
            self.nominated = [own for own in self.nominated if own.only_if_not_finite]
        else:
            self.sample = sample.scored_by(self.averaged(self.view(frozenset(self.readouts[:1])), 2 * draws))
            self.before, self.stock = self.sample.symptoms(self.target)
        steady = self.before.trusted and (self.before.repeatability or 0) > STEADY
        self.draws = 1 if steady else draws
        self.settled: dict[Repair, float] | None = None  # the gain of each needed repair, once those are known
        self._outcomes: dict[Repairs, Outcome] = {} if case.target.random else {frozenset(): self.stock}
        self._first_steps: list[tuple[Tensor, Outcome]] = []

    def _plain(self) -> bool:
        """Whether the trace shows nothing that a repair or a proxy could be tried on."""
        if self.graph is None or self.graph.hooks or (self.structure and self.structure.features):
            return False
        return all(repair.only_if_not_finite for repair in self.nominated)

    def _glance(self, case: Case, labels: Tensor) -> bool:
        """Measures the gradient on a few points. Returns whether it is sound and fools most, which settles it."""
        self.sample = Sample.of(case, self.rows, labels, glance=True)
        self.before, self.stock = self.sample.symptoms(self.target)
        return self.before.trusted and not self.before.zero and self.stock.fools_most

    def cause(self, kept: Repairs) -> Feature | None:
        """The main reason to look for a proxy, or None for a plain network with a sound gradient."""
        if self.graph is None or self.structure is None:
            return None
        reasons = list(self.structure.features)
        reasons += [Feature(repair.fault, repair.place) for repair in self.nominated if repair in kept]
        reasons += [Feature("randomness", place) for place in self.graph.random_places() if self.target.random]
        if not self.before.trusted:
            reasons.append(Feature("a gradient that fails its checks", next(iter(self.graph.detours()), Place())))
        return next(iter(reasons), None)

    def view(self, repairs: Repairs) -> Target:
        return Repaired(self.target, repairs) if repairs else self.target

    def averaged(self, view: Target, draws: int | None = None) -> Target:
        return Averaged(view, draws or self.draws) if view.random else view

    def outcome(self, repairs: Iterable[Repair]) -> Outcome:
        chosen = frozenset(repairs)
        if chosen not in self._outcomes:
            try:
                self._outcomes[chosen] = self._attack(self.view(chosen))
            except InputError:
                raise
            except Exception:  # a model is free to break under a repair, and the repair is then of no use
                self._outcomes[chosen] = self.sample.no_progress()
        return self._outcomes[chosen]

    def _attack(self, view: Target) -> Outcome:
        """A short attack. On a random model that is dear, so views with the same gradient share one."""
        if not view.random:
            return self.sample.attack(view)
        signs = self.sample.gradient(view, self.sample.start).nan_to_num(0).sign()
        for seen, outcome in self._first_steps:
            if (signs != seen).sum() <= (1 - SAME_STEP) * (signs != 0).sum():
                return outcome
        self._first_steps.append((signs, outcome := self.sample.attack(self.averaged(view))))
        return outcome

    def best_so_far(self) -> Repairs:
        working = [repairs for repairs, outcome in self._outcomes.items() if outcome.mean > 0]
        return max(working, key=lambda repairs: self._outcomes[repairs].mean, default=frozenset())

    def gain(self, repair: Repair, among: Repairs) -> float:
        """The share of the attack's drop in margin that is lost without this repair."""
        return self.outcome(among).gain_over(self.outcome(among - {repair}))

    def smallest_set(self, candidates: Sequence[Repair]) -> Repairs:
        """Returns the candidates that the attack needs. They come in the order in which to try dropping them."""
        if not candidates:
            return frozenset()
        if not self.outcome(candidates).descends or not self._preserves_answers(frozenset(candidates)):
            candidates = [repair for repair in candidates if self._preserves_answers(frozenset([repair]))]
        kept = frozenset(candidates)
        for repair in candidates:  # first those that do harm, which would hide the worth of the others
            if self.outcome(kept - {repair}).gain_over(self.outcome(kept)):
                kept -= {repair}
        kept = self._pruned(kept, candidates)
        for repair in reversed([repair for repair in candidates if repair not in kept]):
            if self.gain(repair, kept | {repair}) >= MATERIAL:  # lost while several harmful repairs were still on
                kept = self._pruned(kept | {repair}, candidates)
        return kept if self.outcome(kept).gain_over(self.outcome([])) else frozenset()

    def _pruned(self, kept: Repairs, order: Sequence[Repair]) -> Repairs:
        best = self.outcome(kept)
        for repair in (repair for repair in order if repair in kept):
            without = self.outcome(kept - {repair})
            # Against the best so far: many small losses must not add up unseen.
            if best.gain_over(without) < (MATERIAL if repair.approximate else 1e-9):
                kept -= {repair}
                best = without if without.mean > best.mean or repair.approximate else best
        return kept

    def _preserves_answers(self, repairs: Repairs) -> bool:
        """Whether the model still runs under these repairs, and answers as before."""
        sample, target = self.sample, self.target
        x = target.batching.sized(sample.start[: target.meter.most_rows or target.batch_size])
        view = Repaired(target, repairs)
        sample.reseed()
        with torch.no_grad():
            expected = target.forward(x)
        try:
            with view.installed(), torch.enable_grad():
                sample.reseed()
                answer, _ = view.outputs(x.detach().requires_grad_())
        except Exception:
            return False
        return torch.allclose(answer.detach(), expected, rtol=1e-3, atol=1e-3 * target.typical_gap, equal_nan=True)


@runtime_checkable
class Nominating(Protocol):
    def nominate(self, graph: Graph) -> Sequence[Repair]:
        """The candidates of a kind of repair that are read off the whole trace."""


@runtime_checkable
class Proposing(Protocol):
    def propose(self, experiment: Experiment, kept: Repairs) -> Iterable[Repair]:
        """The candidates of a kind that take queries to make. It is asked once the nominated ones are chosen among."""


@runtime_checkable
class Wrapping(Protocol):
    def wrap(self, solution: Solution, experiment: Experiment) -> Solution:
        """Wraps the solution's view in a repair of this kind, if that helps, once the candidates are chosen."""


@runtime_checkable
class Blaming(Protocol):
    def blamed(self, found: list[Finding], kept: Repairs, experiment: Experiment) -> list[Finding]:
        """The findings of a kept repair, moved to the lines that further experiments show to be at fault."""


def _nominated(graph: Graph, kinds: Sequence[type[Repair]]) -> list[Repair]:
    """Every candidate, in the order in which they are dropped. Early operations go first, so a NaN's source stays."""
    found = [repair for node in graph.body for repair in node.candidates]
    for kind in kinds:
        if isinstance(kind, Nominating):
            found += kind.nominate(graph)
    return sorted(dict.fromkeys(found), key=lambda repair: repair.rank)
