"""Faults that users of other tools have reported, each with a small input and its right value."""

import copy
import random
import tracemalloc

import numpy as np
import pandas as pd
import pytest
import torch
from exact import CENTRE, ZERO, Calls, audit, codes, distance, linear_case, linear_distances, logit, r
from sklearn.linear_model import LogisticRegression
from sklearn.tree import DecisionTreeClassifier
from torch import nn

import unmask
from unmask import InputError, attacks

R = Calls(r)


def near(value):
    return pytest.approx(value, rel=1e-3)


def test_the_box_limits_each_feature():
    report = audit(R, 0.2, torch.tensor([[0.02, 0.98]]))
    assert distance(report) == near(0.18)
    assert report.examples.x_adv.min() >= 0
    assert audit(R, 0.17, torch.tensor([[0.02, 0.98]])).counts.robust == 1


def test_a_random_start_and_a_full_step_stay_in_budget():
    x = CENTRE.repeat(64, 1)
    attack = attacks.PGD(steps=1, step_size=0.09)
    assert not attack(R, x, ZERO.repeat(64), unmask.Linf(0.09)).success.any()
    result = attack(R, x, ZERO.repeat(64), unmask.Linf(0.11))
    assert result.success.any()
    assert np.abs(result.x_adv.astype(float) - 0.5).max() <= 0.11


def test_a_success_exactly_at_eps_is_kept():
    result = attacks.FGSM()(R, CENTRE, ZERO, unmask.Linf(0.125))
    assert result.success.all()
    assert result.size[0] == 0.125


def test_distances_are_in_the_units_of_the_input():
    standardised = Calls(lambda z: r(0.25 * z + 0.5))
    raw = audit(Calls(lambda x: standardised((x - 0.5) / 0.25)), 0.2)
    inner = audit(standardised, 0.5, torch.zeros(1, 2), bounds=(-2, 2))
    assert (distance(raw), distance(inner)) == (near(0.1), near(0.4))
    assert "[0, 1]" in raw.threat.unit
    assert "[-2, 2]" in inner.threat.unit


def test_data_outside_the_box_are_refused_but_rounding_is_not():
    with pytest.raises(InputError, match=r"from -2 to 0\.5"):
        audit(R, 0.1, torch.tensor([[-2, 0.5]]))
    assert audit(R, 0.1, torch.tensor([[-3e-8, 1]])).counts.robust == 1


def test_at_eps_zero_robust_accuracy_is_clean_accuracy():
    report = audit(R, 0, torch.tensor([[0.5, 0.5], [0.1, 0.1]]), [0, 0])
    assert report.robust_accuracy == report.clean_accuracy == 0.5
    assert report.verdict == "consistent"


