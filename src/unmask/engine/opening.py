"""Decide which model is searched and which one judges, and connect to each."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from unmask.core.case import Case, Prior, input_dtype
from unmask.core.inputs import Inputs, input_space
from unmask.core.judge import SCREEN_DRAWS, answers
from unmask.data.dataset import Dataset
from unmask.defenses import Chain, parts
from unmask.engine.domain import Domain
from unmask.errors import InputError, OutOfQueries, ServiceError, ServiceInterrupted
from unmask.options import Options, Setup
from unmask.record import Served
from unmask.schedule.adversary import Adversary
from unmask.schedule.deployment import Deployment
from unmask.schedule.recipes import recipe_for
from unmask.schedule.run import Run
from unmask.targets.base import Meter
from unmask.targets.state import audit_mode, choose_device, seed_model

CALIBRATION_VALUES = 1 << 25
COMPARED_ROWS = 64
MOST_DISAGREEMENT = 0.1


def open_run(stack: ExitStack, domain: Domain, data: Dataset, options: Options, prior: Prior) -> tuple[Run, Any]:
    """The run, whose models stay open as long as `stack`, and the given model with every threshold set."""
    served, is_chain = options.served is not None, isinstance(options.model, Chain)
    local = replace(options, max_queries=None, access=None, reject_label=None) if served else options
    local = replace(local, gradient=None) if is_chain else local  # the chain has it
    model, meter = _calibrated(options.model, data, local)
    calibrated_on = meter.forward

    def opened(
        role: str, part: Any, setup: Setup, rows: Dataset = data, own: Meter | None = meter, **known: Any
    ) -> Case:
        beside = None if role == "model" else whole
        return stack.enter_context(
            domain.open(part, rows, options.threat, setup, replace(prior, role=role, **known), beside, own)
        )

    # Gradients are asked of a chain's classifier, not of the chain as a whole.
    split = is_chain and local.access in (None, "gradients")
    case = whole = opened("model", model, replace(local, access=None) if split else local)
    detector = deployment = surrogate = None
    setup: Setup
    if (
        split
        and recipe_for(whole.threat).with_gradients
        and (classifier := parts.classifier(whole.target.model)) is not None
    ):
        case = opened("classifier", classifier, replace(local, rejected_clean="error"))
        if parts.detectors(model):
            setup = replace(local, classes=None, target_class=None, reject_label=None, criterion=None)
            detector = opened(
                "detector", parts.Suspicion(whole.target.model), setup, replace(data, y=np.zeros(len(data), np.int64))
            )
        deployment = Deployment(whole, detector, has_own_logic=parts.has_own_rules(model))
    if local.access == "gradients" != case.target.access:
        raise InputError("access is gradients, which the model does not give: leave it out, or ask for less")

    classes = whole.classes.tolist()
    if served:
        if (listed := getattr(options.served, "classes_", None)) is not None and list(listed) != classes:
            raise InputError("the service lists other classes than the wrapper: give both the same, in the same order")
        with _about("the service", options.max_queries):
            setup = replace(options, classes=classes, output=None, output_entry=None, gradient=None)
            service = opened("service", options.served, setup, own=None)
            agreement = prior.once("agreement", lambda: _agreement(whole, service))
        deployment = Deployment(service, detector, _checked(*agreement))
    if options.surrogate is not None:
        with _about("the surrogate", None):
            setup = Setup(classes=classes, criterion=options.criterion, batch_size=case.target.batch_size)
            surrogate = opened(
                "surrogate", options.surrogate, setup, own=None, dtype=input_dtype(options.surrogate, data)
            ).target
        if surrogate.access != "gradients":
            raise InputError("the surrogate gives no gradients: use a torch module")

    run = Run(Adversary(case, options, surrogate), deployment)
    run.total.count("calibrated on", calibrated_on)
    return run, model


@contextmanager
def _about(which: str, cap: int | None) -> Iterator[None]:
    """Say which of several models a refusal is about."""
    try:
        yield
    except ServiceInterrupted:
        raise
    except (InputError, ServiceError) as error:
        raise InputError(f"in {which}, {error}") from None
    except OutOfQueries:
        raise InputError(f"max_queries {cap} does not cover the first probes of {which}") from None


def _calibrated(model: Any, data: Dataset, setup: Setup) -> tuple[Any, Meter]:
    """The model with a threshold for each detector, and a meter that has counted the rows which that took."""
    meter = Meter(setup.max_queries)
    if all(stage.threshold is not None for stage in parts.detectors(model)):
        return model, meter
    device = choose_device(model, setup.device)
    inputs = Inputs(data, *input_space(data, setup.bounds, setup.levels, input_dtype(model, data), device))
    affordable = (setup.max_queries or 10 * len(data)) // 10 or 1
    meter.charge(count := min(len(data), CALIBRATION_VALUES // inputs.space.features, affordable))
    x = inputs[np.linspace(0, len(data) - 1, count).astype(int)].view(count, *inputs.space.shape)
    with audit_mode(model, device, keep_mode=setup.keep_mode) as chain:
        seed_model(device, setup.seed, "calibration")
        return parts.with_thresholds(model, parts.layers(chain.calibrated(x.to(inputs.space.dtype)))), meter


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


def _checked(rows: int, agreeing: int) -> Served:
    if rows - agreeing > math.ceil(MOST_DISAGREEMENT * rows):
        raise InputError(
            f"the wrapper and the service disagree on {rows - agreeing} of {rows} clean rows: check the wrapper's "
            "weights, preprocessing and class order, or audit the service alone with the wrapper as --surrogate"
        )
    return Served(wrapper="", rows_compared=rows, rows_agreeing=agreeing, broken_on_wrapper=0, broken_on_both=0)
