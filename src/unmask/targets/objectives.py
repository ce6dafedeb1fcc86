"""What a gradient is taken of."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import torch
from torch import Tensor

# Scores, the inputs that gave them, and where those lie in the batch -> one value a row, to be maximised.
Objective = Callable[[Tensor, Tensor, slice], Tensor]


@dataclass(frozen=True)
class ClosedForm:
    """An objective of the scores alone that knows its gradient. Autograd's costs a tenth of a small call."""

    objective: Objective
    differentiated: Callable[[Tensor, slice], tuple[Tensor, Tensor]]  # the values, and their gradient by the scores

    def __call__(self, scores: Tensor, x: Tensor, part: slice) -> Tensor:
        return self.objective(scores, x, part)


def joined(objectives: Sequence[Objective], counts: Sequence[int]) -> Objective:
    """One objective for a batch in which each of these has so many rows, in whichever part of it a view asks about."""
    stretches = [*pairwise(accumulate(counts, initial=0))]

    def shares(part: slice, rows: int) -> Iterator[tuple[int, slice, slice]]:
        """Each objective in the part, with its rows' places in the part and among its own."""
        offset = part.start or 0
        for index, (start, stop) in enumerate(stretches):
            low, high = max(start, offset), min(stop, offset + rows)
            if low < high:
                yield index, slice(low - offset, high - offset), slice(low - start, high - start)

    def objective(scores: Tensor, x: Tensor, part: slice) -> Tensor:
        return torch.cat([objectives[index](scores[at], x[at], own) for index, at, own in shares(part, len(scores))])

    def differentiated(scores: Tensor, part: slice) -> tuple[Tensor, Tensor]:
        pairs = [closed[index].differentiated(scores[at], own) for index, at, own in shares(part, len(scores))]
        values, slopes = zip(*pairs, strict=True)
        return torch.cat(values), torch.cat(slopes)

    closed = [each for each in objectives if isinstance(each, ClosedForm)]
    return ClosedForm(objective, differentiated) if len(closed) == len(objectives) else objective
