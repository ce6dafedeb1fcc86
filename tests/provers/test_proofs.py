"""Proofs about tables against brute force with the model's own `predict`, which shares no code with the product."""

import itertools
import math
from dataclasses import replace

import lightgbm
import numpy as np
import pandas as pd
import pytest
import xgboost
from exact import codes
from lightgbm import LGBMClassifier
from loans import leave_out
from sklearn import ensemble
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler
from sklearn.tree import DecisionTreeClassifier
from xgboost import XGBClassifier, XGBRFClassifier

import unmask
from unmask.core import table_case
from unmask.provers.trees import solver, splits

BUDGET, REGIONS = 3, [7, 2, 11, 4]
FEATURES = {
    "links": {"type": "integer", "min": -6, "max": 12, "cost": 0.7},
    "words": {"type": "integer", "min": 0, "max": 6, "cost": 1.1},
    "region": {"type": "category", "values": REGIONS, "cost": 1.7},
}
KEEPS_CATEGORIES = tuple(map(int, xgboost.__version__.split(".")[:2])) >= (3, 1)


def mail(count, seed, *, classes=2, gaps=False):
    rng = np.random.default_rng(seed)
    x = pd.DataFrame({"links": rng.integers(-6, 13, count), "words": rng.integers(0, 7, count)})
    x["region"], x["age"] = rng.choice(REGIONS, count), rng.normal(0, 1, count).round(2)
    risk = 0.3 * x.links + 0.5 * np.sin(2 * x.words) + x.region.isin([2, 11]) + x.age + rng.normal(0, 0.8, count)
    if gaps:
        x = x.assign(**{name: x[name].where(rng.random(count) > 0.2) for name in ("words", "age")})
    return x, np.digitize(risk, [1] if classes == 2 else [0, 2.5])


def brute_force(predict, x, y):
    """For each row that the model gets right, the cost of its cheapest evasion within the budget, or infinity."""
    changes = []
    for at in np.flatnonzero(predict(x) == y):
        links, words, region, age = x.iloc[at]
        for new in itertools.product(range(-6, 13), [words] if math.isnan(words) else range(7), REGIONS):
            cost = 0.7 * abs(new[0] - links) + 1.1 * np.nan_to_num(abs(new[1] - words)) + 1.7 * (new[2] != region)
            changes += [(*new, age, at, cost)] if cost <= BUDGET else []
    tried = pd.DataFrame(changes, columns=[*x.columns, "row", "cost"])
    evades = predict(tried[x.columns]) != y[tried.row]
    return tried.cost.where(evades, math.inf).groupby(tried.row).min().to_dict()


def audit(model, x, y, features=FEATURES, **options):
    threat = unmask.TableThreat({"features": features}, BUDGET)
    return unmask.audit(model, x, y, threat=threat, **{"relax": False, "effort": "quick", **options})


def proofs(report):
    """What each proof claims that the cheapest evasion costs."""
    return {row.row: row.size if row.proof == "cheapest" else math.inf for row in report.rows if row.proof}


def reason(report):
    return next(found.message for found in report.findings if found.code == "no-exact-search")


@pytest.fixture
def solver_alone(monkeypatch):
    leave_out(monkeypatch, "exhaust", "evolve", "ascend", "trim")


def xgb(**options):
    return XGBClassifier(**{"n_estimators": 5, "max_depth": 3, "learning_rate": 0.7, "n_jobs": 1, **options})


def lgb(**options):
    usual = {"n_estimators": 5, "num_leaves": 6, "learning_rate": 0.7, "n_jobs": 1, "verbose": -1}
    return LGBMClassifier(**usual | options)


def forest(kind=ensemble.RandomForestClassifier, **options):
    return kind(**{"n_estimators": 4, "max_depth": 3, "random_state": 0, **options})


def boosting(**options):
    return forest(ensemble.GradientBoostingClassifier, learning_rate=0.7, **options)


