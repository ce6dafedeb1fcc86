"""Read the trees of scikit-learn, XGBoost and LightGBM classifiers. Whatever is not known here is refused."""

import json
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy

from unmask.data.npz import Array
from unmask.models.boosted import Boosted, best_rounds
from unmask.models.nesting import derives_from
from unmask.provers.base import NoProof
from unmask.provers.trees import supported
from unmask.provers.trees.catboost_trees import read_catboost
from unmask.provers.trees.ensemble import Ensemble, Nodes

CATEGORICAL = "its trees split on sets of categories, or on their codes; put an encoder before them"
# With these, the class changes where the sum of the leaves does. A regressor's scores are cut at 0.5 instead.
XGBOOST_OBJECTIVES = {"binary:logistic", "binary:hinge", "reg:logistic", "multi:softprob", "multi:softmax"}
LIGHTGBM_OBJECTIVES = {"binary", "cross_entropy", "multiclass", "multiclassova"}
XGBOOST_ENTRIES = {
    *("name", "model", "gbtree", "weight_drop", "cats", "gbtree_model_param", "iteration_indptr", "tree_info", "trees"),
    *("base_weights", "categories", "categories_nodes", "categories_segments", "categories_sizes", "default_left"),
    *("id", "left_children", "loss_changes", "parents", "right_children", "split_conditions", "split_indices"),
    *("split_type", "sum_hessian", "tree_param"),
}
LIGHTGBM_ENTRIES = {
    *("split_index", "split_feature", "split_gain", "threshold", "decision_type", "default_left", "missing_type"),
    *("internal_value", "internal_weight", "internal_count", "left_child", "right_child"),
    *("leaf_index", "leaf_value", "leaf_weight", "leaf_count"),
}
LIGHTGBM_ZERO = float(np.float32(1e-35))


def read_trees(model: Any) -> Ensemble:
    supported.check_class(model, supported.MODELS)
    if isinstance(model, Boosted):
        if derives_from(model.booster, "xgboost", "Booster"):
            return _xgboost(model.booster, model.predict, model.rounds, model.missing)
        return _lightgbm(model.booster, model.predict)
    if derives_from(model, "catboost", "CatBoostClassifier"):
        return read_catboost(model)
    if callable(getattr(model, "objective", None)):
        raise NoProof("its objective is a function of its own")
    if derives_from(model, "xgboost", "XGBModel"):
        booster = model.get_booster()
        return _xgboost(booster, lambda x: model.predict(x, output_margin=True), best_rounds(booster), model.missing)
    if derives_from(model, "lightgbm", "LGBMModel"):
        supported.check_lightgbm_settings(model)
        return _lightgbm(model.booster_, lambda x: model.predict(x, raw_score=True))
    supported.check_sklearn_settings(model)
    if derives_from(model, "sklearn.ensemble", "GradientBoostingClassifier"):
        return _gradient_boosting(model)
    if derives_from(model, "sklearn.ensemble", "HistGradientBoostingClassifier"):
        return _histogram(model)
    return _forest(model)


def _check_objective(name: Any, known: set[str]) -> None:
    if name not in known:
        raise NoProof(f"with the objective {name}, the largest sum of leaves need not be its answer")


def _check_entries(entries: set[str], known: set[str]) -> None:
    if unknown := sorted(entries - known):
        raise NoProof(f"the solver does not know the entry {unknown[0]} of its trees")


def _class_values(values: Array, column: int, outputs: int) -> Array:
    """Puts a tree's values in the column of the class that it scores. A single output is that of the second class."""
    return np.outer(values, np.eye(max(2, outputs))[column if outputs > 1 else 1])


def _cart(member: Any, classes: supported.Classes) -> Nodes:
    supported.check_class(member, classes)
    if member.n_outputs_ > 1:
        raise NoProof("it predicts several labels at once")
    tree = member.tree_
    missing_left = tree.missing_go_to_left.astype(bool)
    return Nodes(tree.feature, tree.threshold, tree.children_left, tree.children_right, missing_left, tree.value[:, 0])


def _forest(model: Any) -> Ensemble:
    trees = [_cart(member, supported.CARTS) for member in getattr(model, "estimators_", [model])]
    trees = [tree._replace(value=tree.value / tree.value.sum(1, keepdims=True)) for tree in trees]
    return Ensemble.of(
        trees,
        lambda x: len(trees) * model.predict_proba(x),
        single=True,
        votes=True,
        probabilities=lambda scores: scores / len(trees),
    )


def _gradient_boosting(model: Any) -> Ensemble:
    _check_objective(model.loss, {"log_loss", "exponential"})
    if model.init not in (None, "zero"):
        raise NoProof("its trees start from another estimator")
    if model.init_ != "zero":
        supported.check_class(model.init_, {"sklearn.dummy": ("DummyClassifier",)})
    trees = []
    for stage in model.estimators_:
        for column, tree in enumerate(_cart(member, supported.REGRESSION_CARTS) for member in stage):
            trees.append(tree._replace(value=_class_values(model.learning_rate * tree.value[:, 0], column, len(stage))))
    return Ensemble.of(trees, model.decision_function, single=True)


