"""The two provers for networks: a cheap one that runs before the long searches, and a dear one after them."""

from abc import abstractmethod
from contextlib import suppress
from dataclasses import dataclass
from enum import IntEnum
from functools import partial
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from unmask.core.case import Case
from unmask.core.ledger import Ledger
from unmask.core.shard import Shard
from unmask.core.stage import Need, Needs
from unmask.provers.base import NoProof, Prover
from unmask.provers.networks.branching import BranchSearch
from unmask.provers.networks.dual import OutOfWork, Work
from unmask.provers.networks.graph import Graph
from unmask.provers.networks.intervals import interval_bounds
from unmask.provers.networks.margins import Margins
from unmask.provers.networks.reduction import Reduction
from unmask.provers.networks.regions import REGIONS, InputRegion
from unmask.threats.searches import RANDOM_POINTS

CHECKED_ROWS = 64  # on which the graph is compared with the model
MARGIN_STEPS = 20  # of the cheap prover, on the margins that plain linear bounds leave open
# The dear prover's shares of its work: for a first search, and for each refinement of the inner neurons' bounds.
BRIEF, REFINING = 0.05, (0.15, 0.5)
PAYS = 0.6  # a larger refinement follows one that left less than this share of the gap


class Outcome(IntEnum):
    OPEN, PROVED, TOO_LARGE = range(3)


class Claim(NamedTuple):
    """That `weights @ graph(x) + offsets` is above `clearance` throughout the region."""

    graph: Graph
    region: InputRegion
    weights: Tensor
    offsets: Tensor
    clearance: float


@dataclass
class NetworkProver(Prover):
    kind = RANDOM_POINTS
    option: ClassVar[str | None] = "prove"
    needs: ClassVar[Needs] = (
        *Prover.needs,
        Need("L∞ or L2", lambda facts: facts.threat in REGIONS, lambda facts: f"the threat is {facts.threat.symbol}"),
        Need(
            "the weights",
            lambda facts: facts.granted in (None, "gradients"),
            lambda facts: f"the access was limited to {facts.granted}",
        ),
    )
    reads_copy = True

    margins: Margins | NoProof | None = None  # or why there are none

    @abstractmethod
    def attempt(self, claim: Claim, work: Work) -> tuple[Outcome, Tensor | None]:
        """What came of one row, and the input that came nearest to being an example, if any was searched for."""

    def chosen(self, ledger: Ledger, rows: Tensor) -> Tensor:
        return rows[torch.isin(rows, ledger.undecided()) & ~ledger.unusable[rows]]

    def settled(self, ledger: Ledger, row: Tensor, limit: float) -> None:
        """Takes in that the row has no example up to this size."""
        ledger.floor[row] = limit

    def run(self, shard: Shard, rows: Tensor, eps: float) -> None:
        ledger, case, outcomes = shard.ledger, shard.case, list[int]()
        rows = self.chosen(ledger, rows)
        if not len(rows):
            return
        shard.log.announce("exact")
        margins, limit = self._margins(case), case.limit(eps)
        clearance = margins.clearance(
            *_checked_points(shard, rows[: CHECKED_ROWS // (16 if case.target.large else 1)], eps)
        )
        with shard.logged(self.name, "weights", {"work": self.effort.proof.work}, eps, len(rows)):
            for done, row in enumerate(rows.split(1)):
                shard.log.announce(f"{self.name}, row {done + 1} of {len(rows)}")
                x, label = ledger.x[row][0], ledger.labels[row][0]
                region = REGIONS[type(case.threat)](x, limit, case.space)
                claim = Claim(margins.graph, region, *margins.linear(label), clearance)
                outcome, points = case.target.meter.logged(x, partial(self._answer, claim))
                outcomes.append(int(outcome))
                if outcome == Outcome.PROVED:
                    self.settled(ledger, row, limit)
                elif outcome == Outcome.TOO_LARGE and self.option is None:  # unasked, one such row is enough
                    break
                elif len(points):
                    margins.clearance(points := case.space.storable(points.to(x)), label[None])  # it may disagree
                    ledger.offer(row, case.space.nearest(points), self.name, eps)
        if Outcome.TOO_LARGE in outcomes:
            raise NoProof(f"the network has too many neurons that can switch for {self.effort.name} effort")

    def _margins(self, case: Case[Any]) -> Margins:
        if self.margins is None:
            try:
                self.margins = Margins.of(case)
            except NoProof as refusal:
                self.margins = refusal
        if isinstance(self.margins, NoProof):
            raise self.margins
        return self.margins

    def _answer(self, claim: Claim) -> tuple[Tensor, Tensor]:
        """An attempt's result as tensors, which the log of a resumable audit can hold."""
        try:
            with torch.no_grad():
                outcome, point = self.attempt(claim, Work(self.effort.proof.work))
        except OutOfWork:
            outcome, point = Outcome.TOO_LARGE, None
        return torch.tensor(int(outcome)), claim.region.centre[None][:0] if point is None else point


class LinearBounds(NetworkProver):
    """Intervals, then linear bounds, then optimised slopes for the margins alone."""

    name, cheap = "linear bounds", True

    def attempt(self, claim: Claim, work: Work) -> tuple[Outcome, Tensor | None]:
        graph, region, weights, offsets, clearance = claim
        if not (unproved := ~(interval_bounds(graph, region, weights) + offsets > clearance)).any():
            return Outcome.PROVED, None
        reduction = Reduction(graph, region, 0, work)
        margins = reduction.outputs(weights[unproved], offsets[unproved])
        for steps in (0, MARGIN_STEPS):
            margins = margins.at(~(reduction.bounds(margins, steps) > clearance))
        return Outcome.OPEN if len(margins.constant) else Outcome.PROVED, None


class BranchAndBound(NetworkProver):
    """Optimised slopes for every neuron's bounds, then branch and bound, with an attack from the open branches."""

    name = "branch and bound"

    def attempt(self, claim: Claim, work: Work) -> tuple[Outcome, Tensor | None]:
        graph, region, weights, offsets, clearance = claim
        if not (unproved := ~(interval_bounds(graph, region, weights) + offsets > clearance)).any():
            return Outcome.PROVED, None
        total, steps = work.left, self.effort.proof.steps

        def searched(refining: float) -> BranchSearch:
            reduction = Reduction(graph, region, steps, work, refining)
            margins = reduction.outputs(weights[unproved], offsets[unproved])
            return BranchSearch(reduction.network, margins, clearance, work)

        searches = [searched(0)]
        once = total - work.left
        with suppress(OutOfWork):
            searches[-1].run(BRIEF * total)
            for share in REFINING if 2 * once < REFINING[0] * total else ():
                if searches[-1].ended:
                    break
                searches.append(searched(share * total))
                if searches[-1].first_estimate < PAYS * searches[-2].first_estimate:
                    break
                searches[-1].run(BRIEF * total)
            searches[-1].run(work.left)
        if searches[-1].proved:
            return Outcome.PROVED, None
        return Outcome.OPEN, region.inputs(min(searches, key=lambda search: search.lowest).point)


def _checked_points(shard: Shard, rows: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """The rows, random points at the edge of their budgets and their smallest examples, with the label of each."""
    ledger, case = shard.ledger, shard.case
    region, generator = case.space.around(ledger.x[rows], eps), shard.generator("agreement")
    edges = [case.threat.render(case.threat.extreme(region, generator), region) for _ in range(2)]
    points = torch.cat([ledger.x[rows], *edges, ledger.example[rows]])
    return case.space.storable(points), ledger.labels[rows].repeat(4)
