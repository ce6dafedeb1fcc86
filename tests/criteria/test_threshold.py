"""A binary detector at a threshold of its own, against closed forms and brute force."""

import itertools
import math
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from exact import Calls, audit
from lightgbm import LGBMClassifier
from loans import BUDGET, TREES, cheapest, leave_out, loans, pipeline, threat
from sklearn.linear_model import LogisticRegression
from sklearn.svm import LinearSVC
from sklearn.tree import DecisionTreeClassifier

import unmask
from unmask.defenses import BitDepth

X = torch.tensor([[0.3], [0.55], [0.62], [0.7], [0.9]])
FORMS = {
    "one logit": Calls(lambda x: 10 * x[:, 0] - 5),
    "two logits": Calls(lambda x: torch.cat([5 - 5 * x, 5 * x], 1)),
    "one probability": lambda x: 1 / (1 + np.exp(5 - 10 * x[:, 0])),
    "two probabilities": Calls(lambda x: torch.cat([5 - 5 * x, 5 * x], 1).softmax(1)),
}


def boundary(t):
    return 0.5 + math.log(t / (1 - t)) / 10


@pytest.mark.parametrize(("form", "access"), [*((form, None) for form in FORMS), ("two logits", "labels")])
def test_the_boundary_moves_to_the_threshold(form, access, tmp_path):
    y = [0, 0, 1, 1, 1]
    report = audit(FORMS[form], 0.07, X, y, criterion=unmask.Threshold(0.8), access=access, out=tmp_path)
    assert [row.status for row in report.rows] == ["robust", "robust", "clean_wrong", "broken", "robust"]
    distances = [0 if row == 2 else abs(float(X[row]) - boundary(0.8)) for row in range(5)]
    assert [row.size for row in report.rows] == pytest.approx(distances, rel=0.03)
    assert "from a probability of 0.8" in str(report)
    assert unmask.verify(tmp_path, FORMS[form], X, y).problems == []


def test_verify_and_the_folder_hold_to_the_recorded_threshold(tmp_path):
    model, y = FORMS["one logit"], [0, 0, 0, 1, 1]
    audit(model, 0.07, X, y, criterion=unmask.Threshold(0.8), out=tmp_path)
    with pytest.raises(unmask.InputError, match="differs in criterion"):
        audit(model, 0.07, X, y, criterion=unmask.Threshold(0.7), out=tmp_path)
    (path := tmp_path / "report.json").write_text(path.read_text().replace('"t": 0.8', '"t": 0.6'))
    assert "harmless" in " ".join(unmask.verify(tmp_path, model, X, y).problems)


def test_a_hidden_gradient_is_repaired_under_a_threshold():
    model = Calls(lambda x: (1000 * (x.mean(1) - 0.5)).sigmoid())
    x = torch.linspace(0.56, 0.9, 12)[:, None].expand(-1, 8)
    report = audit(model, 0.2, x, [1] * 12, criterion=unmask.Threshold(0.9))
    assert (report.verdict, report.counts.broken) == ("masked", int((x[:, 0] - 0.2 < 0.5022).sum()))


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "t"), [*zip([*TREES, "linear"], itertools.cycle([0.25, 0.7]))])
def test_proofs_about_a_table_are_those_of_brute_force(kind, t, tmp_path, monkeypatch):
    if kind in TREES:
        leave_out(monkeypatch, "exhaust", "evolve", "ascend", "trim")
    model, table = pipeline(kind), loans(10, 1)
    options = {"threat": unmask.TableThreat(threat(), BUDGET), "relax": False, "out": tmp_path}
    report = unmask.audit(model, table, criterion=unmask.Threshold(t), **options)
    proved = {row.row: row.size if row.proof == "cheapest" else math.inf for row in report.rows if row.proof}
    truth = cheapest(lambda x: 1 * (model.predict_proba(x)[:, 1] >= t), table)
    assert proved == pytest.approx({row: cost for row, cost in truth.items() if row in proved or cost == math.inf})
    assert [row.row for row in report.rows if row.status == "broken"] == [row for row in truth if truth[row] < math.inf]
    assert proved and unmask.verify(tmp_path, model, table).problems == []


@pytest.mark.parametrize("solver", [False, True])
@pytest.mark.parametrize(("t", "cost"), [(0.75, 5), (0.76, 3)])
def test_a_probability_that_equals_the_threshold_is_positive(t, cost, solver, monkeypatch):
    if solver:
        leave_out(monkeypatch, "exhaust", "evolve", "ascend", "trim")
    model = DecisionTreeClassifier().fit(pd.DataFrame({"n": [0, 2, 2, 2, 2, 4]}), [0, 0, 1, 1, 1, 1])
    file = {"features": {"n": {"type": "integer", "min": 0, "max": 9, "cost": 1}}}
    options = {"threat": unmask.TableThreat(file, 6), "criterion": unmask.Threshold(t), "relax": False}
    (row,) = unmask.audit(model, pd.DataFrame({"n": [6]}), [1], **options).rows
    assert row.size == cost


def test_the_flag_and_the_config_key(command):
    np.savez("rows.npz", x=X, y=[0, 0, 0, 1, 1])
    Path("model.py").write_text("def build():\n    return lambda x: 10 * x[:, 0] - 5\n")
    Path("audit.toml").write_text('model = "model.py:build"\ndata = "rows.npz"\neps = 0.07\nthreshold = 0.6\n')
    for extra, t, broken in (([], 0.6, 0), (["--threshold", "0.8"], 0.8, 2)):
        assert command("audit", "--config", "audit.toml", "--effort", "quick", "--out", str(t), *extra)[0] == 0
        report = unmask.Report.load(str(t))
        assert (report.criterion.settings, report.counts.broken) == ({"t": t}, broken)
        assert command("verify", str(t), "--config", "audit.toml")[0] == 0


@pytest.mark.parametrize("t", [0, 1, -0.2, math.nan, "0.5", True, None, 10**400])
def test_a_threshold_that_is_no_probability_is_refused(t):
    with pytest.raises(unmask.InputError, match="above 0 and below 1"):
        unmask.Threshold(t)


@pytest.mark.parametrize(
    ("build", "options", "words"),
    [
        (lambda: lambda x: 1 * (x[:, 0] > 0.5), {}, "gives none"),
        (lambda: Calls(lambda x: x.expand(-1, 3)), {}, "two classes, not 3"),
        (lambda: LinearSVC().fit(X, [0, 0, 1, 1, 1]), {}, "no predict_proba"),
        (lambda: LGBMClassifier(sigmoid=2, verbose=-1).fit(X.numpy(), [0, 0, 1, 1, 1]).booster_, {}, "gives none"),
        (lambda: LogisticRegression().fit(X, [0, 0, 1, 1, 1]), {"defenses": [BitDepth(4)]}, "predict_proba"),
    ],
)
def test_a_model_without_a_probability_to_compare_is_refused(build, options, words):
    with pytest.raises(unmask.InputError, match=words):
        audit(build(), 0.1, X, [0, 0, 1, 1, 1], criterion=unmask.Threshold(0.8), **options)
