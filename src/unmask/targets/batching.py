"""How rows are put into batches for a model that cannot take them as they come."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Batching:
    """The batch sizes that a model takes, and the fixed company of a row whose answer depends on its batch.

    With a company, each row gets a call of its own, as the last of the batch. Its answer is then a function of that
    row alone, which is what every search, the judge and `verify` take it to be.
    """

    least: int = 1
    most: int | None = None
    company: Tensor | None = None  # the rows that share each row's batch; empty where each row is sent alone
    company_rows: tuple[int, ...] = ()  # their numbers in the data

    @property
    def is_plain(self) -> bool:
        return self.least == 1 and self.company is None

    @property
    def rows_per_query(self) -> int:
        return 1 + len(self.company_rows)

    def queries_at_once(self, batch_size: int) -> int:
        if self.company is None:
            return min(batch_size, self.most or batch_size)
        return max(1, batch_size // self.rows_per_query)

    def rows_sent(self, queries: int) -> int:
        return max(queries, self.least) if self.company is None else queries * self.rows_per_query

    def sized(self, x: Tensor) -> Tensor:
        """One batch that the model takes: the first rows of `x`, followed by copies if they are too few."""
        if len(x) >= self.least:
            return x[: self.most]
        return torch.cat([x, x.detach()[torch.arange(self.least - len(x)) % len(x)]])

    def answers(self, forward: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        """Scores for at most `queries_at_once` rows."""
        if self.company is None:
            return forward(x) if len(x) >= self.least else forward(self.sized(x))[: len(x)]
        company = self.company.to(x)
        return torch.cat([forward(torch.cat([company, row]))[-1:] for row in x.split(1)])
