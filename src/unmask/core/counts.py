"""The counts of one shard that simply add up over an audit."""

from dataclasses import dataclass, fields
from typing import Self


@dataclass
class Summed:
    def add(self, other: Self) -> None:
        for count in fields(self):
            setattr(self, count.name, getattr(self, count.name) + getattr(other, count.name))


@dataclass
class SearchCounts(Summed):
    """What the default searches found at the audit's own budget."""

    attacked: int = 0  # along gradients
    # The rows that each sort of search was the first to break.
    by_plain: int = 0
    by_smoothing: int = 0
    by_queries: int = 0
    remedied: int = 0  # of those by queries, by long runs after a repair, which are no evidence of a further mask
    late: int = 0  # broken in the last stretch of the searches
    sampled: int = 0
    sample_fell: int = 0
    unbounded_tried: int = 0
    unbounded_failed: int = 0

    @property
    def broken(self) -> int:
        return self.by_plain + self.by_smoothing + self.by_queries

    def shares(self) -> tuple[int, int, int, int, int]:
        return self.attacked, self.by_plain, self.by_queries, self.by_smoothing, self.remedied


@dataclass
class Counts(Summed):
    """What single stages have counted. All but the first are rows."""

    queries_at_budget: int = 0  # of the model that judges
    refused_examples: int = 0
    not_cross_checked: int = 0
    tried_at_rest: int = 0
    wrong_at_rest: int = 0
    broken_ignoring_detector: int = 0
    broken_on_wrapper: int = 0
    broken_on_both: int = 0
    broken_on_service_only: int = 0
    searched_on_wrapper_only: int = 0


@dataclass
class PartCounts(Summed):
    """The rows of one way of being wrong that a criterion reports apart."""

    right: int = 0
    broken: int = 0


@dataclass
class Relaxed(Summed):
    """The search of a table with one kind of constraint lifted."""

    shards: int = 0  # in which it ran
    evaded: int = 0
