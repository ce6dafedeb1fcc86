"""Boosters are asked as they were trained: with the same codes for their categories, and their best rounds."""

import itertools

import lightgbm
import numpy as np
import pandas as pd
import pytest
import xgboost
from mail import FEATURES, KEEPS_CATEGORIES, REGIONS, as_given, audit, brute_force, histogram, lgb, mail, proofs, xgb
from sklearn.compose import make_column_transformer
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler

import unmask

NAMES = {7: "north", 2: "south", 11: "east", 4: "west"}
SPELLINGS = {  # of each region in training; the codes follow this order, which is not the sorted one
    "integers": REGIONS,
    "narrow integers": np.array(REGIONS, np.int8),
    "digits": [str(region) for region in REGIONS],
    "words": list(NAMES.values()),
    "ordered": REGIONS,
}
NATIVE = {"xgboost": lambda: xgb(enable_categorical=True), "lightgbm": lambda: lgb(min_data_per_group=5, cat_smooth=1)}
NATIVE["histogram"] = lambda: histogram(categorical_features="from_dtype")
AROUND = {
    "pipeline": lambda model: make_pipeline(
        make_column_transformer((StandardScaler(), ["age"]), remainder="passthrough").set_output(transform="pandas"),
        model,
    ),
    "search": lambda model: GridSearchCV(model, {}, cv=2),
}


def with_categories(x, spelling="integers"):
    places = x.region.map(REGIONS.index)
    return x.assign(region=pd.Categorical.from_codes(places, SPELLINGS[spelling], ordered=spelling == "ordered"))


def listed_and_expected(library, spelling, form, seed, folder):
    """From a file that lacks the first category of training."""
    (train, labels), (x, y) = mail(400, seed), mail(20, seed + 1)
    model = AROUND.get(form, lambda model: model)(NATIVE[library]()).fit(with_categories(train, spelling), labels)
    x, y, features = x[x.region != REGIONS[0]].reset_index(drop=True), y[x.region != REGIONS[0]], FEATURES
    if spelling == "words":
        features = FEATURES | {"region": FEATURES["region"] | {"values": list(NAMES.values())}}
    x.assign(region=x.region.map(NAMES) if spelling == "words" else x.region).to_csv(folder / "x.csv", index=False)
    report = audit(model if form in AROUND else as_given(model, form, folder), folder / "x.csv", y, features)
    return report, brute_force(lambda rows: model.predict(with_categories(rows, spelling)), x, y)


@pytest.mark.parametrize(
    ("library", "spelling", "form"),
    [
        *itertools.product(["xgboost", "lightgbm"], ["integers"], ["estimator", "booster", "pipeline", "search"]),
        *itertools.product(["xgboost", "lightgbm"], ["digits", "words", "ordered"], ["file"]),
        ("xgboost", "narrow integers", "estimator"),
        *itertools.product(["histogram"], ["integers", "digits"], ["estimator"]),
    ],
)
@pytest.mark.slow
def test_categories_get_the_codes_of_training(library, spelling, form, tmp_path):
    if library == "xgboost" and not KEEPS_CATEGORIES:
        pytest.skip("this version does not keep its categories")
    report, expected = listed_and_expected(library, spelling, form, 0, tmp_path)
    assert 0 < report.counts.broken < len(expected)
    assert proofs(report) == pytest.approx(expected)


