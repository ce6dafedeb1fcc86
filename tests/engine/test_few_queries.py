"""Audits with few queries, on linear models whose breakable rows are known exactly."""

import numpy as np
import pytest
import torch
from exact import THREATS, Calls
from service import serving
from smooth_models import ROWS, noisy_copy, scene
from torch import nn

import unmask


def broken(report):
    return [row.row for row in report.rows if row.status == "broken"]


def rounded(model):
    return Calls(lambda x: model(x).softmax(1).round(decimals=2))


@pytest.mark.parametrize("access", ["scores", "labels"])
@pytest.mark.parametrize(
    ("shape", "norm", "eps", "options"),
    [
        ((3, 16, 16), "l2", 0.5, {}),
        ((16, 16, 3), "linf", 8 / 255, {"levels": 256}),
        ((1, 2000), "l2", 0.5, {}),  # a sound
    ],
)
def test_every_row_that_can_be_broken_is_with_far_fewer_queries_than_features(shape, norm, eps, options, access):
    model, x, y = scene(shape, norm, eps, waves=30)
    report = unmask.audit(model, x, y, threat=THREATS[norm](eps), access=access, max_queries=200 * ROWS, **options)
    assert broken(report) == [0, 2, 4, 6]


def test_scores_of_two_digits_still_guide_the_search():
    model, x, y = scene((3, 16, 16), "l2", 0.5)
    report = unmask.audit(rounded(model), x, y, threat=unmask.L2(0.5), access="scores", max_queries=150 * ROWS)
    assert {run.name for run in report.attacks if run.broke} == {"jacobian"}
    assert broken(report) == [0, 2, 4, 6]


def test_a_label_with_a_rounded_confidence_does_too(tmp_path):
    model, x, y = scene((300,), "l2", 0.5)

    def answer(request):
        best = model(torch.tensor(request.json["rows"])).softmax(1).max(1)
        return [{"label": int(label), "p": round(float(p), 2)} for p, label in zip(*best, strict=True)]

    description = (
        '[request]\nformat = "tensor"\nfield = "rows"\nbatch = 64\n[reply]\nlabel = "*.label"\nconfidence = "*.p"'
    )
    with serving(answer, tmp_path, description) as service:
        report = unmask.audit(service.file, x, y, threat=unmask.L2(0.5), max_queries=120 * ROWS)
    assert broken(report) == [0, 2, 4, 6]
    assert sum(len(request.json["rows"]) for request in service.seen) == report.cost.queries <= 120 * ROWS


@pytest.mark.parametrize("access", ["scores", "labels"])
def test_a_target_class_gets_its_share_of_a_cap(access):
    binary, x, y = scene((200,), "l2", 0.5, waves=20)
    # Class 2 takes the band beside the boundary, so the untargeted search stops short of the target.
    model = Calls(lambda rows: torch.stack([-binary(rows)[:, 1], binary(rows)[:, 1], 0 * rows[:, 0] + 0.2], 1))
    options = {"access": access, "target_class": (1 - y).numpy(), "max_queries": 300 * ROWS}
    report = unmask.audit(model, x, y, threat=unmask.L2(0.5), **options)
    assert report.targeted.hits == ROWS // 2


def test_other_searches_take_over_where_slopes_say_nothing():
    smooth, x, y = scene((1, 16, 16), "linf", 0.1, waves=10)
    model = Calls(lambda rows: smooth(rows + 0.004 * (3000 * rows).sin()))
    report = unmask.audit(model, x, y, threat=unmask.Linf(0.1), access="scores", max_queries=200 * ROWS)
    assert broken(report) == [0, 2, 4, 6]
    spent = {run.name: run.forward for run in report.attacks if run.eps == 0.1}
    assert spent["jacobian"] < 0.6 * sum(spent.values())


