"""Takes an audit through its shards, here or on a cluster, and saves each one's result as it ends."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field
from zipfile import BadZipFile

from unmask.attacks.runner import AttackLog
from unmask.core.results import ShardResult
from unmask.core.rows import unevaluated
from unmask.errors import OutOfQueries
from unmask.execution.cluster import Cluster
from unmask.execution.progress import Listener, Progress
from unmask.execution.store import Store
from unmask.execution.tasks import ShardTask, passes, run_task
from unmask.schedule.run import Run


@dataclass
class Execution:
    """Whatever stops the shards is kept in `stopped_by`, and the rows finished by then are kept too."""

    run: Run
    store: Store | None = None
    listener: Listener | None = None
    cluster: Cluster | None = None
    stopped_by: BaseException | None = field(init=False, default=None)

    def __post_init__(self) -> None:
        self.shards, self.round = self.run.case.shards(), self.store.state.round if self.store else 0
        self.progress = Progress(self.listener, self.shards[-1].stop, self.run.adversary.usual_passes)
        self.log = AttackLog(self.progress.announce)
        self.waiting: dict[int, ShardResult] = {}  # for their turn, since results are added in order
        self.added = 0
        self.capped = False

    def execute(self) -> None:
        run, judge, announce = self.run, self.run.judged.target.meter, self.progress.announce
        try:
            with run.case.target.meter.watched(self.progress.passed):
                self._prepare()
                tasks = self._tasks(None if judge.limit is None else judge.limit - judge.forward)
                here = ((task, *run_task(run, task, announce)) for task in tasks)
                with closing(here if self.cluster is None else self.cluster.run(run, tasks, announce)) as results:
                    for task, result, self.stopped_by in results:
                        self._keep(task, result)
                        if self.stopped_by is not None:
                            break
        except (OutOfQueries, KeyboardInterrupt, Exception) as error:
            self.stopped_by = self.stopped_by or error
        while self.added < len(self.shards):
            self._add(self.added, self._stored(self.added) or ShardResult())
        self.stopped_by = self.stopped_by or (OutOfQueries() if self.capped else None)
        announce("report")

    def spent(self, *, earlier: bool = True) -> dict[str, int]:
        """The passes of the shards, of everything before and after them, and perhaps of `earlier` rounds."""
        outside, before = passes(self.run), self.store.state.earlier if self.store and earlier else {}
        names = ("forward", "backward", "queries")
        return {name: getattr(self.run.total, name) + outside[name] + before.get(name, 0) for name in names}

    def _prepare(self) -> None:
        """Diagnoses the gradient, unless an earlier run has stored that it is sound."""
        self.run.prepare(self.log, self.store.state.sound if self.store else None)
        if self.store is not None and self.run.sample is not None and self.run.sample.sound is not None:
            self.store.note(sound=self.run.sample.sound)

    def _tasks(self, left: int | None) -> Iterator[ShardTask]:
        """A task for each shard that this round has not finished. Each gets its rows' share of the queries."""
        total = self.shards[-1].stop
        for index, rows in enumerate(self.shards):
            if (stored := self._stored(index)) is not None and stored.ending != "stopped":
                self._add(index, stored)
                continue
            quota = None if left is None else left * rows.stop // total - left * rows.start // total
            earlier, folder = self._earlier(index), self.store.folder if self.store else None
            yield ShardTask(index, self.round, quota, earlier.packed() if earlier else None, folder)

    def _keep(self, task: ShardTask, result: ShardResult) -> None:
        self._add(task.index, result, elsewhere=self.cluster is not None)
        if self.store is not None and task.log is not None:
            self.store.save(task.index, result.packed())
            if result.ending != "stopped":
                task.log.unlink(missing_ok=True)

    def _add(self, index: int, result: ShardResult, *, elsewhere: bool = False) -> None:
        if not result.rows:  # this round did not even get to the clean rows, so what was known before still holds
            known = self._earlier(index) or ShardResult(rows=unevaluated(self.run.judged, self.shards[index]))
            result.record(known.lines, searched=known.searched)
            result.keep_doubts(known)
        self.waiting[index] = result
        if result.ending != "stopped":
            self.progress.shard_ended(len(result.rows), result.forward + result.backward, elsewhere=elsewhere)
        while (ready := self.waiting.pop(self.added, None)) is not None:
            self.run.results.add(ready)
            for run in ready.runs:
                self.log.add(run)
            self.added, self.capped = self.added + 1, self.capped or ready.ending == "capped"

    def _stored(self, index: int, *, earlier: bool = False) -> ShardResult | None:
        contents = self.store and self.store.load(index, earlier=earlier)
        try:
            return ShardResult.unpacked(contents, self.run.judged) if contents else None
        except (BadZipFile, ValueError, KeyError, EOFError):
            return None  # it is damaged, so the shard is run again

    def _earlier(self, index: int) -> ShardResult | None:
        early = self.run.before_diagnosis.get(index)
        return self._stored(index, earlier=True) or (early if early is not None and early.rows else None)
