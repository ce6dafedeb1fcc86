"""The audit of one shard. It depends on no other, and whatever stops it, what was found by then is kept."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache, partial

import torch

from unmask.attacks.runner import AttackLog, Runner
from unmask.core.ledger import Ledger
from unmask.core.results import ShardResult
from unmask.core.rows import lines, restore
from unmask.data.npz import Array
from unmask.errors import OutOfQueries
from unmask.schedule import adaptive
from unmask.schedule.adversary import Adversary
from unmask.schedule.base import Schedule
from unmask.schedule.deployment import Deployment
from unmask.schedule.eight_bit import find_eight_bit_examples, wants_eight_bits
from unmask.schedule.expectation import expected_accuracy
from unmask.schedule.proving import prove
from unmask.schedule.rates import count_parts
from unmask.schedule.transfer import Transfer, pass_on
from unmask.schedule.tuned_files import search_whole_room
from unmask.targets.state import seed_model

RESERVED = 4  # queries for each row that a capped local model must leave, so that its examples can still be judged


@dataclass
class Attempt:
    """How far the attack on one ledger got."""

    ledger: Ledger
    finished: bool = False  # the searches at the budget ran to their end
    schedules: list[Schedule] = field(default_factory=list)
    hits: Ledger | None = None  # of target classes
    strongest: Ledger | None = None  # for a random target, the changes that fool most draws


@dataclass
class ShardRun:
    """Runs the stages over one shard's rows, and fills `result` in."""

    adversary: Adversary
    deployment: Deployment | None
    key: tuple[int, ...]  # the shard's index and any later round
    checks: bool  # this shard has the checklist
    log: AttackLog
    result: ShardResult

    def __post_init__(self) -> None:
        self.case = self.adversary.case
        self.judged = self.case if self.deployment is None else self.deployment.service
        self.rows = self.case.shards()[self.key[0]]
        self.numbers = self.case.numbers[self.rows]

    def run(self, given: tuple[Array, Array], earlier: ShardResult | None) -> None:
        """Audits the shard, starting from the user's `given` examples and from what an `earlier` round found."""
        seed_model(self.case.device, self.case.setup.seed, *self.key)
        ceiling, own = self.judged.target.meter.ceiling(), Attempt(Ledger.opened(self.judged, self.rows))
        try:
            if earlier is not None:
                restore(own.ledger, self.rows, earlier.lines)
                self.result.keep_doubts(earlier)
            self.result.count("refused examples", adaptive.offer_examples(own.ledger, self.numbers, *given))
            if self.deployment is not None:
                runner = self._through_deployment(self.deployment, own, ceiling)
            else:
                self._beyond_budget(runner := self._at_budget(own, ceiling), own)
                own.strongest = expected_accuracy(runner, self.adversary, self.result)
                if own.schedules:  # last, so that the figures of a frozen recipe do not depend on it
                    self.adversary.cross_check(runner, self.numbers, self.result)
            with suppress(OutOfQueries):
                own.ledger.send_again(self.adversary.recipe.sent_alone)
            if own.finished or not own.ledger.open.any():
                count_parts(self.adversary, runner, own.ledger, self.rows, self.result)
            if wants_eight_bits(self.judged, self.adversary.options):
                find_eight_bit_examples(self.adversary, runner, own.ledger, self.numbers, self.result)
        finally:
            self.record(own, earlier)

    def record(self, own: Attempt, earlier: ShardResult | None = None) -> None:
        ledger, flags = own.ledger, own.ledger.open.new_tensor
        stood = flags(False if earlier is None else [row.status == "robust" for row in earlier.rows])
        reached = own.schedules[0].searched() if own.schedules else (ledger.forward > 0) | (self.case.threat.eps == 0)
        self.result.refuted = sorted({*self.result.refuted, *self.numbers[ledger.refuted().cpu().numpy()].tolist()})
        self.result.unrepeatable = self.numbers[ledger.unsteady.cpu().numpy()].tolist()
        preferred = own.schedules[0].preferred if own.schedules else None
        found = lines(
            self.rows, ledger, reached & (stood | own.finished), preferred or own.hits or own.strongest, own.hits
        )
        self.result.record(found, searched=own.finished)

    def _at_budget(self, own: Attempt, ceiling: float) -> Runner:
        case, ledger, adversary = self.case, own.ledger, self.adversary
        if case.goals is not None:
            own.hits = ledger.blank(torch.as_tensor(case.goals[self.rows], device=case.device))
        if not ledger.open.any() or adversary.diagnosis is None:
            return Runner(ledger, case.target, self.key, self.log)
        runner = Runner(ledger, adversary.diagnosis.oracle, self.key, self.log)
        runner.prove_cheaply = cache(partial(self._prove, runner, cheap=True))
        seed_model(case.device, case.setup.seed, *self.key, "attack")
        self.log.announce("attack")
        with self._priced():
            if case.target.access != "gradients":  # transfer is then by far the cheapest search
                adversary.follow_surrogate(runner, ledger)
            own.schedules = adversary.search(runner, ceiling, self.result.progress)
            adversary.look_again(runner, ceiling, self.result.sheet)
            adversary.use_supplied(runner, self.result.sheet if self.checks else None)
        own.finished = True
        if self.deployment is None:
            self.result.queries_to_break += ledger.forward[ledger.broken()].tolist()
        if own.hits is not None and own.hits.open.any():
            adversary.search(runner.beside("targeted", ledger=own.hits), ceiling)
            ledger.absorb(own.hits)
        return runner

    def _beyond_budget(self, runner: Runner, own: Attempt) -> None:
        self.result.sheet.extend([found for schedule in own.schedules for found in schedule.findings()])
        if self.checks and own.finished:
            self.log.announce("checks")
            self.adversary.check(runner, self.result)
        self.log.announce("curve")
        if own.finished:
            search_whole_room(self.adversary, runner)
        for schedule in own.schedules:
            schedule.curve()
            schedule.record(self.result)
        if self.checks and own.finished and self.deployment is None:
            self.adversary.check_stock(runner, self.result)
        runner.prove_cheaply()
        self._prove(runner, cheap=False)
        self._finish(runner)

    def _prove(self, runner: Runner, *, cheap: bool) -> None:
        if self.adversary.attack is None:
            prove((own for own in self.adversary.provers if own.cheap == cheap), runner, self.numbers, self.result)
            if cheap and self.adversary.options.prove:
                self.log.announce("attack")

    def _through_deployment(self, deployment: Deployment, own: Attempt, ceiling: float) -> Runner:
        """Attack the local model, and have the service judge after each stage. Returns the local runner."""
        local, meter, adversary = Attempt(Ledger.opened(self.case, self.rows)), self.case.target.meter, self.adversary
        try:
            with meter.reserving(RESERVED * self.judged.target.rows_sent(len(local.ledger.x))):
                runner = self._at_budget(local, meter.ceiling())
            transfer = Transfer(deployment, adversary, runner, local.ledger, own.ledger, ceiling)
        except BaseException:
            with suppress(Exception, OutOfQueries):
                pass_on(local.ledger, own.ledger, local.ledger.broken(), self.case.threat.eps)
            raise
        try:
            with self._priced():
                transfer.at_budget()
            own.finished = local.finished or adversary.attack is None
            if local.hits is not None:
                own.hits = own.ledger.blank(local.hits.goals)
                Transfer(deployment, adversary, runner, local.hits, own.hits, ceiling).at_budget()
                own.ledger.absorb(own.hits)
            self._beyond_budget(runner, local)
            transfer.curve()
            self._finish(transfer.service)
            own.strongest = expected_accuracy(transfer.service, adversary, self.result, transfer.strongest)
            if local.schedules:
                adversary.cross_check(runner, self.numbers, self.result)
            if adversary.attack is not None and adversary.may_cross_check(self.judged.target):
                transfer.cross_check(self.result)
        finally:
            if own.finished:
                transfer.record(self.result)
        return runner

    def _finish(self, runner: Runner) -> None:
        adversary, judges = self.adversary, runner.ledger.case is self.judged
        adversary.recipe.finish(runner, adversary.preset, adversary.options, self.result if judges else None)

    @contextmanager
    def _priced(self) -> Iterator[None]:
        """Count the judged model's queries as those that an attacker would have to pay for."""
        before = self.judged.target.meter.forward
        try:
            yield
        finally:
            self.result.count("queries at budget", self.judged.target.meter.forward - before)
