"""Find a smallest set of repairs that the attack needs."""

from collections.abc import Callable, Iterable

import torch

from unmask.errors import InputError
from unmask.gradients.bench import Bench, Outcome
from unmask.gradients.suspects import Suspect
from unmask.gradients.views import Repaired
from unmask.targets.base import Target

MATERIAL = 0.1  # a repair convicts when the attack loses this share of its drop without it

Repairs = frozenset[Suspect]
_ROUGH = ("stage", "readout")  # these skip whatever lies within, so an exact repair that does as well is preferred


class Experiment:
    def __init__(self, bench: Bench, view: Callable[[Repairs], Target]) -> None:
        self.bench, self.view = bench, view
        self._outcomes: dict[Repairs, Outcome] = {}

    def outcome(self, repairs: Iterable[Suspect]) -> Outcome:
        chosen = frozenset(repairs)
        if chosen not in self._outcomes:
            try:
                self._outcomes[chosen] = self.bench.attack(self.view(chosen))
            except InputError:
                raise
            except Exception:  # a model is free to break under a repair, and the repair is then of no use
                self._outcomes[chosen] = self.bench.nothing()
        return self._outcomes[chosen]

    def need(self, repair: Suspect, among: Repairs) -> float:
        return self.outcome(among).gain_over(self.outcome(among - {repair}))

    def smallest_set(self, suspects: list[Suspect]) -> Repairs:
        """`suspects` come in the order in which they should be let go."""
        if not suspects:
            return frozenset()
        if not self.outcome(suspects).descends or not self._harmless(frozenset(suspects)):
            suspects = [suspect for suspect in suspects if self._harmless(frozenset([suspect]))]
        kept = frozenset(suspects)
        for suspect in suspects:  # first those that do harm, which would hide the worth of the others
            if self.outcome(kept - {suspect}).gain_over(self.outcome(kept)):
                kept -= {suspect}
        kept = self._pruned(kept, suspects)
        for suspect in reversed([suspect for suspect in suspects if suspect not in kept]):
            if self.need(suspect, kept | {suspect}) >= MATERIAL:  # lost while several harmful repairs were still on
                kept = self._pruned(kept | {suspect}, suspects)
        return kept if self.outcome(kept).gain_over(self.outcome([])) else frozenset()

    def _pruned(self, kept: Repairs, order: list[Suspect]) -> Repairs:
        best = self.outcome(kept)
        for suspect in (suspect for suspect in order if suspect in kept):
            without = self.outcome(kept - {suspect})
            # Against the best so far: many small losses must not add up unseen.
            if best.gain_over(without) < (MATERIAL if suspect.family in _ROUGH else 1e-9):
                kept -= {suspect}
                best = without if without.mean > best.mean or suspect.family in _ROUGH else best
        return kept

    def _harmless(self, repairs: Repairs) -> bool:
        """The model still runs, and answers as before."""
        bench, target = self.bench, self.bench.case.target
        x = target.batching.sized(bench.start[: target.meter.most_rows or target.batch_size])
        view = Repaired(target, repairs)
        bench.reseed()
        with torch.no_grad():
            expected = target.forward(x)
        try:
            with view.in_place(), torch.enable_grad():
                bench.reseed()
                view.forward(x.detach().requires_grad_())
        except Exception:
            return False
        return torch.allclose(view.answer, expected, rtol=1e-3, atol=1e-3 * target.typical_gap, equal_nan=True)
