"""The presets, against servers on loopback that answer as each protocol's specification says."""

import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from exact import X, Y, audit
from service import r, serving, tensors

import unmask
from unmask.models.loading import load_model

INFER, PREDICT, INVOCATIONS = "/v2/models/m/versions/2/infer", "/v1/models/m:predict", "/invocations"
ROWS = np.array([[0.5, 0.5], [0.25, 0.25]], np.float32)
SCORES = np.array([[0, -0.2], [0, 0.3]])
TABLE = pd.DataFrame({"count": [3, 4], "rate": [0.5, np.nan], "kind": ["a", "b"]})
BRIEF = {"attack": unmask.attacks.Square(queries=10), "max_queries": 100}


def declared(*inputs, outputs=("scores",), limit=None):
    """The metadata of the Open Inference Protocol, and with a `limit` Triton's configuration."""
    model = {
        "inputs": [dict(zip(("name", "datatype", "shape"), own, strict=True)) for own in inputs],
        "outputs": [{"name": name, "datatype": "FP32", "shape": [-1, 2]} for name in outputs],
    }
    path = INFER.removesuffix("/infer")
    return {path: model} | ({} if limit is None else {f"{path}/config": {"max_batch_size": limit}})


def signature(*inputs, name="serving_default"):
    """The metadata of TensorFlow Serving, which writes sizes as text."""
    tensors = {
        key: {"dtype": dtype, "tensor_shape": {"dim": [{"size": str(size)} for size in shape], "unknown_rank": False}}
        for key, dtype, shape in inputs
    }
    signatures = {name: {"inputs": tensors}, "__saved_model_init_op": {"inputs": {}}}
    return {"/v1/models/m/metadata": {"metadata": {"signature_def": {"signature_def": signatures}}}}


def outputs(**arrays):
    return {
        "outputs": [
            {"name": name, "shape": np.shape(own), "data": np.ravel(own).tolist()} for name, own in arrays.items()
        ]
    }


def inference(request):
    (tensor,) = request.json["inputs"]
    return outputs(scores=r(np.reshape(tensor["data"], (-1, 2))))


def zeros(request):
    return outputs(scores=np.zeros((request.json["inputs"][0]["shape"][0], 2)))


SERVERS = {
    INFER: (inference, declared(("x", "FP32", [-1, 2]), limit=32)),
    PREDICT: (tensors, signature(("x", "DT_FLOAT", [-1, 2]))),
    INVOCATIONS: (lambda request: {"predictions": r(request.json["inputs"])}, None),
}


@pytest.mark.parametrize("path", SERVERS)
def test_a_url_is_enough_for_the_figures_of_the_model_itself(path, tmp_path):
    answer, metadata = SERVERS[path]
    with serving(answer, tmp_path, path=path, metadata=metadata) as server:
        report = audit(server.url, 0.05, X[3:7], Y[3:7], out=tmp_path / "out", **BRIEF)
        assert unmask.verify(tmp_path / "out", server.url, X[3:7], Y[3:7])
    local = audit(lambda x: np.array(r(x.astype(float)), np.float32), 0.05, X[3:7], Y[3:7], **BRIEF)
    assert (report.setting, report.access, report.counts.broken) == ("endpoint", "scores", 2)
    assert [row.size for row in report.rows] == [row.size for row in local.rows]


