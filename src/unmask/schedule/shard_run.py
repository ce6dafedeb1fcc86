"""The audit of one shard. It depends on no other, and whatever stops it, what was found by then is kept."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from unmask.attacks.siege import Journal, Siege
from unmask.data.npz import Array
from unmask.errors import OutOfQueries
from unmask.ledger import results
from unmask.ledger.book import Ledger
from unmask.schedule import adaptive
from unmask.schedule.campaign import Campaign, Schedule
from unmask.schedule.distorted import wrong_at_rest
from unmask.schedule.expectation import expected_accuracy
from unmask.schedule.frontage import Frontage
from unmask.schedule.handover import Terms, pass_on
from unmask.schedule.progress import Progress
from unmask.schedule.tally import Tally
from unmask.schedule.without_gradients import borrow_from_donors
from unmask.targets.state import seed_model

HELD_BACK = 4  # queries a row that a capped lab must leave, so that its examples can still be judged


@dataclass
class Standing:
    """How far one ledger got."""

    ledger: Ledger
    searched: bool = False  # at the budget, to the end
    stood: Tensor | None = None  # the rows that an earlier round searched to the end
    schedules: list[Schedule] = field(default_factory=list)
    hits: Ledger | None = None  # of target classes
    strongest: Ledger | None = None  # for a random target, the changes that fool most draws


@dataclass
class ShardRun:
    campaign: Campaign
    frontage: Frontage | None
    rows: slice
    key: tuple[int, ...]  # for randomness
    checks: bool  # this shard has the checklist
    journal: Journal
    tally: Tally

    def __post_init__(self) -> None:
        self.case = self.campaign.case
        self.judged = self.case if self.frontage is None else self.frontage.service

    def run(self, given: tuple[Array, Array], carried: Tally | None) -> None:
        """`given` are the user's examples, and `carried` what an earlier round found."""
        seed_model(self.case.device, self.case.setup.seed, *self.key)
        ceiling, own = self.judged.target.meter.ceiling(1), Standing(Ledger.opened(self.judged, self.rows))
        try:
            numbers = self.case.inputs.data.rows[self.rows]
            if carried is not None:
                results.restore(own.ledger, self.rows, carried.rows, carried.arrays)
                flags = own.ledger.open.new_tensor
                own.stood = flags([row.status == "robust" for row in carried.rows])
                own.ledger.unusable |= flags(np.isin(numbers, carried.unusable))
                own.ledger.narrow |= flags(np.isin(numbers, carried.narrow))
            self.tally.count("refused examples", adaptive.offer_examples(own.ledger, numbers, *given))
            if self.frontage is not None:
                self._through_frontage(self.frontage, own, ceiling)
            else:
                siege = self._at_budget(own, ceiling)
                self._beyond_budget(siege, own)
                own.strongest = self._expect(siege)
                self._cross_check(siege, own)
            with suppress(OutOfQueries):
                self.tally.unrepeatable = numbers[own.ledger.fails_again().cpu().numpy()].tolist()
        finally:
            self.record(own)

    def record(self, own: Standing) -> None:
        tally, ledger = self.tally, own.ledger
        tally.searched = own.searched
        searched = own.searched if own.stood is None else own.stood | own.searched
        tally.rows, arrays, tally.unusable, tally.narrow = results.lines(
            self.rows, ledger, searched=searched, preferred=own.hits or own.strongest, hits=own.hits
        )
        tally.arrays.update(arrays)
        if tally.claim is not None:
            tally.claim.audited_accuracy = sum(row.status == "robust" for row in tally.rows) / tally.claim.rows

    def _at_budget(self, own: Standing, ceiling: float) -> Siege:
        case, ledger, campaign = self.case, own.ledger, self.campaign
        if case.goals is not None:
            own.hits = ledger.blank(torch.as_tensor(case.goals[self.rows], device=case.device))
        if not ledger.open.any() or campaign.diagnosis is None:
            return Siege(ledger, case.target, self.key, self.journal)
        siege = Siege(ledger, campaign.diagnosis.oracle, self.key, self.journal)
        seed_model(case.device, case.setup.seed, *self.key, "attack")
        with self._priced():
            if case.target.access != "gradients":  # transfer is then by far the cheapest search
                campaign.transfer(siege, ledger, ledger.standing(0))
            own.schedules = campaign.search(siege, self.tally.progress, ceiling)
            campaign.help_from_user(siege, self.tally.sheet if self.checks else None)
        own.searched = True
        if self.frontage is None:
            self.tally.queries_to_break += ledger.forward[ledger.broken(case.threat.eps)].tolist()
        if own.hits is not None and own.hits.open.any():
            campaign.search(siege.beside("targeted", ledger=own.hits), Progress(), ceiling)
            ledger.absorb(own.hits)
        return siege

    def _beyond_budget(self, siege: Siege, own: Standing) -> None:
        if self.checks and own.searched:
            self.campaign.check(siege, self.tally)
        for schedule in own.schedules:
            schedule.curve()
        self._ends_of_curve(siege)

    def _through_frontage(self, frontage: Frontage, own: Standing, ceiling: float) -> None:
        """Attack the lab's model, and have the service judge after each stage."""
        lab, meter, campaign = Standing(Ledger.opened(self.case, self.rows)), self.case.target.meter, self.campaign
        try:
            with meter.holding_back(HELD_BACK * self.judged.target.rows_sent(len(lab.ledger.x))):
                siege = self._at_budget(lab, meter.ceiling(1))
            terms = Terms(campaign.preset, ceiling, gradients=campaign.has_gradients, searches=campaign.attack is None)
            handover = frontage.handover(siege, lab.ledger, own.ledger, terms)
        except BaseException:
            with suppress(Exception, OutOfQueries):
                pass_on(lab.ledger, own.ledger, lab.ledger.broken(self.case.threat.eps), self.case.threat.eps)
            raise
        try:
            with self._priced():
                handover.at_budget()
            own.searched = lab.searched or campaign.attack is None
            if lab.hits is not None:
                own.hits = own.ledger.blank(lab.hits.goals)
                frontage.handover(siege, lab.hits, own.hits, handover.terms).at_budget()
                own.ledger.absorb(own.hits)
            self._beyond_budget(siege, lab)
            handover.curve()
            self._ends_of_curve(handover.service)
            own.strongest = self._expect(handover.service, handover.deepest)
            self._cross_check(siege, lab)
        finally:
            if own.searched:
                frontage.note(handover, self.tally)

    def _cross_check(self, siege: Siege, own: Standing) -> None:
        """It comes last, so that the figures of a frozen recipe do not depend on it."""
        if own.schedules:
            self.campaign.cross_check(siege, self.tally)

    def _ends_of_curve(self, siege: Siege) -> None:
        with suppress(OutOfQueries):  # the curve then shows that it has not reached zero
            if not self.campaign.distorted:
                if self.campaign.attack is None:
                    borrow_from_donors(siege)
            elif siege.ledger.case is self.judged and (turned := wrong_at_rest(siege.ledger)):
                self.tally.count("wrong at rest", turned[0])
                self.tally.count("tried at rest", turned[1])

    @contextmanager
    def _priced(self) -> Iterator[None]:
        """Count the judged model's queries as those that an attacker would have to pay for."""
        before = self.judged.target.meter.forward
        try:
            yield
        finally:
            self.tally.count("queries at budget", self.judged.target.meter.forward - before)

    def _expect(self, siege: Siege, *proposed: Tensor) -> Ledger | None:
        if not self.judged.target.random:
            return None
        shares, strongest = expected_accuracy(siege, self.campaign.preset.main.rounds[0][0], proposed)
        self.tally.arrays["shares right"] = shares[~siege.ledger.unusable].cpu().numpy()
        return strongest
