"""Every row stands under a budget that allows no change, so such an audit must not pass."""

import numpy as np
import pandas as pd
import pytest
import torch
from exact import Calls, codes

import unmask

X = (torch.randint(40, 200, (4, 1, 6, 6), generator=torch.Generator().manual_seed(0)) / 255).index_fill(
    3, torch.tensor(0), 0
)
SURE = Calls(lambda x: (x.flatten(1).mean(1, keepdim=True) - 3).float())  # no change within the bounds turns it


def is_empty(report):
    assert report.counts.robust == report.counts.evaluated
    found = "budget-below-one-level" in codes(report)
    meaningful = all(condition.name != "meaningful" for condition in unmask.gate(report, max_success_rate=1).conditions)
    assert meaningful != found
    return found


@pytest.mark.parametrize(
    ("kind", "too_little", "enough", "options"),
    [
        (unmask.Linf, 0.99 / 255, 1 / 255, {"levels": 256}),
        (unmask.L2, 0.99 / 255, 1 / 255, {"uploads": True}),
        (unmask.L1, 0.99 / 255, 1 / 255, {"levels": 256}),
        (unmask.L0, 0.99, 1, {}),
        (unmask.Linf, 1e-9, 1e-6, {}),
        (unmask.L2, 1e-9, 1e-6, {"bounds": (-np.inf, np.inf)}),
        (unmask.Linf, 0.5 / 255, 1 / 255, {"levels": 256, "universal": True}),
        (unmask.Spatial, 0.01, 1, {"levels": 256}),
        (unmask.Elastic, 1e-9, 0.01, {}),
        (unmask.Gabor, 0.4 / 255, 1 / 255, {"levels": 256}),
        (unmask.Fog, 1e-9, 0.01, {}),
        (unmask.JpegL2, 0.01, 0.1, {"levels": 256}),
    ],
)
def test_the_smallest_change_of_an_array(kind, too_little, enough, options):
    reports = (
        unmask.audit(SURE, X, [0] * 4, threat=kind(eps), effort="quick", **options) for eps in (too_little, enough)
    )
    assert [is_empty(report) for report in reports] == [True, False]


def test_the_number_format_sets_the_smallest_change():
    reports = (unmask.audit(SURE, x, [0] * 4, threat=unmask.Linf(1e-5), effort="quick") for x in (X.half(), X.double()))
    assert [is_empty(report) for report in reports] == [True, False]


def test_bounds_that_round_to_one_value_leave_no_room():
    x = torch.full((4, 3), 0.5)
    assert is_empty(unmask.audit(SURE, x, [0] * 4, threat=unmask.L0(2), bounds=(0.5, 0.5 + 1e-9), effort="quick"))


TABLE = pd.DataFrame({"a": [3, 4, 5], "b": [7, 6, 5], "share": [0.0, 0.2, 0.4], "kind": [*"xyx"], "label": 0})
WHOLE = {"type": "integer", "cost": 1}


@pytest.mark.parametrize(
    ("file", "too_little", "enough"),
    [
        ({"features": {"a": WHOLE}}, 0.9, 1),
        ({"features": {"kind": {"type": "category", "cost": 2}}}, 1.9, 2),
        ({"features": {"share": {"type": "real", "cost": 1, "fixed_cost": 3}}}, 2.9, 3.1),
        ({"features": {"share": {"type": "real", "cost": 1}}}, 1e-12, 1e-3),
        ({"features": {"a": WHOLE, "b": WHOLE}, "rules": ["a + b == 10"]}, 1.9, 2),
        ({"features": {"a": WHOLE | {"max": 3, "direction": "increase"}, "b": WHOLE | {"cost": 5}}}, 4, 5),
        ({"features": {"a": WHOLE, "b": WHOLE | {"cost": 5}}, "ignore": ["a"]}, 4, 5),
    ],
)
def test_the_cheapest_change_of_a_table(file, too_little, enough):
    threats = (unmask.TableThreat({"label": "label", **file}, eps) for eps in (too_little, enough))
    reports = (
        unmask.audit(lambda rows: np.zeros(len(rows), int), TABLE, threat=threat, effort="quick", relax=False)
        for threat in threats
    )
    assert [is_empty(report) for report in reports] == [True, False]


@pytest.mark.parametrize("threat", [unmask.Patch(0), unmask.Spatial(0, 0), unmask.Snow(0)], ids=repr)
def test_a_budget_of_zero_gives_a_report_that_fails(threat):
    assert not unmask.gate(unmask.audit(SURE, X, [0] * 4, threat=threat, effort="quick"), max_success_rate=1)
