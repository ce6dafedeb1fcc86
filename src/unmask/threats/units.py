"""The units in which a report tells a person how large a change is."""

import math
from typing import NamedTuple


class Units(NamedTuple):
    shape: tuple[int, ...]  # of a row
    span: float | None  # from the lowest value to the highest, if that is finite and the same for every feature
    image: bool

    @property
    def features(self) -> int:
        return math.prod(self.shape)

    @property
    def part(self) -> str:
        return "pixel" if self.image else "value"

    def amount(self, change: float) -> str:
        """The change of one feature."""
        if self.span is None:
            return f"{change:.3g}"
        if self.image:
            return f"{255 * change / self.span:.3g} of the 255 grey levels from black to white"
        return f"{change:.3g}, which is {100 * change / self.span:.3g}% of the whole range"
