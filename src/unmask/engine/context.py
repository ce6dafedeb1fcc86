"""Where an audit runs and where it is kept: what arrays and tables have in common."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from unmask.report.integrity import checksums
from unmask.report.report import Report, claim_folder
from unmask.checks.checklist import Checklist
from unmask.errors import InputError, OutOfQueries, whole_number
from unmask.execution.cluster import Cluster, Opener, connected
from unmask.execution.execution import Execution, Listener
from unmask.execution.store import PROGRESS, Store, locked
from unmask.execution.tasks import Work
from unmask.core.case import Setup
from unmask.targets.fingerprint import parameters_of
from unmask.targets.traits import traits_of

_READING = ("output", "output_entry", "reject_label", "keep_mode")


@dataclass(frozen=True, kw_only=True)
class RunContext:
    out: Path | None = None
    overwrite: bool = False
    progress: Listener | None = None
    ray: str | None = None
    workers: int | None = None
    daily_cap: int | None = None
    store: Store | None = None

    @contextmanager
    def begun(self, cap: int | None) -> Iterator["Conduct"]:
        if self.workers is not None and (whole_number("workers", self.workers, 1) and self.ray is None):
            raise InputError("workers is for a Ray cluster: add --ray local, or its address")
        with ExitStack() as stack:
            store = None
            if self.out is not None:
                stack.enter_context(locked(self.out))
                store = Store(self.out.resolve() / PROGRESS, cap, overwrite=self.overwrite)
                stack.enter_context(store.tidied())
            if self.ray is not None:
                stack.enter_context(connected(self.ray))
            yield replace(self, store=store)

    def aside(self, name: str) -> "Conduct":
        """For a further audit whose report is not saved."""
        return replace(self, out=None, store=self.store and self.store.nested(name))

    def here(self, setup: Setup) -> Setup:
        """The workers may have GPUs that this machine lacks."""
        lacking = self.ray is not None and str(setup.device).startswith("cuda") and not torch.cuda.is_available()
        return replace(setup, device="cpu") if lacking else setup

    def attach(self, judge: Any) -> None:
        """Before the first query."""
        if self.daily_cap is not None:
            if not traits_of(judge).remote or self.store is None or self.ray is not None:
                raise InputError(
                    "daily_cap is for --pilot, or for an endpoint with --out and no --ray: use --max-queries"
                )
            judge.allowance = whole_number("daily_cap", self.daily_cap, 1)
        if traits_of(judge).remote:
            judge.book = self.store and self.store.opening_answers(judge.digest)

    def execute(
        self, work: Work, identity: dict[str, Any], extras: dict[str, Any], opener: Callable[[str], Opener], device: Any
    ) -> Execution:
        """`opener` is given a device, and returns what opens the same audit on a worker."""
        (_, judge), store, elsewhere = work.targets, self.store, None
        if store is not None:
            if self.out is not None and not store.resumed:
                claim_folder(self.out, identity, extras["model"], overwrite=self.overwrite)
            service = judge.model.digest if judge.traits.remote else None
            reading = {name: str(getattr(work.case.setup, name)) for name in _READING}
            extras = extras | reading | work.options() | {"endpoint": service, "classes": work.case.classes.tolist()}
            extras["company"] = None if judge.batching.company is None else judge.batching.company_rows
            store.begin(identity | extras | {"parameters": parameters_of(judge.model)}, judge.repeatable_scores)
        if self.ray is not None:
            on_gpus = work.case.device.type == "cuda" or str(device).startswith("cuda")
            elsewhere = Cluster(
                opener("cuda" if on_gpus else "cpu"), on_gpus, self.workers, store.state.token if store else None
            )
        (execution := Execution(work, store, self.progress, elsewhere)).run()
        if isinstance(execution.stopped_by, InputError):
            raise execution.stopped_by
        return execution

    def finish(self, report: Report, stopped_by: BaseException | None) -> Report:
        """Save the report. The progress stays if the same command could add to it."""
        report.checksums = checksums(report, report.rows)
        if self.out is not None and self.store is not None:
            starved = report.setting != "lab" and any(found.code == "low-effort" for found in report.findings)
            capped = isinstance(stopped_by, OutOfQueries) or (
                stopped_by is None and starved and bool(self.store.state.cap)
            )
            try:
                further = bool(self.store.state.earlier)  # an earlier round saved its report, so that is the one here
                report._save(self.out, overwrite=self.overwrite, own=self.store.resumed, further=further)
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


def remarks(sheet: Checklist, execution: Execution) -> None:
    """How the run itself went."""
    if (store := execution.store) is not None and store.resumed:
        further = f", in round {store.state.round + 1} of its cap" * bool(store.state.round)
        sheet.report(
            "resumed", f"This run went on from an earlier one{further}, and trusts that the model is the same."
        )
    if (rows := execution.total.most_rows) is not None:
        sheet.report("batch-halved", f"Memory ran out, so the model was called with at most {rows} rows at a time.")
