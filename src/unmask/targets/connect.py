"""Probe a model with a few rows to learn how it answers. Whatever is wrong here is bad input."""

import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from unmask.data.cells import composed
from unmask.data.dataset import as_array, plain_labels
from unmask.data.npz import Array
from unmask.errors import (
    DataMismatch,
    InputError,
    RequestRefused,
    ServiceError,
    ServiceInterrupted,
    ShapeRefused,
    first_line,
    unknown,
)
from unmask.targets.assumptions import Probes, check_answers, check_calls
from unmask.targets.base import ACCESS_LEVELS, Access, grants, out_of_memory
from unmask.targets.estimators import DecidedScores, finds_outliers
from unmask.targets.model import GradientFunction, ModelTarget
from unmask.targets.outputs import FORMS, Form, Reader, Screened, choose_entry, entry_values, guess_form, unscreened
from unmask.targets.quantised import why_no_gradients
from unmask.targets.traits import traits_of

PROBE_ROWS = 16
LARGER_BATCHES = (2, 4, 8, 16, 32, 64, 128)


@dataclass(frozen=True)
class Hints:
    """What the user says about the model's output, where it cannot be guessed."""

    output: Form | None = None
    entry: int | str | None = None
    classes: Sequence[Any] | None = None
    gradient: GradientFunction | None = None
    access: Access | None = None
    reject_label: Any = None
    folders: Sequence[str] | None = None  # class folders, which name the columns if there are as many


