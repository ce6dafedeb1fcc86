"""The files in examples/endpoints, against stand-ins that answer as the real servers do in test_real_services.py."""

import base64
import io
import json
from contextlib import contextmanager
from email import message_from_bytes

import numpy as np
import pytest
from PIL import Image
from service import serving
from tints import CLASSES, EXAMPLES, IMAGES, LABELS, check_report, ranking

import unmask
from unmask.models.loading import load_model

TOKEN = "t0ken-of-the-server"
BRIEF = {"threat": unmask.Linf(8 / 255), "attack": unmask.attacks.Square(queries=10), "max_queries": 100}


def ranked(file):
    return ranking(Image.open(io.BytesIO(file)))


def as_huggingface(request):
    assert (request.path, request.headers["Authorization"]) == ("/", f"Bearer {TOKEN}")
    best = ranked(base64.b64decode(request.json["inputs"]))[: request.json["parameters"]["top_k"]]
    return [{"label": label, "score": score} for label, score in best]


def as_torchserve(request):
    assert request.path == "/predictions/classifier"
    if request.headers["Authorization"] != f"Bearer {TOKEN}":
        message = "Token Authorization failed. Token either incorrect, expired, or not provided correctly"
        return 400, {}, json.dumps({"code": 400, "type": "InvalidKeyException", "message": message}).encode()
    return dict(ranked(request.body)[:5])


def as_bentoml(request):
    assert request.path == "/classify"
    form = message_from_bytes(f"Content-Type: {request.headers['Content-Type']}\n\n".encode() + request.body)
    parts = [part for part in form.get_payload() if part.get_param("name", header="Content-Disposition") == "images"]
    return [dict(sorted(ranked(part.get_payload(decode=True)))) for part in parts]


SERVERS = {"huggingface": as_huggingface, "torchserve": as_torchserve, "bentoml": as_bentoml}


@contextmanager
def standing_in(name, folder, monkeypatch):
    with serving(SERVERS[name], folder, path="") as server:
        for variable in ("HF_ENDPOINT_URL", "TORCHSERVE_URL", "BENTOML_URL"):
            monkeypatch.setenv(variable, server.url)
        for variable in ("HF_TOKEN", "TORCHSERVE_TOKEN"):
            monkeypatch.setenv(variable, TOKEN)
        yield server


@pytest.mark.parametrize("name", [file.stem for file in sorted(EXAMPLES.glob("*.toml"))])
def test_an_audit_runs_through_each_file(name, tmp_path, monkeypatch):
    with standing_in(name, tmp_path, monkeypatch):
        check_report(unmask.audit(EXAMPLES / f"{name}.toml", IMAGES, LABELS, classes=CLASSES, **BRIEF))


def test_torchserve_without_names_gives_the_numbers_of_classes_as_text(tmp_path, monkeypatch):
    def by_number(request):
        return {str(CLASSES.index(label)): score for label, score in as_torchserve(request).items()}

    monkeypatch.setitem(SERVERS, "torchserve", by_number)
    with standing_in("torchserve", tmp_path, monkeypatch):
        check_report(unmask.audit(EXAMPLES / "torchserve.toml", IMAGES, [*map(CLASSES.index, LABELS)], **BRIEF))


def test_a_token_that_torchserve_refuses_is_no_rejection_of_the_row(tmp_path, monkeypatch):
    (file := tmp_path / "rejecting.toml").write_text(
        (EXAMPLES / "torchserve.toml").read_text() + "reject_status = [400]"
    )
    with standing_in("torchserve", tmp_path, monkeypatch) as server:
        monkeypatch.setenv("TORCHSERVE_TOKEN", "expired0")
        with pytest.raises(unmask.ServiceError, match="refuses the token"):
            load_model(file).predict(IMAGES.astype(np.float32) / 255)
    assert len(server.seen) == 1
