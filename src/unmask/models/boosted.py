"""Boosted trees from their libraries' own files, and bare boosters. Their scikit-learn forms are estimators."""

import json
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from unmask.errors import imported
from unmask.models.categories import refuse_codes
from unmask.targets.fingerprint import weights_hash
from unmask.targets.traits import Traits


class Boosted:
    """A bare booster as an estimator whose `predict` gives a classifier's raw margins, or a regressor's values."""

    def __init__(self, booster: Any, margins: Callable[[Any], Any], names: list[str] | None, objective: str) -> None:
        self.booster, self.margins, self.feature_names_in_ = booster, margins, names
        self.takes_arrays = False  # until `refuse_codes` has passed it
        plain = not re.search(r"hinge|ova|lambda|sigmoid:(?!1\b(?!\.))", objective)
        digest, regression = partial(str, weights_hash(booster)), not _classifies(objective)
        self.traits = Traits(output="logits", calibrated=plain, digest=digest, regression=regression)

    def predict(self, x: Any) -> Any:
        if not isinstance(x, np.ndarray):
            return self.margins(x)
        if not self.takes_arrays:
            refuse_codes(self)
            self.takes_arrays = True
        return self.margins(x.reshape(len(x), -1))


def _classifies(objective: str) -> bool:
    return objective.startswith(("binary", "multi", "cross_entropy", "reg:logistic"))


def rounds_used(booster: Any) -> int:
    """How many rounds XGBoost should predict with, or 0 for all. Early stopping keeps those after the best."""
    best = booster.attr("best_iteration")
    return 0 if best is None else min(int(best) + 1, booster.num_boosted_rounds())


def from_booster(model: Any) -> Boosted | None:
    library = type(model).__module__.partition(".")[0] if type(model).__name__ == "Booster" else None
    if library is not None and "predict" in vars(model):  # its margins would pass over that function
        return None
    if library == "xgboost":
        objective = json.loads(model.save_config())["learner"]["objective"]["name"]
        kind = "margin" if _classifies(objective) else "value"
        options = {"iteration_range": (0, rounds_used(model)), "predict_type": kind, "validate_features": False}
        return Boosted(model, lambda x: model.inplace_predict(x, **options), model.feature_names, objective)
    if library == "lightgbm":
        objective = model.dump_model(num_iteration=1).get("objective", "custom")
        return Boosted(
            model, lambda x: model.predict(x, raw_score=_classifies(objective)), model.feature_name(), objective
        )
    return None


def read_booster(path: Path) -> Any:
    suffix = path.suffix.lower()
    if suffix == ".cbm" or (suffix == ".json" and b'"features_info"' in path.read_bytes()):
        return _read_catboost(path, "cbm" if suffix == ".cbm" else "json")
    if suffix == ".txt":
        return imported("lightgbm", "trees").Booster(model_file=str(path))
    return imported("xgboost", "trees").Booster(model_file=str(path))


def _read_catboost(path: Path, form: str) -> Any:
    catboost = imported("catboost", "catboost")
    classifies = len(catboost.CatBoost().load_model(str(path), form).classes_)
    return (catboost.CatBoostClassifier if classifies else catboost.CatBoostRegressor)().load_model(str(path), form)
