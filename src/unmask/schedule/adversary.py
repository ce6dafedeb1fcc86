"""The adversary: all that is done to the model that is searched, from its diagnosis to the checks on the attacks."""

import math
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from unmask.attacks import CoreV1
from unmask.attacks.base import Attack
from unmask.attacks.runner import AttackLog, Runner
from unmask.attacks.smoothed_ascent import SmoothedAscent
from unmask.checks.checklist import Checklist
from unmask.checks.comparisons import Result, check_order
from unmask.core.case import Case
from unmask.core.effort import PRESETS
from unmask.core.ledger import Ledger
from unmask.core.results import SearchCounts, ShardResult
from unmask.data.npz import Array
from unmask.errors import InputError, OutOfQueries
from unmask.gradients.diagnosis import Diagnosis, diagnose, supplied_repairs
from unmask.gradients.experiment import DRAWS
from unmask.gradients.sound import Sound
from unmask.gradients.views import Averaged, Repaired, Transferred
from unmask.options import Options
from unmask.provers import PROVERS
from unmask.record import Arithmetic
from unmask.schedule import adaptive
from unmask.schedule.adaptive import Adaptive
from unmask.schedule.base import Schedule
from unmask.schedule.binarization import binarization_test
from unmask.schedule.default import DefaultSearches, without_company
from unmask.schedule.named import NamedSchedule, check_named
from unmask.schedule.proving import prove
from unmask.schedule.recipes import recipe_for
from unmask.schedule.second_look import second_diagnosis
from unmask.schedule.stock import least_claim, stock_claim
from unmask.schedule.trials import all_fell, sample_rows, skip_comparisons
from unmask.targets.acceleration import accelerate, in_cached_batches, wanted_arithmetic
from unmask.targets.base import Target, View
from unmask.targets.model import ModelTarget
from unmask.threats import ArrayThreat

PLANTED_ROWS = 20
TIGHT_CAP = 10_000  # queries; the diagnosis of a masked model can take as many


