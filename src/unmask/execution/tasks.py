"""One shard as a task, which runs in this process or on a worker."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from unmask.attacks.runner import AttackLog
from unmask.core.results import ShardResult
from unmask.errors import OutOfQueries
from unmask.models.endpoints.answers import AnswerBook
from unmask.schedule.run import Run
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

    @property
    def log(self) -> Path | None:
        return self.folder and self.folder / f"calls-{self.index}-{self.round}.bin"


def run_task(run: Run, task: ShardTask, announce: Callable[[str], None]) -> tuple[ShardResult, BaseException | None]:
    """The shard's result, and whatever stopped it. The result has no rows if not even the clean ones were answered."""
    result, log, stopped_by, ending = ShardResult(), AttackLog(announce), None, "finished"
    earlier = None if task.earlier is None else ShardResult.unpacked(task.earlier, run.judged)
    with _metered(run, task):
        try:
            run.attack_shard(task.index, task.round, earlier, log, result)
        except OutOfQueries:
            ending = "capped"
        except (KeyboardInterrupt, Exception) as error:
            stopped_by, ending = error, "stopped"
        spent = passes(run) | {"ending": ending, "runs": list(log.runs.values()), "starved": log.starved}
    return result.model_copy(update=spent), stopped_by


def passes(run: Run) -> dict[str, Any]:
    """The readings of the run's meters, as fields of a result."""
    searched, judge = run.case.target.meter, run.judged.target.meter
    forward, most_rows = (
        searched.forward + judge.forward * (judge is not searched),
        searched.most_rows or judge.most_rows,
    )
    return {"forward": forward, "backward": searched.backward, "queries": judge.forward, "most_rows": most_rows}


@contextmanager
def _metered(run: Run, task: ShardTask) -> Iterator[None]:
    searched, judge = run.case.target, run.judged.target
    reseed = partial(seed_model, run.case.device, run.case.setup.seed, task.index, task.round)
    with ExitStack() as stack:
        calls = stack.enter_context(closing(CallLog(task.log, reseed)))
        if searched.meter is not judge.meter:
            stack.enter_context(searched.meter.from_zero(None, calls))
        stack.enter_context(judge.meter.from_zero(task.quota, None if judge.traits.remote else calls))
        if judge.traits.remote and task.folder is not None:
            judge.model.keep_answers_in(AnswerBook(task.folder / f"answers-{task.index}.jsonl", task.round))
        yield
