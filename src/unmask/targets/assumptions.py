"""What an audit assumes of a model, and the test of each assumption on a few rows before any figure is made.

| The model...                            | If it does not                                                        |
|-----------------------------------------|-----------------------------------------------------------------------|
| takes a batch of any size               | small batches are filled up, and large ones are split                 |
| leaves its input and past answers alone | nothing changes, since both are always copied                         |
| answers a batch the same way each time  | it is random, and the judge goes by the majority of many draws        |
| has scores that follow small changes    | rows whose scores stay put are searched by their labels               |
| answers a row alike in any batch        | each row is sent alone or with fixed rows (its company), as in verify |
| predicts the class with the top score   | its `predict` decides, and its scores only guide                      |

Under a cap on queries the tests share a small part of it. Whatever is adapted becomes a remark for the report.
"""

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from unmask.criteria.base import unusable
from unmask.data.npz import Array
from unmask.errors import InputError, RequestRefused, ServiceError
from unmask.record import Batches
from unmask.targets import dependence
from unmask.targets.base import out_of_memory
from unmask.targets.batching import Batching
from unmask.targets.estimators import DecidedScores
from unmask.targets.model import ModelTarget
from unmask.targets.outputs import OneAnswer, entry_values, unscreened
from unmask.targets.state import random_state

RANDOMNESS_PROBES = 256  # answers compared; an error on 5% of calls escapes twice in a million audits
MOST_COMPARED = 1 << 25  # scores, which only maps come near
UNUSUAL_POINTS = 128
PRESUMED_NOISE = 0.1  # of labels that come with draws, where it would take too long to see them differ
BISECTIONS = 10
NUDGE = 2e-3  # of the way across the bounds
COMPANY = 32  # rows in a batch, unless the user gives a batch size


@dataclass(frozen=True)
class Probes:
    """The rows on which the assumptions are tested."""

    x: Tensor  # the first clean rows
    far: Tensor  # rows that are unlike those
    numbers: Array  # the numbers in the data of the rows that a company can be drawn from
    fetch: Callable[[Array], Tensor]  # gives those rows by number
    legal: Callable[[Tensor], Tensor] | None = None  # the nearest input; None where a point between rows is no row
    level: float = 0.0  # the step of a grid, as a share of the bounds
    batch_size: int | None = None  # if the user gave one
    recorded: Batches | None = None  # the batching of the audit that is being replayed
    in_batches: bool = False  # send ordinary batches, even if that changes the answers


class Boundary(NamedTuple):
    """Pairs of points that lie just on either side of a decision boundary."""

    points: Tensor
    scores: Tensor


def check_calls(target: ModelTarget, x: Tensor, entry: int | str | None, first: Array) -> ModelTarget:
    """Find the batch sizes that the model takes. `first` is its answer to `x`, in whatever memory it returned."""
    kept, touched = first.copy(), False

    def takes(size: int) -> bool:
        nonlocal touched
        rows = x[-1 - torch.arange(size) % len(x)]
        given = (inputs := target.shaped(rows)).clone()
        try:
            with torch.no_grad():
                width = entry_values(unscreened(target.call(inputs)), entry, size, any_axes=True).shape[1]
        except Exception as error:
            no_refusal = isinstance(error, ServiceError) and not isinstance(error, RequestRefused)
            if no_refusal or (out_of_memory(error) and size <= len(x)):
                raise
            return out_of_memory(error)  # a batch that is too large for the memory is halved later
        touched |= not torch.equal(inputs.nan_to_num(0), given.nan_to_num(0))
        if size == first.shape[1] == 1 and width == len(x) > 1:  # its classes happen to be as many as the rows were
            raise OneAnswer(f"the model returned {width} numbers for one row and for {width}: return a row for each")
        return bool(width == first.shape[1])

    if target.traits.batch == 1:
        return target
    least = next((size for size in (2**power for power in range(math.ceil(math.log2(len(x))))) if takes(size)), len(x))
    may_limit = not (target.is_spared or target.is_large_stock)  # those would be halved once they failed
    if least > 1:
        exact = not takes(least + 1)
        target = replace(target, batching=Batching(least, least if exact else target.traits.batch))
        sizes = f"exactly {least}" if exact else f"at least {least}"
        message = f"The model fails on some batch sizes, so batches were filled to {sizes} rows."
        target = target.with_remark("model-adapted", message)
    elif may_limit and (large := dependence.large_batch(target, x)) > len(x) and not takes(large):
        message = f"The model fails on {large} rows at once, so it was given at most {len(x)}."
        target = replace(target, batching=Batching(most=len(x))).with_remark("model-adapted", message)
    if touched:
        target = target.with_remark("model-adapted", "The model writes into its input, so it was given copies.")
    if first.dtype.kind != "O" and not np.array_equal(first, kept, equal_nan=first.dtype.kind == "f"):
        message = "The model writes each answer over the last one, so its answers were copied."
        target = target.with_remark("model-adapted", message)
    return target


