"""Find labels that differ only in letter case or spaces, and so most likely name one class."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np

from unmask.data.cells import folded
from unmask.data.npz import Array


def alike(labels: Array) -> list[list[str]]:
    """The groups of labels that differ only in case or spaces, each with its commonest spelling first."""
    groups = defaultdict(list)
    for name, _ in Counter(labels.tolist()).most_common() if labels.dtype.kind == "U" else ():
        groups[folded(name)].append(name)
    return [names for names in groups.values() if len(names) > 1]


def unified(labels: Array, classes: Iterable[Any], preferred: Iterable[Any]) -> tuple[Array, list[list[str]]]:
    """The labels with one spelling for each group, and those groups with that spelling first.

    A group of which `classes` lists several is left as it is. Otherwise the spelling is that of `classes`, that of
    `preferred` or the commonest.
    """
    known, wanted, merged = {*map(str, classes)}, {*map(str, preferred)}, []
    for names in alike(labels):
        if len(known & {*names}) < 2:
            merged.append(sorted(names, key=lambda name: (name not in known, name not in wanted)))
            labels = np.where(np.isin(labels, names), merged[-1][0], labels)
    return labels, merged


def described(groups: list[list[str]]) -> str:
    return "; ".join(" and ".join(map(repr, names[:5])) for names in groups[:5])