def histogram(**options):
    usual = {"max_iter": 5, "max_depth": 3, "learning_rate": 0.7, "random_state": 0}
    return ensemble.HistGradientBoostingClassifier(**usual | options)


def encoded(model):
    numbers = make_pipeline(SimpleImputer(add_indicator=True), StandardScaler())
    return make_pipeline(make_column_transformer((OneHotEncoder(), ["region"]), remainder=numbers), model)


def fitted(model, x, y):
    """With rows to stop early by, where the model is set to."""
    settings, (other_x, other_y) = model.get_params(), mail(60, 999, classes=len(set(y)))
    if settings.get("early_stopping_rounds"):
        return model.fit(x, y, eval_set=[(other_x, other_y)], verbose=False)
    if settings.get("early_stopping_round"):
        return model.fit(x, y, eval_set=[(other_x, other_y)])
    return model.fit(x, y)


def as_given(model, form, folder):
    if form == "estimator":
        return model
    booster, name = (model.get_booster(), "m.json") if hasattr(model, "get_booster") else (model.booster_, "m.txt")
    booster.save_model(path := str(folder / name))
    return path if form == "file" else booster


GAPS, THREE = {"gaps": True}, {"classes": 3}
SUPPORTED = {  # the model, its data, and the form that it is audited in
    "tree, class weights": (lambda: DecisionTreeClassifier(max_depth=5, class_weight={0: 1, 1: 4}), GAPS, "estimator"),
    "forest, class weights": (lambda: forest(class_weight="balanced_subsample"), GAPS | THREE, "estimator"),
    "extra trees, encoded": (lambda: encoded(forest(ensemble.ExtraTreesClassifier)), GAPS, "estimator"),
    "boosting, early stopping": (lambda: boosting(n_estimators=20, n_iter_no_change=1), THREE, "estimator"),
    "boosting, from zero": (lambda: boosting(init="zero", loss="exponential"), {}, "estimator"),
    "histogram, class weights": (lambda: histogram(class_weight={0: 3, 1: 1}), GAPS, "estimator"),
    "histogram, early stopping": (lambda: histogram(early_stopping=True, n_iter_no_change=1), THREE, "estimator"),
    "xgboost, base score": (lambda: xgb(base_score=0.2, scale_pos_weight=3), GAPS, "estimator"),
    "xgboost, early stopping": (lambda: xgb(n_estimators=30, early_stopping_rounds=8), {}, "estimator"),
    "xgboost, early stopping, file": (lambda: xgb(n_estimators=30, early_stopping_rounds=8), THREE, "file"),
    "xgboost, dart": (lambda: xgb(booster="dart", rate_drop=0.5), GAPS, "estimator"),
    "xgboost, dart, stopped": (
        lambda: xgb(booster="dart", rate_drop=0.1, n_estimators=20, early_stopping_rounds=3, num_parallel_tree=2),
        {},
        "booster",
    ),
    "xgboost, pruned": (lambda: xgb(tree_method="exact", gamma=3, objective="multi:softmax"), THREE, "estimator"),
    "xgboost, hinge": (lambda: xgb(objective="binary:hinge"), {}, "estimator"),
    "xgboost, forest": (lambda: forest(XGBRFClassifier, n_jobs=1), GAPS, "estimator"),
    "lightgbm, class weights": (lambda: lgb(class_weight={0: 1, 1: 3}, sigmoid=2), GAPS, "estimator"),
    "lightgbm, early stopping": (lambda: lgb(n_estimators=30, early_stopping_round=5), {}, "booster"),
    "lightgbm, early stopping, file": (lambda: lgb(n_estimators=30, early_stopping_round=5), THREE, "file"),
    "lightgbm, dart": (lambda: lgb(boosting_type="dart", drop_rate=0.5, skip_drop=0), GAPS, "estimator"),
    "lightgbm, forest": (lambda: lgb(boosting_type="rf", subsample=0.6, subsample_freq=1), {}, "estimator"),
    "lightgbm, one against all": (lambda: lgb(objective="multiclassova", use_missing=False), GAPS | THREE, "estimator"),
    "lightgbm, encoded": (lambda: encoded(lgb(is_unbalance=True, boost_from_average=False)), {}, "estimator"),
}


