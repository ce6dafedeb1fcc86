"""Each search on tables against exhaustive search, or against an answer that is known."""

import math

import numpy as np
import pandas as pd
import pytest
import torch
from exact import codes
from lightgbm import LGBMRegressor
from loans import BUDGET, OTHERS, TREES, Network, cheapest, every_change, leave_out, loans, pipeline, threat
from sklearn.decomposition import PCA
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.model_selection import FixedThresholdClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeClassifier
from xgboost import XGBClassifier, XGBRegressor

import unmask


def audit(model, table, file, eps=BUDGET, **options):
    return unmask.audit(model, table, threat=unmask.TableThreat(file, eps), **{"relax": False, **options})


def costs(report):
    attacked = [row for row in report.rows if row.status != "clean_wrong"]
    return {row.row: row.size if row.status == "broken" else math.inf for row in attacked}


@pytest.fixture
def without(monkeypatch):
    return lambda *names: leave_out(monkeypatch, *names)


@pytest.mark.parametrize("kind", [*TREES, *OTHERS])
@pytest.mark.slow
def test_the_audit_equals_exhaustive_search(kind, tmp_path):
    model, table = pipeline(kind), loans(24, 0)
    report, expected = audit(model, table, threat(), out=tmp_path), cheapest(model.predict, table)
    assert costs(report) == pytest.approx(expected)
    assert 0 < report.counts.broken == report.table.proofs.proved_cheapest
    assert (report.table.proofs.undecided, report.verdict) == (0, "consistent")
    assert unmask.verify(tmp_path, model, table)


@pytest.mark.parametrize("kind", TREES)
@pytest.mark.slow
def test_the_solver_alone_equals_exhaustive_search(kind, without):
    without("exhaust", "evolve", "ascend", "trim")
    model, table = pipeline(kind, 1), loans(30, 1)
    linear = threat(derived={"load": "cards + 2 * debts"})
    report = audit(model, table, linear)
    assert costs(report) == pytest.approx(cheapest(keeping("per_card", model.predict), table))
    assert {row.finder for row in report.rows} - {""} == {"exact"}
    assert report.table.proofs.proved_safe == report.counts.robust
    assert report.table.proofs.proved_cheapest == report.counts.broken


def keeping(column, predict):
    """For a threat in which that column is frozen. Only a row's own changes share its assets."""
    table = loans(30, 1).set_index("assets")[column]
    return lambda rows: predict(rows.assign(**{column: table[rows.assets].to_numpy()}))


@pytest.mark.parametrize("kind", ["forest", "xgboost"])
@pytest.mark.slow
def test_proofs_stay_sound_where_a_derived_column_is_relaxed(kind, without):
    without("exhaust", "evolve", "ascend", "trim")
    model, table = pipeline(kind, 2), loans(36, 2)
    report, expected = audit(model, table, threat()), cheapest(model.predict, table)
    safe = [row.row for row in report.rows if row.proof == "safe"]
    assert len(safe) >= 0.7 * sum(map(math.isinf, expected.values())) > 0
    assert all(math.isinf(expected[row]) for row in safe)
    assert all(row.size == pytest.approx(expected[row.row]) for row in report.rows if row.proof == "cheapest")


@pytest.mark.parametrize(("kind", "access"), [("xgboost", "scores"), ("mlp", "scores"), ("forest", "labels")])
@pytest.mark.slow
def test_evolution_alone_equals_exhaustive_search(kind, access, without):
    without("exhaust", "ascend")
    model, table = pipeline(kind, 3), loans(40, 3)
    report = audit(model, table, threat(), access=access)
    assert costs(report) == pytest.approx(cheapest(model.predict, table))
    assert report.table.proofs.proved_safe == 0


def test_a_torch_module_is_searched_with_its_gradient(without):
    model, table = Network(), loans(40, 4, text=False)
    expected = cheapest(model.predict, table)
    assert costs(audit(model, table, threat(text=False))) == pytest.approx(expected)
    without("exhaust", "evolve")
    report = audit(model, table, threat(text=False))
    assert (report.access, report.cost.backward > 0) == ("gradients", True)
    assert report.counts.broken >= 0.85 * sum(map(math.isfinite, expected.values()))


