"""Notice an XGBoost model that may have been trained with a number for "missing", which its file no longer says.

The trees show which features had missing values in training: only for those does the default direction vary.
"""

import json
import re
from typing import Any

import numpy as np

from unmask.data.npz import Array
from unmask.errors import InputError

_USUAL_MARKER = re.compile(r"0|-\d+|9{2,}")


def refuse_unstated_marker(booster: Any, rows: Array) -> None:
    """Refuse rows that have no NaN where training had missing values, and have a number there that may mean one."""
    if rows.shape[1] != booster.num_features():
        return
    splits = _numeric_splits(booster)
    had_gaps = [at for at, (_, default_left) in splits.items() if len(set(default_left)) > 1]
    if np.isnan(rows[:, had_gaps]).any():
        return
    for at in had_gaps:
        column, name = rows[:, at], booster.feature_names[at] if booster.feature_names else at
        for value in sorted({column.min(), column.max(), *column[column == 0][:1]}):
            usual = value % 1 == 0 and _USUAL_MARKER.fullmatch(f"{value:.0f}")
            if usual and not _is_split_on(value, rows, splits):
                raise InputError(
                    f"feature {name!r} had missing values in training and here has {value:.0f} but no NaN, and "
                    f"XGBoost's file does not say what `missing` was: give --model-args missing={value:.0f} if that "
                    "number means missing, or else missing=nan"
                )


def _numeric_splits(booster: Any) -> dict[int, tuple[list[float], list[int]]]:
    """For each feature, the cut and the default direction of each of its splits."""
    outer = json.loads(bytes(booster.save_raw("json")))["learner"]["gradient_booster"]
    splits, features = dict[int, tuple[list[float], list[int]]](), booster.num_features()
    for tree in outer.get("gbtree", outer)["model"].get("trees", ()):
        for node, child in enumerate(tree["left_children"]):
            pruned = tree["split_indices"][node] >= features
            if child >= 0 and not pruned and not tree["split_type"][node]:
                cuts, default_left = splits.setdefault(tree["split_indices"][node], ([], []))
                cuts.append(tree["split_conditions"][node])
                default_left.append(tree["default_left"][node])
    return splits


def _is_split_on(value: float, rows: Array, splits: dict[int, tuple[list[float], list[int]]]) -> bool:
    """Whether some tree parts this number from the next whole one, so that it was a plain value in training."""
    least_of = [at for at in splits if rows[:, at].min() == value and (rows[:, at] % 1 == 0).all()]
    return any({value + 0.5, value + 1} & set(splits[at][0]) for at in least_of)
