"""Adversarial training on the small digits."""

from pathlib import Path

import numpy as np
import pytest
import torch
from exact import codes
from small_models import MODEL, fresh
from torch import nn

import unmask
from unmask.defenses import AdversarialTraining, Chain, Preprocessor
from unmask.defenses.training import Training

THREAT = unmask.Linf(0.15)


@pytest.fixture(scope="module")
def rows(all_digits):
    return all_digits[0][300:], all_digits[1][300:]


def robust(model, digits, threat=THREAT):
    return unmask.audit(model, *digits, threat=threat, effort="quick").counts.robust


@pytest.mark.parametrize(
    ("threat", "method"),
    [(THREAT, "pgd"), (THREAT, "fast"), (THREAT, "trades"), (unmask.Gabor(0.35), "pgd"), (unmask.L1(2), "pgd")],
)
@pytest.mark.slow
def test_training_hardens_against_its_threat(threat, method, rows, all_digits):
    test, settings = (all_digits[0][:100], all_digits[1][:100]), {"epochs": 12, "learning_rate": 0.03}
    plain = unmask.train(fresh(), *rows, threat=unmask.Linf(0), **settings)
    hardened = unmask.train(fresh(), *rows, threat=threat, method=method, steps=4, **settings)
    assert robust(hardened, test, threat) >= robust(plain, test, threat) + 10


def test_the_given_model_and_the_global_generator_stay_as_they_were(rows):
    model = fresh(nn.BatchNorm1d(96), nn.Dropout())
    before, state = {name: value.clone() for name, value in model.state_dict().items()}, torch.get_rng_state()
    trained = unmask.train(model, *rows, threat=THREAT, epochs=1, steps=1)
    assert all(torch.equal(before[name], value) for name, value in model.state_dict().items())
    assert (torch.equal(state, torch.get_rng_state()), model.training, trained.training) == (True, True, False)
    assert trained[2].num_batches_tracked == 15  # the attack's own passes leave the statistics alone


def test_an_interrupted_training_ends_as_an_unbroken_one(rows, tmp_path):
    def interrupt(done, total, _):
        if done > total / 2:
            raise KeyboardInterrupt

    def run(**options):
        return unmask.train(fresh(nn.BatchNorm1d(96), nn.Dropout()), *rows, threat=THREAT, epochs=2, steps=2, **options)

    with pytest.raises(KeyboardInterrupt):
        run(out=tmp_path, progress=interrupt)
    assert [path.name for path in tmp_path.iterdir()] == ["model.checkpoint.safetensors"]
    with pytest.raises(unmask.InputError, match="differs in seed"):
        run(out=tmp_path, seed=1)
    seen, expected = [], run().state_dict()
    for _ in range(2):  # the second call only loads
        resumed = run(out=tmp_path, progress=lambda done, *_: seen.append(done)).state_dict()
        assert all(torch.equal(resumed[name], value) for name, value in expected.items())
    assert seen == [21, 24, 27, 30]
    assert [path.name for path in tmp_path.iterdir()] == ["model.safetensors"]


def test_a_finished_file_is_not_loaded_for_other_layers_or_classes(tmp_path):
    x, layer = torch.rand(20, 4), torch.nn.Linear(4, 2)
    y, options = (x[:, 0] > 0.5).long(), {"threat": unmask.Linf(0), "epochs": 1, "out": tmp_path}
    unmask.train(torch.nn.Sequential(torch.nn.ReLU(), layer), x, y, **options)
    for first, classes in ((torch.nn.Tanh(), None), (torch.nn.ReLU(), [1, 0])):
        with pytest.raises(unmask.InputError, match="a training that differs"):
            unmask.train(torch.nn.Sequential(first, layer), x, y, classes=classes, **options)


