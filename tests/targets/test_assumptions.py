"""Models that break an assumption of the audit get the right figure and a finding, or a clear refusal."""

import itertools
import json
import random

import numpy as np
import pandas as pd
import pytest
import torch
from exact import Calls, audit, codes, linear_case, linear_distances, message
from service import TENSORS, serving
from sklearn.ensemble import BaggingClassifier, GradientBoostingClassifier, IsolationForest
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import nn
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

import unmask
from unmask.defenses import FeatureSqueezing

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")

EPS = 0.06
LINEAR, X, Y = linear_case(3, shape=(6,), classes=3, rows=10)
LINEAR.requires_grad_(False)
DISTANCES = linear_distances(LINEAR, X, Y, "linf")
BREAKABLE = np.flatnonzero(DISTANCES < EPS).tolist()


def broken(report):
    return [row.row for row in report.rows if row.status == "broken"]


def test_the_case_has_rows_of_both_kinds():
    assert 2 <= len(BREAKABLE) <= len(X) - 2
    assert np.abs(DISTANCES / EPS - 1).min() > 0.03


# Batch sizes


@pytest.mark.parametrize(
    ("takes", "least", "most"),
    [
        (lambda size: size >= 2, 2, None),
        (lambda size: size >= 3, 4, None),
        (lambda size: size >= 30, 32, None),
        (lambda size: size % 2 == 0, 2, 2),
        (lambda size: size == 16, 16, 16),
    ],
)
@pytest.mark.slow
def test_batches_are_filled_to_a_size_that_the_model_takes(takes, least, most, tmp_path):
    def fussy(x):
        assert takes(len(x))
        return LINEAR(torch.round(x * 1024) / 1024)

    report = audit(Calls(fussy), EPS, X, Y, out=tmp_path)
    assert (report.verdict, broken(report)) == ("masked", BREAKABLE)
    assert report.batches.model_dump() == {"least_rows": least, "most_rows": most, "company": None}
    assert "filled" in message(report, "model-adapted")
    assert unmask.verify(tmp_path, Calls(fussy), X, Y).problems == []


def test_a_model_that_fails_on_every_size_is_refused_for_its_first_error():
    with pytest.raises(unmask.InputError, match=r"batch of shape \(10, 6\) \(RuntimeError: mat1"):
        audit(nn.Linear(5, 3), EPS, X, Y)


# Dependence on the batch

DEPENDENT = {
    "mean": lambda x: x - x.mean(0) + 0.5,
    "range": lambda x: (x - x.min()) / (x.max() - x.min() + 1e-6),
    "neighbour": lambda x: 0.8 * x + 0.2 * x.roll(1, 0),
    "first rows": lambda x: torch.cat([0.5 * x[:2], x[2:]]),
    "another member, and at least four": lambda x: 0.9 * x + 0.1 * x[3],
    "size": lambda x: x * (1 - 0.5 / len(x)),
}


def in_company(model, report, x, row):
    return model(torch.cat([x[report.batches.company], torch.as_tensor(row)[None]]))[-1]


@pytest.mark.parametrize("how", DEPENDENT)
@pytest.mark.slow
def test_rows_that_depend_on_their_batch_are_judged_in_the_recorded_company(how, tmp_path):
    model = Calls(lambda x: LINEAR(DEPENDENT[how](x)))
    y = model(X).argmax(1)
    report = audit(model, EPS, X, y, out=tmp_path)
    assert report.complete and not report.counts.unevaluated and "batch-dependent" in codes(report)
    assert report.counts.broken > 0
    assert all(in_company(model, report, X, example).argmax() != y[row] for row, example in report.examples)
    assert unmask.verify(tmp_path, model, X, y).problems == []
    # Each of these models is linear or nearly so in the row, so its worst change is a corner of the budget.
    corners = EPS * torch.tensor(list(itertools.product((-1, 1), repeat=6)))
    for row in (row.row for row in report.rows if row.status == "robust"):
        assert all(in_company(model, report, X, point).argmax() == y[row] for point in (X[row] + corners).clamp(0, 1))


