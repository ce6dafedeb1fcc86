"""The geometry that every search is written against.

A search moves a variable `delta`. The threat says how to start, step and project it, how it becomes an
input, how large it is, and whether a stored example is allowed. The ledger keeps an example as a code, which for a
norm is the input itself.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from unmask.errors import LARGEST_SIZE, InputError, as_float
from unmask.text import quoted
from unmask.threats.solvers import greedy_share, row_sum
from unmask.threats.space import Region, Space


def budget(given: Any) -> float:
    if not 0 <= (eps := as_float(given)) < math.inf:
        raise InputError(f"eps is {quoted(given)}: give a finite number that is 0 or more, such as 8/255")
    if eps > LARGEST_SIZE:
        raise InputError(f"eps is {eps:g}, which is too large: give at most {LARGEST_SIZE:g}")
    return eps


@dataclass(frozen=True)
class Threat(ABC):
    """A budget `eps` in the units of the model's input. Only `eps` and `name` are public."""

    eps: float

    name: ClassVar[str]
    symbol: ClassVar[str]
    order: ClassVar[float]

    def __post_init__(self) -> None:
        object.__setattr__(self, "eps", budget(self.eps))

    @property
    def reach(self) -> float:
        """The budget of the variable, of which steps are shares."""
        return self.eps

    @abstractmethod
    def size(self, delta: Tensor) -> Tensor:
        """One size a row."""

    @abstractmethod
    def project(self, delta: Tensor, region: Region) -> Tensor:
        """The nearest point, by Euclidean distance, that is within both the budget and the bounds."""

    @abstractmethod
    def direction(self, gradient: Tensor, delta: Tensor, region: Region) -> Tensor:
        """A steep step up from `delta`, as long as the budget."""

    @abstractmethod
    def sample(self, region: Region, generator: torch.Generator) -> Tensor:
        """A random start."""

    @abstractmethod
    def shortest_move(self, gradient: Tensor, gap: Tensor, region: Region) -> Tensor:
        """The smallest move within the bounds that gains `gap` (a column) on a linear loss, or else the best."""

    def check(self, space: Space) -> None:  # noqa: B027
        """Refuse inputs that the threat does not apply to."""

    def opening(
        self, space: Space, x: Tensor, eps: Tensor | float, generator: torch.Generator, start: Tensor | None = None
    ) -> tuple[Region, Tensor | None]:
        """Where a search runs, and the variable that it begins from if it is given a `start`."""
        return space.around(x, eps), start

    def origin(self, region: Region, generator: torch.Generator) -> Tensor:
        """Where a search without a random start begins."""
        return region.blank()

    def uniform(self, region: Region, generator: torch.Generator) -> Tensor:
        """A start that is spread evenly over the budget, as published protocols have it."""
        return self.sample(region, generator)

    def plain_direction(self, gradient: Tensor, delta: Tensor, region: Region) -> Tensor:
        """The step of published protocols, where `direction` improves on it."""
        return self.direction(gradient, delta, region)

    def extreme(self, region: Region, generator: torch.Generator) -> Tensor:
        """A random point that uses the whole budget."""
        return self.sample(region, generator)

    def jitter(self, region: Region) -> Tensor:
        """The size of noise that matters to a change which uses the budget; it broadcasts against the rows."""
        return region.radius / math.pow(region.space.features, 1 / self.order)

    def per_feature(self, space: Space) -> float:
        """The change of a typical feature when the budget is spent."""
        return self.eps / math.pow(space.features, 1 / self.order)

    def smoothing_step(self, space: Space) -> float:
        """For differences that see past steps and ripples, as a share of the input's range."""
        return min(0.25, self.per_feature(space) / space.span) / 2

    def diameter(self, space: Space) -> float:
        """A budget that reaches every input from every other."""
        return float(self.size(space.width[None].double()))

    def render(self, delta: Tensor, region: Region, *, within_budget: bool = True) -> Tensor:
        """The input that `delta` stands for."""
        space = region.space
        if space.levels is None:
            return (region.x + delta).clamp_(space.lower, space.upper)
        return space.on_grid(region.x + (self._whole_levels(delta, region) if within_budget else delta))

    def linearised(
        self, delta: Tensor, region: Region, *, within_budget: bool = True
    ) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        """The input, and a function that carries a gradient at it back to the variable."""
        return self.render(delta, region, within_budget=within_budget), lambda gradient: gradient

    def untouched(self, x: Tensor, space: Space) -> Tensor:
        return x.clone()

    def encode(self, delta: Tensor, region: Region, point: Tensor) -> Tensor:
        return point

    def decode(self, codes: Tensor, x: Tensor, space: Space) -> Tensor:
        return codes

    def as_start(self, codes: Tensor, x: Tensor) -> Tensor:
        return codes - x

    def allows(self, codes: Tensor, space: Space) -> Tensor:
        """Whatever their size."""
        return torch.ones_like(codes[:, 0], dtype=torch.bool)

    def storable(self, examples: Tensor, space: Space) -> Tensor:
        return space.storable(examples)

    def measure(self, examples: Tensor, x: Tensor) -> Tensor:
        """Sizes of stored examples, free of rounding."""
        return self.size(examples.double() - x.double())

    def limit(self, eps: float, space: Space) -> float:
        """The largest measured size that counts as within `eps`. Levels such as 8/255 are not exact in binary."""
        return eps + min(1e-6, 1e-4 * eps) if space.levels or self.order == math.inf else eps

    def settle(self, examples: Tensor, x: Tensor, eps: float, space: Space) -> Tensor:
        """Round to the model's number format, inward wherever rounding has passed the budget."""
        stored = space.storable(examples)
        if space.levels or self.order == 0:
            return stored
        for _ in range(4):
            sizes = self.measure(stored, x)
            if not (over := sizes > eps).any():
                break
            origin = x[over].double()
            delta = stored[over].double() - origin
            exact = origin + (delta.clamp(-eps, eps) if self.order == math.inf else delta * (eps / sizes[over, None]))
            rounded = exact.to(space.dtype)
            outward = (rounded.double() - origin).abs() > (exact - origin).abs()
            stored = stored.clone()
            stored[over] = torch.where(outward, rounded.nextafter(origin.to(space.dtype)), rounded).to(stored.dtype)
        return stored

    def _whole_levels(self, delta: Tensor, region: Region) -> Tensor:
        """Round towards zero, then round up the nearest misses for as long as the budget allows."""
        step = region.space.level_step
        levels = delta.abs() / step
        down = (levels + 1e-3).floor() * step
        missed = (levels - down / step).clamp(min=0)
        extra = ((down + step) ** self.order - down**self.order) * (missed > 1e-3)
        left = (region.radius**self.order * (1 + 1e-7) - row_sum(down**self.order)).clamp(min=0)
        raised = (greedy_share(missed, extra, left) >= 1) & (extra > 0)
        return delta.sign() * (down + step * raised)
