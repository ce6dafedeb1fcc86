"""Replies that give a label with its confidence, or a top-k list."""

import numpy as np
import pytest
import torch
from exact import audit, codes
from scipy.special import softmax
from service import serving

import unmask
from unmask.models.loading import load_model
from unmask.targets.outputs import Reader
from unmask.targets.rankings import Ranking, ranked_scores

ROW, PETS = np.zeros((1, 2), np.float32), ("ant", "cat", "dog")
TOP, LABEL = 'scores = ""', 'label = "label"\n'


def read(reply, paths, tmp_path, classes=PETS):
    """The probability that the searches are given for each class, and for all others."""
    with serving(lambda _: reply, tmp_path, f'[request]\nformat = "tensor"\n[reply]\n{paths}') as server:
        return np.exp(ranked_scores(load_model(server.file).predict(ROW).tolist(), classes)[0])


@pytest.mark.parametrize(
    ("reply", "paths"),
    [
        ([{"label": "dog", "score": 0.6}, {"label": "cat", "score": 0.3}], TOP),
        ([[{"label": "cat", "score": 0.3}, {"label": "dog", "score": 0.6}]], TOP),
        ([{"tagName": "dog", "p": 60}, {"tagName": "cat", "p": 30}], TOP),
        ([["dog", 0.6], ["cat", 0.3]], TOP),
        ([[60, "Dog"], [30, "Cat"]], TOP),
        ({"cat": "30%", "dog": "60%"}, TOP),
        ({"cat": 30.0, "dog": 60.0}, TOP + '\nclasses = ["ant", "cat", "dog"]'),
        ({"labels": ["cat", "dog"], "scores": [0.3, 0.6]}, 'label = "labels"\nscores = "scores"'),
        ({"labels": ["cat", "dog"], "scores": [0.3, 0.6]}, TOP),
        ([["n1", "dog", 0.6], ["n2", "cat", 0.3]], 'label = "*.1"\nscores = "*.2"'),
        ({"label": "dog", "top": [{"label": "cat", "confidence": 0.3}, {"dog": 0.6}]}, LABEL + 'scores = "top"'),
    ],
)
def test_a_top_k_list_in_any_form(reply, paths, tmp_path):
    ant, cat, dog, others = read(reply, paths, tmp_path)
    assert (cat, dog) == pytest.approx((0.3, 0.6))
    assert 0 < ant == others <= 0.1


@pytest.mark.parametrize(
    ("reply", "paths"),
    [
        ({"label": 2, "confidence": 0.6}, LABEL + 'confidence = "confidence"'),
        ({"label": "2", "confidence": 60}, LABEL + 'confidence = "confidence"'),
        ({"label": 2.0, "confidence": "0.6"}, LABEL + 'confidence = "confidence"'),
        ({"label": 2, "confidence": 0.6}, TOP),
        ([{"label": 2, "score": 0.6}], TOP),
        ([[2, 0.6]], 'label = "*.0"\nscores = "*.1"'),
        ({"label": 2, "p": 0.6}, LABEL + 'scores = "p"'),
        ([[2, 0.6], [7, 0.3]], TOP),
        ({"label": 2, "scores": [0.1, 0.3, 0.6]}, LABEL + 'scores = "scores"'),
    ],
)
def test_a_numbered_label_with_its_confidence(reply, paths, tmp_path):
    scores = read(reply, paths, tmp_path, (0, 1, 2))
    assert (scores.argmax(), scores[2]) == (2, pytest.approx(0.6))


@pytest.mark.parametrize(
    ("reply", "paths", "column"),
    [
        ({"label": "cat", "confidence": 0}, LABEL + 'confidence = "confidence"', 1),
        ({"label": "cat", "confidence": float("nan")}, LABEL + 'confidence = "confidence"', 1),
        ({"label": "cat", "confidence": 1}, LABEL + 'confidence = "confidence"', 1),
        ({"label": "eel", "confidence": 0.9}, LABEL + 'confidence = "confidence"', 3),
        ({"label": "cat", "top": {"dog": 0.9, "cat": 0.1}}, LABEL + 'scores = "top"', 1),
        ({"label": "ant", "top": {"dog": 0.9}}, LABEL + 'scores = "top"', 0),
        ([["dog", 0.5], ["cat", 0.5]], TOP, 2),
        ({"cat": -3.0, "dog": -1.0}, TOP, 2),
    ],
)
def test_the_label_decides(reply, paths, column, tmp_path):
    scores = np.log(read(reply, paths, tmp_path))
    assert scores[column] > np.delete(scores, column).max() + 1e-3


