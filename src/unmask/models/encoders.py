"""What a scikit-learn model records about the columns that it was fitted on: their categories, and which it drops."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from unmask.errors import imported
from unmask.models.nesting import derives_from

Names = list[str]


def listed_categories(model: Any, names: Names) -> dict[str, list[Any]]:
    """The categories of each column that reaches an encoder as it is. `names` are those of the model's columns."""
    listed = defaultdict[str, list[Any]](list)
    for name, categories in _encoded(model, names):
        listed[name] += categories
    return dict(listed)


def dropped_columns(model: Any, names: Names) -> set[str]:
    """The columns that the model's first step leaves out."""
    first = _steps(model)[0]
    if not derives_from(first, "sklearn.compose", "ColumnTransformer"):
        return set()
    return set(names).difference(*(chosen for _, chosen in _branches(first, names)))


def _steps(model: Any) -> list[Any]:
    model = getattr(model, "__self__", model)
    model = getattr(model, "best_estimator_", model)
    if not derives_from(model, "sklearn.pipeline", "Pipeline"):
        return [model]
    return [step for _, part in model.steps if part not in (None, "passthrough") for step in _steps(part)] or [None]


def _branches(transformer: Any, names: Names) -> Iterator[tuple[Any, Names]]:
    """Each part of a ColumnTransformer that is not dropped, with the names of its columns."""
    series = imported("pandas").Series(names, index=names)
    for _, part, choice in transformer.transformers_:
        if isinstance(part, str) and part == "drop":
            continue
        if isinstance(choice, slice):
            by_name = isinstance(choice.start, str) or isinstance(choice.stop, str)
        else:
            choice = np.atleast_1d(choice).tolist()
            by_name = all(isinstance(entry, str) for entry in choice)
        yield part, (series.loc if by_name else series.iloc)[choice].tolist()


def _encoded(model: Any, names: Names) -> Iterator[tuple[str, list[Any]]]:
    """Any step but an imputer of missing cells may respell a word, so no encoder behind one is looked at."""
    for step in _steps(model):
        if getattr(step, "n_features_in_", None) != len(names):
            return
        if derives_from(step, "sklearn.impute", "SimpleImputer") and imported("pandas").isna(step.missing_values):
            names = step.get_feature_names_out(getattr(step, "feature_names_in_", names)).tolist()
            continue
        if derives_from(step, "sklearn.compose", "ColumnTransformer"):
            for part, chosen in _branches(step, names):
                yield from _encoded(part, chosen)
        elif derives_from(step, "sklearn.preprocessing", "OneHotEncoder", "OrdinalEncoder", "TargetEncoder"):
            yield from zip(names, (categories.tolist() for categories in step.categories_), strict=True)
        return
