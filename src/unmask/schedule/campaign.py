"""Everything that is done to the model that is searched: its diagnosis, the searches, and the checks."""

import math
from contextlib import suppress
from dataclasses import dataclass, field

from torch import Tensor

from unmask.attacks import Attack, CoreV1
from unmask.attacks.climb import Climb
from unmask.attacks.siege import Journal, Siege
from unmask.checks.comparisons import Result, check_order, outdone
from unmask.checks.sheet import Sheet
from unmask.errors import InputError, OutOfQueries
from unmask.gradients.diagnosis import Diagnosis, diagnose, supplied_repairs
from unmask.gradients.views import Averaged, Repaired, Transferred
from unmask.ledger.book import Ledger
from unmask.ledger.case import Case
from unmask.ledger.judge import margin
from unmask.record import Arithmetic
from unmask.schedule import adaptive, sample
from unmask.schedule.adaptive import Adaptive
from unmask.schedule.binarization import binarization_test
from unmask.schedule.choice import by_gradients, by_queries
from unmask.schedule.distorted import DistortionSchedule, check_distortion
from unmask.schedule.effort import Preset
from unmask.schedule.pinned import PinnedSchedule, check_pinned
from unmask.schedule.progress import Progress
from unmask.schedule.stock import stock_claim
from unmask.schedule.tally import Tally
from unmask.schedule.with_gradients import GradientSchedule
from unmask.schedule.without_gradients import QuerySchedule
from unmask.targets.acceleration import accelerate, wanted_arithmetic
from unmask.targets.base import Target
from unmask.threats import Distortion

Schedule = GradientSchedule | QuerySchedule | DistortionSchedule | PinnedSchedule

PLANTED_ROWS = 20
TIGHT_CAP = 10_000  # queries; the diagnosis of a masked model can take as many


