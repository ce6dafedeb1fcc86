"""Fool a classifier and its detector at once: selective and orthogonal PGD (Bryniarski et al. 2022).

One loss with two terms wastes its budget on whichever is already satisfied. So each step follows one gradient: the
classifier's until it is wrong, then the detector's. The orthogonal form first removes what would undo the other's work.
"""

from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor

from unmask.attacks.ascent import cosine
from unmask.attacks.batch import SearchBatch
from unmask.attacks.losses import margin_loss
from unmask.targets.base import Access, Target
from unmask.threats.lp import unit
from unmask.threats.solvers import row_sum

# "joint" follows both gradients at once. "provoking" seeks a rejection, where that counts as a success.
Rule = Literal["selective", "orthogonal", "joint", "provoking"]
MOMENTUM = 0.6  # evens out the switching between the two gradients


def suspicion(scores: Tensor, *_: object) -> Tensor:
    """Of a detector read as two classes; it rejects above 0."""
    return scores[:, 1] - scores[:, 0]


@dataclass
class DetectorAttack:
    """The batch queries the classifier alone. Each lane's result is its least suspicious wrong point."""

    detector: Target
    rule: Rule
    steps: int
    first_step: float
    calm: float  # a lane is done once its suspicion is this low
    lowest: Tensor = field(init=False)  # each lane's suspicion at its result; inf if it was never wrong

    access: Access = "gradients"
    minimal: bool = False

    @property
    def name(self) -> str:
        return f"{self.rule}-pgd"

    def settings(self) -> dict[str, Any]:
        return {"rule": "cosine-annealed step, with momentum", "steps": self.steps, "first_step": self.first_step}

    def search(self, batch: SearchBatch) -> None:
        threat, clearance, provoking = batch.threat, batch.clearance(), self.rule == "provoking"
        start = threat.sample(batch.region, batch.generator) if batch.start is None else batch.project(batch.start)
        state = batch.track(
            delta=start, mean=torch.zeros_like(start), lane=torch.arange(len(start), device=start.device)
        )
        self.lowest = torch.full_like(batch.best.margin, torch.inf, dtype=torch.float64)
        for step in batch.steps(self.steps):
            lead, to_wrong = batch.gradient(state.delta, margin_loss)
            point, pull_back = threat.linearised(state.delta, batch.region)
            _, level, to_alarm = self.detector.gradient(point, suspicion)
            to_alarm = pull_back(to_alarm)
            level, to_calm = (-level, to_alarm) if provoking else (level, -to_alarm)
            better = ((batch.best.last_margin < -clearance) | provoking) & (level < self.lowest[state.lane])
            batch.prefer(better, state.delta, point)
            self.lowest[state.lane] = torch.where(better, level, self.lowest[state.lane])

            to_wrong, to_calm = (
                unit(batch.region.unblocked(gradient.nan_to_num(0, 0, 0), state.delta))
                for gradient in (to_wrong, to_calm)
            )
            state.mean.mul_(MOMENTUM).add_(unit(self._heading(to_wrong, to_calm, (lead > 2 * clearance)[:, None])))
            direction = threat.direction(state.mean, state.delta, batch.region)
            state.delta = batch.project(state.delta + cosine(self.first_step, 0.02, step, self.steps) * direction)
            batch.retire(self.lowest[state.lane] < self.calm)

    def _heading(self, to_wrong: Tensor, to_calm: Tensor, wrong: Tensor) -> Tensor:
        if self.rule == "provoking":
            return to_calm
        if self.rule == "joint":
            return to_wrong + to_calm * torch.where(wrong, 1.5, 0.5)
        # Only a conflict is removed. Where the two agree, as for a threshold on confidence, nothing would be left.
        conflict = row_sum(to_wrong * to_calm).clamp(min=-0.99, max=0) * (self.rule == "orthogonal")
        return torch.where(wrong, to_calm - conflict * to_wrong, to_wrong - conflict * to_calm)
