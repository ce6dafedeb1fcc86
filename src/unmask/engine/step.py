"""The step: a stage that takes part in the phases of a shard."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, StrEnum, auto
from typing import ClassVar

from torch import Tensor

from unmask.attacks.arms.base import Arm
from unmask.core.case import Case
from unmask.core.failures import failure_of, is_ours
from unmask.core.ledger import Ledger
from unmask.core.shard import Shard
from unmask.core.stage import Stage
from unmask.engine.audit import Audit


class Phase(StrEnum):
    """The phases of a shard, in order. Each is a method of `Step`."""

    BEGIN = auto()
    SEARCH = auto()
    EXTEND = auto()
    HAND_OVER = auto()
    FOLLOW_UP = auto()
    CURVE = auto()
    SETTLE = auto()
    CLOSE = auto()


class Scope(Enum):
    EVERY_SEARCH = auto()  # also when another step has the rows searched again
    EVERY_SHARD = auto()
    ONE_SHARD = auto()  # the first with a row to attack, which gets the checks


@dataclass(eq=False)
class Step(Stage):
    """Set `name` and what it needs, and write the methods of its phases. Each shard has its own instance."""

    scope: ClassVar[Scope] = Scope.EVERY_SHARD

    audit: Audit
    shard: Shard  # of the model that is searched
    judged: Shard  # that the figures come from. It is another only if a service or its stages judge
    rows: Tensor  # to attack
    gets_checks: bool = False  # as one shard of an audit does

    def __post_init__(self) -> None:
        """Sets up whatever it keeps from one phase to the next."""

    @property
    def ledger(self) -> Ledger:
        return self.shard.ledger

    @property
    def eps(self) -> float:
        return self.shard.eps

    @property
    def arms(self) -> list[type[Arm]]:
        return self.audit.plan.of_kind(Arm)  # type: ignore[type-abstract]

    def begin(self) -> None:
        """The cheap first work at the audit's budget."""

    def search(self) -> None:
        """The rest of the searches at that budget."""

    def extend(self) -> None:
        """Searches of the rows that still stand, after which they count as robust."""

    def hand_over(self) -> None:
        """Carries the examples over to what judges."""

    def follow_up(self) -> None:
        """Further questions at the budget, and checks on the searches."""

    def curve(self) -> None:
        """The other budgets, and smaller examples."""

    def settle(self) -> None:
        """The last effort on the rows in doubt, and tests of the searches that say how many are."""

    def close(self) -> None:
        """Figures that need all examples."""

    def record(self) -> None:
        """Keeps what it has, however the shard has ended."""

    def shrink(self, rows: Tensor) -> None:
        """Makes these rows' examples smaller, if it has a cheap way to."""


def steps_of(audit: Audit, shard: Shard, judged: Shard, rows: Tensor, scopes: Sequence[Scope]) -> list[Step]:
    gets_checks = Scope.ONE_SHARD in scopes
    return [step(audit, shard, judged, rows, gets_checks) for step in audit.plan.of_kind(Step) if step.scope in scopes]


def run_phase(steps: list[Step], phase: Phase) -> None:
    """Gives each step its turn. One that fails by a fault of ours is taken off the list, and the others go on."""
    for step in list(steps):
        before = _work_done(step)
        try:
            getattr(step, phase)()
        except Exception as error:
            if not is_ours(error):
                raise
            steps.remove(step)
            step.shard.log.failures.add(failure_of(step.name, error))
        finally:
            if _work_done(step) != before:
                step.shard.log.stages.add(step.name)


def _work_done(step: Step) -> tuple[int, int, int]:
    """It changes if the step asks a model, or has another stage run. One that has only had its turn has not run."""
    return step.shard.case.target.meter.forward, step.judged.case.target.meter.forward, len(step.shard.log.stages)


def search(audit: Audit, shard: Shard, rows: Tensor | None = None, without: type[Step] | None = None) -> list[Step]:
    """Runs the planned searches on any shard, at its budget. Returns their steps, which could go on."""
    rows = shard.ledger.standing(0) if rows is None else rows
    steps = [step for step in steps_of(audit, shard, shard, rows, [Scope.EVERY_SEARCH]) if type(step) is not without]
    if len(rows):
        run_phase(steps, Phase.BEGIN)
        run_phase(steps, Phase.SEARCH)
    return steps


def search_variant(audit: Audit, shard: Shard, case: Case, rows: Tensor, judged: Ledger) -> None:
    """Searches these rows afresh in a variant of the shard's case, and offers what falls to the `judged` ledger."""
    if not len(rows):
        return
    ledger = judged.afresh(rows, case)
    try:
        search(audit, shard.aside(ledger))
    finally:
        judged.absorb(ledger)
