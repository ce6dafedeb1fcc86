"""Experiments that show whether a row's answer depends on the rest of its batch."""

from collections.abc import Callable
from dataclasses import replace
from typing import Literal

import torch
from torch import Tensor

from unmask.criteria.base import unusable
from unmask.errors import InputError, RequestRefused, ServiceError
from unmask.targets.base import out_of_memory
from unmask.targets.model import ModelTarget
from unmask.targets.state import seed_model

DRAWS, FEW_DRAWS = 24, 8
SIGNIFICANT = 5  # standard errors
NEGLIGIBLE = 0.25  # a share of a random model's noise
ROUNDING = 256  # times the precision and the largest score: kernels sum in another order for another batch size
LEAST_PROBABILITY = 2e-4  # the logarithm of a small probability magnifies its last digit
LARGE_BATCH = 64
CLOSE = 0.1  # a share of the typical gap between the two best scores


def large_batch(target: ModelTarget, x: Tensor) -> int:
    """The size of the largest batch that is worth a test, since some models split or refuse such batches."""
    size = min(LARGE_BATCH, 4 * len(x), target.batch_size, target.traits.batch or LARGE_BATCH)
    return size if target.affords(size) else 0


def depends_on_batch(
    target: ModelTarget,
    x: Tensor,
    far: Tensor,
    legal: Callable[[Tensor], Tensor] | None,
    boundary: tuple[Tensor, Tensor] | None,
) -> Literal["no", "yes", "within noise", "untested"]:
    """Ask about the same points beside other rows, reversed, alone and in a large batch, if the cap allows that."""
    queries_a_row = target.rows_sent(1) * (5 * DRAWS if target.random else 10)
    x = x[: int(max(1, min(len(x), target.probes_left / queries_a_row)))]
    if boundary is not None and not target.affords(4 * (2 * len(x) + len(boundary[0])) + 4):
        boundary = None
    fills_batch = target.briefly_probed and target.batch_size <= 8  # a large batch would hardly be larger
    every, x = x, x[:2] if target.briefly_probed else x
    count = min(4, len(x), len(far))
    # Clean images all span the bounds, which hides scaling by the batch's range. Blends have less contrast.
    front = far[-count:] if legal is None else legal(0.6 * x[:count] + 0.4 * far.mean(0))
    points = torch.cat([front, x, *([] if boundary is None else boundary[:1])])
    apart = torch.cat([torch.arange(count)[:2], torch.arange(count, len(points))[-2:]])
    sent = 4 * target.rows_sent(len(points)) + len(apart) * target.rows_sent(1)
    left = (target.meter.limit or torch.inf) - target.meter.forward
    draws = int(min(1 if not target.random else FEW_DRAWS if target.is_spared else DRAWS, left / 3 / sent))
    if draws < (FEW_DRAWS if target.random else 1):
        return "untested"

    def ask(rows: Tensor) -> Tensor:
        answers = []
        for draw in range(draws):
            seed_model(x.device, "dependence", draw)  # the same draws for each batch, where the model allows
            answers.append(target.scores(rows))
        return torch.stack(answers)

    usual = ask(points)
    pairs = [(usual[:, apart], torch.cat([ask(row) for row in points[apart].split(1)], 1))]
    # A library's layers mix rows only along a wrong axis, or by a batch's statistics. Either shows on a row alone.
    if target.briefly_probed and target.is_large_stock and not _differ(target, *pairs[0]).any():
        return "no"
    pairs.append((usual, ask(points.flip(0)).flip(1)))
    if boundary is not None and not target.random:
        pairs.append((usual[:, count + len(x) :], boundary[1][None]))
    if (large := large_batch(target, every)) > len(points) and not (target.random or fills_batch):
        at = torch.arange(large) % len(points)
        pairs.append((usual[:, at], ask(points[at])))
    if legal is None and not target.random:
        pairs += _table_pairs(target, far, large)
    beside_others = []
    try:
        for kept in (slice(0, None, 2), slice(1, None, 2)):
            mixed = far[torch.arange(len(points)) % len(far)]
            mixed[kept] = points[kept]
            beside_others.append((usual[:, kept], ask(mixed)[:, kept]))
    except Exception as error:  # a model may refuse rows that are far from its data
        is_ours = isinstance(error, InputError | ServiceError) and not isinstance(error, RequestRefused)
        if is_ours or out_of_memory(error):
            raise
    # A single difference can be a last digit that fell on the other side of a step in the model.
    if sum(int(_differ(target, *pair).sum()) for pair in pairs + beside_others) >= min(2, len(x)):
        return "yes"
    # Under the same draws any difference is the batch's doing. One as large as the noise means that they were others.
    paired = [(one.flatten(0, 1)[None], other.flatten(0, 1)[None]) for one, other in beside_others if target.random]
    moved = sum(int(_differ(target, *pair).sum()) for pair in paired)
    spread = max((float((one - other).nan_to_num(0, 0, 0).std()) for one, other in paired), default=0)
    is_slight = moved >= 4 and spread < 0.5 * float(usual.nan_to_num(0, 0, 0).var(0).mean().sqrt())
    return "within noise" if is_slight else "no"