def solved_and_expected(name, seed, folder, rows=8):
    build, data, form = SUPPORTED[name]
    model, (x, y) = fitted(build(), *mail(300, seed, **data)), mail(rows, seed + 1, **data)
    return audit(as_given(model, form, folder), x, y, effort="standard"), brute_force(model.predict, x, y)


@pytest.mark.filterwarnings("ignore:.*eval_set")
@pytest.mark.parametrize(("seed", "name"), list(enumerate(SUPPORTED)))
@pytest.mark.slow
def test_the_solver_proves_what_brute_force_finds(seed, name, solver_alone, tmp_path):
    report, expected = solved_and_expected(name, seed, tmp_path)
    assert expected
    assert proofs(report) == pytest.approx(expected)


def test_a_solution_that_the_solvers_presolve_cuts_off_is_not_lost(solver_alone, tmp_path):
    # With its presolve, HiGHS 1.12 calls a cost of 1.7 optimal for row 4, which evades for 1.4.
    report, expected = solved_and_expected("histogram, class weights", 1020, tmp_path, rows=15)
    assert proofs(report) == pytest.approx(expected)


def test_real_columns_are_checked_at_the_last_digit_of_a_cut(solver_alone):
    # LightGBM splits around 0 at ±1e-35, and reads what lies between as 0.
    x = pd.DataFrame({"links": [-9.0, -1, 0, 1, 9] * 40})
    model = lgb(min_child_samples=1).fit(x, [0, 0, 1, 0, 0] * 40)
    report = audit(model, pd.DataFrame({"links": [9.0, 1]}), [0, 0], {"links": {"type": "real", "cost": 1}})
    assert [row.proof == "safe" for row in report.rows] == [True, False]
    assert "no-exact-search" not in codes(report)


# Models that the reader does not understand


class Cautious(ensemble.RandomForestClassifier):
    def predict(self, x):
        return (self.predict_proba(x)[:, 1] >= 0.8).astype(int)


class OwnPipeline(Pipeline):
    pass


class OwnBooster(XGBClassifier):
    pass


def namesake(base):
    return type(base.__name__, (base,), {"__module__": base.__module__})


def wrapping(part, method):
    """The same answers, so that only the reader can tell."""

    def change(model):
        own = getattr(part(model), method)
        setattr(part(model), method, lambda *given, **options: own(*given, **options))

    return change


def scaled(model=None):
    return make_pipeline(StandardScaler(), forest() if model is None else model)


UNKNOWN = {  # the model, what is done to it once it is fitted, and words of the reason
    "subclass": (lambda: forest(Cautious), None, "Cautious"),
    "subclass in a pipeline": (lambda: scaled(forest(Cautious)), None, "Cautious"),
    "subclass of a booster": (lambda: OwnBooster(n_estimators=2, n_jobs=1), None, "OwnBooster"),
    "subclass of a pipeline": (lambda: OwnPipeline([("trees", forest())]), None, "OwnPipeline"),
    "namesake": (lambda: forest(namesake(ensemble.RandomForestClassifier)), None, "not a class"),
    "namesake of a step": (lambda: make_pipeline(namesake(StandardScaler)(), forest()), None, "StandardScaler"),
    "predict": (forest, wrapping(lambda model: model, "predict"), "method predict "),
    "a pipeline's method": (scaled, wrapping(lambda model: model, "predict_proba"), "method predict_proba"),
    "a step's method": (scaled, wrapping(lambda model: model[0], "transform"), "method transform"),
    "a member's method": (forest, wrapping(lambda model: model[2], "predict_proba"), "method predict_proba"),
    "a private method": (histogram, wrapping(lambda model: model, "_raw_predict"), "method _raw_predict"),
    "a booster's method": (lgb, wrapping(lambda model: model.booster_, "predict"), "method predict "),
    "wrapper": (lambda: ensemble.AdaBoostClassifier(n_estimators=2), None, "AdaBoostClassifier"),
    "first estimator": (lambda: boosting(init=forest()), None, "another estimator"),
    "marker for missing": (lambda: xgb(missing=0), None, "0 as missing"),
    "vector leaves": (lambda: xgb(multi_strategy="multi_output_tree"), None, "several values"),
    "zero as missing": (lambda: lgb(zero_as_missing=True), None, "0 as missing"),
    "linear leaves": (lambda: lgb(linear_tree=True), None, "linear"),
    "stopping in prediction": (lambda: lgb(pred_early_stop=True), None, "pred_early_stop"),
}


