"""The families of search that the rounds choose among. Each says what to run on some rows, in some round."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from unmask.attacks import APGD, SigmaZero, Square
from unmask.attacks.base import Search
from unmask.attacks.runner import Runner
from unmask.attacks.smoothed_ascent import SmoothedAscent

SOFT = 0.7  # slopes about as wide as the budget moves a layer
SOFTER = (6.0, 3.0, 10.0)  # where the budget can go to a few features, it moves some units far more than the mean
BLURS = (0.22, 0.3, 0.12)
JITTER = 1.5
LEAST_LANES = 16  # fewer make a call of the model little cheaper
QUERIES_PER_STEP = 3  # for Square; a query costs about a third of a gradient


class Move(NamedTuple):
    kind: str  # "plain", "smoothed" or "square"
    search: Search
    rows: Tensor  # one for each lane
    start: Tensor | None = None
    rivals: Tensor | None = None


Family = Callable[[Tensor, int], Move]  # rows, steps


@dataclass
class Families:
    """Each method is a family: it gives the search to run on some rows in the current round."""

    runner: Runner
    rivals: Tensor | None  # (shard rows, candidates), nearest first
    closest: Tensor  # the change that reached each row's lowest margin
    round: int = 0
    softness: float = SOFT

    def __post_init__(self) -> None:
        self.threat = self.runner.ledger.case.threat
        self.rivals_tried = torch.zeros_like(self.runner.ledger.labels)
        self.least_lanes = min(LEAST_LANES, self.runner.oracle.batch_size // 4)

    def begin_round(self, number: int) -> None:
        self.round = number

    def soften_further(self) -> None:
        self.softness = SOFTER[0]

    def screens(self) -> list[Family]:
        """The families that start afresh, and so can break a row whose margin gave no hint of it."""
        return [self.noisy] if self.threat.name == "linf" else [self.softer, self.noisy]

    def refinements(self, *, every: bool) -> list[Family]:
        if not every:
            return [self.towards_rivals, self.onwards]
        sparse = [self.sparse] if self.threat.name in ("l1", "l0") else []
        square = [] if self.runner.oracle.random else [self.square]  # it would compare margins that differ by chance
        return [self.towards_rivals, *sparse, self.onwards, *square]

    def plain(self, rows: Tensor, steps: int) -> Move:
        return Move("plain", SmoothedAscent(steps=steps), rows, self.closest[rows])

    def soft(self, rows: Tensor, steps: int) -> Move:
        return Move(
            "smoothed", SmoothedAscent(steps=steps, first_step=1, last_step=0.08, soften=SOFT, loss="soft"), rows
        )

    def softer(self, rows: Tensor, steps: int) -> Move:
        search = SmoothedAscent(steps=steps, first_step=1, soften=SOFTER[self.round % len(SOFTER)], loss="soft")
        return Move("smoothed", search, rows)

    def noisy(self, rows: Tensor, steps: int) -> Move:
        """Noise smooths any model, also one whose ReLUs cannot be reached."""
        if self.threat.name == "linf":
            search = SmoothedAscent(
                steps=steps, last_step=0.1, soften=SOFT, jitter=JITTER, random_start=True, loss="soft"
            )
        else:
            search = SmoothedAscent(steps=steps, soften=SOFT, blur=BLURS[self.round % len(BLURS)])
        return Move("smoothed", search, self._filled(rows))

    def towards_rivals(self, rows: Tensor, steps: int) -> Move:
        """Aim at each row's next wrong classes, nearest first. Other searches may all be drawn to the same one."""
        search = SmoothedAscent(
            steps=max(8, 2 * steps // 5), first_step=1, soften=self.softness, random_start=self.round > 2
        )
        if self.rivals is None:
            return Move("smoothed", search, self._filled(rows))
        count = min(self.rivals.shape[1], max(3, self.least_lanes // len(rows)))
        ranks = (self.rivals_tried[rows] + torch.arange(count, device=rows.device)[:, None]) % self.rivals.shape[1]
        self.rivals_tried[rows] += count
        return Move("smoothed", search, rows.repeat(count), rivals=self.rivals[rows, ranks].flatten())

    def onwards(self, rows: Tensor, steps: int) -> Move:
        """Go on from the closest point so far."""
        search = SmoothedAscent(steps=steps, first_step=0.3, last_step=0.02, soften=SOFT / 2, jitter=0.3)
        return Move("smoothed", search, rows, self.closest[rows])

    def sparse(self, rows: Tensor, steps: int) -> Move:
        if self.threat.name == "l0":
            return Move("plain", SigmaZero(steps=2 * steps), rows)
        return Move("plain", APGD(steps=steps, loss="margin"), self._filled(rows))

    def square(self, rows: Tensor, steps: int) -> Move:
        """A short run from the closest point shows whether it can add anything. Long runs do better afresh."""
        if self.round < 2:
            return Move("square", Square(queries=QUERIES_PER_STEP * steps), rows, self.closest[rows])
        return Move("square", Square(queries=3 * QUERIES_PER_STEP * steps), rows)

    def _filled(self, rows: Tensor) -> Tensor:
        """Repeat the rows if they are few, since a larger batch then costs little more."""
        return rows.repeat(max(1, min(4, self.least_lanes // len(rows))))
