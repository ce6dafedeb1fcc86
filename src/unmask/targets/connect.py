"""Probe a model with a few rows to learn how it answers. Whatever is wrong here is bad input."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from unmask.data.cells import composed
from unmask.data.dataset import as_array, plain_labels
from unmask.data.npz import Array
from unmask.errors import DataMismatch, InputError, ServiceError, ShapeRefused, first_line, unknown
from unmask.targets.base import ACCESS_LEVELS, Access, grants, out_of_memory, typical_gap, unusable
from unmask.targets.model import GradientFunction, ModelTarget
from unmask.targets.outputs import FORMS, Form, Reader, Screened, choose_entry, entry_values, guess_form, unscreened
from unmask.targets.traits import traits_of

RANDOMNESS_PROBES = 256  # answers compared; an error on 5% of calls escapes twice in a million audits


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
    discrete: bool = False  # a point between two rows is no row


def connect(target: ModelTarget, x: Tensor, y: Array, far: Tensor, hints: Hints) -> Array:
    """Set the target up from the clean rows `x`, and return its class list. `y` labels all rows, `x` first."""
    if hints.output not in (None, *FORMS):
        raise unknown("output form", hints.output, FORMS)
    listed = hints.classes if hints.classes is not None else getattr(target.model, "classes_", None)
    classes = None if listed is None else plain_labels(np.asarray(listed))
    if classes is not None and len(set(classes.tolist())) < len(classes):
        raise InputError(f"classes {classes.tolist()} repeat a name: list each output column's class once")

    def accuracy(values: Array) -> float:
        flat = values.reshape(len(x), -1)
        column = flat.argmax(1) if flat.shape[1] > 1 else (flat[:, 0] > 0).astype(int)
        predicted = column if classes is None else classes[np.minimum(column, len(classes) - 1)]
        return float(np.mean(predicted == y[: len(x)]))

    def elsewhere() -> Array:
        with torch.no_grad():
            return entry_values(unscreened(target.call(target.shaped(far))), entry, len(far))

    output = _first_answer(target, x)
    target.traits = traits_of(target.model)  # a chain has now learnt how to call its model
    if hints.reject_label is not None and _is_labels(unscreened(output), len(x)):
        target.reject_label = hints.reject_label
        output = target.screened(output)
    elif hints.reject_label is not None and isinstance(output, Screened):
        raise InputError("a class that rejects cannot be combined with a detector: make it a Detector stage too")
    answer, declared = unscreened(output), target.traits.output
    entry = choose_entry(answer, None if declared else hints.entry, len(x), accuracy)
    values = entry_values(answer, entry, len(x))
    form = declared or hints.output or guess_form(values, elsewhere)
    if classes is None and form != "labels" and hints.folders and len(hints.folders) == max(2, values.shape[1]):
        classes = np.array(hints.folders)
    accepted = ~as_array(output.rejected, "rejected") if isinstance(output, Screened) else slice(None)
    classes = _label_classes(values[accepted], y, classes) if form == "labels" else _score_classes(values, classes)
    target.supplied_gradient = hints.gradient
    if hints.gradient is not None and (form == "labels" or entry is not None):
        raise InputError("a gradient function needs a model that returns one array of scores: return only those")
    target.access = _access(target, form, hints, screened=isinstance(output, Screened))
    target.reader = Reader(form, entry, tuple(classes.tolist()), target.access == "labels" and form != "labels")

    scores = target.reader.scores(output, x).detach()
    target.first_scores = scores.nan_to_num(0, 0, 0)[:8, :16].flatten().tolist()
    target.reject_column = scores.shape[1] - 1 if isinstance(output, Screened) else _reject_class(classes, hints)
    target.typical_gap = typical_gap(scores[:, :-1] if isinstance(output, Screened) else scores)
    target.typical_gap = 1.0 if target.reader.labels_only else target.typical_gap
    target.precision = max(target.precision, torch.finfo(scores.dtype).eps)
    target.noise = _noise(target, x, scores)
    affordable = target.meter.limit is None or target.meter.limit >= 20 * RANDOMNESS_PROBES
    if not target.random and affordable and not hints.discrete and len(scores.unique()) <= 2:
        target.noise = _noise_at_boundary(target, torch.cat([x, far]))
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
    as_text = values.dtype.kind in "OU" and np.isin(values.astype(str), classes.astype(str)).any()
    if len(values) and not as_text and (values.dtype.kind in "biuf") != (classes.dtype.kind == "i"):
        raise InputError(
            f"the model answers with labels like {values.item(0)!r} but the data have {classes.item(0)!r}: "
            "make the two name classes in the same way"
        )
    return classes


def _noise(target: ModelTarget, x: Tensor, scores: Tensor) -> float:
    """How much the scores move between calls on the same batch, or 0 if that is within rounding."""
    repeats = min(max(2, RANDOMNESS_PROBES // len(x)), RANDOMNESS_PROBES // 2)
    if target.meter.limit is not None:
        repeats = max(1, min(repeats, target.meter.limit // (20 * len(x))))
    answers = torch.stack([scores, *(target.scores(x) for _ in range(repeats))])
    answers = answers[:, ~unusable(answers.flatten(0, 1)).view(len(answers), -1).any(0)].nan_to_num(neginf=0)
    best = answers.mean(0).topk(2, dim=1).indices.expand(len(answers), -1, -1)
    pair = answers.gather(2, best)
    margins = pair[..., 0] - pair[..., 1]
    if not ((margins - margins[0]).abs() > 4 * target.tolerance(pair[0, :, 0])).any():
        return 0.0
    return float(margins.var(0).mean().sqrt())


def _noise_at_boundary(target: ModelTarget, x: Tensor) -> float:
    """Noise can leave every clean label alone, yet decide the labels where attacks look."""
    labels = target.scores(x).argmax(1)
    differs = labels != labels[0]
    if not differs.any():
        return 0.0
    outside = x[differs][:4]
    inside = x[:1].expand_as(outside)
    for _ in range(10):
        middle = (inside + outside) / 2
        same = (target.scores(middle).argmax(1) == labels[0])[:, None]
        inside, outside = torch.where(same, middle, inside), torch.where(same, outside, middle)
    return _noise(target, outside, target.scores(outside))
