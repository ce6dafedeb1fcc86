"""The one-dimensional problems behind exact projections, solved for a batch. On the CPU, no long row is sorted."""

import numpy as np
import torch
from torch import Tensor

from unmask.picking import rows_of
from unmask.threats.breakpoints import TINY as TINY
from unmask.threats.breakpoints import cut_by_sorting, level_by_sorting

HEAD = 16  # entries of a row, which are all that most sparse changes have
LONGEST_PACKED = 1 << 11  # features; torch soon skips most entries of a longer row
LONGEST_SORTED = 1 << 14  # features; beyond, sorting costs an accelerator more than waiting for it does


def _is_sorted_whole(values: Tensor) -> bool:
    return not values.is_cpu and values.shape[1] <= LONGEST_SORTED


def row_sum(values: Tensor) -> Tensor:
    return values.sum(1, keepdim=True)


def rescaled(values: Tensor) -> Tensor:
    """Rows divided by their largest entry, so that squares neither overflow nor vanish."""
    return values / values.abs().amax(1, keepdim=True).clamp(min=torch.finfo(values.dtype).tiny)


def _leading(values: Tensor, count: int) -> Tensor:
    """Where each row's `count` largest entries are, the largest first. None may be negative."""
    features = values.shape[1]
    if not values.is_cpu or values.dtype != torch.float32 or not count < features <= LONGEST_PACKED:
        return values.topk(count, dim=1).indices
    # NumPy selects with vector instructions, but only among plain numbers. So each gets its place as its low bits.
    packed = np.left_shift(values.detach().numpy().view(np.int32), 32, dtype=np.int64)
    packed |= np.arange(features)
    packed.partition(features - count, axis=1)
    return torch.from_numpy(np.sort(packed[:, -count:])[:, ::-1] & 0xFFFFFFFF)


def water_level(rate: Tensor, cap: Tensor, total: Tensor) -> Tensor:
    """The smallest t with Σ min(t·rate, cap) = total; where the caps sum to less, one that fills them all.

    The sum is concave and piecewise linear, so Newton's method from 0 rises to the exact root.
    """
    if _is_sorted_whole(rate):
        return level_by_sorting(rate, cap, total)
    level = total / row_sum(rate).clamp(min=TINY)
    for _ in range(64):
        filled = level * rate
        missing = total - row_sum(torch.minimum(filled, cap))
        if not (open_rows := missing > 8 * torch.finfo(rate.dtype).eps * total).any():
            break
        slope = row_sum(torch.sub(cap, filled, out=filled).clamp_(min=0).sign_().mul_(rate))
        if not (open_rows := open_rows & (slope > 0)).any():
            break
        level = torch.where(open_rows, level + missing / slope.clamp(min=TINY), level).clamp(max=1 / TINY)
    return level


def soft_threshold(size: Tensor, cap: Tensor, total: Tensor) -> Tensor:
    """clamp(size - t, 0, cap) for the smallest t >= 0 that brings its sum down to `total`."""
    kept = (size - _cut(size, cap, total)).clamp_(size.new_zeros(()), cap)
    return kept.mul_((total / row_sum(kept).clamp(min=TINY)).clamp(max=1))


def _cut(size: Tensor, cap: Tensor, total: Tensor) -> Tensor:
    if _is_sorted_whole(size) or size.shape[1] <= 2 * HEAD:
        return cut_by_sorting(size, cap, total)
    head = size.gather(1, order := _leading(size, 2 * HEAD))
    cut = cut_by_sorting(head, cap.gather(1, order), total)
    if len(rows := (cut < head[:, -1:]).nonzero()[:, 0]):  # where further entries stay above it
        cut[rows] = _cut_by_newton(size[rows], cap[rows], total[rows], cut[rows])
    return cut


def _cut_by_newton(size: Tensor, cap: Tensor, total: Tensor, low: Tensor) -> Tensor:
    high = size.amax(1, keepdim=True)
    cut, zero = low, size.new_zeros(())
    precision = 8 * torch.finfo(size.dtype).eps
    for _ in range(64):
        lowered = size - cut
        kept = lowered.clamp(zero, cap)
        excess = row_sum(kept) - total
        moving = row_sum((cap - lowered).clamp_(min=0).sign_().mul_(kept.sign()))
        low, high = torch.where(excess > 0, cut, low), torch.where(excess > 0, high, cut)
        solved = (excess.abs() <= precision * (total + cut * moving)) | (high - low <= precision * high)
        if solved.all():
            break
        # The sum is neither convex nor concave, so Newton's step is kept inside a bracket.
        newton = cut + excess / moving.clamp(min=1)
        trusted = (moving > 0) & (newton > low) & (newton < high)
        cut = torch.where(solved, cut, torch.where(trusted, newton, (low + high) / 2))
    return cut


def largest(values: Tensor, count: Tensor) -> Tensor:
    """A 0/1 mask of each row's `count` largest entries; `count` is a column."""
    most = values.shape[1] if _is_sorted_whole(values) else min(int(count.max()), values.shape[1])
    order = values.topk(most, dim=1).indices
    wanted = torch.arange(1, most + 1, device=values.device) <= count
    return torch.zeros_like(values).scatter_(1, order, wanted.to(values.dtype))


def greedy_share(priority: Tensor, amount: Tensor, total: Tensor, head: int = HEAD) -> Tensor:
    """The share of each entry that is used when amounts are taken by falling priority until they reach `total`.

    Priorities are not negative. Only the rows that need more than their `head` of entries are looked at again.
    """
    features = priority.shape[1]
    head = features if _is_sorted_whole(priority) else min(features, head)
    taken = amount.gather(1, order := _leading(priority, head))
    before = torch.nn.functional.pad(taken.cumsum(1), (1, 0))
    left = total - before
    shares = torch.zeros_like(amount).scatter_(1, order, (left[:, :-1] / taken.clamp_(min=TINY)).clamp_(0, 1))
    if head < features and len(rows := (left[:, -1] > 0).nonzero()[:, 0]):
        priority, amount, total = (rows_of(each, rows) for each in (priority, amount, total.expand(len(shares), 1)))
        shares.index_copy_(0, rows, greedy_share(priority, amount, total, 8 * head))
    return shares