@pytest.mark.slow
def test_dependence_is_seen_through_labels_alone(tmp_path):
    def model(x):
        return LINEAR(torch.as_tensor(0.97 * x + 0.03 * x.mean(0))).argmax(1).numpy()

    assert (model(X.numpy()) == Y.numpy()).all()
    assert "batch-dependent" in codes(report := audit(model, EPS, X, Y, max_queries=8000, out=tmp_path))
    assert report.counts.broken > 0 and unmask.verify(tmp_path, model, X, Y).problems == []


@pytest.mark.parametrize(("mixed", "named", "fixed"), [(0, False, False), (0.002, True, False), (0.3, True, True)])
def test_dependence_is_seen_through_noise(mixed, named, fixed):
    model = Calls(lambda x: LINEAR(x.lerp(x.roll(1, 0), mixed) + 0.02 * torch.randn_like(x)))
    report = audit(model, 0, X[:4], Y[:4], access="scores", attack=unmask.attacks.Noise(queries=1), max_queries=12_000)
    assert "random-target" in codes(report)
    assert ("batch-dependent" in codes(report), report.batches is not None) == (named, fixed)


def test_a_given_batch_size_is_the_size_of_the_company():
    model = Calls(lambda x: LINEAR(DEPENDENT["mean"](x)))
    assert len(audit(model, 0, X, model(X).argmax(1), batch_size=5, attack="fgsm").batches.company) == 4


@pytest.mark.parametrize("cap", [10, 25, 60, 300, 4000])
def test_the_tests_and_the_company_stay_within_a_cap(cap):
    sent = []
    model = Calls(lambda x: sent.append(len(x)) or LINEAR(DEPENDENT["mean"](x)))
    report = audit(model, 0.002, X, Y, max_queries=cap, access="scores")
    assert sum(sent) == report.cost.queries <= cap
    assert "batch-dependent" in codes(report) or "too low to test" in message(report, "assumption")
    assert report.verdict == "inconclusive"  # the company's rows are no effort


def test_a_table_whose_scores_depend_on_the_batch(tmp_path):
    def model(rows):
        return (rows["count"] - rows["count"].mean()).to_numpy(float)

    table = pd.DataFrame({"count": [0, 0, 0, 0, 6, 14], "label": [0, 0, 0, 0, 1, 1]})
    features = {"count": {"type": "integer", "min": 0, "max": 20, "cost": 1}}
    threat = unmask.TableThreat({"label": "label", "evade": 1, "features": features}, 4)
    report = unmask.audit(model, table, threat=threat, effort="quick", relax=False, output="logits", out=tmp_path)
    assert report.batches.company == [0, 1, 2, 3, 4, 5]
    assert [(row.status, row.size) for row in report.rows] == [("broken", 3), ("robust", 11)]
    assert unmask.verify(tmp_path, model, table).problems == []


def test_verify_fails_a_report_that_knows_nothing_of_the_dependence(tmp_path):
    audit(Calls(LINEAR), EPS, X, Y, out=tmp_path)
    drifting = Calls(Calls(lambda x: LINEAR(0.99 * x + 0.01 * x.mean(0))))
    drifting.inner = LINEAR  # the same weights
    assert any("depends on its batch" in problem for problem in unmask.verify(tmp_path, drifting, X, Y).problems)


def test_examples_that_stop_working_make_the_audit_inconclusive():
    begun = set()

    def adapting(x):
        """Once the checklist has begun, it answers for the nearest clean row."""
        return LINEAR(X[torch.cdist(x, X).argmin(1)] + 0 * x if "checks" in begun else x)

    report = audit(Calls(adapting), EPS, X, Y, progress=lambda done, total, search: begun.add(search))
    assert broken(report) == BREAKABLE
    assert report.verdict == "inconclusive" and "examples-do-not-replay" in codes(report)