FORMS = {
    "one logit": lambda x: logit(x)[:, None],
    "flat logit": logit,
    "squeezed logit": lambda x: logit(x)[:, None].squeeze(),
    "one sigmoid": lambda x: logit(x).sigmoid()[:, None],
    "probabilities": lambda x: r(x).softmax(1),
    "log probabilities": lambda x: r(x).log_softmax(1),
    "tuple": lambda x: (r(x), x.repeat(1, 3)),
    "dict": lambda x: {"features": x, "logits": r(x)},
    "three classes": lambda x: torch.cat([r(x), torch.full((len(x), 1), -5.0)], 1),
    "a class ruled out": lambda x: torch.cat([r(x), torch.full((len(x), 1), -torch.inf)], 1),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.slow
def test_every_output_form_gives_the_same_distance(form):
    report = audit(Calls(FORMS[form]), 0.11)
    assert distance(report) == near(0.1)
    assert report.verdict == "consistent"


def test_one_logit_between_0_and_1_is_no_probability():
    assert distance(audit(Calls(logit), 0.2, torch.tensor([[0.3, 0.3]]), [1])) == near(0.1)


@pytest.mark.parametrize("loss", ["ce", "dlr", "targeted", "margin"])
@pytest.mark.parametrize("form", ["one logit", "three classes"])
def test_losses_work_with_two_or_three_classes(loss, form):
    assert attacks.APGD(loss=loss, steps=10)(Calls(FORMS[form]), CENTRE, ZERO, unmask.Linf(0.11)).success.all()


def test_an_ambiguous_output_is_asked_about():
    model = Calls(lambda x: {"a": -r(x), "b": r(x)})
    with pytest.raises(InputError, match="which holds the scores"):
        audit(model, 0.11)
    with pytest.raises(InputError, match="which holds the scores"):
        audit(Calls(lambda x: (-r(x), r(x))), 0.11)
    assert distance(audit(model, 0.11, output_entry="b")) == near(0.1)


@pytest.mark.parametrize(
    "model",
    [
        lambda x: 1000 * r(x),
        lambda x: (1000 * r(x)).softmax(1),
        lambda x: (1000 * r((x * 255).round() / 255)).softmax(1),
    ],
    ids=["large", "softmax", "rounded"],
)
@pytest.mark.slow
def test_useless_gradients_are_not_robustness(model):
    report = audit(Calls(model), 0.11)
    assert (report.counts.broken, report.verdict) == (1, "masked")
    assert report.repair.claim.claimed_accuracy == 1


@pytest.mark.parametrize("shape", [(20,), (4, 32), (1, 4, 48)])
@pytest.mark.slow
def test_any_shape_and_batch_size(shape):
    model, x, y = linear_case(0, shape, rows=7)
    exact = linear_distances(model, x, y, "linf")
    eps = np.sort(exact)[3:5].mean()
    for batch_size in (1, 3, None):
        report = audit(model, eps, x, y, batch_size=batch_size)
        assert report.examples.row.tolist() == np.flatnonzero(exact < eps).tolist()
        assert report.examples.x_adv.shape == (4, *shape)


def test_every_row_already_wrong():
    report = audit(R, 0.1, CENTRE.repeat(3, 1), [1, 1, 1])
    assert (report.robust_accuracy, report.attack_success_rate, report.sizes.mean) == (0, None, None)
    assert (report.counts.clean_wrong, report.counts.broken, len(report.examples)) == (3, 0, 0)


@pytest.mark.slow
def test_what_does_not_apply_is_skipped_visibly():
    report = audit(lambda x: r(torch.from_numpy(x)).numpy(), 0.11)
    assert report.counts.broken == 1
    assert {check.name: check.status for check in report.checks}["many-steps-beat-one"] == "not applicable"


def stateful():
    norm = nn.BatchNorm1d(2, eps=1e-12)
    model = nn.Sequential(norm, nn.Dropout(0.5), nn.Identity().eval(), Calls(r))
    norm.weight.grad = torch.tensor([1.0, 2.0])
    return model


def snapshot(model):
    gradients = [None if p.grad is None else p.grad.tolist() for p in model.parameters()]
    state = {name: value.tolist() for name, value in model.state_dict().items()}
    return state, gradients, [m.training for m in model.modules()], [p.requires_grad for p in model.parameters()]


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_state_and_calling_context(context):
    model = stateful()
    before = snapshot(model)
    with context():
        report = audit(model, 0.11, CENTRE.clone())
    assert distance(report) == near(0.1)
    assert "eval-mode" in codes(report)
    assert snapshot(model) == before


def test_a_model_built_in_inference_mode():
    with torch.inference_mode():
        model, x, y = linear_case(0)
        assert audit(model, 0.5, x, y).verdict == "consistent"


def test_state_survives_an_exception_and_finished_rows_are_kept():
    model, begun = stateful(), []

    def failing(x):
        if begun:
            raise ZeroDivisionError
        return r(x)

    model[-1] = Calls(failing)
    before = snapshot(model)
    with pytest.raises(ZeroDivisionError) as caught:
        x, options = CENTRE.repeat(8, 1) + 0.1 * torch.eye(8, 2), {"keep_mode": True, "bounds": (-3, 3)}
        audit(model, 0.01, x, ZERO.repeat(8), progress=lambda *state: begun.append(state), **options)
    assert snapshot(model) == before
    assert not caught.value.partial_report.complete
    assert caught.value.partial_report.counts.robust == 0


def test_a_nan_input_is_refused_by_row():
    with pytest.raises(InputError, match="row 2 "):
        audit(R, 0.1, torch.tensor([[0.5, 0.5], [0.5, 0.5], [0.5, torch.nan]]), [0, 0, 0], rows=slice(1, 3))


def test_nan_gradients_are_reported_and_beaten():
    report = audit(Calls(lambda x: r(torch.where(x > 2, (x - 2).sqrt(), x))), 0.11)
    assert (report.counts.broken, report.verdict) == (1, "masked")
    assert "NaN" in report.findings[0].message


@pytest.mark.parametrize("where", [0.45, 2], ids=["within the budget", "on the clean row"])
@pytest.mark.slow
def test_non_finite_scores_are_neither_success_nor_robustness(where):
    report = audit(Calls(lambda x: r(x) + torch.where(x[:, :1] < where, torch.nan, 0)), 0.09)
    assert (report.counts.broken, report.counts.robust, report.counts.unevaluated) == (0, 0, 1)
    assert (report.verdict, report.robust_accuracy) == ("inconclusive", None)


def test_float16_rounds_inward():
    assert float(torch.tensor(0.5).half() + 0.1) - 0.5 > 0.1
    result = attacks.FGSM()(Calls(lambda x: (x - 0.58)[:, :1] * 8), CENTRE.half(), ZERO, unmask.Linf(0.1))
    assert result.x_adv.dtype == np.float16
    assert result.success.all()
    assert 0.099 < result.size[0] <= 0.1


def test_float64_is_respected():
    report = audit(R, 0.1 + 1e-9, CENTRE.double())
    assert report.examples.x_adv.dtype == np.float64
    assert distance(report) == pytest.approx(0.1, abs=1e-10)


def estimator(classes):
    model = LogisticRegression()
    model.classes_, model.coef_, model.intercept_ = np.array(classes), np.array([[-1.0, -1.0]]), np.array([0.8])
    return model


@pytest.mark.parametrize("classes", [[-1, 1], [1, 2], ["benign", "evil"]])
@pytest.mark.slow
def test_labels_map_through_the_class_list(classes):
    assert distance(audit(estimator(classes), 0.11, y=classes[:1])) == near(0.1)
    assert distance(audit(R, 0.11, y=classes[:1], classes=classes)) == near(0.1)


@pytest.mark.parametrize("y", [[0], [[0]], [[1, 0]], [0.0], [False]])
def test_label_layouts(y):
    assert distance(audit(R, 0.11, y=y)) == near(0.1)


@pytest.mark.parametrize("y", [[-1], [2], ["cat"]])
def test_unknown_labels_are_refused(y):
    with pytest.raises(InputError, match="not among the model's classes"):
        audit(R, 0.11, y=y)


def test_accuracy_near_chance_is_warned_of(network, digits):
    x, y = digits
    assert "near-chance" in codes(audit(network, 0.01, x, y.roll(1)))
    assert "near-chance" not in codes(audit(network, 0.01, x, y))


PIXEL = np.array([[100]], np.uint8)


def test_the_smallest_storable_change_is_one_level(tmp_path):
    model = Calls(lambda x: 255 * x - 100.3)
    report = audit(model, 0.03, PIXEL, levels=256, out=tmp_path)
    assert distance(report) * 255 == near(1)
    assert report.examples.x_adv[0, 0] == np.float32(101) / 255
    assert unmask.verify(tmp_path, model, PIXEL, ZERO)
    assert audit(model, 0.9 / 255, PIXEL, levels=256).counts.robust == 1


@pytest.mark.parametrize(("boundary", "broken"), [(106.5, 1), (107.5, 0)])
def test_eps_003_permits_seven_levels_not_eight(boundary, broken):
    assert audit(Calls(lambda x: 255 * x - boundary), 0.03, PIXEL, levels=256).counts.broken == broken


def test_uint8_is_converted_before_subtracting():
    report = audit(Calls(lambda x: 97.5 - x), 8, PIXEL, bounds=(0, 255), levels=256)
    assert (distance(report), report.subject.scaled_from_uint8) == (3, False)


@pytest.mark.slow
def test_searches_reach_the_edge_of_the_budget():
    assert audit(R, 0.101).counts.broken == 1
    assert audit(R, 0.099).counts.robust == 1
    far = torch.tensor([[0.7, 0.7]])
    assert audit(R, 0.31, far).counts.broken == 1
    assert audit(R, 0.31, far, attack=attacks.PGD(steps=10)).counts.broken == 1


def test_ten_small_fixed_steps_prove_nothing():
    report = audit(R, 0.31, torch.tensor([[0.7, 0.7]]), attack=attacks.PGD(steps=10, step_size=2 / 255))
    assert (report.verdict, "weak-attack" in codes(report)) == ("inconclusive", True)


def test_the_nearest_class_may_score_lowest():
    model = Calls(lambda x: torch.stack([0 * x[:, 0], x[:, 0] - 0.6, 10 * x[:, 1] - 5.5], 1))
    assert distance(audit(model, 0.2)) == near(0.05)


@pytest.mark.slow
def test_no_flips_leave_sizes_undefined():
    report = audit(Calls(lambda x: r(0 * x + 0.5)), 0.1)
    assert (report.sizes.mean, report.sizes.median, report.sizes.mean_within_budget) == (None, None, None)
    assert (report.verdict, "curve-never-reaches-zero" in codes(report)) == ("inconclusive", True)
    assert audit(R, 0.05).sizes.mean_within_budget is None


@pytest.mark.slow
def test_random_errors_are_not_successes(tmp_path):
    model = Calls(lambda x: r(x) * torch.where(torch.rand(len(x), 1) < 0.1, -1, 1))
    x, y = CENTRE.repeat(20, 1), ZERO.repeat(20)
    report = audit(model, 0.05, x, y, out=tmp_path)
    assert report.counts.broken == report.counts.clean_wrong == 0
    assert report.expected.robust_accuracy == pytest.approx(0.9, abs=0.03)
    resent = report.expected.resent
    assert (resent.clean, resent.attacked) == pytest.approx((1 - 0.9**10,) * 2, abs=0.1)
    assert "Success in 10 sends" in (tmp_path / "report.html").read_text()
    assert unmask.verify(tmp_path, model, x, y)


@pytest.mark.slow
def test_one_seed_gives_one_result_and_leaves_global_generators_alone(network, digits):
    def state():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    noisy = nn.Sequential(
        Calls(lambda x: x + 0.02 * torch.randn_like(x) + 0.01 * np.random.rand()), copy.deepcopy(network)
    )
    for model in (network, noisy):
        before = state()
        first, other = (audit(model, 0.1, *digits, rows=slice(0, 6), seed=seed) for seed in (3, 4))
        assert state() == before
        torch.rand(1)
        again = audit(model, 0.1, *digits, rows=slice(0, 6), seed=3)
        assert (again.rows, again.seed) == (first.rows, 3)
        assert other.rows != first.rows


def test_a_query_cap_is_hard():
    sent = []

    def constant(x):
        sent.append(len(x))
        return np.zeros(len(x), int)

    report = audit(constant, 0.1, CENTRE.repeat(2, 1), [0, 1], max_queries=100)
    assert report.cost.queries == sum(sent) <= 100
    assert (report.verdict, report.rows[1].size, report.rows[0].size) == ("inconclusive", 0, None)
    assert "none found" in str(report)


@pytest.mark.slow
def test_nothing_piles_up_as_queries_go_on():
    held = []

    def labels(x):
        held.append(tracemalloc.get_traced_memory()[0])
        return (x.mean(1) > 0.9).astype(int)

    tracemalloc.start()
    try:
        unmask.attacks.HopSkipJump(queries=10_000)(labels, np.full((2, 20), 0.5, np.float32), [0, 0], unmask.L2(0.1))
    finally:
        tracemalloc.stop()
    assert len(held) > 500
    assert held[-1] - held[len(held) // 2] < 100 * len(held)  # `held` itself takes 40 bytes a call


@pytest.mark.parametrize("kind", ["function", "tree", "module"])
@pytest.mark.slow
def test_no_impossible_row_of_a_table_counts(kind, tmp_path):
    table = pd.DataFrame({"count": [10], "age": [41], "red": [1], "blue": [0], "volume": [3.2e6], "label": [1]})
    module = nn.Linear(5, 1)
    module.weight.data, module.bias.data = torch.eye(5)[:1], torch.tensor([-7.5])
    tree = DecisionTreeClassifier().fit([[7, 41, 1, 0, 3.2e6], [8, 41, 1, 0, 3.2e6]], [0, 1])
    model = {"function": lambda rows: (rows["count"] > 7.5).astype(int), "tree": tree, "module": module}[kind]

    def run(eps, direction="both", **options):
        features = {
            "count": {"type": "integer", "direction": direction, "cost": 1},
            "colour": {"type": "one-hot", "columns": ["red", "blue"], "cost": 0.1},
            "volume": {"type": "real", "cost": 1e-6},
        }
        threat = unmask.TableThreat({"label": "label", "features": features}, eps)
        return unmask.audit(model, table, threat=threat, relax=False, **options)

    assert run(5, out=tmp_path).rows[0].size == run(3).sizes.median_within_budget == 3
    assert pd.read_csv(tmp_path / "examples.csv").to_numpy().tolist() == [[0, 7, 41, 1, 0, 3.2e6, 1]]
    assert run(2.9).counts.robust == run(50, "increase").counts.robust == 1
