"""Restarts for a network of signs, comparisons or roundings, such as a binarised, spiking or quantised one."""

import math

from torch import Tensor

from unmask.attacks.arms.ascents import Ascent
from unmask.attacks.arms.goal import Wanted
from unmask.attacks.batch import Trial
from unmask.attacks.calls import Steps
from unmask.attacks.smoothed_ascent import SmoothedAscent
from unmask.attacks.softening import RELU

STRENGTHS = (2.0, 1.0, 4.0)  # of the slopes. Which is best differs between networks, so the tries take turns
MOMENTUM = 0.8  # narrow slopes see few units at a time


class LooseAndTightSlopes(Ascent):
    name = "restart with other slopes for steps"
    serves = (Wanted.BUDGET, Wanted.CURVE)
    fade = 0.8

    def most_tries(self) -> float:
        has_steps = any(layer.unit != RELU for widths in self.shard.widths.values() for layer in widths)
        return math.inf if has_steps else 0

    def length(self, tries: int) -> int:
        return super().length(1 + tries // len(STRENGTHS))

    def search(self, rows: Tensor, tries: int, length: int) -> Steps[Trial]:
        soften = STRENGTHS[tries % len(STRENGTHS)]
        search = SmoothedAscent(
            steps=length, first_step=1, soften=soften, momentum=MOMENTUM, random_start=True, loss="soft"
        )
        return search.stepwise(self.shard, rows, self.goal.eps)