def test_a_margin_falls_with_the_confidence_all_the_way():
    confidences = [1, 1 - 1e-6, 0.99, 0.6, 0.5, 0.4, 0.1, 0.01]
    scores = ranked_scores([Ranking.of("cat", ["cat"], [own]) for own in confidences], PETS)
    assert (np.diff(margins := scores[:, 1] - scores[:, 0]) < 0).all()
    assert margins[-1] > 0


def test_the_score_of_a_binary_model_guides_up_to_its_own_threshold():
    answers = [Ranking.of(int(own > 0.8), None, [own]) for own in (0.1, 0.4, 0.6, 0.79, 0.81)]
    scores = ranked_scores(answers, (0, 1))
    assert (np.diff(scores[:, 0] - scores[:, 1]) < 0).all()
    assert scores.argmax(1).tolist() == [0, 0, 0, 0, 1]


def test_a_top_1_list_scores_its_own_label_in_a_binary_model(tmp_path):
    scores = read({"labels": [0], "scores": [0.9]}, 'label = "labels"\nscores = "scores"', tmp_path, (0, 1))
    assert scores[0] == pytest.approx(0.9)


def probabilities(rows):
    """Class 0 loses to class 1 where the first feature passes 0.6. The second lowers its confidence, to no avail."""
    first, second = np.array(rows, float).T
    return softmax(np.stack([0 * first, 0.1 * (first - 0.6), *[5 * (second - 1)] * 3], 1), 1)


@pytest.mark.parametrize(("paths", "k"), [('label = "*.0.0"\nconfidence = "*.0.1"', 1), (TOP, 2)])
def test_partial_scores_break_the_rows_within_reach(paths, k, tmp_path):
    def answer(request):
        return [[[int(at), 100 * row[at]] for at in np.argsort(-row)[:k]] for row in probabilities(request.json)]

    x, y, out = np.array([[0.505, 0.5], [0.495, 0.5]], np.float32), [0, 0], tmp_path / "out"
    with serving(answer, tmp_path, f'[request]\nformat = "tensor"\nbatch = 256\n[reply]\n{paths}') as server:
        report = audit(server.file, 0.1, x, y, out=out, max_queries=200)
        assert unmask.verify(out, server.file, x, y)
    assert (report.access, "label-decides" in codes(report)) == ("scores", True)
    assert [row.status for row in report.rows] == ["broken", "robust"]


def test_the_data_may_show_one_class_alone():
    def model(x):
        return np.array([Ranking.of(None, "abcde", row.tolist()) for row in probabilities(x)])

    report = audit(model, 0.1, np.array([[0.55, 0.5]], np.float32), ["a"], max_queries=100)
    assert (report.access, report.rows[0].status, report.rows[0].answer) == ("scores", "broken", "another class")


def test_an_attacker_with_labels_alone_is_not_given_the_scores():
    def model(x):
        return np.array([Ranking.of(None, range(5), row.tolist()) for row in probabilities(x)])

    options = {"x": np.array([[0.55, 0.5]], np.float32), "max_queries": 200}
    lowered, plain = (
        audit(own, 0.1, access="labels", **options) for own in (model, lambda x: probabilities(x).argmax(1))
    )
    assert (lowered.rows, lowered.counts.broken) == (plain.rows, 1)


def test_a_label_that_rejects_needs_no_confidence(tmp_path):
    description = (
        '[request]\nformat = "tensor"\nbatch = 2\n'
        '[reply]\nlabel = "*.label"\nconfidence = "*.confidence"\nreject_label = "unsure"'
    )
    reply = [{"label": "unsure", "error": "too close to call"}, {"label": "cat", "confidence": 0.9}]
    with serving(lambda _: reply, tmp_path, description) as server:
        screened = load_model(server.file).predict(ROW.repeat(2, 0))
    scores = Reader("labels", classes=PETS, top_k=1).scores(screened, torch.zeros(2))
    assert scores.argmax(1).tolist() == [4, 1]  # the last column is rejection
    assert not scores[0, :4].any()  # and nothing of another row shows


@pytest.mark.parametrize(
    ("reply", "paths", "message"),
    [
        ({"label": ["cat", "dog"], "p": [0.5]}, LABEL + 'scores = "p"', "one score for each of its labels"),
        ({"label": "cat"}, LABEL + 'confidence = "sure"', "nothing at 'sure'"),
        ([[0.6, 2], [0.3, 1]], TOP, "top-k list.*reply.label"),
        ({"verdict": "spam", "score": 0.3}, TOP, "may be the label"),
        ([], TOP, "top-k list"),
        ([["cat", None], ["dog", 0.5]], TOP, "no number"),
    ],
)
def test_a_reply_that_could_be_misread_is_refused(reply, paths, message, tmp_path):
    with pytest.raises(unmask.ServiceError, match=message):
        read(reply, paths, tmp_path)
