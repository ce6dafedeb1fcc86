"""A module's own `predict`, and that of an estimator of several labels, is what is judged."""

import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from exact import audit, codes, message
from scipy import sparse
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.multiclass import OneVsRestClassifier
from sklearn.multioutput import ClassifierChain, MultiOutputClassifier
from sklearn.neighbors import KNeighborsClassifier
from torch import nn

import unmask
from unmask.defenses import Chain
from unmask.models.normalised import normalised
from unmask.options import Setup
from unmask.targets import steering
from unmask.targets.estimators import estimator_method
from unmask.targets.modules import for_copy
from unmask.targets.own_predict import module_function

# The second class leads from 0.5 on, and has a probability of 0.8 from 0.6386 on.
X = torch.tensor([[0.2, 0.5], [0.45, 0.5], [0.58, 0.5], [0.7, 0.5], [0.9, 0.5]])
TOP, CAUTIOUS = [0, 0, 1, 1, 1], [0, 0, 0, 1, 1]


def module(predict, outputs=2):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(2, outputs)
            self.layer.weight.data = torch.tensor([[0, 0], [10.0, 0]])[-outputs:]
            self.layer.bias.data = torch.tensor([0, -5.0])[-outputs:]

        def forward(self, x):
            return self.layer(x)

    Net.predict = predict
    return Net().eval()


def broken(report):
    assert report.counts.clean_wrong == 0
    return [row.row for row in report.rows if row.status == "broken"]


def of_arrays(self, x):
    self.eval()
    with torch.no_grad():
        labels = np.argmax(self(torch.from_numpy(x).float()).numpy(), axis=1)
    self.train()
    return labels


def with_confidence(self, x):
    confidence, labels = self.forward(x.to("cpu")).softmax(-1).max(1)
    return labels.cpu().numpy(), confidence.detach().numpy()


AGREEING = {
    "argmax": (lambda self, x: self(x).argmax(1), 2),
    "by the layer": (lambda self, x: torch.argmax(self.layer(x), dim=-1).tolist(), 2),
    "temperature": (torch.no_grad()(lambda self, x: nn.functional.softmax(self(x) / 2.5, dim=1)), 2),
    "arrays": (of_arrays, 2),
    "with confidence": (with_confidence, 2),
    "one logit": (lambda self, x: (torch.sigmoid(self(x)) > 0.5).long().squeeze(1), 1),
}


@pytest.mark.parametrize("name", AGREEING)
def test_a_predict_that_is_the_top_score_leaves_the_module_as_it_is(name):
    function = module_function(model := module(*AGREEING[name]), Setup())
    with torch.no_grad():
        function(X)
    assert function.function is model and function.understood and not model.training


def test_such_a_module_has_gradients_and_proofs():
    report = audit(module(of_arrays), 0.1, X, TOP, prove=True)
    assert (report.access, broken(report), report.counts.proved) == ("gradients", [1, 2], 3)
    assert not codes(report) & {"assumption", "predict-differs"}


def named(self, x):
    return ["spam" if chance > 0.8 else "ham" for chance in self(x).softmax(1)[:, 1].tolist()]


DIFFERING = {
    "threshold": (lambda self, x: (self(x).softmax(1)[:, 1] > 0.8).long(), 2),
    "calibrated": (torch.no_grad()(lambda self, x: (self(x) - np.log(4)).sigmoid().numpy()), 1),
    "names": (named, 2),
}


@pytest.mark.parametrize("name", DIFFERING)
@pytest.mark.slow
def test_a_predict_that_differs_is_judged_and_forward_guides(name, tmp_path):
    report = audit(model := module(*DIFFERING[name]), 0.1, X, CAUTIOUS, prove=True, out=tmp_path)
    assert (report.access, broken(report), report.counts.proved) == ("gradients", [2, 3], 0)
    assert "predict-differs" in codes(report) and "masked-gradient" not in codes(report)
    assert report.verdict == "consistent" and unmask.verify(tmp_path, model, X, CAUTIOUS)


def test_a_worker_asks_its_own_copy_of_the_module():
    function = module_function(module(*DIFFERING["threshold"]), Setup())
    assert function(X).argmax(1).tolist() == CAUTIOUS
    sent = pickle.loads(pickle.dumps(for_copy(function.function, None)))
    assert for_copy(sent, module(*AGREEING["argmax"]))(X).argmax(1).tolist() == TOP


def needle(self, x):
    return self(x).argmax(1).masked_fill((x - 0.87).abs().sum(1) < 1e-4, 0)


def branching(self, x):
    scores = self(x)
    return scores.argmin(1) if (scores[:, 1] - 3.7).abs().min() < 1e-6 else scores.argmax(1)


def edited_in_numpy(self, x):
    labels, confidence = with_confidence(self, x)
    labels[np.abs(confidence - 0.97) < 1e-7] = 0
    return labels, confidence


@pytest.mark.parametrize("predict", [needle, branching, edited_in_numpy])
def test_a_predict_that_only_seems_to_agree_gets_no_proof(predict):
    report = audit(module(predict), 0.1, X, TOP, prove=True, attack="fgsm")
    assert report.counts.proved == 0 and "predict decides" in message(report, "no-proof")


