"""Rows picked from a batch. On the CPU, indexing and `where` go entry by entry, and these copy a row at a time."""

import torch
from torch import Tensor


def rows_of(values: Tensor, rows: Tensor) -> Tensor:
    """`values[rows]`, for the numbers of rows or a mask."""
    return values.index_select(0, rows) if rows.dtype == torch.int64 and rows.ndim == 1 else values[rows]


def overwrite(old: Tensor, new: Tensor, chosen: Tensor) -> None:
    """Gives the `chosen` rows of `old` the values of `new`."""
    if not old.is_cpu:  # which rows those are, the host would have to wait for
        torch.where(chosen[:, None], new, old, out=old)
    elif len(rows := chosen.nonzero().view(-1)) == old.shape[0]:
        old.copy_(new)
    elif rows.shape[0]:
        old.index_copy_(0, rows, new.index_select(0, rows))
