"""One audit from start to end: shard by shard, with the diagnosis and the checklist on the first that has rows."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

import torch
from torch import Tensor

from unmask.attacks import Attack
from unmask.attacks.climb import Climb
from unmask.attacks.siege import Journal, Siege
from unmask.checks.comparisons import Result, check_order, outdone
from unmask.checks.sheet import Sheet
from unmask.errors import OutOfQueries
from unmask.gradients.diagnosis import Diagnosis, diagnose, supplied_repairs
from unmask.gradients.views import Averaged, Repaired, Transferred
from unmask.ledger.book import Ledger
from unmask.ledger.case import Case
from unmask.ledger.judge import margin
from unmask.ledger.results import Results
from unmask.record import Arithmetic, Binarization, Claim
from unmask.schedule import adaptive, sample
from unmask.schedule.adaptive import Adaptive
from unmask.schedule.binarization import binarization_test
from unmask.schedule.effort import Preset
from unmask.schedule.expectation import expected_accuracy
from unmask.schedule.frontage import Frontage
from unmask.schedule.handover import Handover
from unmask.schedule.pinned import PinnedSchedule
from unmask.schedule.progress import Progress
from unmask.schedule.stock import stock_claim
from unmask.schedule.with_gradients import GradientSchedule
from unmask.schedule.without_gradients import QuerySchedule, borrow_from_donors
from unmask.targets.acceleration import accelerate, wanted_arithmetic
from unmask.targets.base import Meter, Target, View
from unmask.targets.state import seed_model

Listener = Callable[[int, int, str], None]  # rows finished, rows in all, what is running
Schedule = GradientSchedule | QuerySchedule | PinnedSchedule

PLANTED_ROWS = 20


@dataclass
class Shard:
    """How far one ledger got."""

    ledger: Ledger
    searched: bool = False  # at the budget, to the end
    hits: Ledger | None = None  # of target classes
    strongest: Ledger | None = None  # for a random target, the changes that fool most draws


@dataclass
class Run:
    case: Case  # the model that is searched
    preset: Preset
    attack: Attack | None = None
    surrogate: Target | None = None
    adaptive: Adaptive = field(default_factory=Adaptive)
    repair: bool = True
    plant: bool = False
    listener: Listener | None = None
    precision: str = "auto"
    compiled: bool = False
    frontage: Frontage | None = None

    def __post_init__(self) -> None:
        adaptive.check(self.adaptive, self.case)
        self.preset = self.preset.suited_to(self.case.space.features)
        self.given_examples = adaptive.own_examples(self.adaptive, self.case)
        self.supplied = supplied_repairs(self.case, self.adaptive.backward)
        self.judged = self.case if self.frontage is None else self.frontage.service
        self.results, self.sheet, self.progress = Results(self.judged), Sheet(), Progress()
        self.journal = Journal(self._announce)
        self.diagnosis: Diagnosis | None = None
        self.arithmetic = Arithmetic()
        self.claim: Claim | None = None
        self.claim_from = 0  # the position of the first row that the claim is about
        self.binarization: Binarization | None = None
        self.shares_right: list[Tensor] = []  # for a random target: (rows, 2), clean and attacked
        self.refused_examples = 0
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
            if self.frontage is None:
                shard.strongest = self._expect(self._attack(index, rows, shard, ceiling))
            else:
                lab = Shard(Ledger.opened(self.case, rows))
                siege = self._attack(index, rows, lab, self._ceiling(self.case.target.meter, rows))
                self._hand_over(self.frontage, siege, lab, shard, ceiling)
        finally:
            preferred = shard.hits or shard.strongest
            self.results.add(rows, shard.ledger, searched=shard.searched, preferred=preferred, hits=shard.hits)

    def _attack(self, index: int, rows: slice, shard: Shard, ceiling: float) -> Siege:
        case, ledger, first = self.case, shard.ledger, self.diagnosis is None
        if case.goals is not None:
            shard.hits = ledger.blank(torch.as_tensor(case.goals[rows], device=case.device))
        if not ledger.open.any():
            return Siege(ledger, case.target, (index,), self.journal)
        siege = Siege(ledger, self._oracle(ledger, index), (index,), self.journal)
        seed_model(case.device, case.setup.seed, index, "attack")
        with self._priced():
            schedules = self._search(siege, self.progress, ceiling)
            self._help_from_user(siege, first)
        shard.searched = True
        if self.frontage is None:
            self.queries_to_break += ledger.forward[ledger.broken(case.threat.eps)].tolist()
        if shard.hits is not None and shard.hits.open.any():
            self._search(siege.beside("targeted", ledger=shard.hits), Progress(), ceiling)
            ledger.absorb(shard.hits)
        if first:
            self._check(siege)
        for schedule in schedules:
            schedule.curve()
        self._borrow(siege)
        return siege

    def _hand_over(self, frontage: Frontage, siege: Siege, lab: Shard, shard: Shard, ceiling: float) -> None:
        target, ledger = frontage.service.target, shard.ledger
        oracle = Averaged(target, min(8, self.preset.draws)) if target.random else View(target)
        oracle.access = "labels" if target.reader.labels_only else "scores"
        service, detector = Siege(ledger, oracle, (*siege.key, "service"), self.journal), None
        if self.diagnosis and self.diagnosis.after and not self.diagnosis.after.missing and lab.ledger.open.any():
            detector = frontage.detector_oracle(ledger.x[:64], self.preset.draws, self.repair)
        else:
            siege = siege.beside("attack", View(siege.oracle))
            siege.oracle.access = "labels" if self.case.target.reader.labels_only else "scores"

        def handover(source: Ledger, sink: Ledger) -> Handover:
            pair = siege.beside("attack", ledger=source), service.beside("attack", ledger=sink)
            return Handover(*pair, self.preset, ceiling, detector, searches=self.attack is None)

        untargeted = handover(lab.ledger, ledger)
        with self._priced():
            untargeted.at_budget()
        shard.searched = lab.searched or self.attack is None
        if lab.hits is not None:
            shard.hits = ledger.blank(lab.hits.goals)
            handover(lab.hits, shard.hits).at_budget()
            ledger.absorb(shard.hits)
        try:
            untargeted.curve()
            self._borrow(service)
            shard.strongest = self._expect(service, untargeted.deepest)
        finally:
            frontage.add(untargeted)

    def _borrow(self, siege: Siege) -> None:
        if self.attack is None:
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
        if meter.limit is None:
            return math.inf
        share: float = (rows.stop - rows.start) / (len(self.case.labels) - rows.start)
        return meter.forward + share * (meter.limit - meter.forward)

    def _oracle(self, ledger: Ledger, index: int) -> Target:
        if self.diagnosis is None:
            self._announce("gradients")
            rows = sample.sample_rows(Siege(ledger, self.case.target, (index,)), ledger.standing(0), 64)
            x, labels = ledger.x[rows], ledger.labels[rows]
            self.diagnosis = diagnose(self.case, x, labels, self.supplied, self.preset.draws, self.repair)
            self._accelerate(self.diagnosis, x, labels)
        return self.diagnosis.oracle

    def _accelerate(self, diagnosis: Diagnosis, x: Tensor, labels: Tensor) -> None:
        """Only a model that is called as it is: repairs are tied to the operations that were traced."""
        target, after = self.case.target, diagnosis.after
        precision = (
            "full" if self.precision == "auto" and (self.attack or not self.preset.may_economise) else self.precision
        )
        plain = diagnosis.oracle is target and not (target.random or target.needs_autograd or target.supplied_gradient)
        if plain and after is not None and after.trusted:
            wanted = wanted_arithmetic(target, x, precision, self.compiled)
            diagnosis.oracle, self.arithmetic = accelerate(
                target, x, lambda scores, _, part: -margin(scores, labels[: len(scores)]), wanted
            )
        else:
            asked = {"precision": precision == "bfloat16", "compiled": self.compiled}
            why = "it needs a deterministic torch model whose gradient is sound as it is"
            self.arithmetic = Arithmetic(refused={name: why for name, given in asked.items() if given})

    def _search(self, siege: Siege, progress: Progress, ceiling: float = math.inf) -> list[Schedule]:
        """Search at the audit's budget. The schedules that did can go on to the curve."""
        assert self.diagnosis is not None
        symptoms, schedules = self.diagnosis.after, list[Schedule]()
        no_gradients = symptoms is None or symptoms.missing is not None

        def run(schedule: Schedule) -> None:
            schedule.at_budget()
            schedules.append(schedule)

        if self.attack is not None:
            if self.attack.access != "gradients" or not no_gradients:  # else its rows stay unevaluated
                run(PinnedSchedule(siege, self.attack))
            return schedules
        if not no_gradients:
            run(GradientSchedule(siege, self.preset, progress))
        if symptoms is None or not symptoms.trusted or outdone(*progress.shares()):
            run(QuerySchedule(siege, self.preset, ceiling))
        return schedules

    def _help_from_user(self, siege: Siege, first: bool) -> None:
        ledger, steps = siege.ledger, self.preset.main.rounds[-1][0]
        eps, oracle = self.case.threat.eps, siege.oracle
        if self.supplied and self.diagnosis and not self.diagnosis.repairs >= set(self.supplied):
            oracle = Repaired(self.case.target, self.diagnosis.repairs | set(self.supplied))
            oracle = Averaged(oracle, self.preset.draws) if oracle.random else oracle
        adaptive.run_searches(siege.beside("adaptive", oracle), self.adaptive, steps)
        if self.surrogate is None or not eps:
            return
        own = Result("the target's own searches", ledger.broken(eps)[ledger.open].tolist())
        transfer = siege.beside("transfer", Transferred(siege.oracle, self.surrogate), ledger.blank())
        for search in (Climb(steps=20), Climb(steps=20, jitter=1.5, random_start=True)):
            search.run(transfer, ledger.standing(0), eps)
        if first and self.case.target.access == "gradients":
            theirs = Result("transfer", transfer.ledger.broken(eps)[ledger.open].tolist())
            check_order(self.sheet, "gradients-beat-transfer", "gradients-outdone", own, theirs)
        ledger.absorb(transfer.ledger)

    def _check(self, siege: Siege) -> None:
        assert self.diagnosis is not None
        before, after, count = self.diagnosis.before, self.diagnosis.after, self.preset.checked_rows
        by_the_way = []
        if after is not None and not after.missing and self.case.threat.eps:
            by_the_way.append(sample.run_checklist(siege, self.sheet, count))
        if before is not None and self.diagnosis.masked:
            self.claim, stock = stock_claim(siege, runs=not before.missing)
            self.claim_from = len(self.results.rows)
            by_the_way.append(stock)
        if self.attack is None:
            for ledger in by_the_way:
                siege.ledger.absorb(ledger)
        elif self.case.threat.eps and not (after and after.missing):
            sample.check_pinned(siege, self.sheet, self.attack, count)
        if self.plant:
            rows = sample.sample_rows(siege, siege.ledger.standing(0), PLANTED_ROWS)
            self.binarization = binarization_test(
                siege, rows, lambda planted: self._search(planted, Progress()), self.sheet
            )

    def _expect(self, siege: Siege, *proposed: Tensor) -> Ledger | None:
        if not self.judged.target.random:
            return None
        shares, strongest = expected_accuracy(siege, self.preset.main.rounds[0][0], proposed)
        self.shares_right.append(shares[~siege.ledger.unusable].cpu())
        return strongest
