"""One audit's settings, checked and loaded, and the way from them to a report."""

import time
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from unmask.api import assemble, pilots
from unmask.api.evidence import spooled
from unmask.api.opening import Opened, opened
from unmask.api.report import Evidence, Report, claim_folder
from unmask.attacks import Attack
from unmask.data.dataset import Dataset
from unmask.defenses import parts
from unmask.errors import InputError, OutOfQueries
from unmask.ledger.case import Case, Setup
from unmask.schedule.adaptive import Adaptive
from unmask.schedule.effort import Preset
from unmask.schedule.run import Listener, Run
from unmask.targets.base import Target
from unmask.targets.state import borrowed
from unmask.threats import Threat


@dataclass(frozen=True, kw_only=True)
class Job:
    data: Dataset
    data_name: str | None
    model_name: str
    threat: Threat
    setup: Setup
    preset: Preset
    attack: Attack | None
    surrogate: Any
    adaptive: Adaptive
    repair: bool
    binarization: bool
    precision: str
    compile: bool
    progress: Listener | None
    service: Any
    service_name: str
    uploads: bool
    left_out: list[str]
    pilot: pilots.Trial | None

    def run(
        self, model: Any, out: Path | None = None, *, overwrite: bool = False
    ) -> tuple[Report, BaseException | None]:
        """The report, and whatever stopped it early. `out` is only checked, before any search begins."""
        began, was_training = time.perf_counter(), _in_training(model)
        with ExitStack() as stack:
            models = opened(stack, model, self.service, self.data, self.threat, self.setup, uploads=self.uploads)
            if self.attack is not None and (reason := self.attack.obstacle(models.case)):
                raise InputError(reason)
            surrogate = None if self.surrogate is None else _surrogate(models.case, self.surrogate, stack)
            run = Run(
                models.case, self.preset, self.attack, surrogate, self.adaptive, self.repair, self.binarization,
                self.precision, self.compile, self.progress, models.frontage,
            )  # fmt: skip
            identity = assemble.identity(run, models.weights)
            if out is not None:
                claim_folder(out, identity, overwrite=overwrite)
            run.execute()
        if isinstance(run.stopped_by, InputError):
            raise run.stopped_by
        self._describe(run, models)
        report = Report(
            **identity,
            **assemble.outcome(run, was_training, time.perf_counter() - began),
            subject=assemble.subject(run.judged, self.service_name or self.model_name, self.data_name),
            layers=parts.layers(models.model),
            left_out=self.left_out,
            uploads=models.uploads,
            pilot=self.pilot and pilots.priced(self.pilot, run),
        )
        report._evidence = _evidence(run)
        return report, run.stopped_by

    def _describe(self, run: Run, models: Opened) -> None:
        if run.frontage is not None and run.frontage.served is not None:
            run.frontage.served.wrapper = self.model_name
        if absent := [layer.name for layer in parts.layers(models.model) if layer.runs == "training"]:
            run.sheet.report(
                "training-only-stage", f"Absent from this audit, as from the service: {', '.join(absent)}."
            )
        if models.calibrated_on:
            message = (
                f"A detector had no threshold, so it got one from {models.calibrated_on} of the audited clean rows."
            )
            run.sheet.report("threshold-calibrated", message)


def finished(report: Report, stopped_by: BaseException | None) -> Report:
    if stopped_by is not None and not isinstance(stopped_by, OutOfQueries):
        stopped_by.partial_report = report  # type: ignore[attr-defined]
        raise stopped_by
    return report


def _in_training(model: Any) -> bool:
    """Only where the mode makes a difference: a module that was merely never put in eval mode is no news."""
    sensitive = (nn.modules.dropout._DropoutNd, nn.modules.batchnorm._NormBase)
    return isinstance(model, nn.Module) and any(
        part.training and isinstance(part, sensitive) for part in model.modules()
    )


def _surrogate(case: Case, model: Any, stack: ExitStack) -> Target:
    try:
        target = case.connect_other(stack.enter_context(borrowed(model, case.device, keep_mode=False)))
    except InputError as error:
        raise InputError(f"in the surrogate, {error}") from error
    if target.access != "gradients":
        raise InputError("the surrogate gives no gradients: use a torch module")
    return target


def _evidence(run: Run) -> Evidence:
    """Holds on to neither the model nor the data."""
    rows, space = run.results.rows, run.case.space
    examples, curve_examples = spooled(run.results.examples), spooled(run.results.curve_examples)
    lower, upper = (np.asarray(side.cpu().numpy().reshape(space.shape)) for side in (space.lower, space.upper))
    return Evidence(lambda: examples, lambda: curve_examples, lambda: rows, lambda: (lower, upper))