class Adversary:
    """Holds what all shards share: the recipe, the diagnosis, the provers, and whatever the user has supplied."""

    def __init__(self, case: Case[Any], options: Options, surrogate: Target | None) -> None:
        self.case: Case = case
        self.options, self.surrogate, self.recipe = options, surrogate, recipe_for(case.threat)
        self.attack = options.attack if isinstance(options.attack, Attack) else None
        self.adaptive = options.adaptive or Adaptive()
        preset = PRESETS[options.effort]
        self.preset = self.default_preset = preset.for_large_model() if case.target.large else preset
        self.recipe_name = self.attack.recipe_name() if self.attack else f"{self.recipe.name}/{options.effort}"
        if isinstance(self.attack, CoreV1) and self.recipe.frozen is not None:
            self.attack, self.preset = None, replace(self.preset, name=CoreV1.name, table=self.recipe.frozen)
        adaptive.check(self.adaptive, case)
        given = {"reparameterise", "examples"} & {*adaptive.parts(self.adaptive)}
        if not self.recipe.in_input_space and (options.binarization or given):
            raise InputError("planted or given examples and reparameterisations need an Lp threat: leave them out")
        if self.attack is not None and (reason := self.attack.obstacle(case)):
            raise InputError(reason)
        guided = surrogate is not None or adaptive.parts(self.adaptive)
        if self.recipe.with_gradients is None and isinstance(case.threat, ArrayThreat) and guided:
            raise InputError(f"{case.threat.name} is searched without gradients: leave the surrogate and adaptive out")
        self.supplied = supplied_repairs(case, self.adaptive.backward)
        self.searched = without_company(case) if self.attack is None and self.recipe.in_input_space else case
        self.default = DefaultSearches(case, self.searched, self.recipe, self.default_preset)
        self.provers = [prover(self.preset) for prover in PROVERS if options.prove or not prover.on_request]
        self.diagnosis: Diagnosis | None = None if self.recipe.with_gradients else Diagnosis(case.target)
        self.arithmetic, self.diagnosed_rows = Arithmetic(), torch.empty(0)

    @property
    def has_gradients(self) -> bool:
        return self.diagnosis is not None and self.diagnosis.after is not None and not self.diagnosis.after.missing

    @property
    def usual_passes(self) -> float:
        """A rough figure for one row, by which the time left is guessed."""
        target, preset = self.case.target, self.preset
        if self.recipe.with_gradients is None:
            return preset.table.queries
        gradients = preset.rivals + preset.survey + 3 * preset.main.opening
        return target.query_cost * (2 * gradients if target.access == "gradients" else 2 * preset.queries)

    def cap_is_tight(self, rows: int) -> bool:
        left = self.case.target.meter.ceiling() - self.case.target.meter.forward
        return self.attack is None and bool(self.case.threat.eps) and left < TIGHT_CAP + 10 * rows

    def plain_steps(self, runner: Runner) -> None:
        """Follow the gradient as it is, on about a third of the queries that are left."""
        left = int(self.case.target.meter.ceiling()) - self.case.target.meter.forward
        rows = runner.ledger.standing(0)[: max(1, left // 8)]
        search = SmoothedAscent(steps=max(1, min(8, left // (3 * len(rows)))), first_step=1)
        with suppress(Exception, OutOfQueries):  # the diagnosis will say why no gradient arrives
            search.attempt(runner, rows, self.case.threat.eps)

    def diagnose(self, x: Tensor, labels: Tensor, known: Sound | None = None) -> Sound | None:
        """Check and repair the gradient, unless it is `known` to be sound. It may then run in faster arithmetic."""
        options, target = self.options, self.searched.target
        if known is None:
            forward, backward = target.meter.forward, target.meter.backward
            found = diagnose(self.searched, x, labels, self.supplied, self.preset.draws, options.repair)
            known = Sound.of(found, target, target.meter.forward - forward, target.meter.backward - backward)
        else:
            found = known.restored(target)
        exact = options.precision == "auto" and (self.attack or not self.preset.may_economise)
        precision = "full" if exact else options.precision
        unusual = target.random or target.needs_autograd or target.supplied_gradient
        plain = found.oracle is self.case.target and not unusual
        if plain and found.after is not None and found.after.trusted:
            wanted, margin = wanted_arithmetic(target, x, precision, options.compile), target.criterion.margin
            oracle, self.arithmetic = accelerate(
                target, x, lambda scores, *_: -margin(scores, labels[: len(scores)]), wanted
            )
            unset = self.attack is None and options.batch_size is None and target.batching.is_plain
            if unset and oracle is not target and x.device.type == "cpu":
                oracle = in_cached_batches(oracle, x)
            found = replace(found, oracle=oracle)
        else:
            asked = {"precision": precision == "bfloat16", "compiled": options.compile}
            why = "it needs a deterministic torch model whose gradient is sound as it is"
            self.arithmetic = Arithmetic(refused={name: why for name, given in asked.items() if given})
        if found.after is not None and found.after.fools_most:
            self.preset = self.preset.for_weak_model(target.weights)
        if self.attack is None and self.default.may_spare(found):
            self.preset = self.default_preset.spared()
        if self.preset.sparing and isinstance(found.oracle, Averaged):
            found = replace(found, oracle=Averaged(found.oracle.base, min(DRAWS, found.oracle.draws)))
        self.diagnosis, self.diagnosed_rows = found, x[: found.before.rows if found.before else 0]
        return known

    def search(self, runner: Runner, ceiling: float = math.inf, counts: SearchCounts | None = None) -> list[Schedule]:
        """Search at the audit's budget. Returns the schedules that ran, which can go on to the curve."""
        assert self.diagnosis is not None
        if self.attack is None:
            return self.default.run(runner, self.diagnosis, self.preset, counts or SearchCounts(), ceiling)
        if self.attack.access == "gradients" and not self.has_gradients:
            return []  # its rows stay unevaluated
        if runner.oracle.access == "gradients" and not self.has_gradients:
            runner = runner.beside(runner.purpose, View(runner.oracle, access="scores"))
        (schedule := NamedSchedule(runner, self.preset, attack=self.attack)).at_budget()
        return [schedule]

    def search_for(self, judged: Ledger, rows: Tensor, case: Case[Any], runner: Runner) -> None:
        """Search these rows afresh in a variant of the searched `case`, and offer what falls to another ledger."""
        if not len(rows):
            return
        searched = judged.afresh(rows, case)
        try:
            self.search(runner.beside(runner.purpose, ledger=searched), case.target.meter.ceiling())
        finally:
            judged.absorb(searched)

    def look_again(self, runner: Runner, ceiling: float, checklist: Checklist) -> None:
        """Diagnose and attack afresh those of the standing rows that show a branch or a symptom of their own."""
        ledger, first, eps = runner.ledger, self.diagnosis, self.case.threat.eps
        if first is None or not first.traced or self.attack or self.case.target.random or not eps:
            return
        rows = ledger.standing(eps)
        again = partial(diagnose, self.searched, supplied=self.supplied, most_draws=self.preset.draws, repair=True)
        if second := second_diagnosis(runner, self.searched.target, rows, first, self.diagnosed_rows, again):
            own = runner.beside(runner.purpose, second.oracle, ledger.only(rows))
            try:
                schedules = self.default.run(own, second, self.preset, SearchCounts(), ceiling)
            finally:
                ledger.absorb(own.ledger)
            checklist.extend([*second.findings, *(found for schedule in schedules for found in schedule.findings())])

    def use_supplied(self, runner: Runner, checklist: Checklist | None) -> None:
        """Run the searches that the user's adaptive parts and surrogate allow."""
        ledger, oracle = runner.ledger, runner.oracle
        if self.supplied and self.diagnosis and not self.diagnosis.repairs >= set(self.supplied):
            oracle = Repaired(self.case.target, self.diagnosis.repairs | set(self.supplied))
            oracle = Averaged(oracle, self.preset.draws) if oracle.random else oracle
        adaptive.run_searches(runner.beside("adaptive", oracle), self.adaptive, self.default_preset.main.rounds[-1][0])
        if self.case.target.access == "gradients" and self.surrogate is not None:
            own = Result("the target's own searches", ledger.broken()[ledger.open].tolist())
            self.follow_surrogate(runner, transferred := ledger.blank())
            if checklist is not None and self.case.threat.eps:
                theirs = Result("transfer", transferred.broken()[ledger.open].tolist())
                check_order(checklist, "gradients-beat-transfer", "gradients-outdone", own, theirs)
            ledger.absorb(transferred)

    def follow_surrogate(self, runner: Runner, ledger: Ledger) -> None:
        if self.surrogate is not None and (eps := self.case.threat.eps):
            transfer = runner.beside("transfer", Transferred(runner.oracle, self.surrogate), ledger)
            self.recipe.follow_surrogate(transfer, runner.ledger.standing(0), eps)

    def check(self, runner: Runner, result: ShardResult) -> None:
        """Run the trials of the checklist. What they find counts too, unless a named attack decides the figures."""
        assert self.diagnosis is not None
        before, after, count, found = self.diagnosis.before, self.diagnosis.after, self.preset.checked_rows, []
        if self.preset.nearest_first and self.attack is None and all_fell(runner.ledger):
            skip_comparisons(result.sheet, "Gradient searches broke every row, so no failed attack needs explaining.")
        elif self.has_gradients and self.case.threat.eps and self.recipe.checklist:
            found.append(self.recipe.checklist(runner, result.sheet, count))
        masked = self.diagnosis.masked or any(own.code == "masked-gradient" for own in result.sheet.findings)
        if before is not None and self.recipe.stock_pgd and (masked or self.diagnosis.features or self.preset.sparing):
            target, with_curve = self.searched.target, not self.preset.sparing
            result.claim, stock = stock_claim(runner, target, runs=not before.missing, with_curve=with_curve)
            found.append(stock)
        for ledger in found if self.attack is None else ():
            runner.ledger.absorb(ledger)
        if self.attack is not None and self.case.threat.eps and not (after and after.missing):
            result.missed += check_named(runner, result.sheet, self.attack, count).tolist()
        if self.options.binarization:
            rows = sample_rows(runner, runner.ledger.standing(0), PLANTED_ROWS)
            result.binarization = binarization_test(runner, rows, self.search, result.sheet)

    def check_stock(self, runner: Runner, result: ShardResult) -> None:
        """See whether stock PGD would claim far more, also where nothing suggested it."""
        unclaimed = result.claim is None and self.recipe.stock_pgd
        if unclaimed and self.attack is None and self.has_gradients and self.case.threat.eps:
            result.claim = least_claim(runner, self.searched.target)

    def may_cross_check(self, target: ModelTarget) -> bool:
        """An endpoint's queries are paid for. Only the frozen recipe, which is made for gates, spends them on this."""
        return not target.traits.remote or isinstance(self.options.attack, CoreV1)

    def cross_check(self, runner: Runner, numbers: Array, result: ShardResult) -> None:
        """Run the default searches on every row that a named attack left. The figures stay those of that attack."""
        ledger, target, eps = runner.ledger, self.case.target, self.case.threat.eps
        if self.options.attack is None or self.diagnosis is None or not eps or not len(rows := ledger.undecided()):
            return
        if not self.may_cross_check(target):
            result.count("not cross-checked", len(rows))
            return
        default = Runner(ledger.only(rows), runner.oracle, runner.key, AttackLog(runner.log.announce), "cross-check")
        proving = self.attack is not None  # its provers run here alone, since their examples must not count
        try:
            self.default.run(default, self.diagnosis, self.default_preset, SearchCounts(), target.meter.ceiling(0.9))
            provers = [replace(prover, effort=self.default_preset) for prover in self.provers]
            prove(provers, default, numbers, result if proving else ShardResult())
        except OutOfQueries:
            default.log.note_starved()
        if proving:
            ledger.floor = ledger.floor.maximum(default.ledger.floor)
        for run in default.log.runs.values():
            runner.log.add(run)
        result.count("not cross-checked", len(default.ledger.undecided()) * default.log.starved)
        result.missed += default.ledger.broken().nonzero()[:, 0].tolist()
