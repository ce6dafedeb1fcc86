"""The trees of scikit-learn, XGBoost and LightGBM classifiers, in one form."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from unmask.data.npz import Array

CATEGORICAL = "its trees split on sets of categories; put an encoder before them"
# With these, the class changes where the sum of the leaves does. A regressor's scores are cut at 0.5 instead.
BY_MARGIN = {
    *("binary:logistic", "binary:hinge", "reg:logistic", "multi:softprob", "multi:softmax"),
    *("binary", "cross_entropy", "multiclass", "multiclassova"),
}


class NotExact(Exception):
    """Why there is no exact search for a model. An empty reason means that it has no trees."""


class Nodes(NamedTuple):
    feature: Array
    threshold: Array
    left: Array  # -1 at a leaf
    right: Array
    missing_left: Array
    value: Array  # (nodes, classes)


@dataclass(frozen=True)
class Ensemble:
    """A row's scores are a constant plus the values of its leaves."""

    nodes: Nodes
    roots: Array
    scores: Callable[[Any], Array]  # by the library itself
    single: bool  # it compares in float32
    strict: bool = False  # a value at the threshold goes right

    @classmethod
    def of(cls, trees: list[Nodes], scores: Callable[[Any], Any], **comparison: bool) -> "Ensemble":
        roots = np.cumsum([0, *(len(tree.left) for tree in trees[:-1])])
        shifted = [
            tree._replace(left=np.where(tree.left < 0, -1, tree.left + root), right=tree.right + root)
            for tree, root in zip(trees, roots, strict=True)
        ]

        def per_class(x: Any) -> Array:
            values = np.asarray(scores(x), np.float64)
            return values if values.ndim == 2 else np.column_stack([np.zeros(len(values)), values])

        return cls(Nodes(*map(np.concatenate, zip(*shifted, strict=True))), roots, per_class, **comparison)

    def goes_left(self, nodes: Array, values: Array) -> Array:
        with np.errstate(over="ignore"):
            values = values.astype(np.float32) if self.single else values
        threshold = self.nodes.threshold[nodes]
        left = values < threshold if self.strict else values <= threshold
        return np.where(np.isnan(values), self.nodes.missing_left[nodes], left)

    def levels(self, can_left: Array, can_right: Array) -> Iterator[Array]:
        """The nodes that can be reached, depth by depth."""
        level = self.roots
        while len(level):
            yield level
            level = level[self.nodes.left[level] >= 0]
            level = np.concatenate([self.nodes.left[level[can_left[level]]], self.nodes.right[level[can_right[level]]]])


def read_trees(model: Any) -> Ensemble:
    library, name = type(model).__module__.partition(".")[0], type(model).__name__
    if (library, name) == ("unmask", "Boosted"):
        is_xgboost = hasattr(model.booster, "save_raw")
        return (_xgboost if is_xgboost else _lightgbm)(model.booster, model.predict)
    if library == "xgboost" and hasattr(model, "get_booster"):
        if model.missing is not None and not np.isnan(model.missing):
            raise NotExact(f"it reads {model.missing} as missing")
        booster = model.get_booster()
        _check_objective(json.loads(booster.save_config())["learner"]["objective"]["name"])
        booster = booster[: model.best_iteration + 1] if hasattr(model, "best_iteration") else booster
        return _xgboost(booster, lambda x: model.predict(x, output_margin=True))
    if library == "lightgbm" and hasattr(model, "booster_"):
        _check_objective(model.booster_.dump_model(num_iteration=1).get("objective", "custom").split()[0])
        return _lightgbm(model.booster_, lambda x: model.booster_.predict(x, raw_score=True))
    if library != "sklearn":
        raise NotExact("")
    if name in ("DecisionTreeClassifier", "ExtraTreeClassifier", "RandomForestClassifier", "ExtraTreesClassifier"):
        members = [member.tree_ for member in getattr(model, "estimators_", [model])]
        trees = [_cart(tree, tree.value[:, 0] / tree.value[:, 0].sum(1, keepdims=True)) for tree in members]
        return Ensemble.of(trees, lambda x: len(trees) * model.predict_proba(x), single=True)
    if name == "GradientBoostingClassifier":
        if model.init not in (None, "zero"):
            raise NotExact("its trees start from another estimator")
        trees = [
            _cart(member.tree_, _scoring(model.learning_rate * member.tree_.value[:, 0, 0], column, len(stage)))
            for stage in model.estimators_
            for column, member in enumerate(stage)
        ]
        return Ensemble.of(trees, model.decision_function, single=True)
    if name == "HistGradientBoostingClassifier":
        return _histogram(model)
    raise NotExact("")


