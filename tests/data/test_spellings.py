"""Labels that are spelt in several ways."""

import numpy as np
import pandas as pd
import pytest
from exact import audit, codes, message
from sklearn.linear_model import LogisticRegression

import unmask

LINE = np.linspace(0.02, 0.98, 25)[:, None]
SPELT = pd.DataFrame({"count": [20, 9, 9, 9, 2], "kind": ["port scan", "Port Scan", "PORT  SCAN ", "port_scan", "ok"]})


def audit_spelt(model, evade="port scan", **options):
    features = {"count": {"type": "integer", "min": 0, "max": 20, "cost": 1}}
    threat = unmask.TableThreat({"label": "kind", "evade": evade, "features": features}, 3)
    return unmask.audit(model, SPELT, threat=threat, effort="quick", relax=False, **options)


@pytest.mark.parametrize(
    ("evade", "answer"), [("port scan", "port scan"), ("Port Scan", "port scan"), ("Port scan",) * 2]
)
def test_a_table_has_one_class_for_labels_that_differ_by_case_or_spaces(evade, answer, tmp_path):
    def model(rows):
        return np.where(rows["count"] > 7, answer, "ok")

    report = audit_spelt(model, evade, out=tmp_path)
    assert [row.status for row in report.rows] == ["robust", "broken", "broken", "broken"]
    assert "'Port Scan'" in message(report, "assumption") and unmask.verify(tmp_path, model, SPELT).problems == []


def test_spellings_that_the_model_keeps_apart_are_named_and_fail_the_gate():
    model = LogisticRegression(C=1e3).fit(pd.DataFrame({"count": [20, 9, 2]}), ["port scan", "Port Scan", "ok"])
    report = audit_spelt(model)
    assert "'Port Scan'" in message(report, "labels-alike") and not unmask.gate(report, max_success_rate=1)


def test_arrays_name_labels_that_differ_by_case_unless_both_are_listed():
    def model(x):
        return np.where(x[:, 0] > 0.5, "a", "b")

    options = {"attack": unmask.attacks.Noise(queries=1), "x": LINE[[0, 23, 24]], "y": ["b", "a", "A"]}
    assert "'a' and 'A'" in message(audit(model, 0, **options), "labels-alike")
    assert "labels-alike" not in codes(audit(model, 0, classes=["a", "A", "b"], **options))
