"""Takes an audit through its shards, here or on a cluster, and saves each one's result as it ends."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field

from unmask.attacks.runner import AttackLog
from unmask.core.results import DAMAGED, ShardResult
from unmask.core.rows import unevaluated
from unmask.errors import OutOfQueries
from unmask.execution.cluster import Cluster
from unmask.execution.progress import Listener, Progress
from unmask.execution.shelf import Shelf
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
        self.shelf = Shelf()  # a later shard may withdraw the proofs of an earlier one, so none is final yet

    def execute(self) -> None:
        judge = self.run.judged.target.meter
        try:
            with self.run.case.target.meter.watched(self.progress.passed):
                self._prepare()
                left = None if judge.limit is None else judge.limit - judge.forward
                self._run(self._tasks(left))
                if self.stopped_by is None and self.shelf.doubts_proofs:
                    self._run(self._tasks_for_spared_rows(left))
        except (OutOfQueries, KeyboardInterrupt, Exception) as error:
            self.stopped_by = self.stopped_by or error
        self._collect()
        self.progress.announce("report")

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

    def _run(self, tasks: Iterator[ShardTask]) -> None:
        announce = self.progress.announce
        here = ((task, *run_task(self.run, task, announce)) for task in tasks)
        with closing(here if self.cluster is None else self.cluster.run(self.run, tasks, announce)) as results:
            for task, result, self.stopped_by in results:
                self._keep(task, result)
                if self.stopped_by is not None:
                    break

    def _tasks(self, left: int | None) -> Iterator[ShardTask]:
        """A task for each shard that this round has not finished."""
        for index in range(len(self.shards)):
            stored = self._stored(index)
            if stored is None or stored.ending == "stopped":
                yield self._task(index, self._quota(index, left), self._earlier(index))
            else:
                self._shelve(index, stored)

    def _tasks_for_spared_rows(self, left: int | None) -> Iterator[ShardTask]:
        """A second task for each shard in which a proof that is now withdrawn has spared a row its searches."""
        for index in range(len(self.shards)):
            first, quota = self.shelf[index], self._quota(index, left)
            if first.spared:
                yield self._task(index, quota and max(0, quota - first.queries), first.without_proofs())

    def _task(self, index: int, quota: int | None, earlier: ShardResult | None) -> ShardTask:
        folder = self.store.folder if self.store else None
        return ShardTask(index, self.round, quota, earlier.packed() if earlier else None, folder)

    def _quota(self, index: int, left: int | None) -> int | None:
        """The share of the queries that falls to a shard's rows."""
        rows, total = self.shards[index], self.shards[-1].stop
        return None if left is None else left * rows.stop // total - left * rows.start // total

    def _keep(self, task: ShardTask, result: ShardResult) -> None:
        self._shelve(task.index, result, elsewhere=self.cluster is not None)
        if self.store is not None and task.log is not None:
            self.store.save(task.index, result.packed())
            if result.ending != "stopped":
                task.log.unlink(missing_ok=True)

    def _shelve(self, index: int, result: ShardResult, *, elsewhere: bool = False) -> None:
        first = self.shelf[index].without_proofs() if index in self.shelf else None
        if not result.rows:  # it did not even get to the clean rows, so what was known before still holds
            known = first or self._earlier(index) or ShardResult(rows=unevaluated(self.run.judged, self.shards[index]))
            result.record(known.lines, searched=known.searched)
            result.keep_doubts(known)
        if first is not None:
            result.continue_from(first)
        elif result.ending != "stopped":
            self.progress.shard_ended(len(result.rows), result.forward + result.backward, elsewhere=elsewhere)
        self.shelf[index] = result

    def _collect(self) -> None:
        """Add up the shards in order, with whatever is known of those that were not reached."""
        for index in range(len(self.shards)):
            if index not in self.shelf:
                self._shelve(index, self._stored(index) or ShardResult())
        for index in range(len(self.shards)):
            result = self.shelf[index].without_proofs() if self.shelf.doubts_proofs else self.shelf[index]
            self.run.results.add(result)
            for run in result.runs:
                self.log.add(run)
            if result.ending == "capped":
                self.stopped_by = self.stopped_by or OutOfQueries()

    def _stored(self, index: int, *, earlier: bool = False) -> ShardResult | None:
        contents = self.store and self.store.load(index, earlier=earlier)
        try:
            return ShardResult.unpacked(contents, self.run.judged) if contents else None
        except DAMAGED:
            return None  # so the shard is run again

    def _earlier(self, index: int) -> ShardResult | None:
        early = self.run.before_diagnosis.get(index)
        return self._stored(index, earlier=True) or (early if early is not None and early.rows else None)