def _check_objective(name: str) -> None:
    if name not in BY_MARGIN:
        raise NotExact(f"with the objective {name}, the largest sum of leaves need not be its answer")


def _scoring(values: Array, column: int, outputs: int) -> Array:
    """A tree that scores one class. A single output is that of the second class."""
    return np.outer(values, np.eye(max(2, outputs))[column if outputs > 1 else 1])


def _cart(tree: Any, values: Array) -> Nodes:
    missing_left = tree.missing_go_to_left.astype(bool)
    return Nodes(tree.feature, tree.threshold, tree.children_left, tree.children_right, missing_left, values)


def _histogram(model: Any) -> Ensemble:
    if model.is_categorical_ is not None and model.is_categorical_.any():
        raise NotExact(CATEGORICAL)
    trees = []
    for stage in model._predictors:
        for column, nodes in enumerate(predictor.nodes for predictor in stage):
            left, right = (np.where(nodes["is_leaf"], -1, nodes[side].astype(np.int64)) for side in ("left", "right"))
            values, missing_left = _scoring(nodes["value"], column, len(stage)), nodes["missing_go_to_left"] > 0
            trees.append(Nodes(nodes["feature_idx"], nodes["num_threshold"], left, right, missing_left, values))
    return Ensemble.of(trees, model.decision_function, single=False)


def _xgboost(booster: Any, scores: Callable[[Any], Any]) -> Ensemble:
    learner = json.loads(bytes(booster.save_raw("json")))["learner"]
    if learner["gradient_booster"]["name"] != "gbtree":
        raise NotExact(f"its booster is {learner['gradient_booster']['name']}")
    model, outputs, trees = learner["gradient_booster"]["model"], int(learner["learner_model_param"]["num_class"]), []
    for tree, column in zip(model["trees"], model["tree_info"], strict=True):
        if any(tree["split_type"]):
            raise NotExact(CATEGORICAL)
        numbers = np.array(tree["split_conditions"], np.float32).astype(np.float64)  # at a leaf, its value
        feature, left, right = (np.array(tree[key]) for key in ("split_indices", "left_children", "right_children"))
        missing_left = np.array(tree["default_left"], bool)
        trees.append(Nodes(feature, numbers, left, right, missing_left, _scoring(numbers, column, outputs)))
    return Ensemble.of(trees, scores, single=True, strict=True)


def _lightgbm(booster: Any, scores: Callable[[Any], Any]) -> Ensemble:
    dump, trees = booster.dump_model(), []
    outputs = dump["num_tree_per_iteration"]
    for index, tree in enumerate(dump["tree_info"]):
        nodes, lines = [tree["tree_structure"]], []
        for node in nodes:  # it grows as children are found
            if "leaf_coeff" in node:
                raise NotExact("its leaves are linear")
            if "split_feature" not in node:
                lines.append((0, 0.0, -1, -1, False, node["leaf_value"]))
                continue
            if node["decision_type"] != "<=" or node["missing_type"] == "Zero":
                raise NotExact(CATEGORICAL if node["decision_type"] != "<=" else "it reads 0 as missing")
            missing_left = node["default_left"] if node["missing_type"] == "NaN" else node["threshold"] >= 0
            lines.append((node["split_feature"], node["threshold"], len(nodes), len(nodes) + 1, missing_left, 0.0))
            nodes += [node["left_child"], node["right_child"]]
        read = Nodes(*map(np.array, zip(*lines, strict=True)))
        trees.append(read._replace(value=_scoring(read.value, index % outputs, outputs)))
    return Ensemble.of(trees, scores, single=False)
