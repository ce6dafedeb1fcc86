"""Read CatBoost's symmetric trees, in each of which every level asks one question."""

import json
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import scipy

from unmask.provers.base import NoProof
from unmask.provers.trees.ensemble import Ensemble, Nodes
from unmask.targets.estimators import has_own_threshold

LOSSES = {"Logloss", "CrossEntropy", "MultiClass", "MultiClassOneVsAll"}  # the largest sum of leaves is the answer


def read_catboost(model: Any) -> Ensemble:
    if model.get_cat_feature_indices() or model.get_text_feature_indices() or model.get_embedding_feature_indices():
        raise NoProof("its trees split on statistics of categories or text; put an encoder before them")
    if has_own_threshold(model):
        raise NoProof("it has a threshold of its own; reset that, and give it with --threshold")
    with tempfile.TemporaryDirectory() as folder:
        model.save_model(str(path := Path(folder, "model.json")), "json")
        dump = json.loads(path.read_bytes())
    if (loss := model.get_all_params().get("loss_function", "").partition(":")[0]) not in LOSSES:
        raise NoProof(f"with the objective {loss}, the largest sum of leaves need not be its answer")
    if "oblivious_trees" not in dump:
        raise NoProof("its trees are not symmetric")
    features = {own["feature_index"]: own for own in dump["features_info"]["float_features"]}
    trees = [_tree(tree, features, dump["scale_and_bias"][0]) for tree in dump["oblivious_trees"]]
    one_against_all = {"probabilities": scipy.special.expit} if loss == "MultiClassOneVsAll" else {}
    return Ensemble.of(trees, lambda x: model.predict(x, "RawFormulaVal"), single=True, **one_against_all)


def _tree(tree: dict[str, Any], features: dict[int, Any], scale: float) -> Nodes:
    """A full binary tree in the order of a heap. The last split is the root, as it gives a leaf's highest bit."""
    splits = (tree["splits"] or [])[::-1]
    leaves = scale * np.reshape(tree["leaf_values"], (2 ** len(splits), -1))
    leaves = leaves if leaves.shape[1] > 1 else np.hstack([0 * leaves, leaves])
    inner = [split for depth, split in enumerate(splits) for _ in range(2**depth)]
    about, at_leaves = [features[split["float_feature_index"]] for split in inner], [0] * len(leaves)
    left = np.array([*range(1, 2 * len(inner), 2), *[-1] * len(leaves)])
    return Nodes(
        np.array([own["flat_feature_index"] for own in about] + at_leaves),
        np.array([split["border"] for split in inner] + at_leaves, np.float32).astype(np.float64),
        left,
        np.where(left < 0, -1, left + 1),
        np.array([own["nan_value_treatment"] != "AsTrue" for own in about] + at_leaves, bool),
        np.vstack([np.zeros((len(inner), leaves.shape[1])), leaves]),
    )