@pytest.mark.parametrize("order", [lambda rows: rows[::-1], lambda rows: random.Random().sample(rows, len(rows))])
@pytest.mark.parametrize("labels", [False, True])
@pytest.mark.slow
def test_answers_in_another_order_are_avoided_by_sending_rows_alone(order, labels):
    def model(x):
        scores = LINEAR(torch.as_tensor(x))
        return np.array(order((scores.argmax(1) if labels else scores).tolist()))

    report = audit(model, EPS, X, Y, attack=unmask.attacks.Noise(queries=1), max_queries=8000)
    assert "another order" in message(report, "batch-dependent") and "random-target" not in codes(report)
    assert (report.batches.company, report.clean_accuracy) == ([], 1)


def test_answers_in_another_order_are_refused_where_a_row_cannot_go_alone():
    with pytest.raises(unmask.InputError, match="another order"):
        audit(Calls(lambda x: LINEAR(x).flip(0) + 0 * x[1].sum()), EPS, X, Y)


@pytest.mark.slow
def test_an_endpoint_that_centres_each_request_is_resumed_with_whole_batches(tmp_path):
    def answer(request):
        if request.number == 60:
            return 404, {}, b""
        rows = torch.tensor(request.json["instances"])
        return {"predictions": LINEAR(DEPENDENT["mean"](rows)).tolist()}

    y, options = LINEAR(DEPENDENT["mean"](X[:4])).argmax(1), {"max_queries": 2500, "out": tmp_path / "out"}
    with serving(answer, tmp_path) as service:
        with pytest.raises(unmask.ServiceError):
            audit(service.file, 0.3, X[:4], y, **options)
        resumed_at = len(service.seen)
        report = audit(service.file, 0.3, X[:4], y, **options | {"max_queries": 2600})
        assert {len(request.json["instances"]) for request in service.seen[resumed_at + 10 :]} == {5}
        assert report.counts.broken > 0 and unmask.verify(tmp_path / "out", service.file, X[:4], y).problems == []


def test_an_ordinary_network_needs_nothing_adapted(network, digits):
    for options in ({}, {"access": "scores"}, {"access": "labels"}):
        report = audit(network, 0, *digits, attack=unmask.attacks.Noise(queries=1), **options)
        assert report.batches is None
        assert not codes(report) & {"batch-dependent", "model-adapted", "coarse-scores", "predict-differs"}


# Memory that the model shares


def reusing(x, buffer=torch.zeros(4096, 3)):  # noqa: B008
    return buffer[: len(x)].copy_(LINEAR(torch.as_tensor(x).detach()))


@pytest.mark.parametrize(
    ("model", "words"),
    [
        (Calls(reusing), "over the last one"),
        (lambda x: reusing(x).numpy(), "over the last one"),
        (Calls(lambda x: LINEAR(x.mul_(2) / 2)), "into its input"),
        (lambda x: LINEAR(torch.as_tensor(x).mul_(2) / 2).numpy(), "into its input"),
    ],
)
@pytest.mark.slow
def test_shared_memory_changes_no_figure(model, words):
    report = audit(model, EPS, X, Y, access="scores", batch_size=4, max_queries=9000)
    assert (report.clean_accuracy, broken(report)) == (1, BREAKABLE)
    assert words in message(report, "model-adapted")


def test_a_detector_does_not_overwrite_the_answer_that_it_screens():
    chain = unmask.defenses.Chain(Calls(reusing), [FeatureSqueezing(bits=1, threshold=2.0)])
    assert torch.equal(chain(X.view(10, 1, 2, 3)).output, LINEAR(X))


# Modules that are saved or run in unusual ways


def test_frozen_torchscript_is_audited_and_told_from_other_weights(tmp_path):
    frozen, other = (torch.jit.freeze(torch.jit.script(own.eval())) for own in (LINEAR, linear_case(4, (6,), 3)[0]))
    for model in (frozen, nn.Sequential(frozen)):
        report = audit(model, EPS, X, Y, out=tmp_path, overwrite=True)
        assert (report.verdict, broken(report)) == ("consistent", BREAKABLE)
    assert "other weights" in unmask.verify(tmp_path, other, X, Y).problems[0]


