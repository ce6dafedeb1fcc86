"""The one-dimensional problems behind exact projections, solved for a batch without sorting."""

import torch
from torch import Tensor

TINY = 1e-30


def row_sum(values: Tensor) -> Tensor:
    return values.sum(1, keepdim=True)


def rescaled(values: Tensor) -> Tensor:
    """Rows divided by their largest entry, so that squares neither overflow nor vanish."""
    return values / values.abs().amax(1, keepdim=True).clamp(min=torch.finfo(values.dtype).tiny)


def water_level(rate: Tensor, cap: Tensor, total: Tensor) -> Tensor:
    """The smallest t with Σ min(t·rate, cap) = total; where the caps sum to less, one that fills them all.

    The sum is concave and piecewise linear, so Newton's method from 0 rises to the exact root.
    """
    level = total / row_sum(rate).clamp(min=TINY)
    for _ in range(64):
        spare = (cap - level * rate).clamp_(min=0)
        slope = row_sum(spare.sign().mul_(rate))
        missing = total - row_sum(torch.minimum(level * rate, cap))
        open_rows = (missing > 8 * torch.finfo(rate.dtype).eps * total) & (slope > 0)
        if not open_rows.any():
            break
        level = torch.where(open_rows, level + missing / slope.clamp(min=TINY), level).clamp(max=1 / TINY)
    return level


def soft_threshold(size: Tensor, cap: Tensor, total: Tensor) -> Tensor:
    """clamp(size - t, 0, cap) for the smallest t >= 0 that brings its sum down to `total`."""
    low, high = torch.zeros_like(total), size.amax(1, keepdim=True)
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
    return kept * (total / row_sum(kept).clamp(min=TINY)).clamp(max=1)


def largest(values: Tensor, count: Tensor) -> Tensor:
    """A 0/1 mask of each row's `count` largest entries; `count` is a column."""
    most = min(int(count.max()), values.shape[1])
    order = values.topk(most, dim=1).indices
    wanted = torch.arange(1, most + 1, device=values.device) <= count
    return torch.zeros_like(values).scatter_(1, order, wanted.to(values.dtype))


def greedy_share(priority: Tensor, amount: Tensor, total: Tensor) -> Tensor:
    """The share of each entry that is used when amounts are taken by falling priority until they reach `total`."""
    features = priority.shape[1]
    head = min(features, 128)
    while True:
        order = priority.topk(head, dim=1).indices
        taken = amount.gather(1, order)
        if head == features or (row_sum(taken) >= total).all():
            break
        head = min(features, 4 * head)
    before = torch.nn.functional.pad(taken.cumsum(1)[:, :-1], (1, 0))
    share = ((total - before) / taken.clamp(min=TINY)).clamp(0, 1)
    return torch.zeros_like(amount).scatter_(1, order, share)
