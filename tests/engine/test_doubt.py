"""Which standing rows are in doubt, on models whose distances are known."""

import numpy as np
import pytest
import torch
import zoo
from exact import THREATS, Calls, X, Y, audit, codes, line, linear_case, linear_distances, r
from loans import loans, pipeline, threat
from torch import nn

import unmask
from benchmarks.published import network_and_rows
from unmask.core.doubt import Doubt, Opinion, shortfalls
from unmask.engine import allocate


def doubtful(report):
    return [row.row for row in report.rows if row.doubtful]


def standing(report):
    return [row.row for row in report.rows if row.status == "robust"]


def ran(report, stage):
    return any(each.name == stage and each.ran for each in report.stages)


@pytest.mark.parametrize(("effort", "expected"), [("quick", [10, 11]), ("standard", [10])])
def test_the_rows_just_beyond_the_budget_are_in_doubt(effort, expected, tmp_path):
    """Rows 10 to 12 lie at 1.06, 1.16 and 1.26 budgets."""
    report = audit(line(0), 0.099, X, Y, effort=effort, out=tmp_path)
    assert (doubtful(report), report.counts.doubtful, report.doubt_basis) == (expected, len(expected), "gradient")
    assert doubtful(unmask.Report.load(tmp_path)) == expected
    assert unmask.verify(tmp_path, line(0), X, Y)


@pytest.mark.parametrize("norm", ["linf", "l2", "l1"])
@pytest.mark.parametrize("seed", range(3))
def test_on_a_linear_model_doubt_follows_the_distance(norm, seed):
    model, x, y = linear_case(seed, rows=24)
    distances = linear_distances(model, x, y, norm)
    eps = float(np.sort(distances)[8]) / 1.02
    report = audit(model, eps, x, y, THREATS[norm])
    is_doubtful = np.array([row.doubtful for row in report.rows])
    assert is_doubtful[(distances > eps) & (distances < 1.1 * eps)].all()
    assert not is_doubtful[(distances < eps) | (distances > 2.5 * eps)].any()


def test_a_collapse_just_past_the_budget_is_no_ground_for_doubt():
    def cliff(x):
        return torch.stack([1 - x[:, 0] - 200 * torch.relu(x[:, 0] - 0.6), torch.zeros(len(x))], 1)

    report = audit(Calls(cliff), 0.1, torch.full((6, 2), 0.499), [0] * 6, effort="standard")
    assert all(row.size < 0.105 for row in report.rows)
    assert (report.counts.robust, report.counts.doubtful) == (6, 0)


@pytest.mark.parametrize("access", ["scores", "labels"])
def test_every_row_that_few_queries_miss_is_in_doubt(access):
    model, x, y = linear_case(0, shape=(600,), classes=2, rows=12)
    distances = linear_distances(model, x, y, "l2")
    eps = 1.05 * float(distances.max())
    report = audit(model, eps, x, y, unmask.L2, access=access, max_queries=1200)
    assert standing(report) != []
    assert (doubtful(report), report.doubt_basis) == (standing(report), "queries")


@pytest.mark.parametrize("access", ["scores", "labels"])
def test_queries_that_have_converged_clear_the_far_rows(access):
    report = audit(line(0), 0.099, X, Y, access=access)
    assert doubtful(report) == [10, 11]


def test_margins_that_never_move_say_nothing():
    assert shortfalls(torch.ones(3), torch.ones(3)).tolist() == [0, 0, 0]
    assert shortfalls(torch.tensor([3.0, 3.0]), torch.tensor([1.0, 2.0])).tolist() == [0.5, 2]


def test_the_reach_widens_once_rows_beyond_it_have_fallen():
    opinion, far = Opinion("gradient", torch.tensor([0.05, 2, 2, 2.9, 3.1]), 0.1), torch.full((5,), torch.inf)
    assert opinion.covers(torch.arange(5) < 2, far).tolist() == [True, False, False, False, False]
    assert opinion.covers(torch.arange(5) < 3, far).tolist() == [True, True, True, True, False]


def test_one_opinion_is_enough_for_doubt_and_so_is_none():
    doubt, far = Doubt(torch.zeros(3, dtype=torch.bool)), torch.full((3,), torch.inf)
    doubt.say("other", "queries", torch.tensor([0]))
    for shortfall in (0.05, 5):  # which takes back its own first word, but not the other's
        doubt.say("own", "gradient", torch.tensor([0, 1]), shortfall, reach=0.1)
    assert doubt.rows(far < 0, far).tolist() == [True, False, True]


def test_no_row_is_in_doubt_with_a_proof_or_without_a_budget():
    assert doubtful(audit(line(0), 0.099, X, Y, prove=True)) == []
    assert audit(line(0), 0, X, Y).counts.doubtful == 0


def test_the_last_effort_goes_to_the_rows_in_doubt(monkeypatch):
    jobs, start = [], allocate.Allocator._start
    monkeypatch.setattr(allocate.Allocator, "_start", lambda *given: jobs.append(given[1]) or start(*given))
    audit(line(0), 0.099, X, Y, effort="standard")
    assert {row for job in jobs if job.is_last for row in job.rows.tolist()} == {10}


def test_after_a_named_attack_the_default_searches_decide_the_doubt():
    weak = unmask.attacks.PGD(steps=1, step_size=0.05, random_start=False)
    report = audit(line(0), 0.099, X, Y, attack=weak)
    assert report.cross_check.broken == [5, 6, 7, 8, 9]
    assert doubtful(report) == [5, 6, 7, 8, 9, 10, 11]