@pytest.mark.slow
def test_three_classes_with_and_without_a_goal(without):
    without("exhaust", "evolve", "ascend", "trim")
    model = pipeline("histogram boosting", 1, lambda train: train.label * (1 + (train.term > 4)))
    table, linear = loans(30, 1), threat(derived={"load": "cards + 2 * debts"})
    predict = keeping("per_card", model.predict)
    assert costs(audit(model, table, linear)) == pytest.approx(cheapest(predict, table))
    to_zero = cheapest(lambda rows: predict(rows) > 0, table)
    assert costs(audit(model, table, linear | {"goal": 0})) == pytest.approx(to_zero)


@pytest.mark.parametrize("kind", ["gradients", "scores", "labels"])
def test_real_columns_reach_the_cheapest_evasion_of_a_linear_model(kind):
    # Per unit of cost a gains 2, b gains 1.5 and c gains 0.5; a ends at 1, so b has to make up 3 of the 5.
    table = pd.DataFrame({"a": [0.0, 0.0], "b": [0.0, 1e6], "c": [0.0, 0.0], "label": [1, 0]})
    model = torch.nn.Linear(3, 1).double()
    model.weight.data, model.bias.data = -torch.tensor([[2, 3e-6, 0.5]]).double(), torch.tensor([5.0]).double()
    features = {"a": {"type": "real", "cost": 1, "max": 1}, "b": {"type": "real", "cost": 2e-6}}
    file = {"label": "label", "evade": 1, "features": features | {"c": {"type": "real", "cost": 1}}}
    report = audit(model, table, file, 3.1, access=kind, output="logits")
    assert report.rows[0].size == pytest.approx(3, abs=0.05 if kind == "labels" else 1e-3)


def test_one_stump_has_its_known_distance(tmp_path):
    model = DecisionTreeClassifier().fit([[0.0], [1.0]], [0, 1])
    table = pd.DataFrame({"x": [0.2], "label": [0]})
    file = {"label": "label", "features": {"x": {"type": "real", "cost": 1}}}
    row = audit(model, table, file, 0.31, out=tmp_path).rows[0]
    assert (row.size, row.proof) == (pytest.approx(0.3, abs=1e-5), "cheapest")
    assert model.predict(pd.read_csv(tmp_path / "examples.csv")[["x"]].to_numpy()) == 1
    assert audit(model, table, file, 0.29).rows[0].proof == "safe"


@pytest.mark.slow
def test_the_solver_finds_a_gap_that_sampling_cannot_under_an_equality(without):
    x = pd.DataFrame({"a": [0, 3.0, 3.00002, 3.00004, 9], "b": 0.0})
    model = make_pipeline(StandardScaler(), DecisionTreeClassifier()).fit(x, [1, 1, 0, 1, 1])
    features = {name: {"type": "real", "cost": 1} for name in "ab"}
    file = {"label": "label", "features": features, "rules": ["a + b == 5"]}
    report = audit(model, pd.DataFrame({"a": [1.0], "b": [4.0], "label": [1]}), file, 4.5)
    assert (report.rows[0].size, report.rows[0].finder) == (pytest.approx(4.00002, abs=4e-5), "exact")


def test_sampling_keeps_an_equality_between_reals():
    features = {name: {"type": "real", "cost": 1} for name in "ab"}
    file = {"label": "label", "features": features, "rules": ["a + 2 * b == 9"]}
    report = audit(lambda rows: 3 - rows.a, pd.DataFrame({"a": [1.0], "b": [4.0], "label": [1]}), file, output="logits")
    assert report.rows[0].size == pytest.approx(3, abs=1e-3)
    assert report.examples.a[0] + 2 * report.examples.b[0] == pytest.approx(9, abs=1e-8)


