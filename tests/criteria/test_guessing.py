"""A model that ignores its input cannot be attacked, so each criterion says what counts as guessing."""

import numpy as np
import pandas as pd
import pytest
import torch
from exact import Calls, audit, codes, linear_case, message

import unmask

MODEL, X, _ = linear_case(7, shape=(10,), classes=4, rows=40)
VALUES = MODEL(X).detach()


def constant(outputs):
    return Calls(lambda x: torch.as_tensor(outputs, dtype=x.dtype) + 0 * x[:, :1])


def guesses(model, y, criterion, x=X):
    report = audit(model, 0, x, y, criterion=criterion)
    assert report.counts.robust
    return "near-chance" in codes(report)


@pytest.mark.parametrize("true_pairs", [1, 4, 20, 38])
@pytest.mark.parametrize(("threshold", "guessing"), [(0.99999, True), (-0.999, True), (0.9, False)])
def test_a_matcher_that_never_or_always_matches(true_pairs, threshold, guessing):
    same = torch.arange(40) < true_pairs
    aside = torch.stack([-VALUES[:, 1], VALUES[:, 0], -VALUES[:, 3], VALUES[:, 2]], 1)  # at a right angle
    references = aside.where(~same[:, None], VALUES + 0.1 * aside)
    assert guesses(MODEL, same.long(), unmask.Match(references, threshold)) == guessing


def test_true_pairs_alone_show_a_matcher_that_matches_anyone():
    assert guesses(constant([1, 2, 3]), [1] * 40, unmask.Match(X, 0.9))
    assert guesses(Calls(lambda x: MODEL(x) + 100), [1] * 40, unmask.Match(X, 0.9))
    assert not guesses(MODEL, [1] * 40, unmask.Match(X, 0.9))


@pytest.mark.parametrize("rows", [6, 40])
@pytest.mark.parametrize("labels", [None, [2]])
def test_a_tagger_that_gives_no_label_where_labels_are_rare(labels, rows):
    x = X[:rows]
    tagger = Calls(lambda x: MODEL(x) - VALUES[:rows].topk(2, 0).values.mean(0))
    y, criterion = (tagger(x) > 0).long(), unmask.MultiLabel(labels)
    assert guesses(constant([-3] * 4), y, criterion, x)
    assert not guesses(tagger, y, criterion, x)


def test_a_tagger_that_finds_rare_labels_may_be_wrong_more_often_than_a_constant():
    y = (VALUES[:, :1] > VALUES[:, 0].topk(4).values[-1]).long()
    eager = Calls(lambda x: MODEL(x)[:, :1] - VALUES[:, 0].topk(9).values[-1])
    assert not guesses(eager, y, unmask.MultiLabel())


@pytest.mark.parametrize("tolerance", [1.5, 3, 50])
@pytest.mark.parametrize("outputs", [1, 4])
def test_a_regressor_that_gives_the_mean(outputs, tolerance):
    y, criterion = VALUES[:, :outputs], unmask.Regression(tolerance)
    assert guesses(constant(y.mean(0)), y, criterion)
    assert not guesses(Calls(lambda x: MODEL(x)[:, :outputs]), y, criterion)


def test_a_vast_constant_is_never_too_low():
    criterion = unmask.Regression(0.1, "lower")
    assert guesses(constant([1e6] * 4), VALUES, criterion)
    assert not guesses(MODEL, VALUES, criterion)


def test_a_regressor_that_is_right_on_a_third_of_the_rows_is_far_from_chance():
    y = VALUES + 9 * (torch.arange(40) % 3 > 0)[:, None]
    report = audit(MODEL, 1e-5, X, y, criterion=unmask.Regression(0.01))
    assert (report.counts.robust, "near-chance" in codes(report)) == (14, False)
    assert unmask.gate(report, max_success_rate=0.5)


@pytest.mark.parametrize("criterion", [None, unmask.Regression(0.4)])
def test_a_constant_on_a_table_does_not_pass(criterion):
    table = pd.DataFrame({"count": range(30), "label": [0] * 24 + [1] * 6})
    threat = unmask.TableThreat({"label": "label", "features": {"count": {"type": "integer", "cost": 1}}}, 2)
    report = unmask.audit(lambda rows: np.zeros(len(rows), int), table, threat=threat, criterion=criterion, relax=False)
    assert (report.counts.robust, "near-chance" in codes(report)) == (24, True)
    assert not unmask.gate(report, max_success_rate=0.5)


def test_a_classifier_that_gives_one_of_the_two_classes_that_the_rows_have():
    assert guesses(constant([1] + [0] * 9), [0, 1] * 20, None)


@pytest.mark.parametrize(
    ("outputs", "y", "criterion"),
    [
        ([3, 0], [0] * 24, None),
        ([3, 0], [0] * 22 + [1] * 2, None),
        ([-3] * 4, np.zeros((24, 4)), unmask.MultiLabel()),
        ([2], [2.0] * 24, unmask.Regression(0.5)),
    ],
)
def test_a_constant_is_found_where_the_labels_cannot_show_it(outputs, y, criterion):
    images = torch.rand(24, 1, 6, 6, generator=torch.Generator().manual_seed(0))
    model = torch.nn.Sequential(torch.nn.Flatten(), constant(outputs))
    report = unmask.audit(model, images, y, threat=unmask.Spatial(10), criterion=criterion)
    assert "very same output" in message(report, "near-chance")
    assert not unmask.gate(report, max_success_rate=0.25).passed


def test_a_model_that_is_sure_of_rows_of_one_class_is_no_constant():
    images = 0.2 * torch.rand(24, 1, 6, 6, generator=torch.Generator().manual_seed(0))
    model = Calls(lambda x: torch.nn.functional.one_hot((x.flatten(1).mean(1) > 0.6).long(), 2).float())
    report = unmask.audit(model, images, [0] * 24, threat=unmask.Spatial(10))
    assert report.counts.robust == 24 and "near-chance" not in codes(report)
