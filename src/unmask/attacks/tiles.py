"""Ever smaller boxes of a row's features, in the order in which a search flips them."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from unmask.core.spectrum import Spectrum

Box = tuple[tuple[int, int], ...]  # the start and the end along each axis
WIDE = 2  # the tiles of a picture are about so many times as wide as they are high


class Tile(NamedTuple):
    box: Box
    has_twin: bool  # the next tile is the other half of the same box


class Tiles:
    """The first is empty and the second is the whole row. After the single features, they begin again.

    A box is cut where it halves the spread between the rows, so that few queries go to a constant background.
    """

    def __init__(self, spectrum: Spectrum) -> None:
        self.shape, self.is_channel = spectrum.shape, spectrum.is_channel
        self.weights = spectrum.envelope.square().view(self.shape).cpu().numpy()
        self.made = [Tile(tuple((0, size * is_whole) for size in self.shape), False) for is_whole in (0, 1)]
        self.cut = 1  # the tiles before this one have been cut up

    def at(self, places: Tensor) -> tuple[Tensor, Tensor]:
        """Returns which features the tiles at these places in the order cover, and which of the tiles have a twin."""
        tiles = [self._tile(place) for place in places.tolist()]
        boxes = places.new_tensor([tile.box for tile in tiles])
        covered = torch.ones_like(places, dtype=torch.bool)[:, None]
        for size, ends in zip(self.shape, boxes.unbind(1), strict=True):
            along = torch.arange(size, device=places.device)
            covered = (covered[:, :, None] & ((along >= ends[:, :1]) & (along < ends[:, 1:]))[:, None]).flatten(1)
        return covered, covered.new_tensor([tile.has_twin for tile in tiles])

    def _tile(self, place: int) -> Tile:
        while len(self.made) <= place and self.cut < len(self.made):
            parts = self._parts(self.made[self.cut].box)
            self.made += [Tile(box, has_twin=len(parts) == 2 and box is parts[0]) for box in parts]
            self.cut += 1
        return self.made[place % len(self.made)]

    def _parts(self, box: Box) -> list[Box]:
        """Channels come apart first."""
        lengths = {axis: end - start for axis, (start, end) in enumerate(box) if end - start > 1}
        if not lengths:
            return []
        last = len(box) - 1
        axis = max(lengths, key=lambda axis: (self.is_channel[axis], lengths[axis] * (1 if axis == last else WIDE)))
        start, end = box[axis]
        edges = list(range(start, end + 1)) if self.is_channel[axis] else [start, self._middle(box, axis), end]
        return [(*box[:axis], ends, *box[axis + 1 :]) for ends in pairwise(edges)]

    def _middle(self, box: Box, axis: int) -> int:
        weights = self.weights[tuple(slice(*ends) for ends in box)]
        so_far = weights.sum(tuple(other for other in range(len(box)) if other != axis)).cumsum()
        return box[axis][0] + 1 + int(np.abs(so_far[:-1] - so_far[-1] / 2).argmin())
