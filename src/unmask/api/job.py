"""One audit's settings, checked and loaded, and the way from them to a report."""

import time
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from torch import nn

from unmask.api import assemble, pilots
from unmask.api.conduct import Conduct, remarks
from unmask.api.evidence import spooled
from unmask.api.extra_inputs import refuse_needed_inputs, report_unused_inputs
from unmask.api.misreadings import check_accuracy
from unmask.api.opening import Opened, opened
from unmask.api.report import Evidence, Report
from unmask.attacks import Attack
from unmask.data.dataset import Dataset
from unmask.data.stored import Window
from unmask.defenses import parts
from unmask.errors import InputError
from unmask.execution.cluster import Opener
from unmask.ledger.case import Case, Recollection, Setup
from unmask.schedule.adaptive import Adaptive
from unmask.schedule.campaign import Campaign
from unmask.schedule.effort import Preset
from unmask.schedule.run import Run
from unmask.targets.base import Target
from unmask.targets.state import borrowed
from unmask.threats import Threat


@dataclass(frozen=True, kw_only=True)
class Job:
    data: Dataset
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
    service: Any
    service_name: str
    uploads: bool
    left_out: list[str]
    pilot: pilots.Trial | None

    def run(self, model: Any, conduct: Conduct) -> tuple[Report, BaseException | None]:
        """The report, and whatever stopped it early."""
        began, was_training, known = time.perf_counter(), _in_training(model), Recollection()
        for given in (model, self.service):
            refuse_needed_inputs(self.data, given)
        conduct.attach(model if self.service is None else self.service)
        with ExitStack() as stack:
            run, models = replace(self, setup=replace(conduct.here(self.setup), known=known))._open(model, stack)

            def opener(device: str) -> Opener:
                data = replace(self.data, x=Window(self.data.x.shape, self.data.x.dtype))
                there = replace(self, data=data, setup=replace(self.setup, device=device, known=known.replayed()))
                return partial(there._open_there, models.model)

            identity = assemble.identity(run, models.weights)
            extras = {
                "binarization": self.binarization,
                "model": self.service_name or self.model_name,
                "wrapper's name": None if self.service is None else self.model_name,
            }
            execution = conduct.execute(run, identity, extras, opener, self.setup.device)
            check_accuracy(run, execution)
        self._describe(run, models)
        remarks(run.tally.sheet, execution)
        report = Report(
            **identity,
            **assemble.outcome(run, execution, was_training, time.perf_counter() - began),
            subject=assemble.subject(run.judged, self.service_name or self.model_name),
            layers=parts.layers(models.model),
            left_out=self.left_out,
            uploads=models.uploads,
            pilot=self.pilot and pilots.priced(self.pilot, run, execution.total.queries),
        )
        report._evidence = _evidence(run)
        return report, execution.stopped_by

    def _open(self, model: Any, stack: ExitStack) -> tuple[Run, Opened]:
        models = opened(stack, model, self.service, self.data, self.threat, self.setup, uploads=self.uploads)
        if self.attack is not None and (reason := self.attack.obstacle(models.case)):
            raise InputError(reason)
        surrogate = None if self.surrogate is None else _surrogate(models.case, self.surrogate, stack)
        campaign = Campaign(
            models.case, self.preset, self.attack, surrogate, self.adaptive, self.repair, self.binarization,
            self.precision, self.compile,
        )  # fmt: skip
        return Run(campaign, models.frontage), models

    def _open_there(self, model: Any, stack: ExitStack) -> Run:
        return self._open(model, stack)[0]

    def _describe(self, run: Run, models: Opened) -> None:
        if run.frontage is not None and (served := run.frontage.served) is not None:
            counts = {name: count for name, count in run.tally.counts.items() if name in type(served).model_fields}
            run.frontage.served = served.model_copy(update={"wrapper": self.model_name, **counts})
        if absent := [layer.name for layer in parts.layers(models.model) if layer.runs == "training"]:
            message = f"Absent from this audit, as from the service: {', '.join(absent)}."
            run.tally.sheet.report("training-only-stage", message)
        report_unused_inputs(run.tally.sheet, self.data)
        for assumption in self.data.assumptions:
            run.tally.sheet.report("assumption", assumption)
        if layout := self.data.reading.get("layout"):
            message = f"The rows were given to the model in the layout {layout}, with shape {run.case.space.shape}."
            run.tally.sheet.report("assumption", message)
        if self.setup.classes is None and run.case.classes.tolist() == self.data.folders:
            message = "The class folders were taken as the model's classes, in sorted order."
            run.tally.sheet.report("assumption", message)
        if rows := models.calibrated_on:
            message = f"A detector had no threshold, so it got one from {rows} of the audited clean rows."
            run.tally.sheet.report("threshold-calibrated", message)


def _in_training(model: Any) -> bool:
    """Only where the mode makes a difference: a module that was merely never put in eval mode is no news."""
    sensitive = (nn.modules.dropout._DropoutNd, nn.modules.batchnorm._NormBase)
    return isinstance(model, nn.Module) and any(
        isinstance(part, sensitive) and part.training for part in model.modules()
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