@pytest.mark.parametrize("seed", range(6))
def test_nine_tenths_of_any_cap_are_for_the_attack(seed):
    rng = np.random.default_rng(seed)
    norm, access = rng.choice(["linf", "l2"]), ["scores", "labels"][seed % 2]
    eps = {"linf": 0.03, "l2": 0.4}[norm] * rng.choice([1, 3])  # the larger breaks all, and leaves the curve the rest
    model, x, y = scene((100,), norm, {"linf": 0.03, "l2": 0.4}[norm], seed)
    cap = int(10 ** rng.uniform(2.4, 3.4))
    report = unmask.audit(model, x, y, threat=THREATS[norm](eps), access=access, max_queries=cap)
    on_attack = sum(run.forward for run in report.attacks if run.eps == eps)
    assert report.complete and report.cost.queries <= cap
    assert report.cost.queries - on_attack - ROWS <= cap / 10


@pytest.mark.parametrize("access", ["scores", "labels"])
def test_a_few_queries_a_row_are_enough_for_transfer(access):
    model, x, y = scene((500,), "linf", 0.03, waves=499)
    options = {"threat": unmask.Linf(0.03), "access": access, "max_queries": 6 * ROWS}
    report = unmask.audit(model, x, y, surrogate=noisy_copy(model, 0, 0.7), **options)
    assert broken(report) == [0, 2, 4, 6]
    assert (report.complete, report.counts.unevaluated, report.verdict) == (True, 0, "inconclusive")
    assert broken(unmask.audit(model, x, y, **options)) == []


def test_poor_surrogates_succeed_together_where_each_fails_alone():
    model, x, y = scene((500,), "l2", 0.5, waves=499)
    surrogates = [noisy_copy(model, seed, 3) for seed in range(6)]
    options = {"threat": unmask.L2(0.5), "access": "labels", "max_queries": 8 * ROWS}
    assert broken(unmask.audit(model, x, y, surrogate=surrogates[0], **options)) == []
    assert broken(unmask.audit(model, x, y, surrogate=surrogates, **options)) == [0, 2, 4, 6]


@pytest.mark.parametrize("access", ["scores", "labels"])
def test_the_searches_go_on_from_a_transfer_that_failed(access):
    model, x, y = scene((2000,), "l2", 0.5, waves=1999)
    options = {"threat": unmask.L2(0.5), "access": access, "max_queries": 200 * ROWS}
    report = unmask.audit(model, x, y, surrogate=noisy_copy(model, 0, 2.15), **options)
    assert broken(report) == [0, 2, 4, 6]
    assert not any(run.broke for run in report.attacks if run.purpose == "transfer")
    assert len(broken(unmask.audit(model, x, y, **options))) <= 2


def test_a_surrogate_may_know_classes_that_the_labels_do_not_show():
    model, x, y = scene((500,), "linf", 0.03)
    wide = Calls(lambda rows: nn.functional.pad(model(rows), (0, 8), value=-50))
    options = {"threat": unmask.Linf(0.03), "max_queries": 6 * ROWS}

    def labels(rows):
        return model(torch.tensor(rows)).argmax(1).numpy()

    assert broken(unmask.audit(labels, x, y, surrogate=wide, **options)) == [0, 2, 4, 6]
    with pytest.raises(unmask.InputError, match="surrogates have different numbers of classes"):
        unmask.audit(labels, x, y, surrogate=[wide, model], **options)
    with pytest.raises(unmask.InputError, match="surrogate 2 gives no gradients"):
        unmask.audit(labels, x, y, surrogate=[model, labels], **options)


@pytest.mark.parametrize("seed", range(3))
def test_labels_lead_past_rounding_that_nobody_declared(seed):
    smooth, x, y = scene((1, 16, 16), "linf", 4 / 255, seed, waves=100)
    model = Calls(lambda rows: smooth((rows * 255).round() / 255))
    report = unmask.audit(model, x, y, threat=unmask.Linf(3 / 255), access="labels", max_queries=300 * ROWS)
    assert broken(report) == [0, 2, 4, 6]


def test_labels_find_the_fine_stripes_to_which_a_model_is_sensitive():
    smooth, x, y = scene((1, 32, 32), "linf", 0.03, waves=2)
    stripes = (torch.arange(32) % 2 * 2 - 1).float()
    model, x = Calls(lambda rows: smooth(0.5 + stripes * (rows - 0.5))), 0.5 + stripes * (x - 0.5)
    report = unmask.audit(model, x, y, threat=unmask.Linf(0.03), access="labels", max_queries=200 * ROWS)
    assert broken(report) == [0, 2, 4, 6]
