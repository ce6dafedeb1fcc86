"""An audit whose shards have ended, while its models are still open. The review and the record are made from it."""

from typing import NamedTuple

from unmask.core.case import Case
from unmask.core.log import Log
from unmask.core.results import ShardResult
from unmask.core.totals import Results
from unmask.engine.audit import Audit
from unmask.engine.options import Options
from unmask.engine.resume.store import State
from unmask.engine.tasks import note_work
from unmask.record import AttackRun, Served


class StillRunning(Exception):
    """What has ended a first report, which a later one is to replace."""


class Finished(NamedTuple):
    audit: Audit  # with its diagnosis, if that ended
    results: Results
    runs: list[AttackRun]
    stopped_by: BaseException | None
    resumed: State | None  # if it went on from an earlier run
    was_training: bool = False  # the model came in training mode, and that makes a difference to it

    @property
    def options(self) -> Options:
        return self.audit.options

    @property
    def case(self) -> Case:
        return self.audit.case

    @property
    def judged(self) -> Case:
        return self.audit.judged

    @property
    def total(self) -> ShardResult:
        return self.results.total

    def work(self) -> ShardResult:
        """The passes of this round: those of the shards, and all before and after them so far."""
        work = ShardResult()
        note_work(work, self.audit, Log())
        work.forward += self.total.forward
        work.backward += self.total.backward
        work.queries += self.total.queries
        work.most_rows = self.total.most_rows or work.most_rows
        return work

    def served(self) -> Served | None:
        """How the wrapper and the service compare, if a service judges."""
        served = None if self.audit.deployment is None else self.audit.deployment.served
        counts = {name: count for name, count in vars(self.total.counts).items() if name in Served.model_fields}
        return served and served.model_copy(update=counts)
