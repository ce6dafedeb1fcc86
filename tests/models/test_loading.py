"""Each kind of model file, against the library that wrote it."""

import pickle
import zipfile
from pathlib import Path

import lightgbm
import numpy as np
import onnx
import pandas as pd
import pytest
import skl2onnx
import timm
import torch
import transformers
import xgboost
from exact import CENTRE, ZERO, audit, codes, distance
from PIL import Image
from safetensors.torch import save_file
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC
from torch import nn

import unmask
from unmask.defenses import BitDepth, LabelOnly
from unmask.models.loading import load_model

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


class Small(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(nn.Conv2d(1, 6, 3), nn.BatchNorm2d(6), nn.ReLU(), nn.MaxPool2d(2))
        self.head = nn.Linear(54, 10)

    def forward(self, x):
        features = self.features(x)
        return self.head((features - features.mean((2, 3), keepdim=True)).reshape(x.shape[0], -1))


@pytest.fixture(scope="module")
def small(digits):
    torch.manual_seed(0)
    model, x = Small().eval(), digits[0][:13]
    return model, x, model(x).argmax(1)


def same_as_the_module(path, small, out):
    model, x, y = small
    own, loaded = audit(model, 0.02, x, y), audit(path, 0.02, x, y, out=out)
    assert 0 < own.counts.broken < len(x)
    assert (loaded.access, loaded.verdict, loaded.counts) == ("gradients", "consistent", own.counts)
    assert unmask.verify(out, path, x, y)


@pytest.mark.parametrize("batch", [1, 4, None])
@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.slow
def test_onnx_gets_gradients_at_any_batch_size(batch, dynamo, small, tmp_path):
    free = {"dynamic_shapes": [{0: "rows"}]} if dynamo else {"dynamic_axes": {"x": [0]}}
    path, example = tmp_path / "model.onnx", (small[1][: batch or 2],)
    torch.onnx.export(small[0], example, path, input_names=["x"], dynamo=dynamo, **({} if batch else free))
    same_as_the_module(path, small, tmp_path / "out")


def graph_of_r(path, last="Identity", shape=("rows", 2)):
    make = onnx.helper
    constants = {"w": np.array([[0, -1], [0, -1]], np.float32), "b": np.array([0, 0.8], np.float32)}
    nodes = [("Flatten", ["x"], ["flat"]), ("Gemm", ["flat", "w", "b"], ["z"]), (last, ["z"], ["y"])]
    graph = make.make_graph(
        [make.make_node(*node) for node in nodes],
        "r",
        [make.make_tensor_value_info("x", onnx.TensorProto.FLOAT, shape)],
        [make.make_tensor_value_info("y", onnx.TensorProto.FLOAT, [shape[0], 2])],
        [onnx.numpy_helper.from_array(value, name) for name, value in constants.items()],
    )
    onnx.save(make.make_model(graph, opset_imports=[make.make_opsetid("", 13)], ir_version=8), path)
    return path


def test_onnx_runtime_judges_whatever_the_converted_graph_says(tmp_path):
    model = load_model(graph_of_r(tmp_path / "r.onnx"))
    assert distance(audit(model, 0.11)) == pytest.approx(0.1, abs=1e-3)
    next(tensor for tensor in model.graph.parameters() if tensor.ndim == 1).data[1] += 0.15
    assert audit(model, 0.09).counts.broken == 0


def test_a_graph_that_does_not_convert_is_attacked_through_its_scores(tmp_path):
    report = audit(graph_of_r(tmp_path / "r.onnx", last="Asinh"), 0.11)
    assert report.access == "scores"
    assert "no-gradients" in codes(report)
    assert distance(report) == pytest.approx(0.1, abs=1e-3)


@pytest.mark.parametrize(("kind", "access"), [(LogisticRegression, "scores"), (SVC, "labels")])
@pytest.mark.slow
def test_an_exported_estimator_decides_as_its_label_does(kind, access, tmp_path):
    """The scores that skl2onnx gives a two-class SVC point the wrong way."""
    x = np.random.default_rng(0).random((200, 2), np.float32)
    estimator = kind().fit(x, np.where(x.sum(1) > 0.8, "high", "low"))
    onnx.save(skl2onnx.to_onnx(estimator, x[:1], target_opset=17), tmp_path / "m.onnx")
    own, exported = (audit(model, 0.3, y=["high"], max_queries=1500) for model in (estimator, tmp_path / "m.onnx"))
    assert exported.access == access
    assert distance(exported) == pytest.approx(distance(own), abs=3e-3)


def test_onnx_inside_a_chain(tmp_path):
    report = audit(graph_of_r(tmp_path / "r.onnx", shape=(1, 2, 1)), 0.11, defenses=[BitDepth(8), LabelOnly()])
    assert (report.access, report.verdict) == ("gradients", "consistent")
    assert distance(report) == pytest.approx(0.1, abs=1 / 255)


@pytest.mark.slow
def test_axes_are_moved_only_where_the_graph_leaves_no_doubt(tmp_path):
    torch.onnx.export(nn.Sequential(nn.Flatten(), nn.Linear(48, 2)), (torch.rand(1, 3, 4, 4),), tmp_path / "m.onnx")
    assert "assumption" in codes(audit(tmp_path / "m.onnx", 0.1, torch.rand(1, 4, 4, 3)))
    with pytest.raises(unmask.InputError, match=r"shape \(3, 4, 4\) but the data have \(4, 3, 4\)"):
        audit(tmp_path / "m.onnx", 0.1, torch.rand(1, 4, 3, 4))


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


@pytest.mark.parametrize("name", ["m.onnx", "m.pt2", "m.json", "m.txt", "m.toml", "m.pkl"])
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


@pytest.fixture(scope="module")
def photo():
    coarse = np.random.default_rng(0).integers(0, 256, (12, 16, 3), np.uint8)
    image = Image.fromarray(coarse).resize((320, 256), Image.Resampling.BICUBIC)
    return image, torch.tensor(np.array(image)).permute(2, 0, 1)[None] / 255


def what_the_network_sees(model, x):
    seen = []
    with model.network.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
        model(x)
    return seen[0]


@pytest.mark.slow
def test_a_timm_model_has_its_own_preprocessing(photo):
    try:
        network = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    except Exception as error:
        pytest.skip(f"the model hub cannot be reached: {error}")
    expected = timm.data.create_transform(**timm.data.resolve_model_data_config(network))(photo[0])[None]
    model = load_model("timm:resnet18.a1_in1k")
    assert (what_the_network_sees(model, photo[1]) - expected).abs().mean() < 0.01
    assert unmask.attacks.PGD(steps=5)(model, photo[1], network(expected).argmax(1), unmask.Linf(4 / 255)).success.all()


@pytest.mark.parametrize("family", ["resnet", "vit", "dinov2"])
@pytest.mark.slow
def test_a_transformers_model_has_its_own_preprocessing(family, photo, tmp_path):
    tiny = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config, processor = {
        "resnet": (transformers.ResNetConfig(depths=[1], hidden_sizes=[8]), transformers.ConvNextImageProcessor),
        "vit": (transformers.ViTConfig(**tiny), transformers.ViTImageProcessor),
        "dinov2": (transformers.Dinov2Config(**tiny), transformers.BitImageProcessor),
    }[family]
    processor = processor(**{"size": {"shortest_edge": 224}} if family == "resnet" else {})
    transformers.AutoModelForImageClassification.from_config(config).save_pretrained(tmp_path)
    processor.save_pretrained(tmp_path)
    expected, model = processor(photo[0], return_tensors="pt")["pixel_values"], load_model(f"hf:{tmp_path}")
    assert (what_the_network_sees(model, photo[1]) - expected).abs().mean() < 0.01
    assert model(photo[1]).shape == (1, 2)


def test_a_backbone_without_a_trained_head_is_refused(tmp_path):
    transformers.ResNetModel(transformers.ResNetConfig(depths=[1], hidden_sizes=[8])).save_pretrained(tmp_path)
    transformers.ConvNextImageProcessor().save_pretrained(tmp_path)
    with pytest.raises(unmask.InputError, match="no weights for classifier"):
        load_model(f"hf:{tmp_path}")
