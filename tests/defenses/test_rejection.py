"""Rejection as a third outcome."""

import json
import math

import numpy as np
import pytest
import torch
from exact import CENTRE, ZERO, Calls, audit, codes, distance, logit, r

import unmask
from unmask.defenses import Chain, ConfidenceThreshold, Detector, FeatureSqueezing

UNSURE = ConfidenceThreshold(1 / (1 + math.exp(-0.1)))  # rejects a band 0.05 deep on each side of R's boundary
# Rejected; wrong; then rows 0.1, 0.18 and 0.4 from the boundary.
X, Y = torch.tensor([[0.42, 0.42], [0.1, 0.1], [0.5, 0.5], [0.58, 0.58], [0.8, 0.8]]), [0] * 5


def with_label(x):
    return np.where(abs(logit(x)) < 0.1, -1, logit(x) > 0)


def with_word(x):
    return ["unsure" if label < 0 else int(label) for label in with_label(x)]


def with_class(x):
    return torch.stack([torch.full_like(logit(x), 0.1), -logit(x), logit(x)], 1)


MODELS = {
    "chain": (Calls(r), {"defenses": [UNSURE]}),
    "chain by scores": (Calls(r), {"defenses": [UNSURE], "access": "scores"}),
    "chain by labels": (Calls(r), {"defenses": [UNSURE], "access": "labels"}),
    "label": (with_label, {"reject_label": -1}),
    "label in a chain": (with_label, {"reject_label": -1, "defenses": [Detector(lambda x: x[:, 0], 9)]}),
    "word": (with_word, {"reject_label": "unsure"}),
    "class": (Calls(with_class), {"reject_label": 9, "classes": [9, 0, 1]}),
}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.slow
def test_an_example_must_be_wrong_and_accepted(name, tmp_path):
    model, options = MODELS[name]
    report = audit(model, 0.2, X, Y, **options, out=tmp_path)
    assert [row.status for row in report.rows] == ["clean_wrong", "clean_wrong", "broken", "robust", "robust"]
    assert [row.size for row in report.rows[2:]] == pytest.approx([0.15, 0.23, 0.45], abs=4e-3)
    assert report.rejection.clean.model_dump() == {"correct": 3, "wrong": 1, "rejected": 1}
    assert report.rejection.attacked.model_dump() == {"correct": 1, "wrong": 2, "rejected": 2}
    assert (report.rejection.false_positive_rate, report.rejection.detection_rate) == (0.2, 0.5)
    assert (report.counts.clean_rejected, report.counts.attack_rejected, report.verdict) == (1, 2, "consistent")
    assert unmask.verify(tmp_path, model, X, Y, defenses=options.get("defenses"))


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(
    ("rule", "sizes"),
    [({"rejected_clean": "correct"}, [0.07, 0, 0.15, 0.23]), ({"rejected_attack": "success"}, [0, 0, 0.05, 0.13])],
    ids=["excused", "denial"],
)
@pytest.mark.slow
def test_the_user_chooses_how_rejections_count(name, rule, sizes, tmp_path):
    model, options = MODELS[name]
    report = audit(model, 0.16, X[:4], Y[:4], **options, **rule, out=tmp_path)
    assert [row.size for row in report.rows] == pytest.approx(sizes, abs=4e-3)
    assert unmask.verify(tmp_path, model, X[:4], Y[:4], defenses=options.get("defenses"))


def falling_first(x):
    return 0.5 - x[:, 0]


@pytest.mark.parametrize(
    "detector",
    [
        falling_first,
        lambda x: (falling_first(x) * 1000).round() / 1000,
        lambda x: falling_first(np.array(x.tolist())) ** 3 * 1e4,
    ],
    ids=["smooth", "stepped", "outside torch"],
)
@pytest.mark.slow
def test_attacking_the_detector_too_finds_what_ignoring_it_misses(detector):
    """x1 may fall by 0.01 unnoticed, so x2 must fall by 0.19."""
    x, y = CENTRE.repeat(8, 1), ZERO.repeat(8)
    report = audit(Calls(r), 0.21, x, y, defenses=[Detector(detector, 0.01)], effort="standard")
    assert (report.rejection.broken_ignoring_detector, report.counts.broken) == (0, 8)
    assert {row.broken_by for row in report.rows} <= {"selective-pgd", "orthogonal-pgd", "joint-pgd"}
    assert distance(report) >= 0.189


def test_a_threshold_is_set_from_clean_rows_and_others_are_charted(network, digits, tmp_path):
    report = audit(network, 0.15, *digits, defenses=[FeatureSqueezing(false_positive_rate=0.1, bits=2)], out=tmp_path)
    rejection = report.rejection
    assert rejection.false_positive_rate == 0.1
    assert "threshold-calibrated" in codes(report)
    (audited,) = (point for point in rejection.thresholds if point.audited)
    assert audited.threshold == report.layers[0].settings["threshold"]
    assert (audited.false_positive_rate, audited.robust_accuracy) == (0.1, report.robust_accuracy)
    assert audited.detection_rate == pytest.approx(rejection.detection_rate)
    rates = [point.false_positive_rate for point in rejection.thresholds]
    assert rates == sorted(rates)
    assert (rates[0], rates[-1]) == (0, 0.5)
    assert "Other thresholds" in (tmp_path / "report.html").read_text(encoding="utf-8")
    assert unmask.verify(tmp_path, network, *digits)


def test_rejecting_a_harmless_attempt_is_no_detection():
    report = audit(Calls(r), 0.08, defenses=[UNSURE])
    assert (report.rejection.attacked.correct, report.rejection.detection_rate) == (1, None)


def test_calibration_gives_the_rate_asked_for(network, all_digits):
    x = all_digits[0][:300]
    chain = Chain(network, [ConfidenceThreshold(false_positive_rate=0.2)]).calibrated(x)
    confidence = network(x).softmax(1).amax(1)
    assert torch.equal(chain(x).rejected, confidence < confidence.sort().values[60])


def test_verify_catches_a_rejected_example_and_a_doctored_table(tmp_path):
    audit(with_label, 0.2, X, Y, reject_label=-1, out=tmp_path)
    record = json.loads((tmp_path / "report.json").read_bytes())
    record["rejection"]["detection_rate"] = 1.0
    (tmp_path / "report.json").write_text(json.dumps(record))
    np.savez(tmp_path / "examples.npz", row=[2], x_adv=np.full((1, 2), 0.39, np.float32))
    problems = " ".join(unmask.verify(tmp_path, with_label, X, Y).problems)
    assert "harmless (row 2)" in problems
    assert "rejection.detection_rate" in problems


def test_a_named_attack_that_ignores_the_detector_proves_nothing():
    report = audit(Calls(r), 0.2, defenses=[Detector(falling_first, 0.01)], attack="pgd")
    assert (report.counts.robust, report.verdict) == (1, "inconclusive")


def test_a_wrappers_detector_is_evaded_for_the_service():
    service = Chain(Calls(r), [Detector(falling_first, 0.01)])
    report = audit(service, 0.25, served=service, effort="standard")
    assert (report.counts.broken, report.served.broken_on_both, report.rejection.broken_ignoring_detector) == (1, 1, 0)
