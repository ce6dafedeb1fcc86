"""The default audit against closed forms, and the honesty of its figures."""

import numpy as np
import pytest
import torch
from exact import CENTRE, THREATS, ZERO, Calls, audit, codes, distance, linear_case, linear_distances, r
from scipy import stats
from sklearn.tree import DecisionTreeClassifier
from torch import nn

import unmask
from unmask import attacks
from unmask.checks.statistics import binomial_tail, wilson
from unmask.core import case


@pytest.mark.parametrize(("seed", "classes"), [(0, 2), (1, 3), (2, 10)])
@pytest.mark.parametrize("norm", THREATS)
@pytest.mark.slow
def test_the_audit_finds_the_closed_form_distance(norm, seed, classes):
    model, x, y = linear_case(seed, (30,), classes)
    exact = linear_distances(model, x, y, norm)
    report = unmask.audit(model, x, y, threat=THREATS[norm](1.01 * np.median(exact)))
    assert [row.size for row in report.rows] == pytest.approx(exact, rel=2e-3, abs=2e-4)
    assert report.counts.broken == (exact <= report.threat.eps).sum()
    assert report.verdict == "consistent"


@pytest.mark.slow
def test_a_thousand_classes():
    model, x, y = linear_case(0, (40,), classes=1000, rows=6)
    report = unmask.audit(model, x, y, threat=unmask.L2(0.1))
    assert [row.size for row in report.rows] == pytest.approx(linear_distances(model, x, y, "l2"), rel=0.01)


@pytest.mark.parametrize("norm", THREATS)
def test_bounds_for_each_feature(norm, tmp_path):
    model, x, y = linear_case(1, classes=3)
    lower, upper = x.amin(0).numpy() - np.linspace(0, 1, 12), x.amax(0).numpy() + np.linspace(1, 0, 12)
    report = audit(model, 1, x, y, THREATS[norm], bounds=(lower, upper), out=tmp_path)
    assert [row.size for row in report.rows] == pytest.approx(
        linear_distances(model, x, y, norm, lower, upper), rel=2e-3
    )
    assert unmask.verify(tmp_path, model, x, y)


@pytest.mark.parametrize(("norm", "exact"), [("linf", 19.6), ("l2", 39.2 / 2**0.5), ("l1", 39.2), ("l0", 1)])
def test_no_bounds(norm, exact, tmp_path):
    x = torch.tensor([[20.0, 20.0]])
    report = audit(Calls(r), 1, x, threat=THREATS[norm], bounds=(-np.inf, np.inf), out=tmp_path)
    assert distance(report) == pytest.approx(exact, rel=1e-3)
    assert (report.verdict, report.threat.bounds) == ("consistent", (None, None))
    assert unmask.verify(tmp_path, Calls(r), x, ZERO)


@pytest.mark.parametrize("norm", THREATS)
@pytest.mark.slow
def test_a_grid_of_levels(norm, network, digits, tmp_path):
    eps = {"linf": 0.13, "l2": 0.7, "l1": 2.5, "l0": 3}[norm]
    free, report = (audit(network, eps, *digits, THREATS[norm], levels=levels) for levels in (None, 17))
    assert np.array_equal(report.examples.x_adv * 16, (report.examples.x_adv * 16).round())
    assert 0.7 * free.counts.broken <= report.counts.broken <= free.counts.broken + 1
    report.save(tmp_path)
    assert unmask.verify(tmp_path, network, *digits)


@pytest.mark.parametrize(("norm", "exact"), [("linf", 0.1), ("l2", 0.2 / 2**0.5), ("l1", 0.2), ("l0", 1)])
@pytest.mark.parametrize("access", ["scores", "labels"])
@pytest.mark.slow
def test_plain_functions(access, norm, exact, tmp_path):
    def function(x):
        assert isinstance(x, np.ndarray)
        return 0.8 - x.sum(1) if access == "scores" else np.where(x.sum(1) < 0.8, "low", "high")

    y = [0] if access == "scores" else ["high"]
    report = audit(function, 1.1 * exact, y=y, threat=THREATS[norm], out=tmp_path)
    assert (report.access, report.verdict, report.cost.backward) == (access, "consistent", 0)
    assert distance(report) == pytest.approx(exact, rel=0.02)
    assert unmask.verify(tmp_path, function, CENTRE, y)


def test_a_tree_has_no_gradient_to_mask(tmp_path):
    x, y = np.array([[0.2, 0.5], [0.8, 0.5]]), np.array([0, 1])
    tree = DecisionTreeClassifier().fit(x, y)
    report = audit(tree, 0.31, x, y, out=tmp_path)
    assert [row.size for row in report.rows] == pytest.approx([0.3, 0.3], rel=0.01)
    assert report.verdict == "consistent"
    assert unmask.verify(tmp_path, DecisionTreeClassifier().fit(x, y), x, y)
    assert "other weights" in unmask.verify(tmp_path, DecisionTreeClassifier().fit(x / 2, y), x, y).problems[0]