def check_answers(target: ModelTarget, probes: Probes, scores: Tensor) -> ModelTarget:
    """Test the assumptions about the model's answers, and adapt the target. `scores` are those of the clean rows."""
    if probes.recorded is not None and probes.recorded.company is not None:
        target = _with_company(target, probes, np.array(probes.recorded.company, np.int64))
        return _measured(target, probes, target.scores(probes.x))[0]
    target, boundary = _measured(target, probes, scores)
    if (target := _check_batches(target, probes, boundary)).batching.company is not None:
        if target.meter.limit is not None:  # each probe now costs its company too
            probes = replace(probes, x=probes.x[: max(1, target.meter.limit // (40 * target.query_cost))])
        target, boundary = _measured(target, probes, target.scores(probes.x))
    if target.coarse:
        target = target.with_remark(
            "coarse-scores",
            "The scores often ignore a small change, as rounded scores and those of trees do. Rows on which they give "
            "no guidance were searched by their labels.",
        )
    return _check_predict(target, probes, boundary)


def _measured(target: ModelTarget, probes: Probes, scores: Tensor) -> tuple[ModelTarget, Boundary | None]:
    """Measure the scale, noise and resolution of the scores. For labels or coarse scores, also find a boundary."""
    if target.traits.remote and target.affords(6 * len(scores)):  # so that one bad reply sets no scale
        scores = torch.stack([scores, target.scores(probes.x), target.scores(probes.x)]).median(0).values
    columns = len(target.reader.classes) + (target.reader.top_k > 0)  # and any other class
    class_scores = scores[:, :columns] if target.decoder is None else scores
    target = replace(
        target,
        first_scores=tuple(scores.nan_to_num(0, 0, 0)[:8, :16].flatten().tolist()),
        typical_gap=1.0 if target.reader.labels_only else target.criterion.typical_gap(class_scores),
        precision=max(target.precision, torch.finfo(scores.dtype).eps),
        noise=0.0,
    )
    drawn = random_state(probes.x.device)
    is_known = target.briefly_probed and target.is_large_stock
    if not (is_known and _repeats_exactly(target, probes.x, scores)):
        target = replace(target, noise=_noise(target, probes.x, scores))
    if not target.random and not target.traits.remote and drawn != random_state(probes.x.device):
        target = replace(target, noise=_rare_noise(target, probes))
    if target.random or probes.legal is None:
        return target, None
    labels_only = target.reader.labels_only or len(scores.unique()) <= 2
    if target.access == "scores" and not target.reader.labels_only and target.affords(len(probes.x) - 1):
        nudged = probes.legal(probes.x + max(NUDGE, probes.level) * (probes.far[-1] - probes.far[-2]))
        target = replace(target, coarse=bool((target.scores(nudged) == scores).all(1).float().mean() >= 0.25))
    if not (labels_only or target.coarse) or (boundary := _boundary(target, probes)) is None:
        return target, None
    if labels_only and target.affords(RANDOMNESS_PROBES):  # noise can leave every clean label alone
        outside = boundary.points[len(boundary.points) // 2 :]
        target = replace(target, noise=_noise(target, outside, target.scores(outside)))
    return target, boundary


def _repeats_exactly(target: ModelTarget, x: Tensor, scores: Tensor) -> bool:
    """Whether the model gives the same bits again, without drawing from a global generator."""
    drawn = random_state(x.device)
    return torch.equal(target.scores(x), scores) and drawn == random_state(x.device)


def _noise(target: ModelTarget, x: Tensor, scores: Tensor, *, again: bool = False) -> float:
    """How much the scores move between calls on the same batch, or 0 if that is within rounding."""
    repeats = min(max(2, RANDOMNESS_PROBES // len(x)), RANDOMNESS_PROBES // 2)
    repeats = min(repeats, max(2, MOST_COMPARED // scores.numel()))
    repeats = int(max(1, min(repeats, target.probes_left / 3 / target.rows_sent(len(x)))))
    answers = torch.stack([scores, *(target.scores(x) for _ in range(repeats))])
    answers = answers[:, ~unusable(answers.flatten(0, 1)).view(len(answers), -1).any(0)].nan_to_num(neginf=0)
    margins, sizes = target.criterion.deciding(answers, answers.mean(0))
    moved = (margins - margins.median(0).values).abs() > 4 * target.tolerance(sizes[0])
    odd = int(moved.flatten(1).any(1).sum())
    if not odd:
        return 0.0
    if odd == 1 and repeats > 1 and target.traits.remote and not again:  # it may have been one bad reply
        return _noise(target, x, target.scores(x), again=True)
    return float(margins.var(0).mean(0).max().sqrt())


def _rare_noise(target: ModelTarget, probes: Probes) -> float:
    """The noise away from the clean rows, where a detector that draws at random may be less sure than on them."""
    if not target.affords(4 * UNUSUAL_POINTS) and target.is_spared and target.reader.labels_only:
        return PRESUMED_NOISE
    if probes.legal is None or not target.affords(4 * UNUSUAL_POINTS):
        return 0.0
    at = torch.arange(UNUSUAL_POINTS, device=probes.x.device)
    first, second = (probes.x[index % len(probes.x)] for index in (at, at + 1 + at // len(probes.x)))
    share = torch.linspace(0, 0.5, UNUSUAL_POINTS).to(first)[:, None]
    points = probes.legal(first.lerp(second, share) + 0.1 * share * (probes.far[-1] - probes.far[-2]))
    return _noise(target, points, target.scores(points))


def _boundary(target: ModelTarget, probes: Probes) -> Boundary | None:
    x = torch.cat([probes.x, probes.far])
    if probes.legal is None or not target.affords(len(x) + BISECTIONS * min(4, len(probes.x))):
        return None
    labels = target.criterion.answer(scores := target.scores(x))
    if not len(others := (labels != labels[0]).nonzero()[: min(4, len(probes.x)), 0]):
        return None
    ends = torch.cat([0 * others, others])
    points, answers, pairs = x[ends], scores[ends], torch.arange(len(others), device=x.device)
    for _ in range(BISECTIONS):
        middle = probes.legal((points[pairs] + points[pairs + len(pairs)]) / 2)
        moved = pairs + len(pairs) * (target.criterion.answer(answered := target.scores(middle)) != labels[0])
        points[moved], answers[moved] = middle, answered
    return Boundary(points, answers)


def _check_batches(target: ModelTarget, probes: Probes, boundary: Boundary | None) -> ModelTarget:
    """Test whether a row's answer depends on its batch. If it does, the target sends each row with a fixed company."""
    if probes.in_batches or (target.batching.least == 1 and 1 in (target.batch_size, target.traits.batch)):
        return target
    outcome = dependence.depends_on_batch(target, probes.x, probes.far, probes.legal, boundary)
    if outcome == "yes" and target.traits.remote:  # it may have been one bad reply
        near = None if boundary is None else (boundary.points, target.scores(boundary.points))
        if dependence.depends_on_batch(target, probes.x, probes.far, probes.legal, near) == "no":
            outcome = "no"
    if outcome == "untested":
        message = "The cap on queries is too low to test whether a row's answer depends on its batch."
        target = target.with_remark("assumption", message)
    elif outcome == "within noise":
        message = "A row's answer depends on the rest of its batch, but by much less than it varies at random."
        target = target.with_remark("batch-dependent", f"{message} So rows were sent in ordinary batches.")
    depends = outcome == "yes"
    if not depends and not (target.random and target.affords(2 * len(probes.x) + 8)):
        return target
    # Rows from all over the data, since the first ones may well be of one class.
    rows = probes.fetch(_spread(probes.numbers, min(len(probes.x), len(probes.numbers))))
    shared, least = target.batching, target.batching.least
    together = dependence.mean_scores(target, rows) if depends else None
    varied = torch.cat([rows, probes.far[:4]])
    if least == 1 and dependence.reorders(target, varied):
        message = "The answers to a batch come back in another order than its rows, so each row was sent alone."
        return _with_company(target, probes, probes.numbers[:0]).with_remark("batch-dependent", message)
    if together is None:
        return target

    target = _with_company(target, probes, _spread(probes.numbers, least - 1))
    if not dependence.nearly_equal(target, together, dependence.mean_scores(target, rows)):
        size = min(probes.batch_size or min(COMPANY, len(probes.numbers) + 1), target.batch_size)
        affordable = (target.meter.limit or 20 * size) // 20
        size = max(least, min(size, affordable, shared.most or size, target.traits.batch or size))
        target = _with_company(target, probes, _spread(probes.numbers, size - 1))
    testable = not target.random and not _all_alike(together) and target.affords(len(varied) // 4)
    if testable and _all_alike(target.scores(varied)):
        raise InputError(
            "the last answer to a batch does not depend on its last row, so the answers come back in another order "
            "than the rows: return them in the rows' order, or set batch_size (--batch-size) to 1"
        )
    others = len(target.batching.company_rows)
    company = f"last in a batch with the same {others} clean rows" if others else "alone"
    return target.with_remark(
        "batch-dependent",
        f"A row's answer depends on the rest of its batch. So each row was sent {company}, as verify does too. The "
        "figures hold for that batch, and may differ in others.",
    )


def _all_alike(scores: Tensor) -> bool:
    return bool((scores == scores[0]).all())


def _spread(numbers: Array, count: int) -> Array:
    return np.asarray(numbers[np.linspace(0, len(numbers) - 1, count).round().astype(int)])


def _with_company(target: ModelTarget, probes: Probes, numbers: Array) -> ModelTarget:
    if not np.isin(numbers, probes.numbers).all():
        raise InputError("batches.company in report.json names rows that the data lack: restore the file")
    company = probes.fetch(numbers) if len(numbers) else probes.x[:0]
    return replace(target, batching=replace(target.batching, company=company.cpu(), company_rows=(*numbers.tolist(),)))


def _check_predict(target: ModelTarget, probes: Probes, boundary: Boundary | None) -> ModelTarget:
    """Note whether `predict` overrules the scores. Every call asks it too, so this only decides what is reported."""
    if not isinstance(asked := inspect.unwrap(target.function), DecidedScores):
        return target
    if not asked.overruled and boundary is None:
        _boundary(target, probes)  # another threshold shows there first
    message = (
        f"The model's predict does not always give the answer of its {asked.__name__}. Every row and "
        "example was judged by predict."
    )
    return target.with_remark("predict-differs", message) if asked.overruled else target
