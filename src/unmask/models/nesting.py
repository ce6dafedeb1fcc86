"""Find the estimators within a model, and tell their library classes without importing a library."""

import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

DEEPEST = 12


def derives_from(value: Any, module: str, *names: str) -> bool:
    """Whether the value is an instance of one of the module's named classes. This never imports the module."""
    classes = (getattr(sys.modules.get(module), name, None) for name in names)
    return isinstance(value, tuple(own for own in classes if isinstance(own, type)))


def estimators_in(model: Any) -> Iterator[Any]:
    """The model, and whatever predicts within it: the steps of a pipeline, the members of an ensemble, a booster."""
    level, seen = [getattr(model, "__self__", model)], set[int]()
    for _ in range(DEEPEST):
        within = list[Any]()
        for value in level:
            if id(value) in seen:
                continue
            seen.add(id(value))
            if isinstance(value, list | tuple):
                within += value
            elif isinstance(value, dict):
                within += value.values()
            elif isinstance(value, np.ndarray):
                within += value.ravel().tolist() if value.dtype == object else []
            elif any(hasattr(type(value), name) for name in ("predict", "predict_proba", "decision_function")):
                yield value
                within += getattr(value, "__dict__", {}).values()
        level = within