@pytest.mark.slow
def test_a_dynamically_quantised_network_is_audited_with_no_options(network, digits, tmp_path):
    model, (x, y) = torch.ao.quantization.quantize_dynamic(network, {nn.Linear}), (part[:8] for part in digits)
    report = audit(model, 0.12, x, y, out=tmp_path)
    assert report.verdict != "inconclusive", report.findings
    assert abs(report.counts.broken - audit(network, 0.12, x, y).counts.broken) <= 1 < report.counts.broken
    assert unmask.verify(tmp_path, model, x, y).problems == []


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.slow
def test_checkpoints_change_neither_the_figures_nor_the_line_found(reentrant, network, digits):
    def rounding(x):
        return network(torch.round(x * 16) / 16)

    before = torch.utils.checkpoint.CheckpointFunction
    for plain, saving in (
        (network, lambda x: checkpoint_sequential(network, 2, x, use_reentrant=reentrant)),
        (rounding, lambda x: checkpoint(rounding, x, use_reentrant=reentrant)),
    ):
        ours, theirs = (audit(Calls(function), 0.1, *digits) for function in (saving, plain))
        assert (ours.verdict, ours.counts) == (theirs.verdict, theirs.counts)
        assert [found.line for found in ours.findings] == [found.line for found in theirs.findings]
    assert ours.verdict == "masked" and torch.utils.checkpoint.CheckpointFunction is before


def test_a_quantised_layer_without_a_backward_pass_is_attacked_through_its_scores():
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.cell = nn.GRUCell(6, 3)

        def forward(self, x):
            return LINEAR(x) + 1e-4 * self.cell(x)

    report = audit(torch.ao.quantization.quantize_dynamic(Recurrent(), {nn.GRUCell}), EPS, X, Y, max_queries=9000)
    assert (report.access, broken(report)) == ("scores", BREAKABLE) and "GRUCell" in message(report, "no-gradients")


# Estimators whose predict is not their top score

LINE = np.linspace(0.02, 0.98, 25)[:, None]


class Cautious(LogisticRegression):
    def predict(self, x):
        return self.classes_[(self.predict_proba(x)[:, 1] > 0.7).astype(int)]


class Wrapper:
    """As detectors of outliers have it: a score that is never negative, and a threshold of their own."""

    def decision_function(self, x):
        return x[:, 0]

    def predict(self, x):
        return (x[:, 0] > 0.65).astype(int)


def with_own_predict():
    model = LogisticRegression(C=100).fit(LINE, LINE[:, 0] > 0.5)
    model.predict = lambda x: x[:, 0] > 0.65
    return model


@pytest.mark.parametrize(
    "build",
    [
        lambda: Cautious(C=10).fit(LINE, np.where(LINE[:, 0] > 0.5, "yes", "no")),
        lambda: make_pipeline(StandardScaler(), Cautious(C=0.5)).fit(LINE, LINE[:, 0] > 0.5),
        with_own_predict,
        Wrapper,
    ],
)
@pytest.mark.slow
def test_predict_decides_even_where_the_clean_rows_agree_with_the_scores(build, tmp_path):
    model, x = build(), np.array([[0.0], [0.42], [0.73], [0.99]])
    grid = np.linspace(0, 1, 10_001)[:, None]
    boundary = grid[np.flatnonzero(model.predict(grid) != model.predict(grid[:1]))[0], 0]
    assert 0.55 < boundary < 0.7
    report = audit(model, 0.18, x, model.predict(x), out=tmp_path)
    assert broken(report) == np.flatnonzero(np.abs(x[:, 0] - boundary) < 0.18).tolist()
    assert [row.size for row in report.rows] == pytest.approx(np.abs(x[:, 0] - boundary), abs=5e-3)
    assert "predict-differs" in codes(report) and unmask.verify(tmp_path, model, x, model.predict(x)).problems == []