def _histogram(model: Any) -> Ensemble:
    _check_objective(model.loss, {"log_loss"})
    if model.is_categorical_ is not None and model.is_categorical_.any():
        raise NoProof(CATEGORICAL)
    trees = []
    for stage in model._predictors:
        for column, predictor in enumerate(stage):
            supported.check_class(predictor, {"sklearn.ensemble._hist_gradient_boosting.predictor": ("TreePredictor",)})
            nodes = predictor.nodes
            left, right = (np.where(nodes["is_leaf"], -1, nodes[side].astype(np.int64)) for side in ("left", "right"))
            values, missing_left = _class_values(nodes["value"], column, len(stage)), nodes["missing_go_to_left"] > 0
            trees.append(Nodes(nodes["feature_idx"], nodes["num_threshold"], left, right, missing_left, values))
    return Ensemble.of(trees, model.decision_function, single=False)


def _xgboost(booster: Any, scores: Callable[[Any], Any], rounds: int, missing: float | None) -> Ensemble:
    supported.check_class(booster, supported.BOOSTERS)
    if missing is not None and not np.isnan(missing):
        raise NoProof(f"it reads {missing:g} as missing")
    if "c" in (booster.feature_types or ()):
        raise NoProof(CATEGORICAL)
    learner = json.loads(bytes(booster.save_raw("json")))["learner"]
    _check_objective(objective := learner["objective"]["name"], XGBOOST_OBJECTIVES)
    if (outer := learner["gradient_booster"])["name"] not in ("gbtree", "dart"):
        raise NoProof(f"its booster is {outer['name']}")
    model, sizes, trees = outer.get("gbtree", outer)["model"], learner["learner_model_param"], []
    if int(sizes["num_target"]) > 1 or any(int(tree["tree_param"]["size_leaf_vector"]) > 1 for tree in model["trees"]):
        raise NoProof("it predicts several labels at once, or has several values in a leaf")
    _check_entries({*outer, *model}.union(*model["trees"]), XGBOOST_ENTRIES)
    count = model["iteration_indptr"][rounds or -1]
    weights = outer.get("weight_drop") or model.get("weight_drop") or [1.0] * count  # of DART
    for tree, column, weight in zip(model["trees"][:count], model["tree_info"], weights, strict=False):
        if any(tree["split_type"]):
            raise NoProof(CATEGORICAL)
        numbers = np.array(tree["split_conditions"], np.float32).astype(np.float64)  # at a leaf, its value
        feature, left, right = (np.array(tree[key]) for key in ("split_indices", "left_children", "right_children"))
        values = _class_values(weight * numbers, column, int(sizes["num_class"]))
        trees.append(Nodes(feature, numbers, left, right, np.array(tree["default_left"], bool), values))
    hinge = {"probabilities": lambda sums: np.eye(2)[sums.argmax(1)]} if objective == "binary:hinge" else {}
    return Ensemble.of(trees, scores, single=True, strict=True, **hinge)


def _lightgbm(booster: Any, scores: Callable[[Any], Any]) -> Ensemble:
    supported.check_class(booster, supported.BOOSTERS)
    if booster.pandas_categorical:
        raise NoProof(CATEGORICAL)
    dump, trees = booster.dump_model(), []  # up to the best iteration, as it predicts
    objective, *settings = dump.get("objective", "custom").split()
    _check_objective(objective, LIGHTGBM_OBJECTIVES)
    outputs = dump["num_tree_per_iteration"]
    for index, tree in enumerate(dump["tree_info"]):
        nodes, lines = [tree["tree_structure"]], []
        for node in nodes:  # it grows as children are found
            if "leaf_coeff" in node:
                raise NoProof("its leaves are linear")
            _check_entries(set(node), LIGHTGBM_ENTRIES)
            if "split_feature" not in node:
                lines.append((0, 0.0, -1, -1, False, node["leaf_value"]))
                continue
            if node["decision_type"] != "<=" or node["missing_type"] not in ("None", "NaN"):
                raise NoProof(CATEGORICAL if node["decision_type"] != "<=" else "it reads 0 as missing")
            missing_left = node["default_left"] if node["missing_type"] == "NaN" else node["threshold"] >= 0
            threshold = np.inf if node["threshold"] >= 1e300 else node["threshold"]  # as the dump writes infinity
            lines.append((node["split_feature"], threshold, len(nodes), len(nodes) + 1, missing_left, 0.0))
            nodes += [node["left_child"], node["right_child"]]
        read = Nodes(*map(np.array, zip(*lines, strict=True)))
        trees.append(read._replace(value=_class_values(read.value, index % outputs, outputs)))
    slope = float(dict(setting.split(":") for setting in settings).get("sigmoid", 1))
    slope /= len(trees) // outputs if dump["average_output"] else 1

    def probabilities(sums: Array) -> Array:
        logits = slope * sums
        return np.asarray(
            scipy.special.expit(logits) if objective == "multiclassova" else scipy.special.softmax(logits, 1)
        )

    return Ensemble.of(trees, scores, single=False, zero=LIGHTGBM_ZERO, probabilities=probabilities)
