"""What `unmask plan` measured and proposes. Times are in seconds."""

from unmask.record import SCHEMA_VERSION
from unmask.record.base import Part


class Price(Part):
    """The time that one candidate takes, over all threats."""

    candidate: str
    retrain: float | None  # None for a defence that is only attached
    fixed: float  # of auditing under every threat, whatever the rows
    per_row: float  # at quick effort
    skipped: str = ""  # why it is not in the plan


class Phase(Part):
    name: str
    effort: str
    rows: int
    candidates: int
    seconds: float
    max_queries: int | None = None  # the cap of each of its audits


class Applicable(Part):
    attack: str
    threats: list[str]  # under which it applies
    reason: str  # why not under the others


class PlanRecord(Part):
    schema_version: int = SCHEMA_VERSION
    seconds: float  # the budget
    pilot_seconds: float
    max_queries: int | None = None  # for the pilots and all audits together
    pilot_queries: int = 0
    access: str
    threats: list[str]
    prices: list[Price]
    phases: list[Phase]
    fits: bool
    attacks: list[Applicable]