def test_both_calls_of_an_estimator_count_against_the_cap():
    sent = []

    class Counting(Wrapper):
        def decision_function(self, x):
            return sent.append(len(x)) or super().decision_function(x)

        def predict(self, x):
            return sent.append(len(x)) or super().predict(x)

    report = audit(Counting(), 0.1, LINE, LINE[:, 0] > 0.65, max_queries=900)
    assert sum(sent) == report.cost.queries <= 900


def test_a_stock_ensemble_that_votes_apart_from_its_scores():
    rng = np.random.default_rng(0)
    x, y = rng.random((300, 2)), rng.integers(0, 3, 300)
    model = BaggingClassifier(LogisticRegression(C=1e3), 5, max_samples=12, random_state=0).fit(x, y)
    assert (model.decision_function(x).argmax(1) != model.predict(x)).any()
    assert audit(model, 0, x, model.predict(x), attack=unmask.attacks.Noise(queries=1)).clean_accuracy == 1


def test_a_score_of_exactly_zero_goes_to_the_class_that_predict_gives():
    x = np.array([[0.2], [0.2], [0.8], [0.8]])
    for kind in (GradientBoostingClassifier, LogisticRegression):
        model = kind().fit(x, [0, 1, 0, 1])
        assert not model.decision_function(x).any()
        assert audit(model, 0, x, model.predict(x), attack=unmask.attacks.Noise(queries=1)).clean_accuracy == 1


@pytest.mark.slow
def test_categories_of_training_are_refused_on_arrays_and_unseen_ones_are_noted():
    table = pd.DataFrame({"count": np.arange(60) % 20, "region": pd.Categorical(np.arange(60) % 3 + 5)})
    model = pytest.importorskip("lightgbm").LGBMClassifier(n_estimators=2, verbose=-1).fit(table, table["count"] > 9)
    with pytest.raises(unmask.InputError, match="pandas categories"):
        audit(model, 0.1, table.to_numpy(float), table["count"] > 9, bounds=(0, 20))
    threat = unmask.TableThreat({"label": "label", "features": {"count": {"type": "integer", "cost": 1}}}, 1)
    rows = pd.DataFrame({"count": [15, 15, 15], "region": [5, 6, 9], "label": 1})
    assert "1 rows have a category of region" in message(unmask.audit(model, rows, threat=threat), "assumption")


def test_a_predict_that_abstains_is_refused_until_that_is_declared():
    class Abstaining(Wrapper):
        def predict(self, x):
            return np.where(np.abs(x[:, 0] - 0.65) < 0.1, "review", super().predict(x))

    x, y = np.array([[0.1], [0.5], [0.6], [0.95]]), [0, 0, 0, 1]
    with pytest.raises(unmask.InputError, match=r"predict answers 'review'.*reject_label"):
        audit(Abstaining(), 0.3, x, y)
    report = audit(Abstaining(), 0.3, x, y, reject_label="review", max_queries=4000)
    assert [(row.clean, row.status) for row in report.rows] == [
        ("correct", "robust"),
        ("correct", "broken"),
        ("rejected", "clean_wrong"),
        ("correct", "robust"),
    ]


def test_an_outlier_detector_is_read_the_right_way_round_or_refused():
    x = np.r_[np.random.default_rng(0).normal(0.3, 0.03, (40, 2)), np.full((4, 2), 0.9)]
    model = IsolationForest(n_estimators=5, contamination=0.1, random_state=0).fit(x)
    answers, options = model.predict(x), {"attack": unmask.attacks.Noise(queries=1), "max_queries": 1500}
    assert audit(model, 0, x, answers, **options).clean_accuracy == 1
    assert audit(model, 0, x, answers < 0, classes=[1, 0], **options).clean_accuracy == 1
    for given in (model, model.predict, make_pipeline(model), lambda rows: model.predict(rows)):
        with pytest.raises(unmask.InputError, match=r"-1.*outlier"):
            audit(given, 0, x[::-1], answers[::-1] < 0, **options)


