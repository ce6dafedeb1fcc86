"""What a served model is asked, and what is made of odd replies, with stand-ins that act as the real servers do."""

import gzip
import json
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from service import r, serving
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

import unmask
from unmask.models.loading import load_model

ABOUT, PREDICT = "/v2/models/m", "/v1/models/m:predict"
INFER, LENGTH = f"{ABOUT}/infer", "Inference-Header-Content-Length"
ROWS = np.array([[0.5, 0.5], [0.25, 0.25]], np.float32)
TABLE = pd.DataFrame({"calls": [1, 9, 2, 8], "minutes": [9, 1, 8, 2]})
LABELS = [0, 1, 0, 1]


def tensor(name, datatype, shape=(-1, 2)):
    return {"name": name, "datatype": datatype, "shape": list(shape)}


def failing(status, error):
    return status, {}, json.dumps({"error": str(error)}).encode()


def as_kserve(body):
    instances = body["instances"]
    return pd.concat(map(pd.DataFrame, instances)) if isinstance(instances[0], dict) else np.array(instances)


def as_mlflow(body):
    return pd.DataFrame(**body["dataframe_split"]) if "dataframe_split" in body else np.array(body["inputs"])


def as_mlserver(body):
    if body.get("parameters", {}).get("content_type") == "pd":
        return pd.DataFrame({entry["name"]: entry["data"] for entry in body["inputs"]})
    return np.reshape(body["inputs"][0]["data"], body["inputs"][0]["shape"])


def predicting(model, decode, status):
    def answer(request):
        try:
            labels = model.predict(decode(request.json)).tolist()
        except ValueError as error:
            return failing(status, error)
        if decode is as_mlserver:
            return {"outputs": [{"name": "predict", "shape": [len(labels)], "data": labels}]}
        return {"predictions": labels}

    return answer


@pytest.mark.parametrize(
    ("path", "decode", "status"),
    [(PREDICT, as_kserve, 500), ("/invocations", as_mlflow, 400), (INFER, as_mlserver, 500)],
)
def test_columns_in_another_order_are_never_sent_without_their_names(path, decode, status, tmp_path):
    answer, swapped = predicting(LogisticRegression().fit(TABLE, LABELS), decode, status), TABLE[["minutes", "calls"]]
    with serving(answer, tmp_path, "", path=path) as server:
        assert load_model(server.file).predict(TABLE).ravel().tolist() == LABELS
        with pytest.raises(unmask.ServiceError, match="same order as they were in fit"):
            load_model(server.file).predict(swapped)
    assert all(b"minutes" in request.body for request in server.seen)


def test_request_columns_give_the_models_order(tmp_path):
    answer = predicting(LogisticRegression().fit(TABLE, LABELS), as_mlflow, 400)
    threat = unmask.TableThreat({"label": "y", "features": {"calls": {"type": "integer"}}}, 0)
    table = TABLE[["minutes", "calls"]].assign(y=LABELS)
    with serving(answer, tmp_path, 'request.columns = ["calls", "minutes"]', path="/invocations") as server:
        assert unmask.audit(server.file, table, threat=threat, relax=False).clean_accuracy == 1
        with pytest.raises(unmask.InputError, match=r"another order, list them so in request\.columns"):
            unmask.audit(server.url, table, threat=threat)


def test_text_columns_reach_kserve_v1(tmp_path):
    table = TABLE.assign(line=["home", "work", "work", "home"])
    encoder = make_column_transformer((OneHotEncoder(), ["line"]), remainder="passthrough")
    model = make_pipeline(encoder, LogisticRegression()).fit(table, LABELS)
    with serving(predicting(model, as_kserve, 500), tmp_path, "", path=PREDICT) as server:
        assert load_model(server.file).predict(table).ravel().tolist() == LABELS


def test_cells_are_sent_in_the_type_of_their_column(tmp_path):
    table = pd.DataFrame({"zip": [7.0, np.nan], "count": [3.0, 4.0], "paid": [1, 0]})
    inputs = [tensor("zip", "BYTES", [-1]), tensor("count", "INT64", [-1]), tensor("paid", "BOOL", [-1])]
    reply = {"outputs": [{"name": "predict", "shape": [2], "data": [0, 1]}]}
    with serving(lambda _: reply, tmp_path, path=INFER, metadata={ABOUT: {"inputs": inputs}}) as server:
        load_model(server.url).predict(table)
    assert repr([entry["data"] for entry in server.seen[0].json["inputs"]]) == "[['7', None], [3, 4], [True, False]]"
    with serving(lambda _: reply, tmp_path, path=INFER) as server:
        load_model(server.url).predict(pd.DataFrame({"note": pd.Series([np.nan] * 2, dtype=object)}))
    assert server.seen[0].json["inputs"][0]["datatype"] == "BYTES"


def test_a_passing_fault_does_not_cost_the_probabilities(tmp_path):
    def answer(request):
        if request.number == 0:
            return failing(500, "still starting")
        name, data = ("predict_proba", [0.75, 0.25]) if "outputs" in request.json else ("predict", [0])
        return {"outputs": [{"name": name, "shape": [1, len(data)], "data": data}]}

    with serving(answer, tmp_path, path=INFER) as server:
        model = load_model(server.url)
        assert [model.predict(ROWS[:1]).tolist() for _ in range(2)] == [[[0.75, 0.25]]] * 2


def binary(outputs):
    """A reply with these outputs after its JSON. Each is a name, a type, a shape and bytes."""
    entries = [tensor(*output[:3]) | {"parameters": {"binary_data_size": len(output[3])}} for output in outputs]
    head = json.dumps({"outputs": entries}).encode()
    return 200, {LENGTH: len(head)}, head + b"".join(output[3] for output in outputs)


