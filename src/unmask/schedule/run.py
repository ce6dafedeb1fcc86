"""One audit from start to end, shard by shard. Whatever stops it, what was found by then is kept."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

import torch
from torch import Tensor

from unmask.attacks.siege import Siege
from unmask.errors import OutOfQueries
from unmask.ledger.book import Ledger
from unmask.ledger.results import Results
from unmask.schedule import adaptive
from unmask.schedule.campaign import Campaign, Schedule
from unmask.schedule.distorted import wrong_at_rest
from unmask.schedule.expectation import expected_accuracy
from unmask.schedule.frontage import Frontage
from unmask.schedule.handover import Terms, pass_on
from unmask.schedule.progress import Progress
from unmask.schedule.without_gradients import borrow_from_donors
from unmask.targets.base import Meter
from unmask.targets.state import seed_model

Listener = Callable[[int, int, str], None]  # rows finished, rows in all, what is running

HELD_BACK = 4  # queries a row that a capped lab must leave, so that its examples can still be judged


@dataclass
class Shard:
    """How far one ledger got."""

    ledger: Ledger
    searched: bool = False  # at the budget, to the end
    schedules: list[Schedule] = field(default_factory=list)
    hits: Ledger | None = None  # of target classes
    strongest: Ledger | None = None  # for a random target, the changes that fool most draws


@dataclass
class Run(Campaign):
    listener: Listener | None = None
    frontage: Frontage | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.journal.announce = self._announce
        self.given_examples = adaptive.own_examples(self.adaptive, self.case)
        self.judged = self.case if self.frontage is None else self.frontage.service
        self.results = Results(self.judged)
        self.checked_from: int | None = None  # the first row of the shard that had the diagnosis and the checks
        self.shares_right: list[Tensor] = []  # for a random target: (rows, 2), clean and attacked
        self.refused_examples = 0
        self.at_rest: list[tuple[int, int]] = []
        self.queries_at_budget = 0
        self.queries_to_break: list[int] = []
        self.stopped_by: BaseException | None = None

    def execute(self) -> None:
        """Whatever stops the run is kept in `stopped_by`, and the rows finished by then are kept too."""
        try:
            for index, shard in enumerate(self.case.shards()):
                self._shard(index, shard)
        except (OutOfQueries, KeyboardInterrupt, Exception) as error:
            self.stopped_by = error
            self.results.leave_rest_unevaluated()
        self._announce("report")

    def _announce(self, activity: str) -> None:
        if self.listener is not None:
            self.listener(len(self.results.rows), len(self.case.labels), activity)

    def _shard(self, index: int, rows: slice) -> None:
        seed_model(self.case.device, self.case.setup.seed, index)
        ceiling = self._ceiling(self.judged.target.meter, rows)
        shard = Shard(Ledger.opened(self.judged, rows))
        try:
            numbers = self.case.inputs.data.rows[rows]
            self.refused_examples += adaptive.offer_examples(shard.ledger, numbers, *self.given_examples)
            if self.frontage is not None:
                self._through_frontage(self.frontage, index, rows, shard, ceiling)
                return
            siege = self._at_budget(index, rows, shard, ceiling)
            self._beyond_budget(siege, rows, shard)
            shard.strongest = self._expect(siege)
        finally:
            preferred = shard.hits or shard.strongest
            self.results.add(rows, shard.ledger, searched=shard.searched, preferred=preferred, hits=shard.hits)

    def _at_budget(self, index: int, rows: slice, shard: Shard, ceiling: float) -> Siege:
        case, ledger = self.case, shard.ledger
        if case.goals is not None:
            shard.hits = ledger.blank(torch.as_tensor(case.goals[rows], device=case.device))
        if not ledger.open.any():
            return Siege(ledger, case.target, (index,), self.journal)
        self.checked_from = rows.start if self.checked_from is None else self.checked_from
        self._before_diagnosis(Siege(ledger, case.target, (index,), self.journal))
        siege = Siege(ledger, self._oracle(ledger, index), (index,), self.journal)
        seed_model(case.device, case.setup.seed, index, "attack")
        with self._priced():
            if case.target.access != "gradients":  # transfer is then by far the cheapest search
                self._transfer(siege, ledger, ledger.standing(0))
            shard.schedules = self._search(siege, self.progress, ceiling)
            self._help_from_user(siege, self.checked_from == rows.start)
        shard.searched = True
        if self.frontage is None:
            self.queries_to_break += ledger.forward[ledger.broken(case.threat.eps)].tolist()
        if shard.hits is not None and shard.hits.open.any():
            self._search(siege.beside("targeted", ledger=shard.hits), Progress(), ceiling)
            ledger.absorb(shard.hits)
        return siege

    def _beyond_budget(self, siege: Siege, rows: slice, shard: Shard) -> None:
        if self.checked_from == rows.start:
            self._check(siege)
        for schedule in shard.schedules:
            schedule.curve()
        self._ends_of_curve(siege)

    def _through_frontage(self, frontage: Frontage, index: int, rows: slice, shard: Shard, ceiling: float) -> None:
        """Attack the lab's model, and have the service judge after each stage."""
        lab, meter = Shard(Ledger.opened(self.case, rows)), self.case.target.meter
        try:
            with meter.holding_back(HELD_BACK * len(lab.ledger.x)):
                siege = self._at_budget(index, rows, lab, self._ceiling(meter, rows))
                if self.has_gradients and lab.ledger.open.any():
                    frontage.examine_detector(lab.ledger.x[:64], self.preset.draws, self.repair)
            terms = Terms(self.preset, ceiling, gradients=self.has_gradients, searches=self.attack is None)
            handover = frontage.handover(siege, lab.ledger, shard.ledger, terms)
        except BaseException:
            with suppress(Exception, OutOfQueries):
                pass_on(lab.ledger, shard.ledger, lab.ledger.broken(self.case.threat.eps), self.case.threat.eps)
            raise
        try:
            with self._priced():
                handover.at_budget()
            shard.searched = lab.searched or self.attack is None
            if lab.hits is not None:
                shard.hits = shard.ledger.blank(lab.hits.goals)
                frontage.handover(siege, lab.hits, shard.hits, handover.terms).at_budget()
                shard.ledger.absorb(shard.hits)
            self._beyond_budget(siege, rows, lab)
            handover.curve()
            self._ends_of_curve(handover.service)
            shard.strongest = self._expect(handover.service, handover.deepest)
        finally:
            if shard.searched:
                frontage.add(handover)

    def _ends_of_curve(self, siege: Siege) -> None:
        if self.distorted:
            with suppress(OutOfQueries):
                self.at_rest += filter(None, [wrong_at_rest(siege.ledger)])
        elif self.attack is None:
            with suppress(OutOfQueries):  # the curve then shows that it has not reached zero
                borrow_from_donors(siege)

    @contextmanager
    def _priced(self) -> Iterator[None]:
        """Count the judged model's queries as those that an attacker would have to pay for."""
        before = self.judged.target.meter.forward
        try:
            yield
        finally:
            self.queries_at_budget += self.judged.target.meter.forward - before

    def _ceiling(self, meter: Meter, rows: slice) -> float:
        """Each shard may spend its rows' share of the queries that are left."""
        return meter.ceiling((rows.stop - rows.start) / (len(self.case.labels) - rows.start))

    def _expect(self, siege: Siege, *proposed: Tensor) -> Ledger | None:
        if not self.judged.target.random:
            return None
        shares, strongest = expected_accuracy(siege, self.preset.main.rounds[0][0], proposed)
        self.shares_right.append(shares[~siege.ledger.unusable].cpu())
        return strongest
