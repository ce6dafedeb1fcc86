"""Call a graph that was exported for one shape with batches of any size."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from unmask.errors import ShapeRefused


def fitted(x: Tensor, shape: Sequence[int | None]) -> Tensor:
    """Rows in the shape that a graph wants; None is any size. Axes are never swapped on a guess."""
    own = tuple(x.shape[1:])
    if len(own) == len(shape) and all(wanted in (None, size) for wanted, size in zip(shape, own, strict=True)):
        return x
    if None not in shape and math.prod(own) == math.prod(size or 0 for size in shape):
        ours, theirs = ([size for size in sizes if size != 1] for sizes in (own, shape))
        if ours == theirs or len(ours) == 1 or len(theirs) == 1:
            return x.reshape(len(x), *(size or 0 for size in shape))
    wanted = tuple("any" if size is None else size for size in shape)
    raise ShapeRefused(
        f"the model takes rows of shape {wanted} but the data have {own}: reshape them or move their axes"
    )


def in_batches(call: Callable[[Tensor], Any], x: Tensor, least: int, most: int | None) -> Any:
    """Call a graph on batches of `least` to `most` rows. A short batch is padded with copies of its last row."""

    def answer(part: Tensor) -> Any:
        if len(part) >= least:
            return call(part)
        output = call(torch.cat([part, part[-1:].expand(least - len(part), *part.shape[1:])]))
        return tree_map(lambda values: values[: len(part)], output)

    answers = [answer(part) for part in x.split(most or len(x))]
    return answers[0] if len(answers) == 1 else tree_map(_joined, *answers)


def _joined(*parts: Any) -> Any:
    return torch.cat(parts) if isinstance(parts[0], Tensor) else [row for part in parts for row in part]
