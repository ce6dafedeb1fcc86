"""The job: one model's audit, from opening it to its report."""

import time
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from torch import nn

from unmask.checks.codes import verdict
from unmask.data.dataset import Dataset
from unmask.defenses import parts
from unmask.engine import assemble, pilots
from unmask.engine.context import RunContext
from unmask.engine.domain import Domain, Finished
from unmask.engine.identity import identity_of, model_settings
from unmask.engine.opening import Opener
from unmask.engine.review import review
from unmask.options import Options
from unmask.record import Cost
from unmask.report.claimant import Claimant
from unmask.report.report import Report
from unmask.targets.settings import steady


class Names(NamedTuple):
    """What the report calls the models."""

    judge: str
    wrapper: str | None  # the model that is searched, if a service judges


@dataclass(frozen=True)
class Job:
    options: Options  # with its models loaded
    domain: Domain
    data: Dataset
    names: Names
    pilot: pilots.Sampled | None

    def run(self, context: RunContext) -> tuple[Report, BaseException | None]:
        """The report, and whatever stopped the audit early."""
        began, options, was_training = time.perf_counter(), self.options, _in_training(self.options.model)
        context.attach(options.model if options.served is None else options.served)
        opener = Opener(self.domain, self.data, context.here(options), context.prior())
        unprobed = model_settings(options)
        with opener.stack:
            run, model, weights = opener.open()
            measured = assemble.measured(run, self.domain, weights)
            identity = identity_of(run, options, self.domain, self.names, steady(unprobed, model_settings(options)))
            context.begin(run, Claimant(measured, identity, self.names.judge, *assemble.built_with(options)))
            execution = context.execute(run, partial(opener.for_worker, model))
            audit = Finished(run, execution, options, was_training)
            findings, checks = review(audit, self.domain, self.data)
        evidence, shown = self.domain.evidence(audit)
        fields = assemble.outcome(audit, self.names.wrapper) | {
            "verdict": verdict(findings),
            "findings": findings,
            "checks": checks,
            "subject": assemble.subject(audit, self.domain, self.names.judge),
            "layers": parts.layers(model),
            "pilot": self.pilot and pilots.priced(self.pilot, run, execution.spent(earlier=False)["queries"]),
            "cost": Cost(**execution.spent(), seconds=round(time.perf_counter() - began, 3)),
        }
        return Report.of(evidence, **measured, identity=identity, **fields, **shown), execution.stopped_by


def _in_training(model: Any) -> bool:
    """Whether the model is in training mode and has a layer to which that makes a difference."""
    sensitive = (nn.modules.dropout._DropoutNd, nn.modules.batchnorm._NormBase)
    return isinstance(model, nn.Module) and any(
        isinstance(part, sensitive) and part.training for part in model.modules()
    )