def with_first_rows(target: ModelTarget, rows: int, attempt: Callable[[Array], Array]) -> Array:
    """Run `attempt` on the positions of the first few rows: fewer if memory runs out, more if the model needs more."""
    limit, refusals = target.meter.limit, list[InputError]()
    size = min(PROBE_ROWS, rows, target.batch_size, max(1, limit // 40) if limit else PROBE_ROWS)
    larger = [own for own in sorted({*LARGER_BATCHES, min(target.batch_size, 1024)}) if own > size]
    while True:
        try:
            return attempt(np.arange(size) % rows)
        except InputError as error:
            raised = error.__cause__ is not None and not hasattr(target, "reader")  # by the model, at its first call
            refusals.append(error)
            if not raised:
                raise
            if not larger or target.meter.forward + 8 * larger[0] > (limit or math.inf):
                raise refusals[0] from refusals[0].__cause__
            size = larger.pop(0)
        except Exception as error:
            if refusals:
                raise refusals[0] from refusals[0].__cause__
            if size == 1 or not out_of_memory(error):
                raise
            target.meter.most_rows = size = size // 2


def connect(target: ModelTarget, probes: Probes, y: Array, hints: Hints) -> Array:
    """Set the target up, and return its class list. `y` labels the clean probes, and then all rows."""
    x = probes.x
    if hints.output not in (None, *FORMS):
        raise unknown("output form", hints.output, FORMS)
    listed = hints.classes if hints.classes is not None else getattr(target.model, "classes_", None)
    classes = None if listed is None else plain_labels(np.asarray(listed))
    if classes is not None and len(set(classes.tolist())) < len(classes):
        raise InputError(f"classes {classes.tolist()} repeat a name: list each output column's class once")
    if classes is None and finds_outliers(target.model):
        classes = _outlier_classes(y)
    asked = inspect.unwrap(target.function)
    if hints.output is None and getattr(asked, "__name__", "") == "decision_function":
        hints = replace(hints, output="logits")  # on a few rows its values may look like probabilities or labels
    if isinstance(asked, DecidedScores):
        asked.probabilities = hints.output != "logits"
        asked.spellings += [] if classes is None else [classes.tolist()]
        asked.reject_label = hints.reject_label

    def accuracy(values: Array) -> float:
        flat = values.reshape(len(x), -1)
        column = flat.argmax(1) if flat.shape[1] > 1 else (flat[:, 0] > 0).astype(int)
        predicted = column if classes is None else classes[np.minimum(column, len(classes) - 1)]
        return float(np.mean(predicted == y[: len(x)]))

    def elsewhere() -> Array:
        far = target.batching.sized(probes.far)
        with torch.no_grad():
            return entry_values(unscreened(target.call(target.shaped(far))), entry, len(far))

    output = _first_answer(target, x)
    target.traits = traits_of(target.model)  # a chain has now learnt how to call its model
    if hints.access != "gradients" and (why := why_no_gradients(target.model)):
        most: Access = "labels" if target.traits.access == "labels" else "scores"
        target.traits = replace(target.traits, access=most, no_gradients=why)
    if hints.reject_label is not None and _is_labels(unscreened(output), len(x)):
        target.reject_label = hints.reject_label
        output = target.screened(output)
    elif hints.reject_label is not None and isinstance(output, Screened):
        raise InputError("a class that rejects cannot be combined with a detector: make it a Detector stage too")
    answer, declared = unscreened(output), target.traits.output
    entry = choose_entry(answer, None if declared else hints.entry, len(x), accuracy)
    values = (returned := entry_values(answer, entry, len(x))).copy()  # the next call may overwrite them
    output = Screened(values, as_array(output.rejected, "rejected").copy()) if isinstance(output, Screened) else values
    check_calls(target, x, entry, returned)
    form = declared or hints.output or guess_form(values, elsewhere)
    if classes is None and form != "labels" and hints.folders and len(hints.folders) == max(2, values.shape[1]):
        classes = np.array(hints.folders)
    accepted = ~output.rejected if isinstance(output, Screened) else slice(None)
    classes = _label_classes(values[accepted], y, classes) if form == "labels" else _score_classes(values, classes)
    target.supplied_gradient = hints.gradient
    if hints.gradient is not None and (form == "labels" or entry is not None):
        raise InputError("a gradient function needs a model that returns one array of scores: return only those")
    target.access = _access(target, form, hints, screened=isinstance(output, Screened))
    hidden = target.access == "labels" and form != "labels"
    target.reader = Reader(form, entry, tuple(classes.tolist()), hidden, values.shape[1])

    scores = replace(target.reader, entry=None).scores(output, x)
    target.reject_column = scores.shape[1] - 1 if isinstance(output, Screened) else _reject_class(classes, hints)
    try:
        check_answers(target, probes, scores)
    except ServiceError as error:
        if isinstance(error, RequestRefused) or not target.traits.remote:
            raise
        raise ServiceInterrupted(str(error)) from None
    return classes


def columns(y: Array, classes: Array, what: str = "label") -> Array:
    """The output column of each label."""
    position = {composed(name): column for column, name in enumerate(classes.tolist())}  # "7" is the class 7
    position = {str(int(name)): column for name, column in position.items() if name.isdecimal()} | position  # and "007"
    strangers = [name for name in np.unique(y).tolist() if composed(name) not in position]
    if strangers:
        shown = str(classes.tolist()) if len(classes) <= 10 else f"{classes[0]} to {classes[-1]}"
        raise DataMismatch(
            f"{what} {strangers[0]!r} is not among the model's classes {shown}: "
            "mend it, or list the class of each output column with classes (--classes)"
        )
    return np.array([position[composed(name)] for name in y.tolist()], np.int64)


def _is_labels(output: Any, rows: int) -> bool:
    if isinstance(output, Tensor | np.ndarray):
        return math.prod(output.shape) == rows
    return isinstance(output, list) and all(map(np.isscalar, output))


def _reject_class(classes: Array, hints: Hints) -> int | None:
    if hints.reject_label is None:
        return None
    if len(classes) < 3:
        raise InputError("reject_label leaves fewer than two classes: use a Detector from unmask.defenses")
    return int(columns(np.array([hints.reject_label]), classes, "reject label")[0])


def _access(target: ModelTarget, form: Form, hints: Hints, *, screened: bool) -> Access:
    """What the model gives, or less if that was asked for."""
    differentiable = (target.takes_tensors or hints.gradient is not None) and not screened
    own: Access = "gradients" if differentiable else "labels" if form == "labels" else "scores"
    if not grants(target.traits.access, own):
        own = "labels" if form == "labels" else target.traits.access
    if hints.access is None:
        return own
    if hints.access not in ACCESS_LEVELS:
        raise unknown("access", hints.access, ACCESS_LEVELS)
    if not grants(own, hints.access) or (hints.access == "scores" and form == "labels"):
        raise InputError(f"access is {hints.access}, which the model does not give: leave it out, or ask for less")
    return hints.access


def _first_answer(target: ModelTarget, x: Tensor) -> Any:
    """Call the model in each way that it might expect, the usual one first."""
    is_module = isinstance(target.model, nn.Module)
    ways = [(True, False), (True, True)] if is_module else [(False, False)]
    if not is_module and target.function is target.model:
        ways.append((True, False))
    errors = []
    for target.takes_tensors, target.needs_autograd in ways:
        try:
            with torch.no_grad():
                return target.call(target.shaped(x))
        except (InputError, ServiceError):
            raise
        except Exception as error:
            if out_of_memory(error) and len(x) > 1:
                raise
            errors.append(error)
    raise ShapeRefused(
        f"the model fails on a {str(target.dtype).removeprefix('torch.')} batch of shape {(len(x), *target.shape)} "
        f"({first_line(errors[0])}): check that the data have the shape and axis order that it expects"
    ) from errors[0]


def _score_classes(values: Array, classes: Array | None) -> Array:
    count = max(2, values.shape[1])
    if classes is not None and len(classes) != count:
        raise InputError(f"classes lists {len(classes)} names but the model scores {count}: give one for each column")
    return np.arange(count) if classes is None else classes


def _label_classes(values: Array, y: Array, classes: Array | None) -> Array:
    """`values` are the answers that were not rejected."""
    if values.shape[1] != 1:
        raise InputError(f"the model returns {values.shape[1]} columns, which are not labels: drop the output option")
    if classes is None:
        indices = y.dtype.kind == "i" and 0 <= y.min() <= y.max() < 100_000
        classes = np.arange(max(2, y.max() + 1)) if indices else np.unique(y)
    if values.dtype.kind in "if" and -1 in values and -1 not in classes.tolist() and np.isin(values, (-1, 1)).all():
        raise InputError(
            "the model answers -1 and +1, as a detector of outliers does, but no class is -1: make it answer with the "
            "data's labels, or if -1 is a rejection, say so with reject_label (--reject-label)"
        )
    as_text = values.dtype.kind in "OU" and np.isin(values.astype(str), classes.astype(str)).any()
    if len(values) and not as_text and (values.dtype.kind in "biuf") != (classes.dtype.kind == "i"):
        raise InputError(
            f"the model answers with labels like {values.item(0)!r} but the data have {classes.item(0)!r}: "
            "make the two name classes in the same way"
        )
    return classes


def _outlier_classes(y: Array) -> Array:
    """Labels of 0 and 1 can mean either, and the wrong guess would count every missed outlier as caught."""
    if y.dtype.kind != "i" or not np.isin(y, (-1, 1)).all() or not (y == -1).any():
        raise InputError(
            "the model answers -1 for an outlier and +1 for the rest, which the labels do not: list the outliers' "
            "label and then the other with classes, such as --classes 1,0"
        )
    return np.array([-1, 1])