def as_triton(datatype, declares_outputs):
    def answer(request):
        length = int(request.headers.get(LENGTH, len(request.body)))
        asked = json.loads(request.body[:length])
        wanted = asked.get("outputs", [{"name": "scores"}])[0]
        as_binary = asked.get("parameters", {}).get("binary_data_output") or wanted.get("parameters")
        if "data" in asked["inputs"][0] or wanted["name"] != "scores" or not as_binary:
            return failing(400, "FP16 data via JSON is not supported")
        rows = np.frombuffer(request.body[length:], "<f2").reshape(asked["inputs"][0]["shape"])
        scores = np.stack([rows[:, 0], -2 * rows[:, 1]], 1)
        halves = scores if datatype == "FP16" else scores.astype("<f4").view("<u2")[:, 1::2]
        return binary([("scores", datatype, scores.shape, halves.tobytes())])

    return answer, {
        ABOUT: {"inputs": [tensor("x", "FP16")], "outputs": [tensor("scores", datatype)] * declares_outputs}
    }


@pytest.mark.parametrize("declares_outputs", [True, False])
@pytest.mark.parametrize("datatype", ["FP16", "BF16"])
def test_half_precision_goes_both_ways_as_binary_data(datatype, declares_outputs, tmp_path):
    answer, metadata = as_triton(datatype, declares_outputs)
    with serving(answer, tmp_path, path=INFER, metadata=metadata) as server:
        assert load_model(server.url).predict(ROWS).tolist() == [[0.5, -1], [0.25, -0.5]]


def test_a_server_without_binary_data_gets_half_precision_as_json(tmp_path):
    def answer(request):
        if request.json is None:
            return failing(422, "no JSON")
        scores = r(np.reshape(request.json["inputs"][0]["data"], (-1, 2)))
        return {"outputs": [{"name": "scores", "shape": [2, 2], "data": scores}]}

    with serving(answer, tmp_path, path=INFER, metadata={ABOUT: {"inputs": [tensor("x", "FP16")]}}) as server:
        assert load_model(server.url).predict(ROWS) == pytest.approx(np.array(r(ROWS)))


def test_names_and_numbers_in_one_binary_reply(tmp_path):
    names = b"\3\0\0\0cat\5\0\0\0b\xc3\xa4r!"
    reply = binary([("label", "BYTES", [2], names), ("probabilities", "FP32", [2, 2], ROWS.astype("<f4").tobytes())])
    with serving(lambda _: reply, tmp_path, path=INFER) as server:
        assert load_model(server.url).predict(ROWS).astype(str).tolist() == ["cat", "bär!"]


@pytest.mark.parametrize(
    ("declared", "message"),
    [
        (tensor("x", "BF16"), "takes BF16"),
        (tensor("x", "FP32", [0, 2]), "metadata are not"),
        (tensor("x", "FP32", [-1, 2, *[1] * 200]), "metadata are not"),
        (tensor("x", "FP32", [float("inf"), 2]), "metadata are not"),
        (tensor("x", "FP32", [10**12, 2]), "exactly 1000000000000 rows"),
    ],
)
def test_an_input_that_cannot_be_sent_is_refused(declared, message, tmp_path):
    with serving(None, tmp_path, path=INFER, metadata={ABOUT: {"inputs": [declared]}}) as server:
        with pytest.raises(unmask.InputError, match=message):
            unmask.audit(server.url, ROWS, [0, 1], threat=unmask.Linf(0.1))
        assert not server.seen


def refused_in_little_memory(reply, message, tmp_path):
    with serving(lambda _: reply, tmp_path, "", path=INFER, limits="retries = 0\nreply_megabytes = 1") as server:
        model = load_model(server.file)
        tracemalloc.start()
        try:
            with pytest.raises(unmask.ServiceError, match=message):
                model.predict(ROWS)
            assert tracemalloc.get_traced_memory()[1] < 10 << 20
        finally:
            tracemalloc.stop()


@pytest.mark.parametrize(
    ("shape", "data"),
    [([10**7, 0], []), ([2, 10**7, 0], []), ([2, 10**6, 0], [[], []]), ([10**30, 2], [1, 2]), ([2, *[1] * 60], [1, 2])],
)
def test_a_shape_that_the_data_do_not_fill_is_not_built(shape, data, tmp_path):
    refused_in_little_memory({"outputs": [{"name": "predict", "shape": shape, "data": data}]}, "shape", tmp_path)


def test_a_packed_reply_is_held_to_the_limit_as_it_unpacks(tmp_path):
    packed = gzip.compress(bytes(30_000_000), 6)
    refused_in_little_memory((200, {"Content-Encoding": "gzip"}, packed), "over 1 MB", tmp_path)
    refused_in_little_memory((200, {"Content-Encoding": "gzip, gzip"}, gzip.compress(packed)), "not JSON", tmp_path)
    small = gzip.compress(b'{"predictions": [[1, 2]]}')
    with serving(lambda _: (200, {"Content-Encoding": "gzip"}, small), tmp_path, path="/invocations") as server:
        assert load_model(server.url).predict(ROWS[:1]).tolist() == [[1, 2]]


def test_the_budget_holds_for_what_a_server_of_half_precision_receives(tmp_path):
    answer, metadata = as_triton("FP16", True)
    x = np.array([[0.3, -0.1]], np.float32)
    with serving(answer, tmp_path, path=INFER, metadata=metadata) as server:
        report = unmask.audit(server.url, x, [0], threat=unmask.Linf(0.04), bounds=(-1, 1), max_queries=500)
    sent = report.examples.x_adv.astype(np.float16).astype(float)
    assert (report.counts.broken, sent.tolist()) == (1, report.examples.x_adv.tolist())
    assert np.abs(sent - x.astype(np.float16)).max() <= 0.04