def test_a_login_in_the_url_reaches_the_server_and_nothing_else(command, tmp_path, caplog):
    def answer(request):
        refusal = f"{request.headers['Authorization']} may not {request.path}".encode()
        return (403, {}, refusal) if request.number == 30 else tensors(request)

    caplog.set_level("DEBUG")
    np.savez("data.npz", x=X[3:7], y=Y[3:7])
    with serving(answer, tmp_path, path=PREDICT) as server:
        options = "data.npz --eps 0.05 --attack square --queries 10 --max-queries 150 --out out"
        url = server.url.replace("//", "//ann:hunter2@") + "?code=sesame&version=2"
        status, *printed = command("audit", url, *options.split())
        written = [path.read_text(errors="ignore") for path in Path("out").rglob("*.*")]
        assert (status, "may not" in "".join(printed)) == (3, True)
        assert command("audit", url.replace("hunter2", "rotated"), *options.split())[0] == 0
    assert server.seen[0].headers["Authorization"] == "Basic YW5uOmh1bnRlcjI="
    assert "code=sesame" in server.seen[0].path
    report = unmask.Report.load("out")
    assert (report.subject.model, report.counts.broken) == (server.url + "?version=2", 2)
    assert "resumed" in {found.code for found in report.findings}
    everything = "".join([*printed, *written, caplog.text])
    assert not any(secret in everything for secret in ("hunter2", "sesame", "YW5uOmh1bnRlcjI"))


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("http://ann:hunter2@127.0.0.1/score?key=hunter2", "does not end as.*/v2/models/NAME/infer.*toml"),
        ("HTTP://ann:hunter2@127.0.0.1/model.onnx", "download"),
        ("grpc://ann:hunter2@127.0.0.1/v2/models/m/infer", "start it with http"),
        ("ann:hunter2@127.0.0.1:8080/v2/models/m/infer", "start it with http"),
        ("http://ann:hunter2/x@127.0.0.1/invocations", "percent-encode"),
    ],
)
def test_a_url_of_no_known_protocol_is_refused(url, message):
    with pytest.raises(unmask.InputError, match=message) as refusal:
        load_model(url)
    assert "hunter2" not in str(refusal.value)


def test_a_file_names_the_preset_beside_its_headers_and_limits(tmp_path):
    description = 'preset = "mlflow"\nheaders = { X-Team = "red" }\nrequest = { batch = 1, extra.params.top = 2 }'
    with serving(SERVERS[INVOCATIONS][0], tmp_path, description, path="/behind/a/gateway") as server:
        assert load_model(server.file).predict(ROWS) == pytest.approx(SCORES)
        Path(server.file).write_text(Path(server.file).read_text().replace("mlflow", "mlflows"))
        with pytest.raises(unmask.InputError, match="did you mean 'mlflow'"):
            load_model(server.file)
    assert [request.json for request in server.seen] == [
        {"params": {"top": 2}, "inputs": [row]} for row in ROWS.tolist()
    ]
    assert server.seen[0].headers["X-Team"] == "red"


@pytest.mark.parametrize(
    ("metadata", "rows", "sent"),
    [
        (declared(("x", "FP64", [-1, 2]), limit=2), (5, 2), [[2, 2], [2, 2], [1, 2]]),
        (declared(("x", "FP64", [-1, 2]), limit=0), (5, 2), [[5, 2]]),
        (declared(("x", "FP64", [1, 2])), (2, 2), [[1, 2], [1, 2]]),
        (declared(("x", "FP64", [-1, 6])), (2, 1, 2, 3), [[2, 6]]),
        (declared(("x", "FP64", [-1, 2, 3, 1])), (2, 1, 2, 3), [[2, 2, 3, 1]]),
        (declared(("x", "FP64", [-1, 3, -1, -1])), (2, 3, 4, 5), [[2, 3, 4, 5]]),
        (declared(("x", "FP64", [-1])), (2, 3), [[2, 3]]),
    ],
)
def test_requests_follow_the_metadata(metadata, rows, sent, tmp_path):
    with serving(zeros, tmp_path, path=INFER, metadata=metadata) as server:
        assert load_model(server.url).predict(np.zeros(rows, np.float32)).shape == (rows[0], 2)
    inputs = [request.json["inputs"][0] for request in server.seen]
    assert [(own["name"], own["datatype"], own["shape"]) for own in inputs] == [("x", "FP64", own) for own in sent]
    assert server.seen[0].json["outputs"] == [{"name": "scores"}]