@pytest.mark.slow
def test_the_curve_is_searched_and_runs_from_clean_accuracy_to_zero(network, all_digits):
    x, y = all_digits[0][:150], all_digits[1][:150]
    report = unmask.audit(network, x, y, threat=unmask.Linf(0.08))
    curve = {point.eps: point for point in report.curve}
    accuracies = [point.robust_accuracy for point in report.curve]
    assert list(curve) == sorted(curve)
    assert accuracies == sorted(accuracies, reverse=True)
    assert (accuracies[0], accuracies[-1]) == (report.clean_accuracy, 0)
    assert [eps for eps, point in curve.items() if not point.light] == [0, 0.04, 0.08, 0.16]
    assert curve[0.08].robust_accuracy == report.robust_accuracy
    for eps in (0.04, 0.16):
        direct = unmask.audit(network, x, y, threat=unmask.Linf(eps))
        assert curve[eps].robust_accuracy == pytest.approx(direct.robust_accuracy, abs=0.02)


def test_figures_have_their_denominators():
    x = torch.tensor([[0.1, 0.1], [0.45, 0.45], [0.5, 0.5], [0.7, 0.7], [0.9, 0.9]])
    report = audit(Calls(r), 0.15, x, [0] * 5)
    expected = {"evaluated": 5, "clean_wrong": 1, "broken": 2, "robust": 2, "unevaluated": 0, "doubtful": 0}
    assert report.counts.model_dump() == expected
    assert (report.clean_accuracy, report.robust_accuracy, report.attack_success_rate) == (0.8, 0.4, 0.5)
    sizes = report.sizes
    assert (sizes.mean, sizes.median, sizes.mean_within_budget) == pytest.approx((0.2375, 0.2, 0.075), rel=1e-3)
    assert report.intervals.robust_accuracy == pytest.approx(stats.binomtest(2, 5).proportion_ci(method="wilson"))
    assert sum(run.broke for run in report.attacks if run.purpose == "attack") == 2


@pytest.mark.parametrize(("count", "total"), [(0, 7), (7, 7), (3, 10), (950, 2000)])
def test_statistics_agree_with_scipy(count, total):
    assert wilson(count, total) == pytest.approx(stats.binomtest(count, total).proportion_ci(method="wilson"))
    assert binomial_tail(count, total, 0.45) == pytest.approx(stats.binom.sf(count - 1, total, 0.45))


def test_cost_counts_every_row_through_the_model(network, digits):
    seen = {"forward": 0, "backward": 0}

    def count(name, rows):
        seen[name] += len(rows)

    def counted(x):
        count("forward", x)
        scores = network(x)
        if scores.requires_grad:
            scores.grad_fn.register_prehook(lambda gradients: count("backward", gradients[0]))
        return scores

    cost = audit(Calls(counted), 0.1, *digits).cost
    assert (cost.forward, cost.queries, cost.backward) == (seen["forward"], seen["forward"], seen["backward"])


def test_target_hits_are_reported_apart(tmp_path):
    model = Calls(lambda x: torch.stack([0 * x[:, 0], x[:, 0] - 0.55, x[:, 1] - 0.7], 1))
    x = torch.tensor([[0.5, 0.5], [0.5, 0.6], [0.1, 0.1], [0.1, 0.9]])
    report = audit(model, 0.15, x, [0, 0, 0, 2], target_class=2, out=tmp_path)
    assert (report.counts.broken, report.targeted.rows, report.targeted.hits) == (2, 3, 1)
    assert [row.target_hit for row in report.rows] == [False, True, False, None]
    assert model(torch.from_numpy(report.examples.x_adv)).argmax(1).tolist() == [1, 2]
    assert report.rows[1].size == pytest.approx(0.05, rel=1e-3)
    assert unmask.verify(tmp_path, model, x, [0, 0, 0, 2])


def test_shards_cover_every_row_and_keep_their_numbers(monkeypatch, tmp_path):
    monkeypatch.setattr(case, "SHARD_ROWS", 4)
    model, x, y = linear_case(0, rows=20)
    y[5:8] = (y[5:8] + 1) % 4  # the whole first shard is wrong
    exact = linear_distances(model, x[8:18], y[8:18], "l2")
    report = audit(model, np.median(exact), x, y, unmask.L2, rows=slice(5, 18), out=tmp_path)
    assert report.examples.row.tolist() == (8 + np.flatnonzero(exact < np.median(exact))).tolist()
    assert (report.counts.clean_wrong, report.verdict) == (3, "consistent")
    assert unmask.verify(tmp_path, model, x, y)


def test_examples_on_the_boundary_replay_one_at_a_time(network, digits):
    report = audit(network, 1, *digits, unmask.L2)
    assert len(report.examples) > 30
    assert all(network(torch.from_numpy(example)[None]).argmax() != digits[1][row] for row, example in report.examples)


