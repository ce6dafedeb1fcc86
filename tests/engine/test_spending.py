"""Queries are the client's money: what a pilot, a plan and several labels cost, and what the report says of it."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from exact import Calls
from service import serving
from smooth_models import ROWS, noisy_copy, scene
from torch import nn

import unmask
from unmask.defenses import BitDepth

THREAT = unmask.L2(0.5)
NETS = """
import torch

def build(seed=0):
    torch.manual_seed(seed)
    return torch.nn.Linear(6, 2)

def other():
    return build(1)
"""


def top(report):
    return " ".join(str(report).split("Clean accuracy")[0].split())


@pytest.fixture(scope="module")
def case():
    return scene((200,), "l2", 0.5, waves=20)


def test_the_top_prices_a_success_with_the_searches_that_failed(case, tmp_path):
    model, x, y = case
    options = {"access": "labels", "max_queries": 1500, "surrogate": noisy_copy(model, 0, 0.1), "out": tmp_path}
    report = unmask.audit(model, x, y, threat=THREAT, **options)
    assert f"spent {report.cost.queries:,} queries of the 1,500 allowed" in top(report)
    price = int(re.search(r"pays (\d+) queries for each success", top(report))[1])
    assert report.counts.broken == 4 and report.effort.median_to_break < 5 and 0.85 * 1500 < 4 * price <= 1500
    assert "The figure is a floor: with a closer copy or more queries" in top(report)
    assert "fooled against queries spent" in (tmp_path / "report.html").read_text()


def test_the_plot_says_when_each_row_fell(case):
    model, x, y = case
    sent = []

    def scores(rows):
        sent.extend(torch.tensor(rows))
        return model(torch.tensor(rows)).numpy()

    report = unmask.audit(scores, x, y, threat=THREAT, max_queries=1000)
    points = torch.stack(sent)
    fools = (torch.cdist(points, x) < 0.501) & (model(points).argmax(1)[:, None] != y)
    first_seen = sorted(int(column.nonzero()[0]) for column in fools.T if column.any())
    queries, counts = zip(*report.spending.broken_by, strict=True)
    assert counts == (1, 2, 3, 4)
    # The judge sees an example when its stretch ends, and the first probes are no part of the attack.
    assert all(seen - 40 <= plotted <= seen + 14 * ROWS for seen, plotted in zip(first_seen, queries, strict=True))


def test_a_further_round_adds_to_what_was_allowed_and_spent(case, tmp_path):
    model, x, y = case
    with serving(
        lambda sent: {"predictions": model(torch.tensor(sent.json["instances"])).tolist()}, tmp_path
    ) as service:
        first, second = (
            unmask.audit(service.file, x, y, threat=THREAT, max_queries=cap, out=tmp_path / "out") for cap in (250, 600)
        )
    assert second.spending.allowed == first.cost.queries + 600
    assert 0.8 * second.cost.queries < second.spending.on_attack < second.cost.queries
    assert second.spending.broken_by[: first.counts.broken] == first.spending.broken_by
    assert second.spending.broken_by[-1][1] == second.counts.broken == 4


def test_a_pilot_says_that_it_is_one_and_spends_little_beside_the_attack(case, tmp_path):
    model, x, y = case
    with serving(
        lambda sent: {"predictions": model(torch.tensor(sent.json["instances"])).tolist()}, tmp_path
    ) as service:
        report = unmask.audit(service.file, x, y, threat=unmask.L2(3), pilot=3, daily_cap=50_000)
    assert report.counts.broken == 3 and report.cost.queries - report.pilot.queries <= 35
    assert top(report).startswith("Pilot.") and "drew 3 of 8" in top(report) and "not take it as a pass" in top(report)


def test_the_time_left_allows_for_the_cap(case):
    heard = []

    def listen(done, rows, activity):
        heard.append(activity.seconds_left or 0)

    report = unmask.audit(*case, threat=unmask.L2(0.01), access="scores", max_queries=400, progress=listen)
    assert 0 < heard[-2] < report.cost.seconds  # without the cap, a hundred times the queries would be to come


def test_the_rates_of_several_labels_share_their_queries():
    torch.manual_seed(0)
    layer, x = nn.Linear(100, 4).requires_grad_(False), torch.rand(6, 100)
    y, breakable = (layer(x) > 0).long(), layer(x).abs() < 0.15 * layer.weight.norm(dim=1)
    options = {"threat": unmask.L2(0.15), "criterion": unmask.MultiLabel(), "output": "logits", "bounds": (-1, 2)}
    report = unmask.audit(layer, x, y, access="scores", max_queries=6000, **options)
    assert [(rate.broken, rate.rows) for rate in report.rates] == [(count, 6) for count in breakable.sum(0).tolist()]
    assert 0 < breakable.sum() < 20


@pytest.mark.parametrize("caps", [{"max_queries": 6000}, {"max_queries": 10**6, "daily_cap": 6000}])
def test_a_plan_with_its_pilots_stays_within_the_caps(case, caps):
    model, x, y = case
    asked = []
    counted = Calls(lambda rows: (asked.append(len(rows)), model(rows))[1])
    options = {"threats": [THREAT], "candidates": {"coarse": [BitDepth(7)]}, "seconds": 1e5, "access": "labels"}
    plan = unmask.plan(counted, x, y, **options, **caps)
    assert plan.pilot_queries <= sum(asked) <= 600
    assert 5000 < sum(asked) + sum(phase.candidates * phase.max_queries for phase in plan.phases) <= 6000
    with pytest.raises(unmask.InputError, match="allow at least 1200"):
        unmask.plan(counted, x, y, max_queries=100, **options)


@pytest.fixture
def files(command):
    Path("nets.py").write_text(NETS)
    np.savez("rows.npz", x=np.random.default_rng(0).uniform(size=(4, 6)).astype(np.float32), y=[0, 1, 0, 1])
    return 'model = "nets.py:build"\ndata = "rows.npz"\naccess = "labels"\n'


def test_the_commands_of_a_plan_carry_its_caps(command, files):
    Path("plan.toml").write_text(f'{files}time = "1h"\nmax_queries = 2000\nthreats = [{{ threat = "l2", eps = 0.1 }}]')
    assert command("plan", "plan.toml", "--out", "planned")[0] == 0
    caps = re.findall(r"unmask audit .* --max-queries (\d+) ", Path("planned/plan.sh").read_text())
    assert len(caps) == 2 and sum(map(int, caps)) <= 1800


def test_several_surrogates_by_flags_and_by_config_are_the_same_audit(command, files):
    Path("one.toml").write_text(f'{files}eps = 0.1\nmax_queries = 60\nsurrogate = "nets.py:build"')
    Path("two.toml").write_text(f'{files}eps = 0.1\nmax_queries = 60\nsurrogate = ["nets.py:build", "nets.py:other"]')
    command("audit", "--config", "one.toml", "--out", "one")
    command("audit", "--config", "two.toml", "--out", "two")
    command(
        "audit", "--config", "one.toml", "--surrogate", "nets.py:build", "--surrogate", "nets.py:other", "--out", "f"
    )
    one, two, by_flags = (json.loads(Path(name, "report.json").read_text())["identity"] for name in ("one", "two", "f"))
    assert one != two == by_flags