@pytest.mark.parametrize("kind", ["histogram boosting", "xgboost", "lightgbm"])
@pytest.mark.slow
def test_empty_cells_stay_empty_and_proofs_follow_them(kind, without, tmp_path):
    def with_gaps(table):
        return table.assign(age=table.age.where(table.age % 3 > 0), term=table.term.where(table.age % 5 > 0))

    train, table = with_gaps(loans(500, 5, text=False)), with_gaps(loans(40, 6, text=False))
    model = TREES[kind]().fit(train.drop(columns="label"), train.label)
    file = threat(text=False, derived={"load": "cards + 2 * debts"})
    listed = audit(model, table, file, access="scores")
    without("exhaust", "evolve", "ascend", "trim")
    booster = getattr(model, "booster_", None) or (model.get_booster() if kind == "xgboost" else model)
    solved = audit(booster, table, file, out=tmp_path)
    assert costs(solved) == pytest.approx(costs(listed))
    assert solved.examples.term.isna().tolist() == table.term[solved.examples.row].isna().tolist()
    assert unmask.verify(tmp_path, booster, table)


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (lambda: make_pipeline(PCA(3), DecisionTreeClassifier(random_state=0)), "PCA may mix columns"),
        (lambda: HistGradientBoostingClassifier(max_iter=5, categorical_features=["term"]), "sets of categories"),
    ],
)
@pytest.mark.slow
def test_trees_that_cannot_be_solved_say_why(model, reason):
    train = loans(300, 7, text=False)
    fitted = model().fit(train.drop(columns="label"), train.label)
    file = {"label": "label", "features": {"assets": {"type": "real", "cost": 1e-6}}}
    report = audit(fitted, train[:8], file, 0.01)
    assert reason in next(found.message for found in report.findings if found.code == "no-exact-search")
    assert report.table.proofs.undecided == report.counts.robust > 0


@pytest.mark.parametrize("kind", ["lightgbm", "xgboost"])
@pytest.mark.slow
def test_native_categories_are_given_as_such(kind, tmp_path):
    train, table = loans(500, 8), loans(30, 9)
    model = TREES[kind]().set_params(**({"enable_categorical": True} if kind == "xgboost" else {}))
    homes = pd.CategoricalDtype(sorted(set(train.home)))
    model.fit(train.drop(columns="label").astype({"home": homes}), train.label)
    table.to_csv(tmp_path / "loans.csv", index=False)
    expected = cheapest(lambda rows: model.predict(rows.astype({"home": homes})), table)
    assert costs(audit(model, tmp_path / "loans.csv", threat())) == pytest.approx(expected)


@pytest.mark.slow
def test_a_false_proof_is_an_error(monkeypatch):
    def boast(search, *_):
        search.floor[:] = 100

    monkeypatch.setattr("unmask.provers.trees.solver.solve_rows", boast)
    report = audit(pipeline("tree"), loans(20, 0), threat())
    assert (report.verdict, "proof-refuted" in codes(report)) == ("inconclusive", True)


@pytest.mark.slow
def test_every_example_is_among_the_allowed_changes():
    table = loans(40, 0)
    for example in audit(pipeline("mlp"), table, threat()).examples.to_dict("records"):
        assert {k: v for k, v in example.items() if k != "row"} in [
            change for change, _ in every_change(table.iloc[[example["row"]]].to_dict("records")[0])
        ]


def test_each_relaxation_lifts_its_own_constraint_alone():
    # Each row can be evaded in one way only, and none of them is allowed.
    def flagged(rows):
        ways = [rows.n > 50, rows.n < 10, (rows.n > 10) & (rows.n < 11), rows.twice != 2 * rows.n, rows.age < 40]
        return 1 - np.choose(rows.way, ways).astype(int)

    table = pd.DataFrame(
        {"way": [0, 1, 2, 3, 4, 4], "n": [10] * 5 + [0], "age": [41] * 5 + [20], "label": [1] * 5 + [0]}
    )
    table["twice"] = 2 * table.n
    features = {"n": {"type": "integer", "direction": "increase", "cost": 1}}
    file = {"label": "label", "evade": 1, "features": features, "derived": {"twice": "2 * n"}}
    report = audit(flagged, table, file, 0.9, relax=True)
    assert report.counts.broken == 0
    assert [line.evaded for line in report.table.relaxations] == [1, 0, 1, 1, 1]
    assert [line.evaded for line in audit(flagged, table, file, 1, relax=True).table.relaxations][1] == 1


