"""Attack objects of real libraries, as they are."""

import pytest
from exact import codes, linear_case
from torch import nn

import unmask

NET, X, Y = linear_case(3, shape=(1, 6, 6), classes=6, rows=24)
NET.eval()
EPS = 0.05

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


def of_torchattacks(eps, step):
    return pytest.importorskip("torchattacks").PGD(NET, eps=eps, alpha=step, steps=20)


def of_foolbox(eps, step):
    return pytest.importorskip("foolbox").attacks.LinfPGD(abs_stepsize=step, steps=20, random_start=False)


def of_art(eps, step):
    classification = pytest.importorskip("art.estimators.classification")
    classifier = classification.PyTorchClassifier(NET, nn.CrossEntropyLoss(), (1, 6, 6), 6, clip_values=(0, 1))
    evasion = pytest.importorskip("art.attacks.evasion")
    return evasion.ProjectedGradientDescent(classifier, eps=eps, eps_step=step, max_iter=20, verbose=False)


def audited(evaluation, **options):
    return unmask.audit(NET, X, Y, threat=unmask.Linf(EPS), evaluation=evaluation, effort="quick", **options)


@pytest.mark.parametrize("build", [of_torchattacks, of_foolbox, of_art])
def test_a_sound_object_is_not_accused_and_a_wrong_setting_is_named(build):
    sound = audited(build(EPS, EPS / 4))
    assert "faulty-evaluation" not in codes(sound)
    assert sound.counts.robust <= sound.evaluation.standing <= sound.counts.robust + 2 < len(X) - 4

    (found,) = (own for own in audited(build(EPS / 100, EPS / 400)).findings if own.code == "faulty-evaluation")
    assert found.kind == "budget-unused"
    assert "eps=0.0005" in found.message or "abs_stepsize=0.000125" in found.message


def test_only_the_examples_within_the_budget_count_for_an_attack_that_has_none():
    report = audited(pytest.importorskip("torchattacks").DeepFool(NET, steps=10))
    assert report.evaluation.standing >= report.counts.robust > 0
    assert "over-budget" not in {found.kind for found in report.findings}


def test_a_folder_tells_two_settings_of_one_attack_apart(tmp_path):
    audited(of_torchattacks(EPS, EPS / 4), out=tmp_path)
    audited(of_torchattacks(EPS, EPS / 4), out=tmp_path)
    with pytest.raises(unmask.InputError, match="evaluation"):
        audited(of_torchattacks(EPS, EPS / 8), out=tmp_path)
