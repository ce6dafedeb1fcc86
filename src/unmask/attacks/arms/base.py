"""The arm: one search through one view, which the allocator may give to rows, a try at a time."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, ClassVar

from torch import Tensor

from unmask.attacks.arms.goal import Gauge, Goal, Wanted
from unmask.attacks.attempts import Label, attempt
from unmask.attacks.batch import SearchBatch, Trial
from unmask.attacks.calls import Steps
from unmask.core.needs import BUDGET, DEFAULT_SEARCHES
from unmask.core.shard import Shard
from unmask.core.stage import Facts, Needs, Stage, Through
from unmask.targets.base import Target

FURTHER_IN = 0.99  # of the budget, for a row whose example was too narrow for the judge
STRETCHES = (0.1, 0.3, 0.6)  # shares of a row's queries, in which a search for smaller examples spends them


@dataclass(eq=False)
class Route:
    """A view of the model, with what the allocator must know about it."""

    through: Through
    shard: Shard  # whose oracle is the view
    dearness: float = 1  # what one of its passes counts for against the price
    has_floor: bool = True  # its arms give every row their floor, at any price
    queries_per_point: float | None = None  # on the meter, if its searches are to be shortened to fit a cap
    beside_scores: bool = False  # it gives labels, where there are also scores that show small changes
    surrogate: Target | None = None  # whose gradients its searches may use for nothing
    # Only for a proxy:
    name: str = ""
    proxy: int | None = None  # its place among the diagnosis's; None for the model's own gradient
    work: float = 1  # of a forward pass, as a share of the judge's
    whole: Target | None = None  # the unmodified model, whose margins say how near a point came
    steadier: Shard | None = None  # the same view with more draws, if it is random

    @property
    def is_exclusive(self) -> bool:
        """Whether a row gets no other search meanwhile: queries may cost money, and a proxy's breaks are evidence."""
        return self.through is not Through.GRADIENT


class Evidence(Enum):
    """What it says about the model's loss if a row falls first to this sort of search."""

    PLAIN = auto()
    SMOOTHED = auto()  # the loss is rough
    QUERIES = auto()  # it is rough, or the gradient misleads


@dataclass(eq=False)
class Arm(Stage, ABC):
    """Set `name`, `kind` and `through`, and write `search`. All else has a default that suits an ascent."""

    needs: ClassVar[Needs] = (DEFAULT_SEARCHES, BUDGET)

    through: ClassVar[tuple[Through, ...]] = (Through.GRADIENT,)  # it uses the first of these that there is
    serves: ClassVar[tuple[Wanted, ...]] = (Wanted.BUDGET,)
    gauge: ClassVar[Gauge] = Gauge.MARGIN
    evidence: ClassVar[Evidence] = Evidence.SMOOTHED
    points_per_step: ClassVar[float] = 1  # that it asks about, for one row
    passes_per_point: ClassVar[float] = 2  # a forward and a backward one
    refines: ClassVar[bool] = False  # its pilot waits for the others, or it would show only what any can do
    precedes_proofs: ClassVar[bool] = False  # its opening breaks the easy rows, on which provers would be wasted
    insists: ClassVar[bool] = False  # each try is new, so the rows in doubt get further ones at the end
    opens_anywhere: ClassVar[bool] = False  # also on a route without a floor, since the report needs what it finds
    fade: ClassVar[float] = 0.5  # by which each try that fails lowers the chance of the next

    route: Route
    goal: Goal

    def __post_init__(self) -> None:
        """Sets up whatever it keeps from one try to the next."""

    @classmethod
    def obstacle(cls, facts: Facts) -> str | None:
        reason = super().obstacle(facts)
        if reason is None and facts.views.isdisjoint(cls.through):
            return f"it needs {cls.through[-1].value}"
        return reason

    @property
    def shard(self) -> Shard:
        return self.route.shard

    @abstractmethod
    def search(self, rows: Tensor, tries: int, length: int) -> Steps[Trial | None]:
        """One try at rows that have all had `tries` before, of `length` steps or queries."""

    def length(self, tries: int) -> int:
        steps = self.goal.pace.steps
        return steps[min(tries, len(steps) - 1)]

    def cost(self, length: int) -> float:
        """The passes of a try at one row."""
        return length * self.points_per_step * self.passes_per_point

    def opening(self, rows: Tensor) -> Tensor:
        """Those of the open rows that get its first try before the allocator makes any choice."""
        return rows[:0]

    def floor(self) -> int:
        """The tries that every open row gets at any price."""
        return 0

    def most_tries(self) -> float:
        """After these, a further try could only repeat one."""
        return math.inf


@dataclass(eq=False)
class QueryArm(Arm, ABC):
    """An arm without gradients. Its tries are the stretches of one long run."""

    evidence = Evidence.QUERIES
    passes_per_point = 1
    fade = 0.7  # a further stretch is no fresh start: the margin has moved with it

    shortest: ClassVar[int] = 1  # the queries of a stretch that can achieve anything

    @property
    def races(self) -> bool:
        """Whether the race of such arms gives it its rows and its lengths. If not, it is an arm like any other."""
        return self.goal.wanted is not Wanted.SIZES

    @property
    def gives_way(self) -> bool:
        """Whether the arms after it in the list are likelier to do well here."""
        return False

    def share_of_floor(self) -> float:
        """Where queries are plenty, the share of a row's floor that it gets however poorly it does."""
        return 0

    def waits_for(self) -> int:
        """The queries that others must have spent on a row before it joins the race."""
        return 0

    def length(self, tries: int) -> int:
        share = STRETCHES[tries] if tries < len(STRETCHES) else 1
        return max(1, int(share * self.goal.queries))

    def stretch(
        self, name: str, rule: str, loop: Callable[[SearchBatch], Steps[None]], rows: Tensor, **options: Any
    ) -> Steps[Trial]:
        """Runs a loop on these rows. The report adds all stretches up under one name."""
        by_labels = self.gauge is Gauge.SIZE
        label = Label(name, "labels" if by_labels else "scores", {"rule": rule})
        options |= {"minimal": by_labels, "judges_beyond": not self.goal.defers_judging}

        def short_of_narrow_examples(batch: SearchBatch) -> Steps[None]:
            """A search that stopped at one which the judge refused would stop there again."""
            radius, is_narrow = batch.region.radius, self.shard.ledger.narrow[rows, None]
            batch.region = batch.region.with_radius(radius.where(~is_narrow, FURTHER_IN * radius))
            return loop(batch)

        return attempt(
            self.shard, label, short_of_narrow_examples if by_labels else loop, rows, self.goal.eps, **options
        )
