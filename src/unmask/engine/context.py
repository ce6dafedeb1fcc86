"""The context of a run: where its shards are executed, and where its progress and its report are kept."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from unmask.core.case import GPU_SHARD_VALUES, SHARD_VALUES, Prior
from unmask.engine.opening import Opener
from unmask.errors import InputError, OutOfQueries
from unmask.execution.cluster import Cluster, connected
from unmask.execution.execution import Execution
from unmask.execution.store import PROGRESS, Store, locked
from unmask.options import Options
from unmask.report.claimant import Claimant
from unmask.report.integrity import checksums
from unmask.report.report import Report, claim_folder
from unmask.schedule.run import Run
from unmask.targets.traits import traits_of


@contextmanager
def run_context(options: Options) -> Iterator["RunContext"]:
    """Lock the output folder and connect to the cluster, if there is either."""
    out, store = None if options.out is None else Path(options.out), None
    with ExitStack() as stack:
        if out is not None:
            stack.enter_context(locked(out))
            store = Store(out.resolve() / PROGRESS, options.max_queries, overwrite=options.overwrite)
            stack.enter_context(store.tidied())
        if options.ray is not None:
            stack.enter_context(connected(options.ray))
        yield RunContext(options, out, store)


@dataclass(frozen=True)
class RunContext:
    options: Options
    out: Path | None
    store: Store | None

    def aside(self, name: str) -> "RunContext":
        """The context of a further audit, whose report is not saved."""
        return replace(self, out=None, store=self.store and self.store.nested(name))

    def here(self, options: Options) -> Options:
        """The options for this process. The workers may have GPUs that this machine lacks."""
        lacking = options.ray is not None and str(options.device).startswith("cuda") and not torch.cuda.is_available()
        return replace(options, device="cpu") if lacking else options

    def prior(self) -> Prior:
        """What is settled before the model is opened: the shards of an unfinished audit, or those for workers' GPUs."""
        if self.store is not None and self.store.resumed:
            return Prior(shard_values=self.store.state.shard_values or SHARD_VALUES)
        return Prior(shard_values=GPU_SHARD_VALUES if str(self.options.device).startswith("cuda") else None)

    def attach(self, judge: Any) -> None:
        """Give an endpoint its daily cap and its saved answers, before the first query."""
        remote, cap = traits_of(judge).remote, self.options.daily_cap if self.options.pilot is None else None
        if cap is not None and (not remote or self.store is None or self.options.ray is not None):
            raise InputError("daily_cap is for --pilot, or for an endpoint with --out and no --ray: use --max-queries")
        if remote:
            judge.begin(cap, self.store and self.store.opening_answers(judge.digest))

    def begin(self, run: Run, claimant: Claimant) -> None:
        """Claim the folder for this audit, or go on with the progress that it has there."""
        if self.store is None or claimant.identity is None:
            return
        if self.out is not None and not self.store.resumed:
            claim_folder(self.out, claimant, overwrite=self.options.overwrite)
        self.store.begin(dict(claimant.measured), claimant.identity, run.case.shard_values)

    def execute(self, run: Run, opener: Callable[[str], Opener]) -> Execution:
        """Run the shards. `opener` is given a device, and returns what opens the same audit on a worker."""
        options, store, cluster = self.options, self.store, None
        if options.ray is not None:
            on_gpus = run.case.device.type == "cuda" or str(options.device).startswith("cuda")
            cluster = Cluster(
                opener("cuda" if on_gpus else "cpu"), on_gpus, options.workers, store.state.token if store else None
            )
        (execution := Execution(run, store, options.progress, cluster)).execute()
        if isinstance(execution.stopped_by, InputError):
            raise execution.stopped_by
        return execution

    def finish(self, report: Report, stopped_by: BaseException | None) -> Report:
        """Save the report, and raise whatever stopped the audit. Progress stays if a later run could add to it."""
        report = report.model_copy(update={"checksums": checksums(report, report.rows)})
        if self.out is not None and self.store is not None:
            starved = report.setting != "lab" and any(found.code == "low-effort" for found in report.findings)
            capped = isinstance(stopped_by, OutOfQueries) or (
                stopped_by is None and starved and bool(self.store.state.cap)
            )
            try:
                further = bool(self.store.state.earlier)  # an earlier round saved its report, so that is the one here
                report._save(self.out, overwrite=self.options.overwrite, own=self.store.resumed, further=further)
                if stopped_by is None and not capped:
                    self.store.clear()
                else:
                    self.store.note(capped=capped, spent=report.cost.model_dump(exclude={"seconds"}))
            except OSError as error:
                error.unsaved_report = report  # type: ignore[attr-defined]
                raise
        if stopped_by is not None and not isinstance(stopped_by, OutOfQueries):
            stopped_by.partial_report = report  # type: ignore[attr-defined]
            raise stopped_by
        return report
