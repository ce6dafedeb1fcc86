"""Take an audit through its diagnosis and its shards, here or on a cluster. Whatever stops it, its finds are kept."""

from collections.abc import Callable, Iterator
from contextlib import closing

from unmask.core.log import Log
from unmask.core.results import ShardResult
from unmask.core.totals import Results
from unmask.engine.audit import Audit
from unmask.engine.cluster.workers import Cluster
from unmask.engine.finished import Finished, StillRunning
from unmask.engine.preparation import Sample, check_case, choose_sample, diagnosed
from unmask.engine.progress import Progress, passes_within, usual_passes
from unmask.engine.resume.shelf import Shelf
from unmask.engine.resume.store import Store
from unmask.engine.tasks import ShardTask, run_task
from unmask.errors import OutOfQueries, OutOfTime
from unmask.targets.base import Meter


def attack(audit: Audit, store: Store | None, cluster: Cluster | None, show: Callable[[Finished], None]) -> Finished:
    """`show` is given the result of a first look at a dear model, long before the audit ends."""
    shelf, results = Shelf(audit.judged, store), Results(audit.judged)
    options = audit.options
    progress = Progress(
        options.progress,
        len(audit.case.labels),
        usual_passes(audit.case, audit.effort),
        most_passes=passes_within(options.max_queries, audit),
        most_today=passes_within(options.daily_cap, audit),
    )
    of_surrogate = Meter() if audit.surrogate is None else audit.surrogate.meter
    log, meter, stopped_by = Log(progress.announce), audit.case.target.meter, None
    try:
        with meter.watched(progress.passed), of_surrogate.watched(progress.passed_in_surrogate), meter.clock.share(1):
            check_case(audit, log, results.total.checklist)
            sample, early = choose_sample(audit, log)
            if sample is not None and early is not None:
                shelf.before_diagnosis[sample.shard] = early
                if early.searched:
                    show(_so_far(audit, shelf, log))
            audit, sample = _diagnosed_once(audit, sample, store, log)
            stopped_by = _attack_shards(audit, sample, shelf, cluster, progress)
    except (OutOfQueries, KeyboardInterrupt, Exception) as error:
        stopped_by = error

    if meter.clock.cuts:
        stopped_by = stopped_by or OutOfTime()
    results.total.add(ShardResult(stages=sorted(log.stages), failures=sorted(log.failures)))
    for result in shelf.in_order():
        results.add(result)
        for run in result.runs:
            log.add(run)
        if result.ending == "capped":
            stopped_by = stopped_by or OutOfQueries()
    progress.announce("report")
    return Finished(
        audit, results, list(log.runs.values()), stopped_by, store.state if store and store.resumed else None
    )


def _so_far(audit: Audit, shelf: Shelf, log: Log) -> Finished:
    results, aside = Results(audit.judged), Shelf(audit.judged, shelf.store)
    aside.before_diagnosis = shelf.before_diagnosis
    for result in aside.in_order():
        results.add(result)
    return Finished(audit, results, list(log.runs.values()), StillRunning(), None)


def _diagnosed_once(audit: Audit, sample: Sample | None, store: Store | None, log: Log) -> tuple[Audit, Sample | None]:
    """A gradient that an earlier run has stored as sound is not diagnosed again, and neither is it by a worker."""
    if sample is not None and store is not None:
        sample = sample._replace(sound=store.state.sound)
    audit, sound = diagnosed(audit, sample, log)
    if store is not None and sound is not None:
        store.note(sound=sound)
    return audit, sample and sample._replace(sound=sound)


def _attack_shards(
    audit: Audit, sample: Sample | None, shelf: Shelf, cluster: Cluster | None, progress: Progress
) -> BaseException | None:
    """Returns whatever stopped a shard."""
    meter, checked = audit.judged.target.meter, sample and sample.shard
    carried = shelf.store.state.carried if shelf.store else 0
    queries = None if meter.limit is None else max(0, meter.limit - meter.forward - carried)

    def unfinished() -> Iterator[ShardTask]:
        for index in range(len(shelf.shards)):
            stored = shelf.take_finished(index)
            if stored is None:
                yield shelf.task(index, queries, checks=index == checked)
            else:
                progress.shard_ended(len(stored.rows), stored.forward + stored.backward, elsewhere=False)

    def spared() -> Iterator[ShardTask]:
        for index in range(len(shelf.shards)) if shelf.distrusts_proofs else ():
            if task := shelf.task_for_spared_rows(index, queries, checks=index == checked):
                yield task

    for tasks, is_first_pass in ((unfinished(), True), (spared(), False)):
        here = (run_task(audit, task, progress.announce) for task in tasks)
        with closing(here if cluster is None else cluster.run(audit, sample, tasks, progress.announce)) as ended:
            for done in ended:
                shelf.keep(done)
                if done.stopped_by is not None:
                    return done.stopped_by
                if is_first_pass:
                    passes = done.result.forward + done.result.backward
                    progress.shard_ended(len(done.result.rows), passes, elsewhere=cluster is not None)
    return None
