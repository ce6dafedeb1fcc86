"""The parts of a record that are about somebody's claim: the figure, and the attack that it came from."""

from typing import Literal

from unmask.record.base import Part

EvaluationFault = Literal[
    "reversed-step",
    "wrong-labels",
    "other-model",
    "saturated-loss",
    "single-draw",
    "success-discarded",
    "budget-unused",
    "over-budget",
    "unconverged",
    "stale-gradient",
    "ignored-gradient",
    "non-finite-examples",
]


class JudgedClaim(Part):
    robust_accuracy: float  # as claimed
    rows: int
    standing: int  # all rows that are not known to be wrong
    chance: float  # of so few standing, if the claim were true
    refuted: bool
    rows_to_decide: int | None  # where the audit's figure is below the claim, but within sampling error


class Rerun(Part):
    """The claimant's attack with one thing changed. `before` and `after` count the rows that it leaves right."""

    kind: EvaluationFault
    change: str
    rows: int
    before: int
    after: int


class Evaluation(Part):
    """What the claimant's own attack makes of the audited rows."""

    name: str
    rows: int
    standing: int  # on which the model is right about the attack's output, within the budget or not
    reruns: list[Rerun] = []
