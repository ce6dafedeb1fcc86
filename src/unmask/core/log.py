"""The log of what ran: every search with its passes, every stage, and every trick that failed."""

from collections.abc import Callable
from dataclasses import dataclass, field

from unmask.core.failures import Failure
from unmask.record import AttackRun

_COUNTS = ("rows", "broke", "forward", "backward")


@dataclass
class Log:
    announce: Callable[[str], None] = lambda name: None
    runs: dict[str, AttackRun] = field(default_factory=dict)
    stages: set[str] = field(default_factory=set)  # the names of those that did any work
    failures: set[Failure] = field(default_factory=set)
    starved: bool = False  # a cap on queries cut some search to a fraction, so the curve is only sketched
    on_checks: int = 0  # queries that went to checks and the curve

    def add(self, run: AttackRun) -> None:
        """Add a run's counts to those of the runs with the same settings."""
        blank = run.model_copy(update=dict.fromkeys(_COUNTS, 0))
        key = blank.model_dump_json()
        earlier = self.runs.get(key, blank)
        sums = {name: getattr(earlier, name) + getattr(run, name) for name in _COUNTS}
        self.runs[key] = blank.model_copy(update=sums)

    def absorb(self, other: "Log") -> None:
        for run in other.runs.values():
            self.add(run)
        self.stages |= other.stages
        self.failures |= other.failures

    def note_starved(self, starved: bool = True) -> None:
        self.starved |= starved

    @property
    def weakened(self) -> bool:
        return any(failure.weakens for failure in self.failures)