@pytest.mark.parametrize("library", ["xgboost", "lightgbm"])
def test_a_step_that_makes_categories_gets_plain_columns(library):
    (train, labels), (x, y) = mail(400, 0), mail(10, 1)
    halved = FunctionTransformer(lambda rows: rows.assign(region=pd.Categorical(rows.region // 2, range(6))))
    model = make_pipeline(halved, NATIVE[library]()).fit(train, labels)
    assert proofs(audit(model, x, y)) == pytest.approx(brute_force(model.predict, x, y))


def test_categories_that_cannot_be_recovered_are_refused_unless_the_data_have_them():
    (train, labels), (x, y) = mail(400, 0), mail(10, 1)
    model = xgb(enable_categorical=True, feature_types=["q", "q", "c", "q"])
    model.fit(train.assign(region=train.region.map(REGIONS.index)), labels)
    with pytest.raises(unmask.InputError, match="'region' as categories"):
        audit(model, x, y)
    expected = brute_force(lambda rows: model.predict(rows.assign(region=rows.region.map(REGIONS.index))), x, y)
    assert proofs(audit(model, with_categories(x), y)) == pytest.approx(expected)


@pytest.mark.skipif(not KEEPS_CATEGORIES, reason="this version does not keep its categories")
def test_words_that_xgboost_keeps_in_part_must_all_be_in_the_table():
    train = pd.DataFrame({"links": [0] * 90, "town": ["Köln", "Ulm", "Zürich"] * 30})
    model = xgb(enable_categorical=True).fit(train.astype({"town": "category"}), [0, 1, 0] * 30)
    assert audit(model, train[:3], [0, 1, 0], {"links": FEATURES["links"]}).clean_accuracy == 1
    with pytest.raises(unmask.InputError, match="'town' as categories"):
        audit(model, train[1:3], [1, 0], {"links": FEATURES["links"]})


def test_lightgbm_columns_that_could_each_have_had_the_categories_are_refused():
    train = pd.DataFrame(np.random.default_rng(0).integers(0, 3, (200, 2)), columns=["links", "words"])
    model = lgb().fit(train.astype({"words": pd.CategoricalDtype([2, 0, 1], ordered=True)}), train.words == 1)
    with pytest.raises(unmask.InputError, match="which columns had the model's categories"):
        audit(model, train, train.words == 1, {"links": FEATURES["links"]})


def test_a_column_with_none_of_the_categories_is_refused():
    x, y = mail(200, 0)
    with pytest.raises(unmask.InputError, match="none of the categories"):
        audit(lgb().fit(with_categories(x), y), x.assign(region=100), y)


def test_a_function_around_a_booster_is_not_given_an_array_instead():
    x, y = mail(200, 0)
    model = lgb().fit(with_categories(x), y)
    with pytest.raises(unmask.InputError, match="categorical types of training"):
        audit(lambda rows: model.predict(rows), x, y)


@pytest.mark.parametrize(("library", "form"), [("xgboost", "file"), ("lightgbm", "booster")])
def test_categories_are_refused_on_arrays(library, form, tmp_path):
    x, y = mail(200, 0)
    model = as_given(NATIVE[library]().fit(with_categories(x), y), form, tmp_path)
    with pytest.raises(unmask.InputError, match="pandas categories"):
        unmask.audit(model, x.to_numpy(), y, threat=unmask.Linf(0.1), bounds=(-20, 20))


@pytest.mark.parametrize("library", [xgboost, lightgbm])
def test_an_early_stopped_booster_answers_as_its_predict_on_arrays(library):
    (x, y), (other_x, other_y) = ((rows.to_numpy(), labels) for rows, labels in (mail(200, 0), mail(100, 1)))
    settings = {"learning_rate": 1, "verbosity": 0 if library is xgboost else -1, "nthread": 1}
    if library is xgboost:
        train, other = xgboost.DMatrix(x, y), xgboost.DMatrix(other_x, other_y)
        settings["objective"] = "binary:logistic"
        booster = xgboost.train(settings, train, 40, evals=[(other, "v")], early_stopping_rounds=20, verbose_eval=False)
        answers, other_cut = booster.predict(other), booster[: booster.best_iteration + 1].predict(other)
    else:
        settings |= {"objective": "binary", "early_stopping_round": 20}
        train, other = lightgbm.Dataset(x, y), lightgbm.Dataset(other_x, other_y)
        booster = lightgbm.train(settings, train, 40, [other], keep_training_booster=True)
        answers, other_cut = booster.predict(other_x), booster.predict(other_x, num_iteration=-1)
    assert ((answers > 0.5) != (other_cut > 0.5)).any()
    report = unmask.audit(booster, other_x, other_y, threat=unmask.Linf(0), bounds=(-20, 20), attack="noise")
    assert [row.status == "clean_wrong" for row in report.rows] == ((answers > 0.5) != other_y).tolist()
