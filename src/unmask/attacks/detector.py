"""Fool a classifier and its detector at once: selective and orthogonal PGD (Bryniarski et al. 2022).

One loss with two terms wastes its budget on whichever is already satisfied. So each step follows one gradient: the
classifier's until it is wrong, then the detector's. The orthogonal form first removes what would undo the other's work.
"""

from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from unmask.attacks.ascent import cosine
from unmask.attacks.batch import SearchBatch
from unmask.attacks.losses import margin_loss
from unmask.attacks.runner import Runner
from unmask.targets.base import Target
from unmask.threats.lp import unit
from unmask.threats.solvers import row_sum

# "joint" follows both gradients at once. "provoking" seeks a rejection, where that counts as a success.
Rule = Literal["selective", "orthogonal", "joint", "provoking"]
MOMENTUM = 0.6  # evens out the switching between the two gradients


def suspicion(scores: Tensor, *_: object) -> Tensor:
    """Returns the score of a detector that is read as two classes. It rejects above 0."""
    return scores[:, 1] - scores[:, 0]


@dataclass(frozen=True)
class DetectorAttack:
    """Looks for each row's least suspicious wrong point. The runner's oracle is the classifier alone."""

    detector: Target
    rule: Rule
    steps: int
    first_step: float
    enough: float  # a lane is done once its suspicion is this low

    def attempt(self, runner: Runner, rows: Tensor, eps: float, **options: Any) -> Tensor:
        """Returns each row's lowest suspicion at a wrong point, or inf if it was never wrong."""
        settings = {"rule": "cosine-annealed step, with momentum", "steps": self.steps, "first_step": self.first_step}
        name = f"{self.rule}-pgd"
        with runner.searching(name, "gradients", settings, rows, eps, stop_early=False, **options) as batch:
            return self._search(batch)

    def _search(self, batch: SearchBatch) -> Tensor:
        threat, clearance, provoking = batch.threat, batch.clearance(), self.rule == "provoking"
        start = threat.sample(batch.region, batch.generator) if batch.start is None else batch.project(batch.start)
        state = batch.track(delta=start, mean=torch.zeros_like(start), lane=batch.all_lanes())
        lowest = torch.full_like(batch.best.margin, torch.inf, dtype=torch.float64)
        for step in batch.steps(self.steps):
            lead, to_wrong = batch.gradient(state.delta, margin_loss)
            point, pull_back = threat.linearised(state.delta, batch.region)
            _, level, to_reject = self.detector.gradient(point, suspicion)
            level, to_evade = (-level, pull_back(to_reject)) if provoking else (level, -pull_back(to_reject))
            better = ((batch.best.last_margin < -clearance) | provoking) & (level < lowest[state.lane])
            batch.prefer(better, state.delta, point)
            lowest[state.lane] = torch.where(better, level, lowest[state.lane])

            to_wrong = unit(batch.region.unblocked(to_wrong, state.delta))
            to_evade = unit(batch.region.unblocked(to_evade.nan_to_num(0, 0, 0), state.delta))
            state.mean.mul_(MOMENTUM).add_(unit(self._heading(to_wrong, to_evade, (lead > 2 * clearance)[:, None])))
            direction = threat.direction(state.mean, state.delta, batch.region)
            state.delta = batch.project(state.delta + cosine(self.first_step, 0.02, step, self.steps) * direction)
            batch.retire(lowest[state.lane] < self.enough)
        return lowest

    def _heading(self, to_wrong: Tensor, to_evade: Tensor, wrong: Tensor) -> Tensor:
        if self.rule == "provoking":
            return to_evade
        if self.rule == "joint":
            return to_wrong + to_evade * torch.where(wrong, 1.5, 0.5)
        # Only a conflict is removed. Where the two agree, as for a threshold on confidence, nothing would be left.
        conflict = row_sum(to_wrong * to_evade).clamp(min=-0.99, max=0) * (self.rule == "orthogonal")
        return torch.where(wrong, to_evade - conflict * to_wrong, to_wrong - conflict * to_evade)
