"""What comes before the shards: choose the rows to diagnose the model on, and diagnose it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple, cast

import torch

from unmask.checks.checklist import Checklist
from unmask.core.ledger import Ledger
from unmask.core.log import Log
from unmask.core.results import ShardResult
from unmask.core.shard import Shard
from unmask.core.table_case import TableCase
from unmask.data.npz import Array
from unmask.engine.audit import Audit
from unmask.engine.diagnosing import DIAGNOSED_ROWS, GradientDiagnosis, SuppliedRepairs, with_gradient_diagnosed
from unmask.engine.first_look import early_result
from unmask.engine.fitting import Fitting
from unmask.engine.steps.tables import OtherClasses, check_other_classes
from unmask.errors import OutOfTime
from unmask.gradients.diagnosis import Diagnosis, Unfinished
from unmask.gradients.glance import glance
from unmask.gradients.sound import Sound
from unmask.targets.base import Target
from unmask.targets.state import seed_model
from unmask.threats.searches import ASCENT

DIAGNOSIS_TIME = 0.4  # of what is left of `max_seconds`
# As long as so many forward passes, for a masked model and for one that is random too.
DIAGNOSIS_PASSES, RANDOM_DIAGNOSIS_PASSES = 20_000, 100_000


class Sample(NamedTuple):
    """The rows that the diagnosis is made on. A worker repeats it on them, unless the gradient is `sound`."""

    shard: int  # the first with a row to attack, which also gets the checks
    x: Array
    labels: Array
    for_detector: Array
    sound: Sound | None = None


def check_case(audit: Audit, log: Log, checklist: Checklist) -> None:
    """The checks that belong to no shard."""
    if OtherClasses in audit.plan.stages:
        log.stages.add(OtherClasses.name)
        check_other_classes(cast(TableCase, audit.judged), checklist)


def choose_sample(audit: Audit, log: Log) -> tuple[Sample | None, ShardResult | None]:
    """Returns the sample, or None if no row is right. The result is its shard's, should the diagnosis end the run."""
    case = audit.case
    if GradientDiagnosis not in audit.plan.stages:
        nothing = case.labels[:0]
        return Sample(0, nothing, nothing, nothing), None
    for index, positions in enumerate(case.shards()):
        log.announce("probes")
        seed_model(case.device, case.setup.seed, index)
        with _timing(case.target):
            ledger = Ledger.opened(case, positions)
        if ledger.open.any():
            shard = Shard(ledger, case.target, (index,), audit.effort, log)
            rows = Shard(ledger, case.target, (index,)).sample(ledger.standing(0), DIAGNOSED_ROWS)
            x, labels, for_detector = ledger.x[rows], ledger.labels[rows], ledger.x[:DIAGNOSED_ROWS]
            early = early_result(audit, shard)
            return Sample(index, x.cpu().numpy(), labels.cpu().numpy(), for_detector.cpu().numpy()), early
    return None, None


@contextmanager
def _timing(target: Target) -> Iterator[None]:
    """Learns from these passes whether a full diagnosis can end in its share of `max_seconds`."""
    meter, clock = target.meter, target.meter.clock
    began, before = clock.elapsed, meter.forward
    yield
    if clock.seconds is not None:
        pace = (clock.elapsed - began) / max(1, meter.forward - before)
        passes = RANDOM_DIAGNOSIS_PASSES if target.random else DIAGNOSIS_PASSES
        clock.is_hurried = pace * passes > DIAGNOSIS_TIME * (clock.seconds - clock.elapsed)


def diagnosed(audit: Audit, sample: Sample | None, log: Log) -> tuple[Audit, Sound | None]:
    """The audit with its diagnosis, and that diagnosis in a form that can be stored, if it found nothing to repair."""
    case = audit.case
    if sample is None or ASCENT not in audit.facts.threat.searches:
        return audit.with_diagnosis(Diagnosis(case.target)), None
    if len(sample.x):
        log.announce("gradients")
        log.stages |= {stage.name for stage in (GradientDiagnosis, SuppliedRepairs) if stage in audit.plan.stages}
    seed_model(case.device, case.setup.seed, "diagnosis")
    if audit.fitting is not None:
        return Fitting(audit, log).fitted_audit(), None
    x, labels = torch.as_tensor(sample.x, device=case.device), torch.as_tensor(sample.labels, device=case.device)
    try:
        with case.target.meter.clock.share(DIAGNOSIS_TIME):
            audit, sound = with_gradient_diagnosed(audit, x, labels, sample.sound)
    except OutOfTime as stop:
        so_far = stop if isinstance(stop, Unfinished) else None
        found = glance(audit.in_ordinary_batches, x, labels, repair=audit.options.repair, so_far=so_far)
        return audit.with_diagnosis(found), None
    if audit.deployment is None or audit.diagnosis is None or not audit.has_gradients:
        return audit, sound
    network = getattr(case.target.model, "model", None)  # a chain's
    for_detector = torch.as_tensor(sample.for_detector, device=case.device)
    deployment = audit.deployment.examined(case.target, network, for_detector, audit.effort.draws, audit.options.repair)
    return audit.with_diagnosis(audit.diagnosis, deployment=deployment), sound
