"""Each kind of model file, against the library that wrote it."""

import pickle
import zipfile
from pathlib import Path

import lightgbm
import numpy as np
import pandas as pd
import pytest
import torch
import xgboost
from exact import CENTRE, ZERO, Calls, audit, distance, linear_case, linear_distances, r
from safetensors.torch import save_file
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import unmask
from unmask.models.loading import load_model

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


def same_as_the_module(path, small, out):
    model, x, y = small
    own, loaded = audit(model, 0.02, x, y), audit(path, 0.02, x, y, out=out)
    assert 0 < own.counts.broken < len(x)
    assert (loaded.access, loaded.verdict, loaded.counts) == ("gradients", "consistent", own.counts)
    assert unmask.verify(out, path, x, y)


@pytest.mark.parametrize("shapes", [None, [{0: torch.export.Dim("rows", min=3, max=6)}], [{0: torch.export.Dim.AUTO}]])
@pytest.mark.slow
def test_exported_programs(shapes, small, tmp_path):
    torch.export.save(torch.export.export(small[0], (small[1][:4].clone(),), dynamic_shapes=shapes), tmp_path / "m.pt2")
    same_as_the_module(tmp_path / "m.pt2", small, tmp_path / "out")


class Marker:
    """Unpickling it leaves a file behind."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_no_pickle_is_loaded_without_the_flag(small, tmp_path):
    marker = Marker(tmp_path / "loaded")
    (tmp_path / "m.pkl").write_bytes(pickle.dumps(marker))
    torch.save(marker, tmp_path / "m.pt")
    torch.export.save(torch.export.export(small[0], (small[1],)), tmp_path / "plain.pt2")
    with zipfile.ZipFile(tmp_path / "plain.pt2") as plain, zipfile.ZipFile(tmp_path / "m.pt2", "w") as changed:
        for name in plain.namelist():
            changed.writestr(name, (tmp_path / "m.pt").read_bytes() if "sample_inputs" in name else plain.read(name))
    for name in ("m.pkl", "m.pt", "m.pt2"):
        with pytest.raises(unmask.InputError, match="--allow-pickle"):
            load_model(tmp_path / name)
    assert not marker.path.exists()
    load_model(tmp_path / "m.pkl", allow_pickle=True)
    assert marker.path.exists()


def test_weights_in_safetensors(command):
    Path("models.py").write_text("import torch\ndef build():\n    return torch.nn.Linear(2, 1)\n")
    save_file({"weight": -torch.ones(1, 2), "bias": torch.tensor([0.8])}, "r.safetensors")
    save_file({"weight": -torch.ones(1, 2), "other": torch.ones(1)}, "wrong.safetensors")
    np.savez("data.npz", x=CENTRE, y=ZERO)
    given = ["models.py:build", "data.npz", "--weights"]
    assert command("audit", *given, "r.safetensors", "--eps", "0.11", "--out", "out")[0] == 0
    assert distance(unmask.Report.load("out")) == pytest.approx(0.1, abs=1e-3)
    assert [command("verify", "out", *given, "r.safetensors")[0], command("verify", "out", *given[:2])[0]] == [0, 1]
    assert "lacks 'bias' and has a stray 'other'" in command("audit", *given, "wrong.safetensors", "--eps", "1")[2]
    assert "--weights" in command("audit", "r.safetensors", "data.npz", "--eps", "1")[2]


@pytest.mark.parametrize(
    "name", ["m.onnx", "m.pt2", "m.json", "m.txt", "m.toml", "m.pkl", "m.cbm", "m.skops", "m.tflite"]
)
@pytest.mark.parametrize("contents", [b"", b"\x00\xffnonsense"])
def test_a_damaged_file_is_bad_input(name, contents, tmp_path):
    (tmp_path / name).write_bytes(contents)
    with pytest.raises(unmask.InputError, match=name):
        load_model(tmp_path / name, allow_pickle=True)


@pytest.mark.slow
def test_a_pipeline_that_picks_columns_by_name(tmp_path):
    frame = pd.DataFrame(np.random.default_rng(0).random((200, 2)), columns=["a", "b"])
    pipeline = make_pipeline(make_column_transformer((StandardScaler(), ["b"])), LogisticRegression())
    pipeline.fit(frame, np.where(frame.b > 0.7, "high", "low"))
    scaler, linear = pipeline[0].transformers_[0][1], pipeline[1]
    boundary = scaler.mean_[0] - linear.intercept_[0] / linear.coef_[0, 0] * scaler.scale_[0]
    (tmp_path / "m.pkl").write_bytes(pickle.dumps(pipeline))
    report = audit(tmp_path / "m.pkl", 0.3, y=["low"], allow_pickle=True, max_queries=1500)
    assert distance(report) == pytest.approx(boundary - 0.5, abs=1e-3)


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("form", ["estimator", "booster", "file"])
@pytest.mark.parametrize("library", ["xgboost", "lightgbm"])
@pytest.mark.slow
def test_boosted_trees(library, form, classes, tmp_path):
    grid = np.stack(np.meshgrid(*[np.linspace(0, 1, 41)] * 2), -1).reshape(-1, 2)

    def fitted(boundary):
        y = np.where(grid[:, 0] > boundary, 1, (grid[:, 1] > 0.9) * 2 * (classes == 3))
        if library == "xgboost":
            booster = (estimator := xgboost.XGBClassifier(n_estimators=5, n_jobs=1).fit(grid, y)).get_booster()
        else:
            booster = (
                estimator := lightgbm.LGBMClassifier(n_estimators=20, n_jobs=1, verbose=-1).fit(grid, y)
            ).booster_
        booster.save_model(path := str(tmp_path / f"{boundary}.{'json' if library == 'xgboost' else 'txt'}"))
        return {"estimator": estimator, "booster": booster, "file": path}[form]

    report = audit(fitted(0.61), 0.15, out=tmp_path / "out", max_queries=1500)
    assert (report.access, report.verdict) == ("scores", "consistent")
    assert 0.1 <= distance(report) <= 0.127
    assert unmask.verify(tmp_path / "out", fitted(0.61), CENTRE, ZERO)
    assert "other weights" in unmask.verify(tmp_path / "out", fitted(0.56), CENTRE, ZERO).problems[0]


CLASSES = """
import torch

