"""The classes and settings that the exact search understands. It proves nothing about any other."""

import inspect
import sys
from typing import Any

import numpy as np

from unmask.errors import imported
from unmask.models.nesting import derives_from, estimators_in
from unmask.provers.base import NoProof

Classes = dict[str, tuple[str, ...]]  # by module

CARTS: Classes = {"sklearn.tree": ("DecisionTreeClassifier", "ExtraTreeClassifier")}
REGRESSION_CARTS: Classes = {"sklearn.tree": ("DecisionTreeRegressor",)}
BOOSTERS: Classes = {"xgboost": ("Booster",), "lightgbm": ("Booster",)}
MODELS: Classes = {
    **CARTS,
    "sklearn.ensemble": (
        *("RandomForestClassifier", "ExtraTreesClassifier"),
        *("GradientBoostingClassifier", "HistGradientBoostingClassifier"),
    ),
    "xgboost": ("XGBClassifier", "XGBRFClassifier"),
    "lightgbm": ("LGBMClassifier",),
    "catboost": ("CatBoostClassifier",),
    "unmask.models.boosted": ("Boosted",),
}
PIPELINES: Classes = {"sklearn.pipeline": ("Pipeline",)}
COLUMNWISE: Classes = {
    **PIPELINES,
    "sklearn.compose": ("ColumnTransformer",),
    "sklearn.impute": ("SimpleImputer",),
    "sklearn.feature_selection": ("VarianceThreshold", "SelectKBest", "SelectFromModel"),
    "sklearn.preprocessing": (
        *("StandardScaler", "MinMaxScaler", "MaxAbsScaler", "RobustScaler", "QuantileTransformer", "PowerTransformer"),
        *("Binarizer", "OneHotEncoder", "OrdinalEncoder", "TargetEncoder", "FunctionTransformer"),
    ),
}
ANSWERING = ("predict", "predict_proba", "decision_function", "transform")

# Of scikit-learn's trees. Each either shapes the trees in training alone, or is looked at by the reader.
SETTINGS = {
    *("bootstrap", "categorical_features", "ccp_alpha", "class_weight", "criterion", "early_stopping", "init"),
    *("interaction_cst", "l2_regularization", "learning_rate", "loss", "max_bins", "max_depth", "max_features"),
    *("max_iter", "max_leaf_nodes", "max_samples", "min_impurity_decrease", "min_samples_leaf", "min_samples_split"),
    *("min_weight_fraction_leaf", "monotonic_cst", "n_estimators", "n_iter_no_change", "n_jobs", "oob_score"),
    *("random_state", "scoring", "splitter", "subsample", "tol", "validation_fraction", "verbose", "warm_start"),
}


def has_trees(model: Any) -> bool:
    """Whether an exact search might be expected of the model, so that the lack of one needs a reason."""
    families = [*MODELS.items(), *BOOSTERS.items(), ("sklearn.tree", ("BaseDecisionTree",))]
    return any(
        derives_from(part, module, *names) or (type(part).__name__ in names and names != ("Booster",))
        for part in estimators_in(model)
        for module, names in families
    )


def has_class(value: Any, classes: Classes) -> bool:
    """Whether the value is of one of these very classes, and not of a subclass or a namesake."""
    return any(
        type(value) is getattr(sys.modules.get(module), name, None) for module in classes for name in classes[module]
    )


def check_class(value: Any, classes: Classes) -> None:
    kind = type(value)
    if not has_class(value, classes):
        raise NoProof(
            f"{kind.__module__}.{kind.__name__} is not a class that the solver reads, and may predict otherwise"
        )
    replaced = [name for name in vars(value) if name in ANSWERING or inspect.isroutine(getattr(kind, name, None))]
    libraries = (kind.__module__.partition(".")[0], "sklearn")
    replaced += [
        name
        for name in ANSWERING
        if hasattr(kind, name)
        and str(getattr(getattr(kind, name), "__module__", "")).partition(".")[0] not in libraries
    ]
    if replaced:
        raise NoProof(f"the method {replaced[0]} of its {kind.__name__} has been replaced")


def check_step(step: Any) -> None:
    """A step before the trees must turn each column into features of its own."""
    if step is None or isinstance(step, str):
        return
    missing = getattr(step, "missing_values", np.nan)
    has_marker = isinstance(missing, int | float | np.number) and not np.isnan(missing)
    if not has_class(step, COLUMNWISE) or getattr(step, "func", None) is not None or has_marker:
        raise NoProof(f"the step {type(step).__name__} may mix columns or reorder their values")
    check_class(step, COLUMNWISE)


def check_sklearn_settings(model: Any) -> None:
    """A setting of a later version is accepted only at its default."""
    defaults = inspect.signature(type(model)).parameters
    for name, value in model.get_params(deep=False).items():
        if name not in SETTINGS and repr(value) != repr(defaults[name].default):
            raise NoProof(f"the solver does not know its setting {name}")


def check_lightgbm_settings(model: Any) -> None:
    """The estimator passes its settings on to each prediction. Those that a model file lists are for training."""
    lines = model.booster_.model_to_string(num_iteration=1).splitlines()
    training = [line[1:].partition(":")[0] for line in lines if line.startswith("[")]
    known = {*imported("lightgbm.basic")._ConfigAliases.get(*training), "class_weight", "importance_type", "silent"}
    if unknown := sorted(name for name, value in model.get_params().items() if name not in known and value):
        raise NoProof(f"its setting {unknown[0]} may change its predictions")
