"""The claimant's own attack: its figure on every shard, and its faults on the one that gets the checks."""

from contextlib import suppress
from functools import partial

from unmask.checks import places
from unmask.core.failures import is_for_the_user
from unmask.core.needs import BUDGET, EACH_ROW
from unmask.core.stage import Need
from unmask.engine.step import Step
from unmask.errors import InputError, OutOfTime
from unmask.evaluations.changes import Change
from unmask.evaluations.examination import Accusation, examine
from unmask.evaluations.libraries import ClaimantsAttack
from unmask.evaluations.scene import Scene
from unmask.evaluations.trial import Trial, run_trial
from unmask.record.claims import Evaluation
from unmask.targets.authors import where_raised
from unmask.threats.searches import IN_A_BALL

NAME = "the claimant's attack"
TRIAL_TIME = 0.6  # of what is left for the searches under `max_seconds`
_LIMITS = frozenset({"access", "max_queries", "pilot", "served", "ray"})


class ClaimantsEvaluation(Step):
    name = NAME
    kind = IN_A_BALL
    option = "evaluation"
    needs = (
        BUDGET,
        Need(
            "the top score to decide", lambda facts: "criterion" not in facts.asked, lambda _: "a criterion was given"
        ),
        EACH_ROW,
        Need(
            "free use of the model in this process",
            lambda facts: facts.asked.isdisjoint(_LIMITS),
            lambda facts: f"{min(facts.asked & _LIMITS)} was given",
        ),
    )

    def __post_init__(self) -> None:
        self.attack: ClaimantsAttack = self.audit.options.evaluation
        self.trial: Trial | None = None
        self.accusations = list[Accusation]()

    def begin(self) -> None:
        """It runs before the searches, so that an attack which cannot run is refused at once."""
        self.shard.log.announce(NAME)
        logged = self.judged.logged(NAME, "as written", self.attack.settings, self.eps, len(self.ledger.x))
        with suppress(OutOfTime), self.shard.case.target.meter.clock.share(TRIAL_TIME), logged:
            self.trial = self._first_trial()
        if self.trial is not None:
            rows, standing = len(self.trial.fooled), self.trial.standing
            self.shard.result.evaluation = Evaluation(name=self.attack.name, rows=rows, standing=standing)
        self.shard.log.announce("attack")

    def follow_up(self) -> None:
        if self.trial is None:
            return
        self._offer(self.trial)
        if self.gets_checks:
            scene = Scene(self.trial, self.shard, self.judged.ledger, self._is_masked())
            for accusation in examine(self.attack, scene):
                self.accusations.append(accusation)  # one by one, since the clock may stop the rest

    def record(self) -> None:
        result, ranked = self.shard.result, sorted(self.accusations, key=lambda own: -own.rank)
        if result.evaluation is not None:
            result.evaluation.reruns = [own.rerun for own in ranked if own.rerun is not None]
            result.checklist.extend([own.finding for own in ranked])

    def _first_trial(self) -> Trial | None:
        try:
            return self._recorded_if_possible()
        except (Exception, SystemExit) as error:
            if isinstance(error, InputError):
                raise
            diagnosis = self.audit.diagnosis
            if diagnosis is None or diagnosis.before is None or not diagnosis.before.missing:
                advice = "it is called as f(model, x, y), with tensors, and must return the examples"
                raise InputError(f"the evaluation failed {where_raised(error)}: {advice}") from error
            message = f"Their attack fails with {type(error).__name__}, and no gradient reaches the model's input."
            self.shard.result.checklist.extend([places.of_error(error).finding("evaluation-unfinished", message)])
            return None

    def _recorded_if_possible(self) -> Trial:
        """An attack that runs only without the recorder still gets its figure."""
        run = partial(run_trial, self.attack, self.shard, self.judged.ledger, Change())
        try:
            return run()
        except Exception as error:
            if is_for_the_user(error):
                raise
            kind = type(error).__name__
        trial = run(records=False)
        message = f"The calls of their attack could not be recorded ({kind}), so only its output was examined."
        self.shard.result.checklist.report("evaluation-unfinished", message)
        return trial

    def _offer(self, trial: Trial) -> None:
        """No row stands that their attack has broken, unless the figures are to be those of a named one."""
        if self.audit.attack is None:
            ledger, trail = self.judged.ledger, trial.trail
            rows = ledger.standing(self.eps)
            for examples in (trial.examples, trail.best) if len(rows) else ():
                ledger.offer(rows, trail.projected(examples[rows], rows), NAME, self.eps)

    def _is_masked(self) -> bool:
        diagnosis, findings = self.audit.diagnosis, self.shard.result.checklist.findings
        is_unknown = diagnosis is None or diagnosis.is_glance or diagnosis.masked
        return is_unknown or any(found.code == "masked-gradient" for found in findings)