@pytest.mark.slow
@pytest.mark.parametrize("access", ["scores", "gradients"])
def test_the_label_of_an_onnx_graph_decides(access, tmp_path):
    onnx = pytest.importorskip("onnx")
    text = """<ir_version: 8, opset_import: ["": 17]> g (float[N, 1] x) => (int64[N, 1] label, float[N, 2] scores) {
        cut = Constant<value = float {0.53}>() one = Constant<value = float {1}>()
        above = Greater(x, cut) label = Cast<to = 7>(above) rest = Sub(one, x) scores = Concat<axis = 1>(rest, x) }"""
    onnx.save(onnx.parser.parse_model(text), path := tmp_path / "model.onnx")
    report = audit(str(path), 0.1, torch.tensor([[0.42], [0.62]]), [0, 1], access=access, prove=True)
    assert [row.size for row in report.rows] == pytest.approx([0.11, 0.09], abs=2e-3)
    assert not report.counts.proved


# Rounded scores


@pytest.mark.parametrize(("scale", "decimals"), [(200, 2), (0.3, 1)])
@pytest.mark.slow
def test_rounded_scores_are_no_weaker_than_labels(scale, decimals):
    inner, x, y = linear_case(1, shape=(80,), classes=2, rows=16)

    def model(rows):
        scores = (scale * inner(torch.as_tensor(rows))).softmax(1).detach().numpy()
        return scores.round(decimals) + 1e-3 * (scores > 0.5)  # so that no tie hides the label

    scores, labels = (audit(model, 0.035, x, y, access=access, max_queries=12_000) for access in ("scores", "labels"))
    assert scores.counts.broken >= labels.counts.broken >= 4
    assert "coarse-scores" in codes(scores)


# Who broke a row


def test_given_examples_do_not_count_as_the_work_of_gradients():
    """The gradient points nowhere useful. Examples from elsewhere must not hide that random search does better."""
    x, y = torch.full((24, 4), 0.5), torch.zeros(24, dtype=torch.long)
    model = Calls(lambda x: (x[:, 0] - 0.52).detach() * 10 + 1e-3 * x[:, 1:].sum(1))
    options = {"repair": False, "attack": "pgd", "effort": "standard"}
    report = audit(model, 0.1, x, y, adaptive=unmask.Adaptive(examples=x + 0.09), **options)
    assert report.counts.broken == 24
    assert next(check for check in report.checks if check.name == "gradients-beat-noise").status == "failed"


# One bad reply


@pytest.mark.parametrize("spoil", [lambda rows: [*rows[:-1], [0]], lambda rows: [[*row, 0] for row in rows]])
@pytest.mark.slow
def test_a_reply_of_another_width_is_not_kept_for_the_next_run(spoil, tmp_path):
    def answer(request):
        scores = LINEAR(torch.tensor(request.json["instances"])).tolist()
        return {"predictions": spoil(scores) if request.number == 45 else scores}

    options = {"max_queries": 7000, "out": tmp_path / "out"}
    with serving(answer, tmp_path) as service:
        with pytest.raises(unmask.ServiceError, match="scores for a row"):
            audit(service.file, EPS, X, Y, **options)
        # An earlier release kept such a reply.
        book = tmp_path / "out" / "progress" / "answers-0.jsonl"
        key, scores, *rest = json.loads(book.read_text().splitlines()[0])
        book.write_text(json.dumps([key, scores[:2], *rest]) + "\n" + book.read_text())
        report = audit(service.file, EPS, X, Y, **options)
    assert report.complete and broken(report) == BREAKABLE