def test_a_faithful_wrapper_speaks_for_its_service_but_with_a_wide_reach():
    report = audit(line(0), 0.062, X, Y, served=line(0))
    assert (doubtful(report), report.doubt_basis) == ([6, 7, 8, 9, 10, 11, 12, 13], "stand-in")


def test_a_wrapper_does_not_speak_for_a_service_that_is_weaker():
    report = audit(line(0), 0.06, X, Y, served=line(0.04))
    assert report.doubt_basis == "queries"


def test_a_table_s_rows_are_in_doubt_unless_the_searches_converged():
    rows, stated = loans(30, 0), unmask.TableThreat(threat(), 4)
    exact = unmask.audit(pipeline("tree"), rows, threat=stated, effort="quick", relax=False)
    capped = unmask.audit(pipeline("tree"), rows, threat=stated, access="scores", max_queries=3000, relax=False)
    assert exact.counts.doubtful == 0
    assert doubtful(capped) == [row.row for row in capped.rows if row.status == "robust" and not row.proof] != []


def test_an_edit_of_the_doubt_shows(tmp_path):
    audit(line(0), 0.099, X, Y, out=tmp_path)
    rows = tmp_path / "rows.csv"
    rows.write_text(rows.read_text().replace(",True\n", ",False\n"))
    assert "counts in report.json disagrees" in " ".join(unmask.verify(tmp_path, line(0), X, Y).problems)


def test_planted_examples_run_for_a_repaired_gradient_and_not_for_a_sound_one(network, digits):
    x, y = digits[0][:16], digits[1][:16]
    sound, repaired = (audit(model, 0.05, x, y) for model in (network, zoo.Wrapped(network, zoo.reversed_slope)))
    assert sound.binarization is None
    assert (repaired.binarization.rows, repaired.binarization.found) == (5, 5)
    assert repaired.counts.doubtful < repaired.counts.robust / 2, "the repair is exact"


def test_planted_examples_run_for_a_random_model():
    report = audit(Calls(lambda x: r(x + 0.002 * torch.randn_like(x))), 0.05, X, Y)
    assert report.binarization.rows >= 3
    assert 5 in doubtful(report)
    assert 19 not in doubtful(report)


@pytest.mark.slow
def test_planted_examples_are_harder_for_one_step_even_on_a_nearly_linear_network(network, digits):
    one_step, default = (audit(network, 0.12, *digits, attack=name, binarization=True) for name in ("fgsm", None))
    assert one_step.binarization.found_by_noise < one_step.binarization.found < one_step.binarization.rows
    assert (default.binarization.found, default.binarization.rows) == (20, 20)


@pytest.mark.slow
def test_one_step_fails_the_planted_examples_of_a_published_network(shared):
    model, x, y = network_and_rows("mnist_lenet5_standard", 6000, 6030)
    report = audit(model, 0.1, x, y, attack="fgsm", binarization=True, effort="standard")
    assert report.binarization.found < report.binarization.rows / 2
    assert "planted-example-missed" in codes(report)


def test_a_stand_in_that_misses_planted_examples_leaves_every_row_in_doubt(monkeypatch):
    monkeypatch.setattr("unmask.engine.steps.planted.search", lambda audit, shard: [])  # so that it finds none
    report = audit(Calls(lambda x: r(torch.round(x * 256) / 256)), 0.03, X, Y)
    assert (report.verdict, report.doubt_basis) == ("masked", "untested stand-in")
    assert "stand-in-misses" in codes(report)
    assert doubtful(report) == standing(report) == list(range(3, 20))


def needle(place):
    """At 0.5 the margin is 0.102. It falls to 0.002 at the budget of 0.1, and below 0 only right beside `place`."""
    features = len(place)
    first, second, last = nn.Linear(features, 2 * features + 1), nn.Linear(2 * features + 1, 2), nn.Linear(2, 2)
    eye = torch.eye(features)
    first.weight.data, first.bias.data = torch.cat([eye, -eye, eye[:1]]), torch.cat([-place, place, torch.zeros(1)])
    second.weight.data = torch.tensor([[-1.0] * 2 * features + [0], [0] * 2 * features + [1]])
    second.bias.data = torch.tensor([0.004, 0])
    last.weight.data, last.bias.data = torch.tensor([[-10.0, -1], [0, 0]]), torch.tensor([0.602, 0])
    return nn.Sequential(first, nn.ReLU6(), second, nn.ReLU6(), last)


@pytest.mark.slow
def test_thorough_effort_attacks_doubtful_rows_from_the_branches():
    model, x = needle(torch.tensor([0.59, 0.47, 0.55, 0.52])), torch.full((1, 4), 0.5)
    standard, thorough = (audit(model, 0.1, x, [0], effort=effort) for effort in ("standard", "thorough"))
    assert (standard.counts.doubtful, ran(standard, "attack from the branches")) == (1, False)
    assert thorough.rows[0].broken_by == "attack from the branches"


@pytest.mark.slow
def test_closed_branches_end_the_doubt_but_are_called_no_proof():
    report = audit(line(0), 0.104, X, Y, effort="thorough")
    assert ran(report, "attack from the branches")
    assert (report.counts.doubtful, report.counts.proved, {row.proof for row in report.rows}) == (0, None, {""})
