"""Decide which model is searched and which one judges, and connect to each."""

import math
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from unmask.data.dataset import Dataset
from unmask.data.images import channel_axis
from unmask.defenses import Chain, parts
from unmask.errors import InputError, OutOfQueries, ServiceError, ServiceInterrupted
from unmask.core.case import Case, Setup, input_dtype, open_case
from unmask.core.judge import SCREEN_DRAWS, answers
from unmask.core.inputs import read_inputs
from unmask.models.categories import refuse_codes
from unmask.record import Served
from unmask.schedule.deployment import Deployment
from unmask.targets.base import Meter
from unmask.targets.fingerprint import weights_hash
from unmask.targets.state import audit_mode, choose_device, seed_model
from unmask.targets.traits import traits_of
from unmask.threats import Threat

CALIBRATION_VALUES = 1 << 25
COMPARED_ROWS = 64
MOST_DISAGREEMENT = 0.1


@dataclass(frozen=True)
class Opened:
    model: Any  # as given, with every threshold set
    case: Case
    deployment: Deployment | None
    weights: str | None  # the hash of the judge
    uploads: bool
    calibrated_on: int  # rows


def opened(
    stack: ExitStack, model: Any, service: Any, data: Dataset, threat: Threat, setup: Setup, *, uploads: bool
) -> Opened:
    judge = model if service is None else service
    for given in (model, service):
        refuse_codes(given.model if isinstance(given, Chain) else given)
    if isinstance(model, Chain):
        setup = replace(setup, gradient=None)  # the chain has it
    if uploads := uploads or traits_of(judge).uploads:
        setup = _for_uploads(setup, data)
    split = setup.access in (None, "gradients") or service is not None
    local = setup if service is None else replace(setup, max_queries=None, access=None, reject_label=None)
    model, meter = _calibrated(model, data, local)
    calibrated_on, weights = meter.forward, weights_hash(model if service is None else service)
    # Gradients are asked of a chain's classifier, not of the chain as a whole.
    access = None if split and isinstance(model, Chain) else local.access
    whole = stack.enter_context(open_case(model, data, threat, replace(local, access=access), meter=meter))

    def beside(part: Any, rows: Dataset, **changes: Any) -> Case:
        return stack.enter_context(open_case(part, rows, threat, replace(local, **changes), beside=whole, meter=meter))

    case, detector = whole, None
    if split and (classifier := parts.classifier(whole.target.model)) is not None:
        case = beside(classifier, data, rejected_clean="error")
        if parts.detectors(model):
            accepted = replace(data, y=np.zeros(len(data), np.int64))
            detector = beside(
                parts.Suspicion(whole.target.model), accepted, classes=None, target_class=None, reject_label=None
            )
    if local.access == "gradients" != case.target.access:
        raise InputError("access is gradients, which the model does not give: leave it out, or ask for less")
    deployment = None if case is whole else Deployment(whole, detector, foreign=parts.has_own_rules(model))
    if service is not None:
        deployment = _served(stack, whole, service, setup, detector)
    return Opened(model, case, deployment, weights, uploads, calibrated_on)


def _for_uploads(setup: Setup, data: Dataset) -> Setup:
    channel_axis(data.x.shape[1:])
    if setup.levels not in (None, 256):
        raise InputError(f"levels is {setup.levels}, but an image file has 256: leave it out")
    if setup.bounds is not None and any(np.ptp(side) for side in setup.bounds):
        raise InputError("an image file has one range for every pixel: give two numbers as bounds")
    return replace(setup, levels=256)


def _calibrated(model: Any, data: Dataset, setup: Setup) -> tuple[Any, Meter]:
    meter = Meter(setup.max_queries)
    if all(stage.threshold is not None for stage in parts.detectors(model)):
        return model, meter
    device = choose_device(model, setup.device)
    inputs = read_inputs(data, setup.bounds, setup.levels, input_dtype(model, data), device)
    count = min(
        len(data), CALIBRATION_VALUES // inputs.space.features, (setup.max_queries or 10 * len(data)) // 10 or 1
    )
    meter.charge(count)
    x = inputs[np.linspace(0, len(data) - 1, count).astype(int)].view(count, *inputs.space.shape)
    with audit_mode(model, device, keep_mode=setup.keep_mode) as lent:
        seed_model(device, setup.seed, "calibration")
        return parts.with_thresholds(model, parts.layers(lent.calibrated(x.to(inputs.space.dtype)))), meter


def _served(stack: ExitStack, wrapper: Case, model: Any, setup: Setup, detector: Case | None) -> Deployment:
    own = getattr(model, "classes_", None)
    if own is not None and list(own) != wrapper.classes.tolist():
        raise InputError("the service lists other classes than the wrapper: give both the same, in the same order")
    setup = replace(setup, classes=wrapper.classes.tolist(), output=None, output_entry=None, gradient=None)
    try:
        service = stack.enter_context(open_case(model, wrapper.inputs.data, wrapper.threat, setup, beside=wrapper))
        rows, agreeing = setup.once(lambda: _agreement(wrapper, service))
    except ServiceInterrupted:
        raise
    except (InputError, ServiceError) as error:
        raise InputError(f"in the service, {error}") from None
    except OutOfQueries:
        raise InputError(f"max_queries {setup.max_queries} does not cover the first probes of the service") from None
    if rows - agreeing > math.ceil(MOST_DISAGREEMENT * rows):
        raise InputError(
            f"the wrapper and the service disagree on {rows - agreeing} of {rows} clean rows: check the wrapper's "
            "weights, preprocessing and class order, or audit the service alone with the wrapper as --surrogate"
        )
    served = Served(wrapper="", rows_compared=rows, rows_agreeing=agreeing, broken_on_wrapper=0, broken_on_both=0)
    return Deployment(service, detector, served)


def _agreement(wrapper: Case, service: Case) -> tuple[int, int]:
    """How many rows were compared, and on how many the two give the same answer."""
    total, limit = len(wrapper.labels), service.target.meter.limit
    count = min(total, COMPARED_ROWS, max(2, (limit or 20 * total) // (20 + 180 * service.target.random)))
    x = wrapper.inputs[np.linspace(0, total - 1, count).astype(int)]
    decisions = []
    for target in (wrapper.target, service.target):
        column = answers(target, x, SCREEN_DRAWS if target.random else 1).mode(0).values
        decisions.append([-2 if answer == target.reject_column else answer for answer in column.tolist()])
    return count, sum(ours == theirs for ours, theirs in zip(*decisions, strict=True))