@pytest.mark.parametrize("labels", [False, True])
@pytest.mark.parametrize("number", [0, 4, 9])
@pytest.mark.slow
def test_one_bad_reply_among_the_probes_makes_a_service_neither_random_nor_dependent(number, labels, tmp_path):
    def answer(request):
        scores = LINEAR(torch.tensor(request.json["instances"]))
        scores = scores.roll(1, 1) if request.number == number else scores
        return {"predictions": (scores.argmax(1) if labels else scores).tolist()}

    with serving(answer, tmp_path, TENSORS.replace("scores", "label") if labels else TENSORS) as service:
        report = audit(service.file, 0, X, Y, attack=unmask.attacks.Noise(queries=1), max_queries=20_000)
    assert not codes(report) & {"random-target", "batch-dependent"} and report.clean_accuracy == 1


# Large batches, and the batches of tables

MANY = X.repeat(7, 1), Y.repeat(7)


def test_batches_are_split_for_a_model_that_refuses_large_ones():
    def fussy(x):
        assert len(x) <= 20
        return LINEAR(x)

    report = audit(Calls(fussy), EPS, *MANY)
    assert report.counts.broken == 7 * len(BREAKABLE) and "at most 16" in message(report, "model-adapted")


def test_answers_that_change_order_only_in_large_batches_are_seen():
    report = audit(Calls(lambda x: LINEAR(x.flip(0) if len(x) > 40 else x)), 0, *MANY, attack="fgsm")
    assert report.clean_accuracy == 1 and "batch-dependent" in codes(report)


def test_labels_that_depend_on_the_batch_are_not_called_random():
    def model(x):
        return LINEAR(torch.as_tensor(x + 0.05 * (x.mean(0) - 0.5))).argmax(1).numpy()

    found = codes(audit(model, 0, X, Y, attack=unmask.attacks.Noise(queries=1)))
    assert "batch-dependent" in found and "random-target" not in found


PAYMENTS = pd.DataFrame(
    {"card": range(40), "amount": [9, 12, 2, 1] * 10, "age": [np.nan, 1, 3, 9] * 10, "label": [1, 1, 0, 0] * 10}
)
BY_BATCH = {
    "repeats of a key": lambda rows: (rows.amount > 7) | (rows.groupby("card").card.transform("size") > 3),
    "gaps filled from the batch": lambda rows: rows.amount + 9 * (rows.age.fillna(rows.age.mean()) < 2) > 7,
    "the batch's mean": lambda rows: (rows.amount > 7) | (rows.amount.mean() > 8.2),
}


@pytest.mark.parametrize("name", BY_BATCH)
@pytest.mark.slow
def test_no_row_of_a_table_is_proved_safe_that_evades_when_it_is_sent_alone(name):
    def model(rows):
        return 1 * BY_BATCH[name](rows)

    features = {"amount": {"type": "integer", "min": 0, "max": 20, "cost": 1}}
    threat = unmask.TableThreat({"label": "label", "evade": 1, "features": features}, 3)
    report = unmask.audit(model, PAYMENTS, threat=threat, effort="quick", relax=False)
    assert model(PAYMENTS[:1].assign(amount=7)).item() == 0
    assert report.rows[0].proof != "safe"
    assert report.rows[0].status == "broken" or report.verdict == "inconclusive"


# Other ways to answer


@pytest.mark.slow
def test_an_object_without_predict_is_judged_by_what_a_call_answers():
    class Service:
        def predict_proba(self, x):
            return np.c_[1 - x[:, 0], x[:, 0]]

        def __call__(self, x):
            return 1 * (x[:, 0] > 0.8)

    report = audit(Service(), 0.15, np.array([[0.9], [0.99]], np.float32), [1, 1])
    assert broken(report) == [0] and "predict-differs" in codes(report)


def test_a_predict_that_needs_further_arguments_is_noted():
    model = Calls(LINEAR)
    model.predict = lambda x, draws: 0 * x[:, 0]
    assert "calls its predict" in message(audit(model, 0, X, Y, attack="fgsm"), "assumption")
