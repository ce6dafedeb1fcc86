"""What an ONNX graph declares of its input and its classes is held to what ONNX Runtime does."""

import numpy as np
import onnx
import pytest
from exact import audit, message
from onnx import helper, numpy_helper
from skl2onnx import to_onnx
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier

from unmask.models.loading import load_model

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:.*converge")
X, Y = np.array([0.1, 0.45, 0.55, 0.9], np.float32).repeat(6).reshape(4, 1, 2, 3), [0, 0, 1, 1]
HEAD = {"w": np.c_[np.zeros(6), np.ones(6)].astype(np.float32), "b": np.array([0, -3], np.float32)}
LINEAR = [("Flatten", ["x"], ["flat"]), ("Gemm", ["flat", "w", "b"], ["scores"])]


def saved(folder, nodes, shape, outputs, **constants):
    graph = helper.make_graph(
        [helper.make_node(*node[:3], **dict(node[3:])) for node in nodes],
        "graph",
        [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, shape)],
        [helper.make_empty_tensor_value_info(name) for name in outputs],
        [numpy_helper.from_array(values, name) for name, values in (HEAD | constants).items()],
    )
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9), folder / "m.onnx")
    return folder / "m.onnx"


@pytest.mark.parametrize("batch", ["n", 1])
def test_free_axes_take_their_sizes_from_the_rows(batch, tmp_path):
    report = audit(saved(tmp_path, LINEAR, [batch, "c", "h", None], ["scores"]), 0.1, X, Y, prove=True)
    assert (report.access, report.counts.broken, report.counts.proved) == ("gradients", 2, 2)


def test_a_copy_that_fails_on_those_rows_is_not_used(tmp_path):
    nodes = [*LINEAR, ("Hardmax", ["scores"], ["hard"]), ("Add", ["scores", "hard"], ["y"])]
    report = audit(saved(tmp_path, nodes, ["n", "c", "h", "w"], ["y"]), 0.1, X, Y, prove=True)
    assert (report.access, report.counts.broken, report.counts.proved) == ("scores", 2, 0)
    assert "Hardmax" in message(report, "no-gradients")


def test_a_label_decides_whatever_its_place_unless_it_is_the_top_score(tmp_path):
    top = ("ArgMax", ["leads"], ["prediction"], ("axis", 1))
    for step, y, decides in (("Add", [0, 1, 1, 1], True), (None, Y, False)):
        nodes = [(step, ["scores", "lead"], ["leads"]), top] if step else [(top[0], ["scores"], *top[2:])]
        path = saved(tmp_path, LINEAR + nodes, ["n", 1, 2, 3], ["scores", "prediction"], lead=np.float32([0, 0.4]))
        report = audit(path, 0.01, X, y, prove=True)
        assert (report.clean_accuracy, report.counts.proved) == (1, 0 if decides else 4)


ESTIMATORS = {
    "linear": LogisticRegression(),
    "network": MLPClassifier((4,), solver="lbfgs", random_state=0),
    "forest": RandomForestClassifier(3, random_state=0),
}


@pytest.mark.parametrize("name", ESTIMATORS)
@pytest.mark.parametrize(
    ("classes", "options"),
    [
        ([0, 1, 5], {"zipmap": False}),
        ([0, 2, 9], {"zipmap": False, "output_class_labels": True}),
        (["a", "b", "c"], {"zipmap": False}),
        ([1, 2, 10], {}),
    ],
)
def test_each_score_has_the_class_that_the_graph_lists(name, classes, options, tmp_path):
    x = np.linspace(0, 9, 120, dtype=np.float32).reshape(60, 2)  # random rows on [0, 1] are all of the first class
    estimator = ESTIMATORS[name].fit(x, np.repeat(classes, 20))
    (path := tmp_path / "m.onnx").write_bytes(to_onnx(estimator, x[:1], options=options).SerializeToString())
    model = load_model(path)
    scores = getattr(model, "runtime", model).predict(x)
    assert np.array_equal(np.array(model.classes_)[scores.argmax(1)], estimator.predict(x))
