"""The options of arrays that make sense for a table, against answers that are known."""

import numpy as np
import pandas as pd
import pytest
import torch
from exact import Calls
from sklearn.linear_model import LogisticRegression

import unmask
from unmask.defenses import BitDepth, Detector, LabelOnly

TABLE = pd.DataFrame({"count": [9, 10, 12, 16, 20, 2], "age": [3, 1, 4, 1, 5, 9], "label": [1, 1, 1, 1, 1, 0]})
FILE = {"label": "label", "evade": 1, "features": {"count": {"type": "integer", "min": 0, "max": 30, "cost": 1}}}
NETWORK = Calls(lambda x: x[:, 0] - 7.5)


def audit(model, table=TABLE, file=FILE, eps=5, **options):
    return unmask.audit(model, table, threat=unmask.TableThreat(file, eps), effort="quick", relax=False, **options)


def costs(report):
    return [row.size if row.status == "broken" else None for row in report.rows]


def test_a_target_class_is_aimed_at_beside_any_evasion(tmp_path):
    def model(rows):
        return np.digitize(rows["count"], [7.5, 22.5])

    report = audit(model, target_class=2, classes=[0, 1, 2], eps=7, out=tmp_path)
    assert costs(report) == [2, 3, 5, 7, 3]
    assert [row.target_hit for row in report.rows] == [False, False, False, True, True]
    assert unmask.verify(tmp_path, model, TABLE).problems == []


def test_a_service_judges_what_is_found_on_its_wrapper(tmp_path):
    def service(rows):
        return 1 * (rows["count"] > 6.5)

    report = audit(NETWORK, served=service, out=tmp_path)
    assert (report.setting, costs(report)) == ("served", [3, 4, None, None, None])
    assert (report.served.broken_on_wrapper, report.served.broken_on_both) == (3, 2)
    assert unmask.verify(tmp_path, NETWORK, TABLE, served=service).problems == []


def test_a_surrogate_leads_the_search_where_labels_alone_would_not():
    names = [f"c{at}" for at in range(30)]
    file = {"features": {name: {"type": "real", "min": -9, "max": 9, "cost": 1} for name in names}}
    table, weights = pd.DataFrame(np.zeros((2, 30)), columns=names), torch.linspace(1, 0.1, 30).double()
    surrogate = Calls(lambda x: 2.01 + x.double() @ weights)

    def model(rows):
        return 1 * (2.01 + rows.to_numpy() @ weights.numpy() > 0)

    report = unmask.audit(model, table, [1, 1], threat=unmask.TableThreat(file, 2.05), surrogate=surrogate, relax=False)
    transfer = [run for run in report.attacks if run.purpose == "transfer"]
    assert (report.counts.broken, sum(run.broke for run in transfer), report.adaptive) == (2, 2, ["surrogate"])


def test_a_detector_in_front_of_the_model_must_be_passed_too(tmp_path):
    stages = [Detector(lambda x: -(x[:, 0] - 6.5).abs(), threshold=-1)]  # it rejects counts of 6 and 7
    report = audit(NETWORK, defenses=stages, ablate=True, out=tmp_path)
    assert costs(report) == [4, 5, None, None, None]
    assert report.ablation[0].counts.broken == 3
    assert unmask.verify(tmp_path, NETWORK, TABLE, defenses=stages).problems == []


def test_an_estimator_in_a_chain_gets_its_columns_in_its_own_order():
    model = LogisticRegression().fit(pd.DataFrame({"age": [3, 3, 3, 3], "count": [5, 7, 8, 10]}), [0, 0, 1, 1])
    assert costs(audit(model, defenses=[LabelOnly()])) == costs(audit(model)) == [2, 3, 5, None, None]


def test_a_pilot_prices_the_whole_table():
    report = audit(NETWORK, pilot=2)
    assert (report.counts.evaluated, report.pilot.of_rows) == (2, 5)
    assert report.pilot.audit_queries == round(report.cost.queries * 5 / 2)


def test_a_stage_that_rounds_pixels_is_refused():
    with pytest.raises(unmask.InputError, match="rounds pixels does not apply to a table"):
        audit(NETWORK, defenses=[BitDepth(4)])


@pytest.mark.parametrize("option", [{"bounds": (0, 1)}, {"binarization": True}, {"size": 8}, {"attack": "pgd"}])
def test_an_option_about_pixels_or_gradients_is_refused(option):
    with pytest.raises(unmask.InputError, match=f"{next(iter(option))} does not apply to a table"):
        audit(NETWORK, **option)
