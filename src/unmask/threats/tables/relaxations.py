"""The same threat with one kind of constraint lifted, and the threat that ignores them all.

A threat with one kind lifted allows every change that the threat itself does, at no higher cost.
"""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from unmask.threats.tables.constraints import Constraints, deviation
from unmask.threats.tables.threat_file import NUMERIC, Feature

FEATURE_SPACE = "feature space"


def relaxed(constraints: Constraints, given: list[int]) -> dict[str, Constraints | None]:
    """The relaxed threats by name; None where there is no such constraint. Lifting the cost needs only more budget."""
    file, table = constraints.file, constraints.table

    def variant(features: dict[str, Feature], *, alone: bool = False, **changes: Any) -> Constraints | None:
        other = file.model_copy(update={"features": features if alone else file.features | features, **changes})
        return None if other == file or not other.features else Constraints.of(other, table, loose=True)

    def freed(columns: Iterable[int]) -> dict[str, Feature]:
        return {table.names[at]: feature for at in columns if (feature := _as_observed(constraints, at))}

    both_ways, real = {}, {}
    for number in constraints.numbers:
        feature, (low, high) = number.feature, _observed(constraints, number.column)
        if feature.direction != "both":  # the new way has no stated end, so it ends where the data do
            rises = feature.direction == "increase"
            ends = {"min": min(low, feature.max)} if rises else {"max": max(high, feature.min)}
            ends = {key: end for key, end in ends.items() if math.isinf(getattr(feature, key))}
            both_ways[number.name] = feature.model_copy(update={"direction": "both", **ends})
        real[number.name] = feature.model_copy(update={"type": "real"})
    frozen = [at for at in given if at not in constraints.free and at not in constraints.derived]
    anywhere = {
        name: feature.model_copy(update={"type": "real", "cost": 0.0, "max_change": file.feature_space * spread})
        for name, feature in freed(given).items()
        if feature.type in NUMERIC and (spread := deviation(table.values[:, table.position(name, "the table")]))
    }
    return {
        "direction": variant(both_ways),
        "integers": variant(real),
        "consistency": variant(freed(constraints.derived), rules=[]),
        "frozen columns": variant(freed(frozen)),
        FEATURE_SPACE: variant(anywhere, alone=True, rules=[], derived={}),
    }


def _as_observed(constraints: Constraints, at: int) -> Feature | None:
    """A feature that lets the column take any value like those in the table, at the default cost."""
    column, (low, high) = constraints.table.columns[at], _observed(constraints, at)
    if not low < high:
        return None
    if column.kind == "text":
        return Feature(type="category")
    return Feature(type="real" if column.kind == "real" else "integer", min=low, max=high)


def _observed(constraints: Constraints, at: int) -> tuple[float, float]:
    values = constraints.table.values[:, at]
    finite = values[np.isfinite(values)]
    return (float(finite.min()), float(finite.max())) if len(finite) else (0.0, 0.0)