def test_a_named_attack_alone_decides_the_figure(network, digits):
    attack = attacks.PGD(steps=20, step_size=0.02, random_start=False)
    report = audit(network, 0.1, *digits, attack=attack)
    assert report.examples.row.tolist() == np.flatnonzero(attack(network, *digits, unmask.Linf(0.1)).success).tolist()
    assert {row.finder for row in report.rows} <= {"pgd", ""}
    assert report.recipe.startswith("pgd(")
    assert "step_size=0.02" in report.recipe
    assert report.curve[-1].robust_accuracy == 0


@pytest.mark.parametrize("attack", ["fgsm", "noise"])
def test_a_token_attack_is_inconclusive(attack, network, digits):
    report = audit(network, 0.05, *digits, attack=attack)
    assert (report.verdict, "low-effort" in codes(report)) == ("inconclusive", True)


@pytest.mark.slow
def test_the_autoattack_recipe():
    model, x, y = linear_case(0, classes=12, rows=1)
    report = audit(model, 0.9 * linear_distances(model, x, y, "linf")[0], x, y, attack="autoattack")
    runs = [run for run in report.attacks if run.eps == report.threat.eps and run.purpose == "attack"]
    assert [(run.name, run.settings.get("loss"), run.rows) for run in runs] == [
        ("apgd", "ce", 1),
        ("apgd", "targeted", 9),
        ("fab", None, 9),
        ("square", None, 1),
    ]
    assert (sum(run.backward for run in runs), runs[-1].forward) == (1900, 5000)
    assert (report.verdict, report.recipe) == ("consistent", "autoattack-standard")


def test_rows_that_a_cap_cut_off_are_never_robust(network, digits):
    report = audit(network, 0.05, *digits, max_queries=1200)
    assert report.cost.queries <= 1200
    assert (report.complete, report.verdict, report.counts.robust) == (False, "inconclusive", 0)
    assert report.counts.unevaluated > 20


def test_a_cap_is_spread_over_the_rows_of_a_function(network, digits):
    report = audit(lambda x: network(torch.from_numpy(x)).argmax(1), 0.3, *digits, max_queries=8000)
    assert report.cost.queries <= 8000
    assert (report.complete, report.counts.unevaluated) == (True, 0)
    assert report.counts.broken > 25


def test_a_model_may_overwrite_its_input():
    x = CENTRE.clone()
    assert distance(audit(Calls(lambda x: r(x.mul_(2) / 2)), 0.2, x)) == pytest.approx(0.1, rel=1e-3)
    assert torch.equal(x, CENTRE)


@pytest.mark.slow
def test_dropout_can_be_kept_as_a_defence(network, digits):
    model = nn.Sequential(nn.Dropout(0.05), network).train()
    assert audit(model, 0.05, *digits, rows=[0, 1]).expected is None
    assert audit(model, 0.05, *digits, rows=[0, 1], keep_mode=True).expected is not None
    model.eval()


def test_warnings_about_scale(network, digits):
    assert "sliver-of-bounds" in codes(audit(network, 0.1, *digits, rows=[0, 1], bounds=(0, 255)))
    assert "budget-covers-everything" in codes(audit(network, 8, *digits, rows=[0, 1]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"effort": "thorogh"}, "did you mean 'thorough'"),
        ({"attack": "pdg"}, "unknown attack"),
        ({"x": CENTRE[0]}, "first axis must count rows"),
        ({"x": CENTRE[:0], "y": ZERO[:0]}, "nothing to audit"),
        ({"x": [["a", "b"]]}, "cannot attack text"),
        ({"x": [[1j, 2j]]}, "real numbers"),
        ({"x": [[0.5, 0.5], [0.5]]}, "same shape"),
        ({"y": [0, 0]}, "one label for each row"),
        ({"y": [0.5]}, "no class label"),
        ({"y": None}, "y is missing"),
        ({"rows": slice(0, 5)}, "reach past the 1 rows"),
        ({"bounds": (1, 0)}, "no room"),
        ({"bounds": ([0, 0, 0], 1)}, "broadcasts"),
        ({"levels": 4}, "does not lie on 4 even levels"),
        ({"target_class": 7}, "target class 7"),
        ({"classes": ["a", "b", "c"]}, "lists 3 names"),
        ({"seed": -1}, "seed"),
        ({"max_queries": 1}, "max_queries"),
        ({"device": "abacus"}, "cannot be used"),
        ({"model": nn.Linear(3, 2)}, r"fails on a float32 batch of shape \(1, 2\)"),
        ({"model": nn.Linear}, "is a class"),
        ({"model": 7}, "give a torch module"),
        ({"model": Calls(lambda x: None)}, "returned NoneType"),
        ({"threat": lambda eps: "linf"}, "unmask.Linf"),
    ],
)
def test_bad_input_names_its_cause(options, message):
    with pytest.raises(unmask.InputError, match=message):
        audit(**{"model": Calls(r), "eps": 0.1, **options})
