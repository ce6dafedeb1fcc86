"""The entry point."""

import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from unmask.api import assemble
from unmask.api.evidence import spooled
from unmask.api.report import Evidence, Folder, Report, claim_folder
from unmask.api.sources import data_from, model_from
from unmask.attacks import Attack
from unmask.attacks.named import named
from unmask.data.dataset import Rows
from unmask.errors import InputError, OutOfQueries, unknown
from unmask.ledger.case import Case, Setup, open_case
from unmask.schedule.adaptive import Adaptive
from unmask.schedule.effort import PRESETS
from unmask.schedule.run import Run
from unmask.targets.acceleration import PRECISIONS
from unmask.targets.base import Target
from unmask.targets.fingerprint import weights_hash
from unmask.targets.model import GradientFunction
from unmask.targets.outputs import Form
from unmask.targets.state import borrowed
from unmask.threats import Threat


def audit(
    model: Any,
    x: Any,
    y: Any = None,
    *,
    threat: Threat,
    bounds: Any = None,
    levels: int | None = None,
    target_class: Any = None,
    rows: Rows = None,
    effort: str = "standard",
    attack: Attack | str | None = None,
    surrogate: Any = None,
    adaptive: Adaptive | None = None,
    repair: bool = True,
    binarization: bool = False,
    classes: Sequence[Any] | None = None,
    output: Form | None = None,
    output_entry: int | str | None = None,
    gradient: GradientFunction | None = None,
    keep_mode: bool = False,
    seed: int = 0,
    max_queries: int | None = None,
    device: str | torch.device | None = None,
    batch_size: int | None = None,
    precision: str = "auto",
    compile: bool = False,
    out: Folder | None = None,
    overwrite: bool = False,
    progress: Callable[[int, int, str], None] | None = None,
) -> Report:
    """Attack a classifier, check that the attacks worked, and repair its gradient if they did not.

    Args:
        model: a torch module, an estimator, a function from a NumPy batch to scores or labels, or `file.py:factory`.
        x, y: rows and labels, or the path of an `.npz` with both.
        threat: `Linf`, `L2`, `L1` or `L0`, with its budget in the units of the model's input.
        bounds: `(lower, upper)`, as numbers or for each feature. The default is (0, 1), with uint8 scaled to fit.
        levels: keep examples on this many even levels between the bounds, such as 256.
        target_class: also try to reach this class: one, one for each row, `"next"` or `"random"`.
        rows: a slice or list of the rows to audit.
        effort: `"quick"`, `"standard"` or `"thorough"`.
        attack: run this one from `unmask.attacks`, or by its name, in place of the default searches.
        surrogate: a differentiable model to transfer examples from.
        adaptive: your own loss, backward pass, reparameterisation or examples.
        repair: False attacks through the gradient as it is.
        binarization: also check that the attack finds planted examples.
        classes: the label of each output column, where labels are not column numbers.
        output: `"logits"`, `"probabilities"` or `"labels"`, if it should not be guessed.
        output_entry: which entry of a tuple or dict holds the scores.
        gradient: `(x, weights) -> gradient of sum(weights * model(x))` on NumPy arrays, for a function.
        keep_mode: leave modules in the mode that they are in, instead of eval.
        max_queries: a hard cap on the rows sent to the model. A run that meets it is returned as incomplete.
        precision: of gradient searches: `"full"`, `"bfloat16"`, or `"auto"` for a fixed rule. The judge keeps full.
        compile: run searches through `torch.compile`.
        out, overwrite: save to this folder, also when the run stops early.
        progress: called with the rows finished, the rows in all, and the running search.

    Raises:
        InputError: for bad input. If the model raises midway, or on Ctrl-C, that exception is raised with the
            rows finished so far in its `partial_report`.
    """
    began = time.perf_counter()
    if effort not in PRESETS:
        raise unknown("effort", effort, PRESETS)
    if precision not in PRECISIONS:
        raise unknown("precision", precision, PRECISIONS)
    attack = named(attack) if isinstance(attack, str) else attack
    if not isinstance(attack, Attack | None) or not isinstance(adaptive, Adaptive | None):
        raise InputError("attack must be a name or an instance from unmask.attacks, and adaptive an unmask.Adaptive")
    setup = Setup(
        bounds=bounds, levels=levels, target_class=target_class, classes=classes, output=output,
        output_entry=output_entry, gradient=gradient, keep_mode=keep_mode, device=device, batch_size=batch_size,
        max_queries=max_queries, seed=seed,
    )  # fmt: skip
    data, data_name = data_from(x, y, rows)
    with ExitStack() as stack:
        model, model_name = model_from(model)
        weights, was_training = weights_hash(model), _in_training(model)
        case = stack.enter_context(open_case(model, data, threat, setup))
        if attack is not None and (reason := attack.obstacle(case)):
            raise InputError(reason)
        other = None if surrogate is None else _surrogate(case, model_from(surrogate)[0], stack)
        run = Run(
            case,
            PRESETS[effort],
            attack,
            other,
            adaptive or Adaptive(),
            repair,
            binarization,
            progress,
            precision,
            compile,
        )
        identity = assemble.identity(run, weights)
        if out is not None:
            claim_folder(Path(out), identity, overwrite=overwrite)
        run.execute()
    if isinstance(run.stopped_by, InputError):
        raise run.stopped_by

    outcome = assemble.outcome(run, was_training, time.perf_counter() - began)
    report = Report(**identity, **outcome, subject=assemble.subject(case, model_name, data_name))
    report._evidence = _evidence(run)
    if out is not None:
        report.save(out, overwrite=overwrite)
    if run.stopped_by is not None and not isinstance(run.stopped_by, OutOfQueries):
        run.stopped_by.partial_report = report  # type: ignore[attr-defined]
        raise run.stopped_by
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
