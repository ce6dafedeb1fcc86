"""ONNX files, against ONNX Runtime and against the modules that they were exported from."""

from functools import partial

import numpy as np
import onnx
import onnxruntime
import pytest
import skl2onnx
import torch
from exact import CENTRE, ZERO, audit, codes, distance
from onnx.helper import make_node
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier
from sklearn.svm import SVC
from test_loading import same_as_the_module
from torch import nn

import unmask
from unmask.defenses import BitDepth, LabelOnly
from unmask.models.loading import load_model
from unmask.models.onnx.conversion import to_torch

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::UserWarning")
NETWORK = partial(MLPClassifier, (8,), solver="lbfgs", alpha=1, random_state=0)


@pytest.mark.parametrize(("batch", "dynamo"), [(1, False), (4, False), (None, False), (1, True)])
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
    next(tensor for tensor in model.graph.buffers() if tensor.ndim == 1).data[1] += 0.15
    assert audit(model, 0.09).counts.broken == 0


def test_a_graph_that_does_not_convert_is_attacked_through_its_scores(tmp_path):
    report = audit(graph_of_r(tmp_path / "r.onnx", last="Hardmax"), 0.11)
    assert report.access == "scores"
    assert "the Hardmax node" in next(own.message for own in report.findings if own.code == "no-gradients")
    assert distance(report) == pytest.approx(0.1, abs=1e-3)


@pytest.mark.parametrize(
    ("kind", "access"), [(LogisticRegression, "gradients"), (NETWORK, "gradients"), (SVC, "labels")]
)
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


def floats(*shape):
    return np.random.default_rng(len(shape)).normal(size=shape).astype(np.float32)


def ints(*values):
    return np.array(values, np.int64)


IMAGE, SEQUENCE = floats(2, 4, 7, 6), floats(5, 2, 3)
NODES = [
    # No table has these. ONNX's own definitions spell them out.
    (24, "Swish", [IMAGE], {}),
    (23, "RMSNormalization", [IMAGE, floats(6)], {}),
    (23, "Attention", [IMAGE, IMAGE, IMAGE], {"is_causal": 1}),
    (21, "GroupNormalization", [IMAGE, floats(4), floats(4)], {"num_groups": 2}),
    (20, "Gelu", [IMAGE], {"approximate": "tanh"}),
    # The same operator, before and after it changed.
    (11, "Softmax", [IMAGE], {}),
    (13, "Softmax", [IMAGE], {"axis": 1}),
    (9, "Slice", [IMAGE], {"starts": [1], "ends": [-1], "axes": [2]}),
    (13, "Slice", [IMAGE, ints(-1, 0), ints(-100, 5), ints(-1, 2), ints(-2, 2)], {}),
    (10, "Clip", [IMAGE], {"min": -0.5}),
    (13, "Clip", [IMAGE, None, np.float32(0.3)], {}),
    (10, "Pad", [IMAGE], {"pads": [0, 0, 1, 2, 0, 0, 3, 0], "value": 2.0}),
    (19, "Pad", [IMAGE, ints(2, 3), None, ints(-1)], {"mode": "reflect"}),
    (11, "ReduceMean", [IMAGE], {"axes": [1, -1], "keepdims": 0}),
    (18, "ReduceProd", [IMAGE, ints(1)], {}),
    (9, "Upsample", [IMAGE, np.float32([1, 1, 2, 3])], {"mode": "linear"}),
    (13, "Resize", [IMAGE, None, np.float32([1, 1, 1.5, 0.7])], {"mode": "cubic"}),
    (19, "Resize", [IMAGE, None, None, ints(3, 4)], {"mode": "linear", "antialias": 1, "axes": [2, 3]}),
    (17, "Conv", [IMAGE, floats(6, 2, 3, 2)], {"group": 2, "strides": [2, 2], "auto_pad": "SAME_LOWER"}),
    (17, "ConvTranspose", [IMAGE, floats(4, 2, 3, 3)], {"strides": [2, 2], "pads": [1, 0, 0, 1]}),
    (17, "MaxPool", [IMAGE], {"kernel_shape": [3, 3], "strides": [2, 2], "auto_pad": "SAME_UPPER"}),
    (17, "AveragePool", [IMAGE], {"kernel_shape": [3, 2], "pads": [0, 1, 2, 0]}),
    (17, "Gemm", [floats(3, 2), floats(4, 3), floats(4)], {"transA": 1, "transB": 1, "alpha": 2.0, "beta": 0.5}),
    (17, "Gather", [IMAGE, np.array([[0, -1], [2, 1]])], {"axis": -2}),
    (17, "DepthToSpace", [IMAGE], {"blocksize": 2}),
    (17, "LSTM", [SEQUENCE, floats(2, 16, 3), floats(2, 16, 4), floats(2, 32)], {"direction": "bidirectional"}),
    (17, "GRU", [SEQUENCE, floats(1, 12, 3), floats(1, 12, 4), floats(1, 24)], {}),
]