def test_a_model_without_an_axis_for_the_batch_gets_one_row_at_a_time(tmp_path):
    def answer(request):
        assert request.json["inputs"][0]["shape"] == [2]
        return outputs(scores=r([request.json["inputs"][0]["data"]])[0])

    with serving(answer, tmp_path, path=INFER, metadata=declared(("x", "FP32", [2]), limit=0)) as server:
        assert load_model(server.url).predict(ROWS) == pytest.approx(SCORES)


def test_a_fixed_batch_is_filled(tmp_path):
    with serving(inference, tmp_path, path=INFER, metadata=declared(("x", "FP32", [4, 2]))) as server:
        assert audit(server.url, 0.05, X[3:7], Y[3:7], **BRIEF | {"max_queries": 130}).counts.broken == 2
    assert {request.json["inputs"][0]["shape"][0] for request in server.seen} == {4}


def test_images_are_sent_in_the_declared_layout_and_as_8_bit_values(tmp_path):
    def answer(request):
        return {"predictions": [[0, image[1][0][2] - 102.5] for image in request.json["instances"]]}

    x = np.full((1, 3, 2, 4), 100, np.uint8)
    with serving(answer, tmp_path, path=PREDICT, metadata=signature(("x", "DT_UINT8", [-1, 2, 4, 3]))) as server:
        report = audit(server.url, 4 / 255, x, **BRIEF)
    assert (report.subject.shape, report.threat.levels, report.counts.broken) == ((2, 4, 3), 256, 1)
    assert repr(server.seen[0].json["instances"]) == repr([[[[100] * 3] * 4] * 2])


@pytest.mark.parametrize(
    ("path", "metadata", "message"),
    [
        (INFER, declared(("x", "FP32", [-1, 4])), r"'x' of shape \[-1, 4\], but the rows have shape \[2\]"),
        (INFER, declared(("x", "FP32", [-1, 2]), ("mask", "BOOL", [-1, 2])), r"2 inputs \('x', 'mask'\).*function"),
        (INFER, declared(("a", "FP32", [-1]), ("b", "FP32", [-1, 1])), "2 inputs.*request.columns"),
        (INFER, declared(("text", "BYTES", [-1])), "text or files as 'text'.*cannot attack text"),
        (INFER, declared(("ids", "INT64", [-1, 2])), r"whole numbers \(INT64\).*token numbers"),
        (INFER, {INFER.removesuffix("/infer"): {"inputs": ["x"]}}, "metadata are not those of open-inference"),
        (PREDICT, signature(("text", "DT_STRING", [-1])), "cannot attack text"),
        (PREDICT, signature(("x", "DT_FLOAT", [-1, 2]), name="score"), "signature_name.*choose one of score$"),
    ],
)
def test_a_model_that_the_rows_do_not_fit_is_refused_before_any_query(path, metadata, message, tmp_path):
    with serving(tensors, tmp_path, path=path, metadata=metadata) as server:
        with pytest.raises(unmask.InputError, match=message):
            audit(server.url, 0.1)
        assert not server.seen


def test_a_way_to_ask_is_given_up_once_and_a_worker_is_told(tmp_path):
    def answer(request):
        unknown = "outputs" in request.json or len(request.json["inputs"][0]["shape"]) > 2
        return (500, {}, b"") if unknown else inference(request)

    with serving(answer, tmp_path, path=INFER) as server:
        assert (model := load_model(server.url)).predict(ROWS[:, None]) == pytest.approx(SCORES)
        assert (len(server.seen), model.meter.forward) == (6, 5 * len(ROWS))
        assert pickle.loads(pickle.dumps(model)).predict(ROWS[:, None]) == pytest.approx(SCORES)
    assert len(server.seen) == 7


