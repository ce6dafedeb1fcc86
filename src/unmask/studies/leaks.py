"""Find the columns of a table that give its label away, as a column with the kind of each attack does."""

import numpy as np

from unmask.data.npz import Array

FEWEST_ROWS = 20  # outside the commonest class; fewer can agree with a column by chance
MOST_WRONG = 0.01  # of those rows, since labels have slips


def gives_away(values: Array, labels: Array) -> bool:
    """Whether these columns hold a few values, each of which goes with one label."""
    kinds = np.unique(np.nan_to_num(values, nan=np.inf), axis=0, return_inverse=True)[1].ravel()
    classes, sizes = np.unique(labels, return_inverse=True, return_counts=True)[1:]
    if (others := len(labels) - sizes.max()) < FEWEST_ROWS or kinds.max() >= min(len(labels) / 5, 10 * len(sizes) + 50):
        return False
    np.add.at(counts := np.zeros((kinds.max() + 1, len(sizes)), np.int64), (kinds, classes), 1)
    return bool(len(labels) - counts.max(1).sum() <= MOST_WRONG * others)


def separates(values: Array, labels: Array) -> bool:
    """Whether every class has a range of this column to itself. A real feature may, so this is no proof of a leak."""
    classes, sizes = np.unique(labels, return_inverse=True, return_counts=True)[1:]
    if len(labels) - sizes.max() < FEWEST_ROWS or not np.isfinite(values).all():
        return False
    order = np.argsort(values, kind="stable")
    changes = np.flatnonzero(np.diff(classes[order]))
    return len(changes) == len(sizes) - 1 and bool((np.diff(values[order])[changes] > 0).all())