@dataclass
class Campaign:
    case: Case
    preset: Preset
    attack: Attack | None = None
    surrogate: Target | None = None
    adaptive: Adaptive = field(default_factory=Adaptive)
    repair: bool = True
    plant: bool = False
    precision: str = "auto"
    compiled: bool = False

    def __post_init__(self) -> None:
        adaptive.check(self.adaptive, self.case)
        self.distorted = isinstance(self.case.threat, Distortion)
        if self.distorted and (self.plant or {"reparameterise", "examples"} & {*adaptive.parts(self.adaptive)}):
            raise InputError("planted or given examples and reparameterisations need an Lp threat: leave them out")
        self.preset = self.preset.suited_to(self.case.space.features)
        self.supplied = supplied_repairs(self.case, self.adaptive.backward)
        self.diagnosis: Diagnosis | None = None
        self.arithmetic = Arithmetic()

    @property
    def has_gradients(self) -> bool:
        return self.diagnosis is not None and self.diagnosis.after is not None and not self.diagnosis.after.missing

    def cap_is_tight(self, rows: int) -> bool:
        meter = self.case.target.meter
        return (
            self.attack is None
            and bool(self.case.threat.eps)
            and meter.ceiling(1) - meter.forward < TIGHT_CAP + 10 * rows
        )

    def plain_steps(self, siege: Siege) -> None:
        """On about a third of the queries that are left."""
        left = int(self.case.target.meter.ceiling(1)) - self.case.target.meter.forward
        rows = siege.ledger.standing(0)[: max(1, left // 8)]
        with suppress(Exception, OutOfQueries):  # the diagnosis will say why no gradient arrives
            siege.attempt(
                Climb(steps=max(1, min(8, left // (3 * len(rows)))), first_step=1), rows, self.case.threat.eps
            )

    def diagnose(self, x: Tensor, labels: Tensor) -> None:
        diagnosis = diagnose(self.case, x, labels, self.supplied, self.preset.draws, self.repair)
        self._accelerate(diagnosis, x, labels)
        self.diagnosis = diagnosis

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

    def search(self, siege: Siege, progress: Progress, ceiling: float = math.inf) -> list[Schedule]:
        """Search at the audit's budget. The schedules that did can go on to the curve."""
        if self.attack is None:
            return self._default_search(siege, progress, ceiling)
        if self.attack.access == "gradients" and not self.has_gradients:
            return []  # its rows stay unevaluated
        schedule = PinnedSchedule(siege if self.has_gradients else siege.without_gradients(), self.attack)
        schedule.at_budget()
        return [schedule]

    def _default_search(self, siege: Siege, progress: Progress, ceiling: float) -> list[Schedule]:
        assert self.diagnosis is not None
        symptoms, schedules = self.diagnosis.after, list[Schedule]()
        if self.has_gradients:
            schedules.append(by_gradients(siege, self.preset, progress))
            schedules[-1].at_budget()
        if symptoms is None or not symptoms.trusted or outdone(*progress.shares()):
            schedules.append(by_queries(siege, self.preset, ceiling))
            schedules[-1].at_budget()
        return schedules

    def cross_check(self, siege: Siege, tally: Tally) -> None:
        """Run the default searches on every row that a named attack left. The figures stay those of that attack."""
        ledger, target, eps = siege.ledger, self.case.target, self.case.threat.eps
        if self.attack is None or not eps or not len(rows := ledger.standing(eps)):
            return
        # An endpoint's queries are paid for. Only the frozen recipe, which is made for gates, spends them on this.
        if target.traits.remote and not isinstance(self.attack, CoreV1):
            tally.count("not cross-checked", len(rows))
            return
        default = Siege(ledger.only(rows), siege.oracle, siege.key, Journal(siege.journal.announce), "cross-check")
        try:
            self._default_search(default, Progress(), target.meter.ceiling(0.9))
        except OutOfQueries:
            default.journal.starved = True
        for run in default.journal.runs.values():
            siege.journal.add(run)
        tally.count("not cross-checked", len(default.ledger.standing(eps)) * default.journal.starved)
        tally.missed += default.ledger.broken(eps).nonzero()[:, 0].tolist()

    def help_from_user(self, siege: Siege, sheet: Sheet | None) -> None:
        ledger, steps = siege.ledger, self.preset.main.rounds[-1][0]
        eps, oracle = self.case.threat.eps, siege.oracle
        if self.supplied and self.diagnosis and not self.diagnosis.repairs >= set(self.supplied):
            oracle = Repaired(self.case.target, self.diagnosis.repairs | set(self.supplied))
            oracle = Averaged(oracle, self.preset.draws) if oracle.random else oracle
        adaptive.run_searches(siege.beside("adaptive", oracle), self.adaptive, steps)
        if self.case.target.access == "gradients":
            own = Result("the target's own searches", ledger.broken(eps)[ledger.open].tolist())
            self.transfer(siege, transferred := ledger.blank(), ledger.standing(0))
            if sheet is not None and self.surrogate is not None and eps:
                theirs = Result("transfer", transferred.broken(eps)[ledger.open].tolist())
                check_order(sheet, "gradients-beat-transfer", "gradients-outdone", own, theirs)
            ledger.absorb(transferred)

    def transfer(self, siege: Siege, ledger: Ledger, rows: Tensor) -> None:
        if self.surrogate is not None and (eps := self.case.threat.eps):
            transfer = siege.beside("transfer", Transferred(siege.oracle, self.surrogate), ledger)
            for search in (Climb(steps=20), Climb(steps=20, jitter=1.5, random_start=True)):
                search.run(transfer, rows, eps)

    def check(self, siege: Siege, tally: Tally) -> None:
        assert self.diagnosis is not None
        before, after, count = self.diagnosis.before, self.diagnosis.after, self.preset.checked_rows
        by_the_way = []
        if self.has_gradients and self.case.threat.eps:
            by_the_way.append((check_distortion if self.distorted else sample.run_checklist)(siege, tally.sheet, count))
        if before is not None and self.diagnosis.masked:
            tally.claim, stock = stock_claim(siege, runs=not before.missing)
            by_the_way.append(stock)
        if self.attack is None:
            for ledger in by_the_way:
                siege.ledger.absorb(ledger)
        elif self.case.threat.eps and not (after and after.missing):
            tally.missed += check_pinned(siege, tally.sheet, self.attack, count).tolist()
        if self.plant:
            rows = sample.sample_rows(siege, siege.ledger.standing(0), PLANTED_ROWS)
            tally.binarization = binarization_test(
                siege, rows, lambda planted: self.search(planted, Progress()), tally.sheet
            )
