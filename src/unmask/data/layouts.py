"""The same images with their axes as a model wants them."""

from collections.abc import Callable
from typing import Any

import numpy as np

from unmask.data.npz import Array

LAYOUTS: dict[str, Callable[[Array], Array]] = {
    "channels-first": lambda x: np.moveaxis(x, -1, 1),
    "channels-last": lambda x: np.moveaxis(x, 1, -1),
    "channel-added": lambda x: x[:, None],
    "channel-added-last": lambda x: x[..., None],
    "channel-dropped": lambda x: x[:, 0],
    "colour": lambda x: x.repeat(3, 1),
    "grey": lambda x: x[:, :1],
}


def candidates(shape: tuple[int, ...]) -> list[str]:
    """Those that lose nothing, the likeliest first."""
    if len(shape) < 3:
        return ["channel-added", *["channel-added-last"] * (len(shape) == 2)]
    if len(shape) > 3:
        return []
    first = ["channels-last", *["colour", "channel-dropped"] * (shape[0] == 1)] * (shape[0] in (1, 3))
    return ["channels-first"] * (shape[2] in (1, 3)) + first


class Rearranged:
    def __init__(self, rows: Any, layout: str) -> None:
        self._rows, self._move, self.dtype = rows, LAYOUTS[layout], rows.dtype
        self.shape = (rows.shape[0], *self._move(np.empty((0, *rows.shape[1:]))).shape[1:])

    def __len__(self) -> int:
        return int(self.shape[0])

    def __array__(self, dtype: Any = None, copy: Any = None) -> Array:
        return np.asarray(self[:], dtype)

    def __getitem__(self, rows: slice | Array) -> Array:
        return self._move(self._rows[rows])
