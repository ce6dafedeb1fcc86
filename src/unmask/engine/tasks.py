"""One shard as a task, which runs in this process or on a worker."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

from unmask.core.log import Log
from unmask.core.results import ShardResult
from unmask.engine.audit import Audit
from unmask.engine.shard import audit_shard
from unmask.errors import OutOfQueries
from unmask.models.endpoints.answers import AnswerBook
from unmask.targets.call_log import CallLog
from unmask.targets.state import seed_model


@dataclass(frozen=True)
class ShardTask:
    """Which shard to run, in which round, and on how many queries."""

    index: int
    round: int  # a capped audit that is run again goes on in a further round, with a new cap
    quota: int | None
    earlier: bytes | None  # the packed result of an earlier round
    folder: Path | None  # for answers and the call log
    checks: bool  # this shard gets them

    @property
    def log(self) -> Path | None:
        return self.folder and self.folder / f"calls-{self.index}-{self.round}.bin"


class Done(NamedTuple):
    task: ShardTask
    result: ShardResult  # it has no rows if not even the clean ones were answered
    stopped_by: BaseException | None


def run_task(audit: Audit, task: ShardTask, announce: Callable[[str], None]) -> Done:
    result, log, stopped_by = ShardResult(), Log(announce), None
    earlier = None if task.earlier is None else ShardResult.unpacked(task.earlier)
    key = (task.index, task.round) if task.round else (task.index,)
    clock = audit.case.target.meter.clock
    with _metered(audit, task), clock.share(1 / (len(audit.case.shards()) - task.index)):
        try:
            audit_shard(audit, key, earlier, log, result, checks=task.checks)
            result.ending = "capped" if clock.cuts else "finished"
        except OutOfQueries:
            result.ending = "capped"
        except (KeyboardInterrupt, Exception) as error:
            stopped_by = error
        note_work(result, audit, log)
    return Done(task, result, stopped_by)


def note_work(result: ShardResult, audit: Audit, log: Log) -> None:
    """Writes the readings of the audit's meters into the result, and what the log says ran."""
    searched, judge = audit.case.target.meter, audit.judged.target.meter
    result.forward = searched.forward if judge is searched else searched.forward + judge.forward
    result.backward = searched.backward
    result.queries = judge.forward
    result.most_rows = searched.most_rows or judge.most_rows
    result.runs = list(log.runs.values())
    result.stages = sorted(log.stages)
    result.failures = sorted(log.failures)
    result.starved = log.starved


@contextmanager
def _metered(audit: Audit, task: ShardTask) -> Iterator[None]:
    searched, judge = audit.case.target, audit.judged.target
    reseed = partial(seed_model, audit.case.device, audit.case.setup.seed, task.index, task.round)
    with ExitStack() as stack:
        calls = stack.enter_context(closing(CallLog(task.log, reseed)))
        if searched.meter is not judge.meter:
            stack.enter_context(searched.meter.from_zero(None, calls))
        stack.enter_context(judge.meter.from_zero(task.quota, None if judge.traits.remote else calls))
        if judge.traits.remote and task.folder is not None:
            judge.model.keep_answers_in(AnswerBook(task.folder / f"answers-{task.index}.jsonl", task.round))
        yield