def test_overfitting_to_one_step_sends_training_back_and_on_with_pgd(rows, monkeypatch):
    make, methods = Training._examples, []

    def defeated(self, x, labels, method):
        """From some batch on, the single step finds nothing, as after catastrophic overfitting."""
        methods.append((self.step, method))
        return x if method == "fast" and self.step >= 20 else make(self, x, labels, method)

    monkeypatch.setattr(Training, "_examples", defeated)
    with pytest.warns(RuntimeWarning, match="goes on with PGD"):
        unmask.train(fresh(), *rows, threat=unmask.Linf(0.2), method="fast", epochs=4, learning_rate=0.03, steps=3)
    last_fast = max(step for step, method in methods if method == "fast")
    assert methods[-1] == (59, "pgd")
    assert (last_fast - 3, "pgd") in methods


def test_a_chain_trains_behind_its_training_stages_and_is_audited_without_them(rows, digits):
    seen = []
    stages = [
        Preprocessor(lambda x: seen.append(1) or x, runs="training"),
        AdversarialTraining(THREAT, epochs=2, steps=2),
    ]
    trained = unmask.train(Chain(fresh(), stages), *rows, learning_rate=0.03)
    count, report = len(seen), unmask.audit(trained, *digits, threat=THREAT, effort="quick")
    assert count == len(seen) > 0
    assert (report.layers[1].kind, report.layers[1].settings["eps"]) == ("trainer", 0.15)
    assert (report.clean_accuracy > 0.6, "training-only-stage" in codes(report)) == (True, True)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (fresh(), {}, "needs one threat"),
        (fresh(), {"threat": THREAT, "method": "trade"}, "did you mean 'trades'"),
        (fresh(), {"threat": THREAT, "epoch": 1}, "did you mean 'epochs'"),
        (fresh(), {"threat": THREAT, "epochs": 0}, "epochs"),
        (fresh(), {"threat": THREAT, "learning_rate": 1e30, "epochs": 1}, "lower the learning rate"),
        (nn.Flatten(), {"threat": THREAT}, "no parameters"),
        (lambda x: x, {"threat": THREAT}, "needs a torch module"),
    ],
)
def test_bad_input(model, options, message, rows):
    with pytest.raises(unmask.InputError, match=message):
        unmask.train(model, *rows, **options)


def test_the_command_writes_weights_that_an_audit_loads(command, rows):
    Path("net.py").write_text(MODEL)
    np.savez("data.npz", x=rows[0], y=rows[1])
    train = (
        "train",
        "net.py:build",
        "data.npz",
        "--epochs",
        "4",
        "--steps",
        "2",
        "--learning-rate",
        "0.02",
        "--out",
        "w",
    )
    assert command(*train, "--threat", "elastic", "--eps", "0.2")[0] == 0
    audit = "audit", "net.py:build", "data.npz", "--rows", "0:30", "--eps", "0", "--weights", "w/model.safetensors"
    assert command(*audit, "--out", "out")[0] == 0
    assert unmask.Report.load("out").clean_accuracy > 0.7
    status, _, error = command(*train, "--eps", "0.1")
    assert (status, "differs in threat, eps" in error) == (2, True)


@pytest.mark.slow
def test_the_experiment_on_non_robust_features_runs(all_digits):
    from case_studies.nonrobust_features import experiment

    x, y = (part.numpy() for part in all_digits)
    real, moved, control = experiment(x[300:], y[300:], x[:300], y[:300], threat=unmask.L2(3), epochs=3).values()
    assert (real[1] > 0.8, moved[0] == control[0] > 500, moved[1] > control[1] + 0.2) == (True, True, True)


def test_a_finished_file_is_not_loaded_for_the_same_layers_wired_otherwise(tmp_path):
    x, layer = torch.rand(20, 4), torch.nn.Linear(4, 2)
    y, options = (x[:, 0] > 0.5).long(), {"threat": unmask.Linf(0), "epochs": 1, "out": tmp_path}
    unmask.train(nn.Sequential(nn.Hardtanh(0, 1), layer), x, y, **options)
    with pytest.raises(unmask.InputError, match="differs in the model's answers"):
        unmask.train(nn.Sequential(nn.Hardtanh(0, 0.1), layer), x, y, **options)