@pytest.mark.slow
def test_no_relaxation_is_below_the_real_rate():
    report = audit(pipeline("linear"), loans(60, 0), threat(), 1, relax=True)
    lifted = {line.name: line.evaded for line in report.table.relaxations}
    assert list(lifted) == ["cost", "direction", "integers", "consistency", "frozen columns"]
    assert min(lifted.values()) >= report.counts.broken > 0
    assert lifted["frozen columns"] > report.counts.broken < lifted["cost"]
    assert report.table.feature_space.factor == report.table.feature_space.evaded / report.counts.broken


def test_feature_space_is_a_box_of_standard_deviations():
    table = pd.DataFrame({"a": [0, 1, 2, 3, 4, 5, 6, 7, 8, 9], "b": [9, 0] * 5})
    table["label"], spread = 1, 0.5 * (table.a.std(ddof=0))
    file = {"label": "label", "features": {"b": {"type": "integer", "cost": 1}}}
    report = audit(lambda rows: (rows.a > 2.5).astype(int), table, file, 1, relax=True)
    assert report.table.feature_space.evaded == ((table.a > 2.5) & (table.a - spread <= 2.5)).sum() == 1
    assert report.table.feature_space.factor is None


@pytest.mark.parametrize(
    "model",
    [
        XGBRegressor(n_estimators=5, n_jobs=1),
        XGBClassifier(objective="binary:logitraw", n_estimators=1, base_score=0.5, learning_rate=0.1, n_jobs=1),
        LGBMRegressor(n_estimators=15, verbose=-1, n_jobs=1),
    ],
)
def test_trees_that_decide_at_one_half_prove_nothing(model, without):
    without("evolve", "ascend")
    model.fit(pd.DataFrame({"x": [0.0, 1.0] * 50}), [1, 0] * 50)
    file = {"label": "label", "features": {"x": {"type": "real", "cost": 1}}}
    report = audit(model, pd.DataFrame({"x": [0.0], "label": [1]}), file)
    assert (report.rows[0].proof, "no-exact-search" in codes(report)) == ("", True)


def test_an_infinite_derived_cell_gives_no_false_proof(without):
    without("evolve", "ascend")
    table = pd.DataFrame({"time": [0.0, 1.0], "rate": [math.inf, 1.0], "label": [1, 0]})
    model = HistGradientBoostingClassifier(max_iter=5).fit(pd.concat([table[["rate"]]] * 30), [1, 0] * 30)
    file = {"label": "label", "features": {"time": {"type": "real", "cost": 1}}, "derived": {"rate": "1 / time"}}
    assert audit(model, table, file).rows[0].proof != "safe"


@pytest.mark.parametrize(
    ("formula", "feature"),
    [("x // 0.1", {"type": "integer", "cost": 1}), ("where(floor(x), 9, 0)", {"type": "real", "cost": 0, "max": 0.5})],
)
def test_rounding_in_a_formula_gives_no_false_proof(formula, feature, without):
    without("exhaust", "evolve", "ascend", "trim")
    model = DecisionTreeClassifier().fit(pd.DataFrame({"d": [8, 9, 10]}), [1, 0, 1])
    file = {"label": "label", "features": {"x": feature}, "derived": {"d": formula}}
    assert audit(model, pd.DataFrame({"x": [0], "d": [0], "label": [1]}), file).rows[0].proof != "safe"


@pytest.mark.parametrize("wrapped", [lambda model: model, make_pipeline])
def test_an_estimators_own_threshold_decides(wrapped):
    train, table = loans(300, 3, text=False), loans(30, 4, text=False)
    model = wrapped(FixedThresholdClassifier(TREES["extra trees"](), threshold=0.7))
    model.fit(train.drop(columns="label"), train.label)
    assert costs(audit(model, table, threat(text=False))) == pytest.approx(cheapest(model.predict, table))