def test_the_error_of_the_plainest_request_is_shown(tmp_path):
    def answer(request):
        return 400, {}, f"got {np.shape(request.json['inputs'])}".encode()

    with serving(answer, tmp_path, path=INVOCATIONS) as server:
        with pytest.raises(unmask.ServiceError, match=r"got \(2, 1, 2\)"):
            load_model(server.url).predict(ROWS[:, None])
        assert len(server.seen) == 3


def test_a_table_is_sent_by_its_columns(tmp_path):
    def sent(path, reply, metadata=None):
        with serving(lambda _: reply, tmp_path, path=path, metadata=metadata) as server:
            model = load_model(server.url)
            assert model.predict(TABLE[model.feature_names_in_ or TABLE.columns]).tolist() == ["no", "yes"]
        return server.seen[0].json

    labels, cells = {"predictions": ["no", "yes"]}, [[3, 0.5, "a"], [4, None, "b"]]
    assert sent(INVOCATIONS, labels) == {"dataframe_split": {"columns": ["count", "rate", "kind"], "data": cells}}
    metadata = signature(("kind", "DT_STRING", [-1]), ("count", "DT_INT64", [-1, 1]))
    assert sent(PREDICT, labels, metadata) == {"instances": [{"kind": "a", "count": [3]}, {"kind": "b", "count": [4]}]}
    inputs = sent(INFER, outputs(predict=[["no"], ["yes"]]))["inputs"]
    assert [(own["name"], own["datatype"], own["data"]) for own in inputs] == [
        ("count", "INT64", [3, 4]),
        ("rate", "FP64", [0.5, None]),
        ("kind", "BYTES", ["a", "b"]),
    ]
    with serving(zeros, tmp_path, path=INFER, metadata=declared(("x", "FP32", [-1, 2]))) as server:
        load_model(server.url).predict(TABLE[["count", "rate"]])
    assert server.seen[0].json["inputs"][0]["data"] == [3, 0.5, 4, None]
    with pytest.raises(unmask.InputError, match="column 'kind' holds text"):
        sent(INFER, {}, declared(("x", "FP32", [-1, 3])))


@pytest.mark.parametrize(
    ("predictions", "expected"),
    [
        ([[0.25, 0.75], [1, 0]], [[0.25, 0.75], [1, 0]]),
        ([{"logits": [1, 2], "embedding": [1, 2, 3]}] * 2, [[1, 2], [1, 2]]),
        ([{"dense_3": [0.25]}, {"dense_3": [1]}], [[0.25], [1]]),
        ({"probabilities": [[0.25, 0.75], [1, 0]], "ids": [7, 8]}, [[0.25, 0.75], [1, 0]]),
        ([{"class_ids": [1], "probabilities": [0.75, 0.25]}, {"class_ids": [0], "probabilities": [1, 0]}], ["1", "0"]),
        ([{"cat": 0.25, "dog": 0.75}, {"cat": 1, "dog": 0}], ["dog", "cat"]),
        ([["cat"], ["dog"]], ["cat", "dog"]),
    ],
)
def test_outputs_are_known_by_their_usual_names(predictions, expected, tmp_path):
    with serving(lambda _: {"predictions": predictions}, tmp_path, path=INVOCATIONS) as server:
        output = load_model(server.url).predict(ROWS)
    assert (output if output.dtype.kind == "f" else output.astype(str)).tolist() == expected


def test_outputs_of_other_names_are_chosen_in_the_file(tmp_path):
    reply, metadata = outputs(a=SCORES + 1, b=SCORES), declared(("x", "FP32", [-1, 2]), outputs="ab")
    with serving(lambda _: reply, tmp_path, 'reply.scores = "b"', path=INFER, metadata=metadata) as server:
        assert load_model(server.file).predict(ROWS) == pytest.approx(SCORES)
        with pytest.raises(unmask.ServiceError, match=r'none has a usual name.*"a".*"b".*reply\.scores'):
            load_model(server.url).predict(ROWS)
    assert server.seen[0].json["outputs"] == [{"name": "b"}]
