"""The default schedule for scores that are rounded, saturated or otherwise flat."""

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
        super().__init__(base, access="labels", typical_gap=1.0)

    def scores(self, x: Tensor) -> Tensor:
        return self.criterion.labels_only(self.base.scores(x))


class CoarseSchedule(QuerySchedule):
    """A search that compares scores stalls where they do not move, so such rows get the label searches first."""

    def at_budget(self) -> None:
        self.flat = self._flat_rows()
        self._label_schedule(self.flat).at_budget()
        super().at_budget()
        rest = self.ledger.standing(self.eps, self.rows[~torch.isin(self.rows, self.flat)])
        if len(rest) and self.affordable(rest, self.queries, 1) == self.queries:
            self._label_schedule(rest).at_budget()

    def curve(self) -> None:
        self._label_schedule(self.flat).curve()
        self.rows = self.rows[~torch.isin(self.rows, self.flat)]
        super().curve()

    def _label_schedule(self, rows: Tensor) -> QuerySchedule:
        """Returns a schedule by labels, with these rows' share of the queries that are left."""
        spent, share = self.case.target.meter.forward, max(1, len(rows)) / max(1, len(self.rows))
        runner = self.runner.beside(self.runner.purpose, Decisions(self.runner.oracle))
        return QuerySchedule(runner, self.preset, ceiling=spent + share * (self.ceiling - spent), among=rows)

    def _flat_rows(self) -> Tensor:
        if not self.eps or not len(self.rows) or self.affordable(self.rows, PROBES, 0.3) < PROBES:
            return self.rows
        threat, generator = self.threat, self.runner.generator("resolution")
        region = self.case.space.around(self.ledger.x[self.rows], PROBE_SIZE * self.eps)
        points = (threat.render(threat.extreme(region, generator), region) for _ in range(PROBES))
        best = torch.stack([self.runner.oracle.scores(point).amax(1) for point in points]).sort(0).values
        return self.rows[1 + (best.diff(dim=0) != 0).sum(0) < LEAST_DISTINCT]