@pytest.mark.parametrize(("opset", "name", "inputs", "settings"), NODES, ids=[f"{own[1]}-{own[0]}" for own in NODES])
def test_a_node_answers_as_in_onnx_runtime_and_passes_gradients(opset, name, inputs, settings):
    make, (x, *rest) = onnx.helper, inputs
    names = ["x", *("" if value is None else f"c{at}" for at, value in enumerate(rest))]
    constants = [
        onnx.numpy_helper.from_array(np.array(own), key) for key, own in zip(names[1:], rest, strict=True) if key
    ]
    node = make_node(name, names, ["y"], **settings, **({"hidden_size": 4} if x is SEQUENCE else {}))
    ends = [make.make_tensor_value_info("x", 1, x.shape)], [make.make_tensor_value_info("y", 1, None)]
    graph = make.make_graph([node], "one", *ends, constants)
    model = make.make_model(graph, opset_imports=[make.make_opsetid("", opset)], ir_version=10)
    (expected,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": x})
    (found,) = to_torch(model, ["x"], ["y"])(leaf := torch.tensor(x, requires_grad=True))
    assert found.detach().numpy() == pytest.approx(expected, abs=2e-5, rel=1e-4)
    assert torch.autograd.grad(found.square().sum(), leaf)[0].any()


def parsed(path, inputs, body, outputs="float[N, 2] y", opset=21):
    onnx.save(
        onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}]> g ({inputs}) => ({outputs}) {body}'),
        path,
    )
    return path


R = "w = Constant<value = float[2, 2] {0, -1, 0, -1}>() b = Constant<value = float[2] {0, 0.8}>() y = Gemm(z, w, b)"


def test_a_step_in_a_graph_is_named_by_its_node_and_repaired(tmp_path):
    body = """{ scale = Constant<value = float {0.03125}>() [quantise] levels = QuantizeLinear(x, scale)
        z = DequantizeLinear(levels, scale) %s }"""
    report = audit(parsed(tmp_path / "m.onnx", "float[N, 2] x", body % R), 0.12)
    (found,) = (own for own in report.findings if own.code == "masked-gradient")
    assert (report.verdict, found.node, found.file, report.counts.broken) == ("masked", "quantise", None, 1)


def test_branches_and_arithmetic_on_shapes(tmp_path):
    body = """{ shape = Shape(x) tall = ArgMin<keepdims = 0>(shape) wide = Cast<to = 9>(tall)
        z = If(wide) <then_branch = a () => (float[N, 2] p) { p = Relu(x) },
                      else_branch = b () => (float[N, 2] q) { q = Abs(x) }> %s }"""
    report = audit(parsed(tmp_path / "m.onnx", "float[N, 2] x", body % R), 0.11)
    assert (report.access, distance(report)) == ("gradients", pytest.approx(0.1, abs=1e-3))


def test_a_normalisation_is_part_of_the_hash(tmp_path):
    path = graph_of_r(tmp_path / "r.onnx")
    reports = [audit(path, 0.2, mean=mean, out=tmp_path / str(mean)) for mean in (0.02, 0.04)]
    assert [*map(distance, reports)] == pytest.approx([0.08, 0.06], abs=1e-3)
    assert reports[0].hashes.weights != reports[1].hashes.weights
    assert unmask.verify(tmp_path / "0.02", path, CENTRE, ZERO)


@pytest.mark.parametrize(
    ("inputs", "body", "message"),
    [
        ("float[N, 2] x, float[N, 2] mask", "Mul(x, mask)", r"2 inputs, x \(float.*mask \(float.*with one input"),
        ("uint8[N, 2] x", "Cast<to = 1>(x)", r"x \(uint8.*needs floats.*--levels 256"),
        ("int64[N, 2] input_ids, float[N, 2] mask", "Identity(mask)", "cannot attack text"),
    ],
)
def test_graphs_that_cannot_be_audited(inputs, body, message, tmp_path):
    with pytest.raises(unmask.InputError, match=message):
        audit(parsed(tmp_path / "m.onnx", inputs, f"{{ y = {body} }}"), 0.1)
