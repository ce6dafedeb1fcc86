"""Where inputs live. Below the public API every input is a flat row; `Space.shape` restores it."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from unmask.picking import rows_of


@dataclass(frozen=True)
class Space:
    shape: tuple[int, ...]
    lower: Tensor  # (d,); may be infinite
    upper: Tensor
    width: Tensor  # (d,); upper - lower, or the data's own range where a bound is infinite
    dtype: torch.dtype  # what the model reads, and so what an example must survive
    levels: int | None = None

    @property
    def features(self) -> int:
        return len(self.lower)

    @cached_property
    def span(self) -> float:
        return float(self.width.max())

    @property
    def extent(self) -> tuple[float, float]:
        return float(self.lower.min()), float(self.upper.max())

    @property
    def level_step(self) -> Tensor:
        return torch.where(self.width > 0, self.width, 1) / self._top_level

    @property
    def _top_level(self) -> Tensor:
        """A tensor, since CUDA divides by a plain number through its reciprocal, which rounds otherwise."""
        assert self.levels is not None
        return self.width.new_full((1,), self.levels - 1)

    def to(self, device: torch.device) -> "Space":
        return replace(self, lower=self.lower.to(device), upper=self.upper.to(device), width=self.width.to(device))

    def clip(self, x: Tensor) -> Tensor:
        return x.clamp(self.lower, self.upper)

    def clip_(self, x: Tensor) -> Tensor:
        """The same, for a tensor that may be written over."""
        return x.clamp_(self.lower, self.upper)

    def changeable(self, x: Tensor) -> Tensor | None:
        """The features that these rows have, if some lack any."""
        return None

    def on_grid(self, x: Tensor) -> Tensor:
        """The nearest level, computed so that level k of 256 on [0, 1] is exactly k / 255."""
        if self.levels is None:
            return x
        level = ((x - self.lower) / self.level_step).round()
        return self.clip(self.lower + level * self.width / self._top_level)

    def smallest_changes(self, x: Tensor) -> Tensor:
        """The smallest change that each feature can hold among rows like these. It is infinite without any room.

        A number format holds far smaller changes near 0, but a model's sums lose those.
        """
        largest = x.abs().amax(0)
        usual = largest[largest > 0].median() if largest.any() else largest.new_ones(())
        sizes = torch.maximum(largest, torch.minimum(usual, self.width)).to(self.dtype)
        spacing = (sizes - sizes.nextafter(torch.zeros_like(sizes))).to(x.dtype)
        steps = spacing if self.levels is None else torch.maximum(spacing, self.level_step)
        return steps.masked_fill(self.upper <= self.lower, torch.inf)

    def storable(self, x: Tensor) -> Tensor:
        return x.to(self.dtype).to(x.dtype)

    def nearest(self, x: Tensor) -> Tensor:
        """The nearest input that is within the bounds, on the grid if there is one, and storable."""
        return self.storable(self.on_grid(self.clip(x)))

    def contains(self, x: Tensor) -> Tensor:
        return ((x == self.nearest(x)) & x.isfinite()).all(1)

    def allows(self, examples: Tensor, x: Tensor) -> Tensor:
        """Whether each is an input that its row could be changed into."""
        return self.contains(examples)

    def far_points(self, row: Tensor) -> Tensor:
        """Corners of the box: all low, all high, and two opposite ones at random."""
        mixed = torch.randn(row.shape, generator=torch.Generator().manual_seed(0)).to(row)
        directions = torch.cat([-torch.ones_like(row), torch.ones_like(row), mixed, -mixed])
        return self.clip(row + directions.sign() * self.width)

    def around(self, x: Tensor, radius: Tensor | float) -> "Region":
        radii = torch.as_tensor(radius, dtype=x.dtype, device=x.device).expand(len(x))
        down, up = self.lower - x, self.upper - x
        if not (self.upper - self.lower).isfinite().all():
            far = 1e6 * self.span  # finite room keeps inf * 0 out of the solvers
            down, up = down.clamp(min=-far), up.clamp(max=far)
        return Region(self, x, down, up, radii[:, None], self.features)


@dataclass(frozen=True)
class Region:
    """A batch of rows, each with its room in the box and its own budget."""

    space: Space
    x: Tensor
    down: Tensor  # <= 0
    up: Tensor  # >= 0
    radius: Tensor  # (N, 1)
    variables: int  # that a search moves for each row
    fixed: tuple[Tensor, ...] = ()  # what a distortion needs to render each row, besides its variable

    def __len__(self) -> int:
        return len(self.x)

    def __getitem__(self, rows: Tensor) -> "Region":
        parts = self.x, self.down, self.up, self.radius, *self.fixed
        x, down, up, radius, *fixed = (rows_of(part, rows) for part in parts)
        return Region(self.space, x, down, up, radius, self.variables, tuple(fixed))

    def with_radius(self, radius: Tensor) -> "Region":
        return Region(self.space, self.x, self.down, self.up, radius.reshape(-1, 1), self.variables, self.fixed)

    @cached_property
    def within_radius(self) -> tuple[Tensor, Tensor]:
        """`down` and `up`, where no feature may move further than the radius."""
        return torch.maximum(self.down, -self.radius), torch.minimum(self.up, self.radius)

    def moved(self, delta: Tensor) -> "Region":
        return self.space.around(self.x + delta, self.radius[:, 0])

    def clip(self, delta: Tensor) -> Tensor:
        return delta.clamp(self.down, self.up)

    def room(self, direction: Tensor) -> Tensor:
        """How far each feature can go the way that `direction` points."""
        return direction.sign().mul_(torch.finfo(direction.dtype).max).clamp_(self.down, self.up).abs_()

    def unblocked(self, gradient: Tensor, delta: Tensor) -> Tensor:
        """The gradient without the features that it pushes against a bound."""
        return gradient.clamp((self.down - delta).sign_().mul_(1e30), (self.up - delta).sign_().mul_(1e30))

    def corner(self, direction: Tensor) -> Tensor:
        """The largest move of each feature along `direction`."""
        return self.clip(direction.sign() * self.space.width)

    def blank(self) -> Tensor:
        return self.x.new_zeros(len(self.x), self.variables)

    def uniform(self, generator: torch.Generator) -> Tensor:
        """Draws a variable for each row, with entries uniform on [-1, 1]."""
        return self.x.new_empty(len(self.x), self.variables).uniform_(-1, 1, generator=generator)

    def normal(self, generator: torch.Generator) -> Tensor:
        return self.x.new_empty(len(self.x), self.variables).normal_(generator=generator)
