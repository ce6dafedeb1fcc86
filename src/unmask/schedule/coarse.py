"""The default schedule for scores that are rounded, saturated or otherwise flat."""

from dataclasses import dataclass

import torch
from torch import Tensor

from unmask.schedule.without_gradients import QuerySchedule
from unmask.targets.base import Target, View

PROBES = 8
PROBE_SIZE = 0.1  # of the budget: the late steps of a random search move the scores about this much
LEAST_DISTINCT = 6


class Decisions(View):
    """The target's labels alone, as one-hot scores."""

    def __init__(self, base: Target) -> None:
        super().__init__(base)
        self.access, self.typical_gap = "labels", 1.0

    def scores(self, x: Tensor) -> Tensor:
        scores = self.base.scores(x)
        return torch.zeros_like(scores).scatter_(1, scores.argmax(1, keepdim=True), 1) + 0 * scores.amax(1, True)


@dataclass
class CoarseSchedule(QuerySchedule):
    """A search that compares scores stalls where they do not move, so such rows get the label searches first."""

    def at_budget(self) -> None:
        self.flat = self._flat_rows()
        self._by_labels(self.flat).at_budget()
        super().at_budget()
        rest = self.ledger.standing(self.eps, self.rows[~torch.isin(self.rows, self.flat)])
        if len(rest) and self._affordable(rest, self.full, 1) == self.full:
            self._by_labels(rest).at_budget()

    def curve(self) -> None:
        self._by_labels(self.flat).curve()
        self.rows = self.rows[~torch.isin(self.rows, self.flat)]
        super().curve()

    def _by_labels(self, rows: Tensor) -> QuerySchedule:
        """With these rows' share of the queries that are left."""
        spent, share = self.case.target.meter.forward, max(1, len(rows)) / max(1, len(self.rows))
        siege = self.siege.beside(self.siege.purpose, Decisions(self.siege.oracle))
        return QuerySchedule(siege, self.preset, spent + share * (self.ceiling - spent), rows)

    def _flat_rows(self) -> Tensor:
        if not self.eps or not len(self.rows) or self._affordable(self.rows, PROBES, 0.3) < PROBES:
            return self.rows
        threat, generator = self.case.threat, self.siege.generator("resolution")
        region = self.case.space.around(self.ledger.x[self.rows], PROBE_SIZE * self.eps)
        points = (threat.render(threat.extreme(region, generator), region) for _ in range(PROBES))
        best = torch.stack([self.siege.oracle.scores(point).amax(1) for point in points]).sort(0).values
        return self.rows[1 + (best.diff(dim=0) != 0).sum(0) < LEAST_DISTINCT]