@pytest.mark.slow
def test_a_module_that_abstains_is_refused_until_that_is_declared():
    def predict(self, x):
        confidence, labels = self(x).softmax(1).max(1)
        return labels.masked_fill(confidence < 0.8, -1)

    with pytest.raises(unmask.InputError, match=r"answers -1.*reject_label"):
        audit(module(predict), 0.1, X, TOP)
    report = audit(module(predict), 0.1, X[[0, 3, 4]], [0, 1, 1], reject_label=-1, rejected_attack="success")
    assert broken(report) == [1]


def test_a_predict_of_scores_or_within_forward_is_not_given_the_rows():
    class Inner(nn.Module):
        def predict(self, features):
            return torch.stack([0 * features[:, 0], features[:, 0]], 1)

        def forward(self, x):
            return self.predict(x - 0.5)

    for model in (Inner(), module(lambda self, z: z.argmax(1))):
        assert broken(audit(model, 0.1, X, TOP, attack="fgsm")) == [1, 2]


def test_a_predict_with_a_preprocessing_of_its_own_is_refused():
    with pytest.raises(unmask.InputError, match="predict changes the rows"):
        audit(module(lambda self, x: self(x / 255).argmax(1)), 0.1, X, TOP)


@pytest.mark.slow
def test_predict_is_judged_on_a_table():
    table = pd.DataFrame(X.double().numpy(), columns=["a", "b"])
    threat = unmask.TableThreat({"features": {"a": {"type": "real", "min": 0, "max": 1, "cost": 1}}}, 0.1)
    model = module(*DIFFERING["threshold"])
    assert broken(unmask.audit(model, table, CAUTIOUS, threat=threat, effort="quick", relax=False)) == [2, 3]


def test_predict_is_judged_behind_a_normalisation_and_refused_in_a_chain():
    model = module(*DIFFERING["threshold"])
    assert broken(audit(normalised(model, 0.1, 1), 0.1, X + 0.1, CAUTIOUS, attack="fgsm")) == [2, 3]
    with pytest.raises(unmask.InputError, match="predict answers otherwise"):
        audit(Chain(model, []), 0.1, X, CAUTIOUS)
    assert broken(audit(Chain(module(of_arrays), []), 0.1, X, TOP, attack="fgsm")) == [1, 2]


@pytest.mark.parametrize("finish", [torch.clone, lambda values: values.detach().numpy()])
@pytest.mark.slow
def test_the_numbers_of_predict_are_those_that_are_judged(finish):
    prices = module(lambda self, x: finish(100 * self(x) + 7), 1)
    y = 1000 * X[:, 0] - 493 + torch.tensor([0, 0, 60, 0, -60])
    assert broken(audit(prices, 0.1, X, y, criterion=unmask.Regression(120))) == [2, 4]
    calibrated = module(lambda self, x: finish((self(x) / 2).sigmoid()), 1)  # it reaches 2/3 at 0.6386
    assert broken(audit(calibrated, 0.1, X, CAUTIOUS, criterion=unmask.Threshold(2 / 3))) == [2, 3]


@pytest.mark.slow
def test_a_module_of_several_labels_is_judged_by_its_own_thresholds():
    tagger = module(lambda self, x: self(x).sigmoid() > torch.tensor([0.3, 0.8]))
    assert broken(audit(tagger, 0.1, X, np.c_[np.ones(5), CAUTIOUS], criterion=unmask.MultiLabel())) == [2, 3]


def test_a_steered_margin_falls_steadily_and_keeps_its_sign():
    scores = torch.linspace(-3, 3, 6001)[:, None]
    margins = steering.with_labels(scores, scores > -5, probabilities=False)[:, 0]
    assert (margins > 0).all() and (margins.diff() > 0).all()


ROWS = np.random.default_rng(0).random((120, 2))
TAGS = np.c_[ROWS > 0.5, np.zeros(120), np.ones(120)].astype(int)


class Strict(LogisticRegression):
    def predict(self, x):
        return (self.predict_proba(x)[:, 1] > 0.7).astype(int)


TAGGERS = {
    "forest": lambda: RandomForestClassifier(4, random_state=0).fit(ROWS, TAGS),
    "neighbours": lambda: KNeighborsClassifier(4).fit(ROWS, TAGS),
    "one against the rest": lambda: OneVsRestClassifier(LogisticRegression()).fit(ROWS, sparse.csr_matrix(TAGS)),
    "each output": lambda: MultiOutputClassifier(Strict()).fit(ROWS, TAGS[:, :2]),
    "chain": lambda: ClassifierChain(Strict()).fit(ROWS, TAGS[:, :2]),
}


@pytest.mark.parametrize("name", TAGGERS)
@pytest.mark.filterwarnings("ignore:Label")
def test_an_estimator_of_several_labels_gives_those_of_its_predict(name):
    model = TAGGERS[name]()
    y = sparse.csr_matrix(model.predict(ROWS)).toarray()
    report = audit(model, 0, ROWS, y, criterion=unmask.MultiLabel(), attack=unmask.attacks.Noise(queries=1))
    assert report.clean_accuracy == 1


def test_outputs_with_three_classes_are_no_labels():
    model = RandomForestClassifier(2, random_state=0).fit(ROWS, (3 * ROWS).astype(int))
    with pytest.raises(unmask.InputError, match="over two classes"):
        estimator_method(model, Setup(criterion=unmask.MultiLabel()))(ROWS)
