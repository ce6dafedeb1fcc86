"""The base of the schedules, each of which decides which search gets which rows."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import ClassVar

from torch import Tensor

from unmask.attacks.runner import Runner
from unmask.core.effort import Preset
from unmask.core.ledger import Ledger
from unmask.core.results import SearchCounts, ShardResult
from unmask.record import Finding


@dataclass
class Schedule(ABC):
    """The searches of one shard: first those at the audit's budget, and later those for the rest of the curve."""

    runner: Runner
    preset: Preset
    counts: SearchCounts = field(default_factory=SearchCounts)
    ceiling: float = math.inf  # the meter reading at which its queries are spent
    among: Tensor | None = None  # the rows to attack, if not all

    judging: ClassVar[int] = 4  # queries for the judge to see one example

    def __post_init__(self) -> None:
        self.ledger, self.case = self.runner.ledger, self.runner.ledger.case
        self.threat, self.eps = self.case.threat, self.case.threat.eps
        self.rows = self.ledger.standing(0, self.among)
        self.preferred: Ledger | None = None  # examples to store in place of the smallest

    @abstractmethod
    def at_budget(self) -> None: ...

    @abstractmethod
    def curve(self) -> None: ...

    def shrink(self, rows: Tensor) -> None:  # noqa: B027
        """Make these rows' examples smaller, if the schedule has a cheap way to."""

    def findings(self) -> list[Finding]:
        """Returns what the searches at the budget have shown about the model."""
        return []

    def record(self, result: ShardResult) -> None:  # noqa: B027
        """Add any figures of its own to the shard's result, once the curve is known."""

    def searched(self) -> Tensor:
        """Returns the rows that count as attacked once `at_budget` has ended."""
        return (self.ledger.forward > 0) | (self.eps == 0)

    def affordable(self, rows: Tensor, wanted: int, share: float) -> int:
        """Returns the queries for each row: those `wanted`, or as many as a share of what is left allows."""
        if self.ceiling == math.inf or not len(rows):
            return wanted
        target = self.case.target
        left = (self.ceiling - target.meter.forward) / target.rows_sent(len(rows))
        affordable = int((share * left - self.judging - 60 * target.random) / self.runner.oracle.draws)
        self.runner.log.note_starved(affordable < wanted / 4)
        return min(wanted, affordable)
