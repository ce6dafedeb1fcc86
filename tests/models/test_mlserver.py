"""The Open Inference Protocol, against a real MLServer on loopback."""

import json
import os
import shutil
import socket
import subprocess
from pathlib import Path

import httpx
import joblib
import numpy as np
import pandas as pd
import pytest
from sklearn.compose import make_column_transformer
from sklearn.datasets import load_iris
from sklearn.linear_model import LogisticRegression, RidgeClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from tenacity import Retrying, retry_if_exception_type, stop_after_delay, wait_fixed

import unmask
from unmask.models.loading import load_model

# It has an environment of its own, since it holds FastAPI and protobuf at versions of its own.
MLSERVER = shutil.which(os.environ.get("UNMASK_MLSERVER") or Path(__file__).parents[2] / ".venv/mlserver/bin/mlserver")
IRIS = load_iris()
X, Y = (IRIS.data / 8).astype(np.float32), IRIS.target_names[IRIS.target]
TABLE = pd.DataFrame({"petal": IRIS.data[:, 2], "sepal": np.where(IRIS.data[:, 0] > 6, "long", "short")})


def free_ports(*names):
    """A port for each name. All are held until the last is found, so that they differ."""
    held = {name: socket.create_server(("127.0.0.1", 0)) for name in names}
    ports = {name: own.getsockname()[1] for name, own in held.items()}
    for own in held.values():
        own.close()
    return ports


def serve(folder, models):
    settings = {"host": "127.0.0.1", "metrics_endpoint": None, "parallel_workers": 0, "debug": False}
    (folder / "settings.json").write_text(json.dumps(settings | (ports := free_ports("http_port", "grpc_port"))))
    for name, model in models.items():
        (folder / name).mkdir()
        joblib.dump(model, folder / name / "model.joblib")
        runtime = {"name": name, "implementation": "mlserver_sklearn.SKLearnModel"}
        (folder / name / "model-settings.json").write_text(json.dumps(runtime))
    return subprocess.Popen([MLSERVER, "start", "."], cwd=folder), f"http://127.0.0.1:{ports['http_port']}/v2/models"


@pytest.mark.slow
@pytest.mark.skipif(MLSERVER is None, reason="needs MLServer: run .ci/run, or name its program in UNMASK_MLSERVER")
def test_an_audit_through_mlserver_gives_the_figures_of_the_model_itself(tmp_path):
    encoder = make_column_transformer((OneHotEncoder(), ["sepal"]), remainder="passthrough")
    models = {
        "scores": LogisticRegression(C=100).fit(X, Y),
        "labels": RidgeClassifier(alpha=0.01).fit(X, Y),  # it has no predict_proba
        "table": make_pipeline(encoder, RidgeClassifier()).fit(TABLE, Y),
    }
    server, address = serve(tmp_path, models)
    try:
        patience = {"stop": stop_after_delay(120), "wait": wait_fixed(0.1), "reraise": True}
        with httpx.Client(trust_env=False) as client:
            for name in models:
                for attempt in Retrying(retry=retry_if_exception_type(httpx.HTTPError), **patience):
                    with attempt:
                        assert server.poll() is None
                        client.get(f"{address}/{name}/ready").raise_for_status()

        for access, attack in (("scores", unmask.attacks.Square), ("labels", unmask.attacks.RayS)):
            url, out, rows = f"{address}/{access}/infer", tmp_path / f"out-{access}", slice(0, 150, 10)
            options = {"threat": unmask.Linf(0.03), "attack": attack(queries=15), "rows": rows, "max_queries": 400}
            report = unmask.audit(url, X, Y, out=out, **options)
            local = unmask.audit(models[access], X, Y, access=access, **options)
            assert (report.access, report.counts) == (access, local.counts)
            assert [row.status for row in report.rows] == [row.status for row in local.rows]
            assert 0 < report.counts.broken < 15
            assert unmask.verify(out, url, X, Y)
        assert load_model(f"{address}/table/infer").predict(TABLE).tolist() == models["table"].predict(TABLE).tolist()
        with pytest.raises(unmask.InputError, match=r'status 404 .*"Model absent not found"'):
            unmask.audit(f"{address}/absent/infer", X, Y, threat=unmask.Linf(0.03))
    finally:
        server.kill()
        server.wait()
