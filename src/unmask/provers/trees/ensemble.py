"""The trees of any library, in one form."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import scipy

from unmask.data.npz import Array


class Nodes(NamedTuple):
    feature: Array
    threshold: Array
    left: Array  # -1 at a leaf
    right: Array
    missing_left: Array
    value: Array  # (nodes, classes)


@dataclass(frozen=True)
class Ensemble:
    """A row's scores are a constant plus the values of its leaves."""

    nodes: Nodes
    roots: Array
    scores: Callable[[Any], Array]  # by the library itself
    single: bool  # it compares in float32
    strict: bool = False  # a value at the threshold goes right
    zero: float = 0  # a value this small is read as 0
    votes: bool = False  # a leaf's values are shares of a vote, and a tie goes to the earlier class
    probabilities: Callable[[Array], Array] = lambda scores: scipy.special.softmax(scores, 1)

    @classmethod
    def of(cls, trees: list[Nodes], scores: Callable[[Any], Any], **settings: Any) -> "Ensemble":
        roots = np.cumsum([0, *(len(tree.left) for tree in trees[:-1])])
        shifted = [
            tree._replace(left=np.where(tree.left < 0, -1, tree.left + root), right=tree.right + root)
            for tree, root in zip(trees, roots, strict=True)
        ]

        def per_class(x: Any) -> Array:
            values = np.asarray(scores(x), np.float64)
            return values if values.ndim == 2 else np.column_stack([np.zeros(len(values)), values])

        return cls(Nodes(*map(np.concatenate, zip(*shifted, strict=True))), roots, per_class, **settings)

    def goes_left(self, nodes: Array, values: Array) -> Array:
        with np.errstate(over="ignore"):
            values = values.astype(np.float32) if self.single else values
        values = np.where(np.abs(values) <= self.zero, 0, values)
        threshold = self.nodes.threshold[nodes]
        left = values < threshold if self.strict else values <= threshold
        return np.where(np.isnan(values), self.nodes.missing_left[nodes], left)

    def reachable(self, can_left: Array, can_right: Array) -> Array:
        """The nodes that can be reached, in order of depth."""
        nodes, levels = self.nodes, [self.roots]
        while len(inner := levels[-1][nodes.left[levels[-1]] >= 0]):
            levels.append(np.concatenate([nodes.left[inner[can_left[inner]]], nodes.right[inner[can_right[inner]]]]))
        return np.concatenate(levels)

    def sums(self, count: int, goes_left: Callable[[Array, Array], Array]) -> Array:
        """Sums the leaves that each of `count` rows reaches. `goes_left` is given rows and the node of each."""
        nodes, sums = self.nodes, np.zeros((count, self.nodes.value.shape[1]))
        rows, at = np.arange(count).repeat(len(self.roots)), np.tile(self.roots, count)
        while len(at):
            leaf = nodes.left[at] < 0
            np.add.at(sums, rows[leaf], nodes.value[at[leaf]])
            rows, at = rows[~leaf], at[~leaf]
            at = np.where(goes_left(rows, at), nodes.left[at], nodes.right[at])
        return sums
