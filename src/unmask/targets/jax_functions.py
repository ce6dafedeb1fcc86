"""The gradient of a function that is written in JAX, which is known by the arrays that it returns."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from unmask.data.npz import Array
from unmask.errors import first_line, imported

SIZES = (4, 16, 64, 128, 256, 512)


def is_jax_array(output: Any) -> bool:
    return "jax" in sys.modules and isinstance(output, sys.modules["jax"].Array)


class JaxFunction:
    """A JAX function with its gradient. JAX compiles for each shape, so `pads` fills batches up to a few sizes."""

    def __init__(self, function: Callable[[Any], Any], *, pads: bool) -> None:
        self.function, self.pads = function, pads

    def __call__(self, x: Array) -> Array:
        return np.asarray(self.function(self._padded(x, "edge")))[: len(x)]

    def gradient(self, x: Array, weights: Array) -> Array:
        output, pull_back = imported("jax").vjp(self.function, self._padded(x, "edge"))
        return np.asarray(pull_back(self._padded(weights, "constant").astype(output.dtype))[0])[: len(x)]

    def obstacle(self, x: Array, output: Any) -> str | None:
        """Why JAX cannot differentiate the function, if it cannot."""
        try:
            self.gradient(x, np.ones(output.shape, output.dtype))
        except Exception as error:
            return f"JAX cannot differentiate it ({first_line(error)[:200]})"
        return None

    def _padded(self, rows: Array, mode: Any) -> Array:
        size = next((size for size in SIZES if size >= len(rows) and self.pads), len(rows))
        return np.pad(rows, [(0, size - len(rows)), *[(0, 0)] * (rows.ndim - 1)], mode)