def _table_pairs(target: ModelTarget, rows: Tensor, large: int) -> list[tuple[Tensor, Tensor]]:
    """Pairs of answers that differ if a table's model counts a key's repeats, or fills gaps from the batch."""
    if not large or not target.affords(2 * len(rows) + 2 * large):
        return []
    usual = target.scores(rows)
    gapped = rows.isnan().any(1).nonzero()[:, 0]
    at = torch.cat([gapped[-8:], torch.arange(len(rows))[:: 4 if len(usual.unique()) <= 2 else len(rows)]])
    pairs = [(usual[at], torch.cat([target.scores(row) for row in rows[at].split(1)]))]
    for row in {int(usual[:, 0].argmin()), int(usual[:, 0].argmax())}:
        pairs.append((usual[row].expand(large, -1), target.scores(rows[row].expand(large, -1))))
    return [(one[None], other[None]) for one, other in pairs]


def reorders(target: ModelTarget, x: Tensor) -> bool:
    """Whether the answers to a batch are those that its rows get alone, in another order."""
    together, alone = target.scores(x), replace(target, batching=replace(target.batching, company=x[:0])).scores(x)
    same = torch.stack([~_differ(target, row.expand_as(alone)[None], alone[None], whole=True) for row in together])
    copies = torch.stack([~_differ(target, row.expand_as(alone)[None], alone[None], whole=True) for row in alone])
    as_often = bool((same.sum(0) == copies.sum(0)).all())
    return as_often and int((~same.diagonal()).sum()) >= max(2, len(x) // 4 * target.random)


def mean_scores(target: ModelTarget, x: Tensor) -> Tensor:
    draws = 8 if target.random and target.affords(8 * len(x)) else 1
    return torch.stack([target.scores(x) for _ in range(draws)]).mean(0)


def nearly_equal(target: ModelTarget, one: Tensor, other: Tensor) -> bool:
    """Whether two ways of batching the same rows give margins, and so figures, that hardly differ."""
    shift = (target.criterion.deciding(one, one)[0] - target.criterion.deciding(other, one)[0]).abs().nan_to_num(0)
    shift[unusable(one) != unusable(other)] = torch.inf
    return bool(shift.mean(0).max() <= CLOSE * target.typical_gap + target.noise)


def _differ(target: ModelTarget, one: Tensor, other: Tensor, *, whole: bool = False) -> Tensor:
    """Which rows differ beyond rounding and chance. Scores are (draws, rows, classes).

    It compares what decides the answer, such as the margin between the two best classes, or with `whole` every score.
    """
    lost = (unusable(one.flatten(0, 1)) != unusable(other.flatten(0, 1))).view(one.shape[:2]).all(0)
    precision = max(target.precision, torch.finfo(torch.float32).eps)
    if target.reader.form == "probabilities" and not (
        target.reader.labels_only or target.criterion.reads_probabilities
    ):
        one, other, allowed = one.exp(), other.exp(), torch.tensor(max(LEAST_PROBABILITY, 4 * precision))
    else:
        sizes = one if target.criterion.has_classes else target.criterion.deciding(one, one)[1]
        largest = sizes.nan_to_num(0, 0, 0).abs().amax((0, 2))[:, None]
        allowed = max(8 * precision, min(ROUNDING * precision, 1e-3)) * (largest + 4 * target.typical_gap)
    change = (one - other).nan_to_num(0).clamp(-1e30, 1e30).double()
    if not whole:
        change = target.criterion.deciding(change, one.nan_to_num(0).mean(0))[0]
    chance = torch.zeros(())
    if len(change) > 1:
        varying = one if target.criterion.averages else target.criterion.deciding(one, one)[0]
        noise = varying.nan_to_num(0, 0, 0).std(0).amax(1, keepdim=True)
        chance = SIGNIFICANT * change.std(0) / len(change) ** 0.5 + NEGLIGIBLE * noise
    return lost | (change.mean(0).abs() > allowed + chance).any(1)