class Net(torch.nn.Linear):
    def __init__(self, inputs, classes=5, activation="none"):
        super().__init__(inputs, classes)
        assert activation == "relu"
"""


def test_a_class_with_arguments_and_a_normalisation(command):
    """The logit is -(x1 - 0.5) / 0.25 - (x2 - 0.3) / 0.5, which is 0 at a distance of 1/15 from the centre."""
    Path("models.py").write_text(CLASSES)
    torch.save({"weight": -torch.ones(1, 2), "bias": torch.zeros(1)}, "w.pth")
    np.savez("data.npz", x=CENTRE, y=ZERO)
    given = ["models.py:Net", "data.npz", "--weights", "w.pth"]
    audited = ["audit", *given, "--eps", "0.1", "--effort", "quick", "--mean", "0.5,0.3", "--std", "[0.25, 0.5]"]
    assert "missing a required argument: 'inputs'" in command(*audited)[2]
    assert "--model-args num_classes" in command(*audited, "--model-args", "inputs=2,activation=relu")[2]
    assert "plain values" in command(*audited, "--model-args", "inputs=print(1)")[2]
    assert command(*audited, "--model-args", "inputs=2, classes=1, activation=relu", "--out", "out")[0] == 0
    assert distance(unmask.Report.load("out")) == pytest.approx(1 / 15, abs=1e-3)
    assert command("verify", "out", *given)[0] == 0
    Path("audit.toml").write_text(
        'model = "models.py:Net"\ndata = "data.npz"\nweights = "w.pth"\neps = 0.1\nmean = [0.5, 0.3]\n'
        'std = [0.25, 0.5]\nattack = "pgd"\n[model_args]\ninputs = 2\nclasses = 1\nactivation = "relu"\n'
    )
    assert command("audit", "--config", "audit.toml", "--out", "again")[0] == 0
    assert unmask.Report.load("again").hashes == unmask.Report.load("out").hashes


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("kind", [Calls, lambda function: function], ids=["module", "function"])
def test_a_normalisation_finds_the_channels(kind, channels_last):
    def model(x):
        return -(x[..., 2] if channels_last else x[:, 2]).reshape(len(x), -1).mean(1)[:, None]

    x = torch.full((1, 4, 2, 3) if channels_last else (1, 3, 4, 2), 0.5)
    report = audit(kind(model), 0.11, x, mean=(0.9, 0.9, 0.4), std=0.2, output="logits", max_queries=2000)
    assert distance(report) == pytest.approx(0.1, abs=2e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"std": 0}, "above 0"),
        ({"mean": (1, 2), "std": (1, 2, 3)}, "for each channel"),
        ({"mean": (1, 2, 3)}, "for 3 channels"),
        ({"model_args": {"a": 1}}, "given by name"),
        ({"model_args": {"a": object()}}, "numbers, text or lists"),
    ],
)
def test_bad_arguments_and_normalisations(options, message):
    with pytest.raises(unmask.InputError, match=message):
        audit(Calls(r), 0.1, **options)


def test_the_lowest_score_can_win(command):
    model, x, y = linear_case(0, rows=30)
    exact = linear_distances(model, x, y, "linf")
    model[1].weight.data, model[1].bias.data = -model[1].weight.data, -model[1].bias.data
    torch.save(model, "costs.pt")
    np.savez("data.npz", x=x, y=y)
    given = ["costs.pt", "data.npz", "--allow-pickle"]
    assert "the lowest score wins (--lowest-score)" in " ".join(command("audit", *given, "--eps", "0.05")[1].split())
    assert command("audit", *given, "--eps", "0.05", "--lowest-score", "--prove", "--out", "out")[0] == 0
    counts = unmask.Report.load("out").counts
    assert 0 < counts.broken == (exact <= 0.05).sum() == 30 - counts.proved
    assert command("verify", "out", *given)[0] == 0
