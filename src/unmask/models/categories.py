"""The pandas categories that XGBoost, LightGBM and histogram boosting keep from training.

A booster splits on the codes of such a column. Given plain numbers, it takes them for codes, and is another model.
"""

import itertools
import json
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from unmask.errors import InputError, imported
from unmask.models.nesting import derives_from, estimators_in

# XGBoost's numbers for the types of its arrays. It refuses categories of another type than it was trained on.
INTEGER_TYPES = {9: "int8", 10: "uint8", 11: "int16", 13: "int32", 15: "int64"}


@dataclass(frozen=True)
class Categories:
    """The categories that one feature had in training."""

    values: Any  # a pandas Index in the order of the codes; None where the model has not kept them whole
    places: tuple[int, ...]  # the features that they may belong to, as LightGBM does not record which
    stored: tuple[list[int], bytes] | None = None  # what XGBoost has left of words beyond ASCII: offsets and text

    def stored_as(self, words: list[Any]) -> bool:
        """Whether these words fit what XGBoost stored. It counts characters but keeps bytes, and so loses the end."""
        if self.stored is None:
            return False
        (offsets, text), spelt = self.stored, [str(word) for word in words]
        lengths = [len(word) for word in spelt], [len(word.encode()) for word in spelt]
        fits = any([0, *itertools.accumulate(each)] == offsets for each in lengths)
        return fits and "".join(spelt).encode().startswith(text)


@dataclass(frozen=True)
class TrainedCategories:
    """The categories that one booster was trained on, in the order of its features."""

    library: Literal["xgboost", "lightgbm", "sklearn"]
    names: list[str]  # the names of all its features
    lists: list[Categories]
    declared: tuple[int, ...] = ()  # the features that it splits by sets
    ranges: dict[int, tuple[float, float]] = field(default_factory=dict)  # each feature's range in training


def booster_of(model: Any) -> Any:
    """The booster that reads the model's input as it comes, if there is one."""
    model = getattr(model, "__self__", model)
    if derives_from(model, "xgboost", "XGBModel") or derives_from(model, "lightgbm", "LGBMModel"):
        return getattr(model, "_Booster", None)
    if derives_from(model, "unmask.models.boosted", "Boosted"):
        return model.booster
    return model if _reader_for(model) else None


def trained_categories(model: Any) -> list[TrainedCategories]:
    """The categories of each booster within the model that was trained on any."""
    found = (read(part) for part in estimators_in(model) if (read := _reader_for(part)))
    return [own for own in found if own.lists]


def refuse_codes(model: Any) -> None:
    """Refuse to give an array to a model whose booster would take its numbers for the codes of categories."""
    if any(own.library != "sklearn" for own in trained_categories(model)):  # histogram boosting reads values
        raise InputError(
            "the model was trained on pandas categories, and would take the numbers of an array for their codes: "
            "audit it on a table with a threat file, or give a function that builds its DataFrame"
        )


def _reader_for(model: Any) -> Callable[[Any], TrainedCategories] | None:
    """The function that reads this booster's categories, or None for any other model."""
    if derives_from(model, "sklearn.ensemble", "HistGradientBoostingClassifier", "HistGradientBoostingRegressor"):
        return _histogram
    if derives_from(model, "xgboost", "Booster"):
        return _xgboost
    return _lightgbm if derives_from(model, "lightgbm", "Booster") else None


def _histogram(model: Any) -> TrainedCategories:
    names = list(getattr(model, "feature_names_in_", ()))
    if not names or model.is_categorical_ is None:
        return TrainedCategories("sklearn", names, [])
    index, encoder = imported("pandas").Index, model._preprocessor.named_transformers_["encoder"]
    pairs = zip(encoder.categories_, np.flatnonzero(model.is_categorical_).tolist(), strict=True)
    return TrainedCategories("sklearn", names, [Categories(index(values).dropna(), (at,)) for values, at in pairs])


def _xgboost(booster: Any) -> TrainedCategories:
    names = list(booster.feature_names or ())
    places = [at for at, kind in enumerate(booster.feature_types or ()) if kind == "c"]
    if not names or not places:  # without names it was trained on an array, which held the codes themselves
        return TrainedCategories("xgboost", names, [])
    try:
        trees = json.loads(bytes(booster.save_raw("json")))["learner"]["gradient_booster"]
        entries = trees.get("gbtree", trees)["model"]["cats"]["enc"]
    except (KeyError, ValueError):  # versions before 3.1 keep none, and later ones fail to write wide unsigned types
        entries = []
    return TrainedCategories("xgboost", names, [_xgboost_entry(entries[at] if entries else {}, at) for at in places])


def _xgboost_entry(entry: dict[str, Any], at: int) -> Categories:
    index = imported("pandas").Index
    if entry.get("type") in INTEGER_TYPES:
        return Categories(index(entry["values"], dtype=INTEGER_TYPES[entry["type"]]), (at,))
    if not (offsets := entry.get("offsets")):
        return Categories(None, (at,))
    if not (text := bytes(byte % 256 for byte in entry["values"])).isascii():
        return Categories(None, (at,), (offsets, text))
    return Categories(index([text[start:end].decode() for start, end in itertools.pairwise(offsets)]), (at,))


def _lightgbm(booster: Any) -> TrainedCategories:
    names = booster.feature_name()
    if not booster.pandas_categorical:
        return TrainedCategories("lightgbm", names, [])
    infos = booster.dump_model(num_iteration=1)["feature_infos"]  # it leaves out features that were never of use
    known = {at: infos[name] for at, name in enumerate(names) if name in infos}
    ranges = {at: (info["min_value"], info["max_value"]) for at, info in known.items()}

    def may_hold_codes(at: int, count: int) -> bool:
        return all(-1 <= end < count and end == int(end) for end in ranges.get(at, ()))

    index = imported("pandas").Index
    lists = [
        Categories(index(values), tuple(at for at in range(len(names)) if may_hold_codes(at, len(values))))
        for values in booster.pandas_categorical
    ]
    stated = booster.model_to_string(num_iteration=1).partition("[categorical_feature: ")[2].partition("]")[0]
    declared = {int(at) for at in stated.split(",") if at.isdecimal()} | {at for at in known if known[at]["values"]}
    return TrainedCategories("lightgbm", names, lists, tuple(sorted(declared)), ranges)
