"""A booster, or its file, answers as the object that was saved does."""

import json

import lightgbm
import numpy as np
import pandas as pd
import pytest
import xgboost
from exact import audit

import unmask
from unmask.models.loading import load_model
from unmask.provers.base import NoProof
from unmask.provers.trees.readers import read_trees
from unmask.targets.fingerprint import weights_hash

RANDOM = np.random.default_rng(0)
X = RANDOM.integers(0, 10, (400, 3)).astype(np.float32)
Y = (X[:, 0] + RANDOM.normal(0, 3, 400) > 4).astype(int)
GAPS = np.where(RANDOM.random(X.shape) < 0.2, -1, X).astype(np.float32)


def clean_accuracy(model, x, y, **options):
    return audit(model, 0, x, y, bounds=(-1, 10), attack=unmask.attacks.Noise(queries=1), **options).clean_accuracy


def test_only_what_an_estimator_saved_stops_at_the_best_round(tmp_path):
    estimator = xgboost.XGBClassifier(n_estimators=40, learning_rate=1, early_stopping_rounds=20, n_jobs=1)
    estimator.fit(X[:200], Y[:200], eval_set=[(X[200:], Y[200:])], verbose=False)
    estimator.save_model(tmp_path / "estimator.ubj")
    (booster := estimator.get_booster()).save_model(tmp_path / "booster.json")
    best, every = estimator.predict(X, output_margin=True), booster.predict(xgboost.DMatrix(X), output_margin=True)
    assert ((best > 0) != (every > 0)).any()
    forms = [(tmp_path / "estimator.ubj", best), (tmp_path / "booster.json", every), (booster, every)]
    for given, margins in forms:
        assert np.array_equal((model := load_model(given)).predict(X), margins)
        assert len(read_trees(model).roots) == (estimator.best_iteration + 1 if margins is best else len([*booster]))


def test_a_marker_for_missing_values_is_restored_or_asked_for(tmp_path):
    estimator, path = xgboost.XGBClassifier(n_estimators=20, missing=-1, n_jobs=1).fit(GAPS, Y), tmp_path / "m.json"
    estimator.save_model(path)
    x, y = GAPS[:60], estimator.predict(GAPS[:60])
    with pytest.raises(unmask.InputError, match="--model-args missing=-1"):
        clean_accuracy(path, x, y)
    threat = unmask.TableThreat({"features": {"a": {"type": "integer", "min": -1, "max": 9, "cost": 1}}}, 1)
    with pytest.raises(unmask.InputError, match="--model-args missing=-1"):
        unmask.audit(path, pd.DataFrame(x, columns=[*"abc"]), y, threat=threat)
    assert clean_accuracy(path, x, y, model_args={"missing": -1}, out=tmp_path / "out") == 1
    assert unmask.verify(tmp_path / "out", path, x, y)
    assert clean_accuracy(path, x, y, model_args={"missing": "nan"}) < 1
    with_nan = load_model(path)
    assert np.array_equal(with_nan.predict(np.where(x < 0, np.nan, x)) > 0, y)

    estimator.get_booster().set_attr(scikit_learn=json.dumps({"missing": -1, "classes_": ["no", "yes"]}))  # as 1.x
    estimator.get_booster().save_model(path)
    assert clean_accuracy(path, x, np.array(["no", "yes"])[y]) == 1
    assert weights_hash(load_model(path)) != weights_hash(load_model(path, model_args={"missing": "nan"}))
    with pytest.raises(NoProof, match="-1 as missing"):
        read_trees(load_model(path))


@pytest.mark.parametrize("method", ["hist", "exact"])
def test_numbers_that_the_trees_split_on_are_no_markers(method, tmp_path):
    for training, rows in ((GAPS, GAPS), (np.where(GAPS < 0, np.nan, X), X)):
        estimator = xgboost.XGBClassifier(n_estimators=20, tree_method=method, n_jobs=1).fit(training, Y)
        estimator.save_model(tmp_path / "m.json")
        assert np.array_equal(load_model(tmp_path / "m.json").predict(rows) > 0, estimator.predict(rows))


@pytest.mark.parametrize(
    "settings", [{"booster": "gblinear"}, {"objective": "binary:logitraw"}, {"objective": "reg:squarederror"}]
)
def test_the_file_of_an_unusual_classifier_answers_as_its_predict(settings, tmp_path):
    estimator = xgboost.XGBClassifier(n_estimators=10, n_jobs=1, **settings).fit(X, Y)
    estimator.save_model(tmp_path / "m.json")
    assert clean_accuracy(tmp_path / "m.json", X[:100], estimator.predict(X[:100])) == 1


def test_a_regression_on_shares_is_judged_by_the_shares():
    shares, criterion = X[:, 0] / 10, unmask.Regression(1e-4)
    booster = xgboost.train({"objective": "reg:logistic", "nthread": 1}, xgboost.DMatrix(X, shares), 3)
    assert clean_accuracy(booster, X[:20], booster.predict(xgboost.DMatrix(X[:20])), criterion=criterion) == 1
    booster = lightgbm.train(
        {"objective": "cross_entropy", "verbose": -1, "nthread": 1}, lightgbm.Dataset(X, shares), 3
    )
    assert clean_accuracy(booster, X[:20], booster.predict(X[:20]), criterion=criterion) == 1


def test_the_sums_of_a_lightgbm_forest_are_not_taken_for_logits():
    settings = {"objective": "binary", "boosting": "rf", "subsample": 0.5, "subsample_freq": 1, "verbose": -1}
    booster = lightgbm.train(settings | {"nthread": 1}, lightgbm.Dataset(X, Y), 4)
    assert not np.allclose(1 / (1 + np.exp(-booster.predict(X, raw_score=True))), booster.predict(X))
    with pytest.raises(unmask.InputError, match="needs probabilities"):
        clean_accuracy(booster, X[:20], Y[:20], criterion=unmask.Threshold(0.8))
