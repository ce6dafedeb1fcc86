"""Short, paired experiments on a sample of rows."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from unmask.attacks.ascent import cosine
from unmask.core.case import Case
from unmask.core.judge import margin
from unmask.record import Profile
from unmask.targets.base import Objective, Target
from unmask.targets.state import seed_model

STEPS = 6
SIGNIFICANT = 2.5  # standard errors
NOTICEABLE = 0.03  # of the better attack's drop in margin


@dataclass(frozen=True)
class Outcome:
    """A short attack under one set of repairs."""

    drop: Tensor  # in each lane's margin, as the yardstick reads it
    delta: Tensor

    @property
    def mean(self) -> float:
        return float(self.drop.mean())

    def gain_over(self, other: "Outcome") -> float:
        """The share of this attack's drop that `other` fails to reach; 0 unless that is beyond chance."""
        difference = self.drop - other.drop
        mean, error = float(difference.mean()), float(difference.std()) / math.sqrt(len(difference))
        if self.mean <= 0 or mean <= SIGNIFICANT * error or mean < NOTICEABLE * self.mean:
            return 0.0
        return min(1.0, mean / self.mean)

    @property
    def descends(self) -> bool:
        return self.gain_over(Outcome(torch.zeros_like(self.drop), self.delta)) > 0


class Bench:
    """Every experiment starts from the same points, sees the same random draws and is read on the same yardstick.

    They run under L∞ whatever the threat, since a fault shows most clearly when every feature moves.
    """

    def __init__(self, case: Case, x: Tensor, labels: Tensor, lanes: int) -> None:
        self.case, self.space = case, case.space
        index = torch.arange(lanes, device=x.device) % len(x)  # few rows fill the lanes from different starts
        self.x, self.labels = x[index], labels[index]
        self.noise = self.space.around(self.x, 0).uniform(case.generator("bench"))
        self.yardstick: Target = case.target
        self.share = min(0.25, max(1 / 255, case.threat.per_feature(self.space) / self.space.span))

    @property
    def radius(self) -> Tensor:
        return self.share * self.space.width

    @property
    def start(self) -> Tensor:
        return self.space.clip(self.x + 0.5 * self.radius * self.noise)

    def widen_until_felt(self) -> None:
        """A budget too small to cross any step would make every repair look useless."""
        clean = self.margins(self.x)
        while self.share < 0.5:
            if (self.margins(self.space.clip(self.x + self.radius * self.noise.sign())) != clean).float().mean() >= 0.5:
                return
            self.share = min(0.5, 2 * self.share)

    def reseed(self, *keys: object) -> None:
        seed_model(self.case.device, self.case.setup.seed, "bench", *keys)

    def objective(self) -> Objective:
        return lambda scores, _, part: -margin(scores, self.labels[part])

    def margins(self, x: Tensor) -> Tensor:
        self.reseed("yardstick")
        return margin(self.yardstick.scores(x), self.labels).double()

    def gradient(self, view: Target, x: Tensor, *keys: object) -> Tensor:
        self.reseed(*keys)
        return view.gradient(x, self.objective())[2]

    def attack(self, view: Target) -> Outcome:
        point = self.start
        for step in range(STEPS):
            signs = self.gradient(view, point, step).nan_to_num(0).sign()
            if step == 0 and not signs.any():
                return self.nothing()
            moved = point + cosine(0.8, 0.15, step, STEPS) * self.radius * signs
            point = self.space.clip(moved.clamp(self.x - self.radius, self.x + self.radius))
        return Outcome((self.margins(self.start) - self.margins(point)).nan_to_num(0, 0, 0), point - self.x)

    def nothing(self) -> Outcome:
        return Outcome(torch.zeros_like(self.x[:, 0]).double(), self.start - self.x)

    def profile(self, label: str, outcome: Outcome) -> Profile:
        steps = [step / 8 for step in range(-8, 9)]
        margins = [self.margins(self.space.clip(self.x + step * outcome.delta)).nan_to_num(0, 0, 0) for step in steps]
        return Profile(label=label, steps=steps, margins=[float(values.mean()) for values in margins])