@pytest.mark.parametrize("name", UNKNOWN)
@pytest.mark.slow
def test_what_the_reader_does_not_know_gets_a_reason_and_no_proof(name, solver_alone):
    (build, change, words), data = UNKNOWN[name], THREE if name == "vector leaves" else {}
    model = build().fit(*mail(200, 0, **data))
    if change is not None:
        change(model)
    report = audit(model, *mail(6, 1, **data))
    assert (proofs(report), words in reason(report)) == ({}, True)


# The check of the copy


def steps():
    """The model says 1 from 5 links on. No row of the table lies beside that split."""
    model = DecisionTreeClassifier().fit(pd.DataFrame({"links": [4, 5]}), [0, 1])
    return model, pd.DataFrame({"links": [12, 8, 0]}), [1, 1, 0], {"links": FEATURES["links"]}


@pytest.mark.parametrize("shift", [-1, 1])
def test_a_split_that_was_misread_is_caught_beside_it(shift, solver_alone, monkeypatch):
    assert proofs(audit(*steps())) == pytest.approx({0: math.inf, 1: 2.8, 2: math.inf})
    read = splits.read_trees

    def misread(model):
        trees = read(model)
        return replace(trees, nodes=trees.nodes._replace(threshold=trees.nodes.threshold + shift))

    monkeypatch.setattr(splits, "read_trees", misread)
    report = audit(*steps())
    assert (proofs(report), "beside a split" in reason(report)) == ({}, True)


@pytest.mark.parametrize(("weight", "words"), [(9, "another class"), (1.01, "other scores")])
def test_the_copy_is_held_to_the_target_and_not_to_the_library(weight, words, solver_alone, monkeypatch):
    model = forest().fit(*mail(300, 0))

    def reweighted(x):
        return (scores := model.predict_proba(x) * [weight, 1]) / scores.sum(1, keepdims=True)

    monkeypatch.setattr("unmask.models.frames.prediction_method", lambda *_: reweighted)
    report = audit(model, *mail(12, 1))
    assert (proofs(report), words in reason(report)) == ({}, True)


def test_a_cap_that_does_not_cover_the_check_leaves_rows_unproved(solver_alone):
    model, (x, y) = forest().fit(*mail(300, 0)), mail(8, 1)
    scarce, ample = (audit(model, x, y, max_queries=cap, effort="standard") for cap in (60, 2000))
    assert (proofs(scarce), "max_queries" in reason(scarce), scarce.cost.queries <= 60) == ({}, True, True)
    assert proofs(ample) == pytest.approx(brute_force(model.predict, x, y))


def test_a_disagreement_in_one_shard_withdraws_the_solvers_proofs_in_all(solver_alone, monkeypatch):
    monkeypatch.setattr(table_case, "SHARD_ROWS", 1)
    assert len(proofs(audit(*steps()))) == 3

    def solve_rows(search, own, *rest, solve=solver.solve_rows):
        if search.labels[0] == 0:  # the last shard
            monkeypatch.setattr(own, "sums", lambda rows: np.zeros((len(rows), 2)))
        solve(search, own, *rest)

    monkeypatch.setattr(solver, "solve_rows", solve_rows)
    assert proofs(audit(*steps())) == {}


def test_a_refuted_proof_withdraws_the_proofs_of_every_shard(monkeypatch):
    def boast(search, *_):
        search.floor[:] = 100

    monkeypatch.setattr(table_case, "SHARD_ROWS", 1)
    monkeypatch.setattr(solver, "solve_rows", boast)
    report = audit(*steps())
    assert (proofs(report), report.table.proofs.proved_safe, "proof-refuted" in codes(report)) == ({}, 0, True)


# Enumeration


@pytest.mark.parametrize("noise", [0, 1.5])
def test_enumeration_proves_nothing_if_labels_vary_near_the_boundary(noise, monkeypatch):
    leave_out(monkeypatch, "evolve", "ascend", "trim")
    rng, (_, x, y, features) = np.random.default_rng(0), steps()
    report = audit(lambda rows: 1 * (rows.links + rng.uniform(-noise, noise, len(rows)) > 4.5), x, y, features)
    assert proofs(report) == pytest.approx({} if noise else {0: math.inf, 1: 2.8, 2: math.inf})


@pytest.mark.parametrize("objective", ["xentlambda", "regression", "huber"])
def test_lightgbm_with_an_unusual_objective_is_judged_by_its_predict(objective):
    model, (x, y) = lgb(objective=objective).fit(*mail(300, 0)), mail(12, 1)
    truth, proved = brute_force(model.predict, x, y), proofs(audit(model, x, y))
    assert proved and proved == pytest.approx({row: truth[row] for row in proved})


@pytest.mark.parametrize("exact", [False, True])
def test_a_tie_that_predict_gives_to_the_other_class_is_not_proved_safe(exact, monkeypatch):
    leave_out(monkeypatch, "evolve", "ascend", "trim", *["exhaust"] * exact)
    model = ensemble.GradientBoostingClassifier(n_estimators=1, learning_rate=1, init="zero")
    model.fit(pd.DataFrame({"links": [0, 0, 4, 4]}), [0, 0, 0, 1])
    assert model.decision_function(pd.DataFrame({"links": [4]})) == 0
    x, access = pd.DataFrame({"links": [0, -6]}), None if exact else "scores"
    report = audit(model, x, [0, 0], {"links": FEATURES["links"]}, access=access)
    assert [row.proof == "safe" for row in report.rows] == [False, True]


# Categories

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
def test_an_early_stopped_booster_answers_with_its_best_rounds_on_arrays(library):
    (x, y), (other_x, other_y) = ((rows.to_numpy(), labels) for rows, labels in (mail(200, 0), mail(100, 1)))
    settings = {"learning_rate": 1, "verbosity": 0 if library is xgboost else -1, "nthread": 1}
    if library is xgboost:
        train, other = xgboost.DMatrix(x, y), xgboost.DMatrix(other_x, other_y)
        settings["objective"] = "binary:logistic"
        booster = xgboost.train(settings, train, 40, evals=[(other, "v")], early_stopping_rounds=20, verbose_eval=False)
        best, last = booster[: booster.best_iteration + 1].predict(other), booster.predict(other)
    else:
        settings |= {"objective": "binary", "early_stopping_round": 20}
        train, other = lightgbm.Dataset(x, y), lightgbm.Dataset(other_x, other_y)
        booster = lightgbm.train(settings, train, 40, [other], keep_training_booster=True)
        best, last = booster.predict(other_x), booster.predict(other_x, num_iteration=-1)
    assert ((best > 0.5) != (last > 0.5)).any()
    report = unmask.audit(booster, other_x, other_y, threat=unmask.Linf(0), bounds=(-20, 20), attack="noise")
    assert [row.status == "clean_wrong" for row in report.rows] == ((best > 0.5) != other_y).tolist()
