"""The files in examples/endpoints, against the real servers on loopback."""

import json
import os
import shutil
import signal
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import numpy as np
import pytest
import torch
from tenacity import Retrying, retry_if_exception_type, stop_after_delay, wait_fixed
from test_mlserver import free_ports
from tints import CLASSES, EXAMPLES, IMAGES, LABELS, WEIGHTS, check_report
from torch import nn

import unmask
from unmask.models.loading import load_model

pytestmark = pytest.mark.long

ENVIRONMENTS = Path(os.environ.get("UNMASK_SERVERS") or Path(__file__).parents[2] / ".venv")
ROWS = IMAGES.astype(np.float32) / 255


def programs(server, advice="run scripts/install-servers"):
    if not (folder := ENVIRONMENTS / server / "bin").exists():
        pytest.skip(f"needs the environment .venv/{server}: {advice}")
    return folder


@contextmanager
def running(arguments, folder, ready_url, **variables):
    server = subprocess.Popen(arguments, cwd=folder, env=os.environ | variables, start_new_session=True)
    try:
        patience = {"stop": stop_after_delay(180), "wait": wait_fixed(0.2), "reraise": True}
        for attempt in Retrying(retry=retry_if_exception_type(httpx.HTTPError), **patience):
            with attempt:
                assert server.poll() is None
                assert httpx.get(ready_url, trust_env=False).status_code < 500
        yield
    finally:
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGTERM)  # BentoML must end its workers itself, which leave the group
        server.wait()


def audit_and_verify(name, command):
    file = str(EXAMPLES / f"{name}.toml")
    np.savez("data.npz", x=IMAGES, y=LABELS)
    options = ["--eps", "8/255", "--classes", ",".join(CLASSES), "--max-queries", "600", "--out", "out"]
    status, _, errors = command("audit", file, "data.npz", *options)
    assert status == 0, errors
    check_report(unmask.Report.load("out"))
    assert Path("out/uploaded/0.png").exists()
    assert command("verify", "out", file, "data.npz")[0] == 0


def varied(name, folder, *changes):
    """An example file, changed as its comment says."""
    text = (EXAMPLES / f"{name}.toml").read_text()
    for old, new in changes:
        text = text.replace(old, new)
    (file := folder / "varied.toml").write_text(text)
    return load_model(file)


def test_bentoml(command, tmp_path, monkeypatch):
    port = free_ports("http")["http"]
    start = [programs("bentoml") / "bentoml", "serve", "service:Tints", "--host", "127.0.0.1", "--port", str(port)]
    shutil.copy(Path(__file__).with_name("bento_service.py"), tmp_path / "service.py")
    (tmp_path / "weights.json").write_text(json.dumps(dict(zip(CLASSES, WEIGHTS.tolist(), strict=True))))
    monkeypatch.setenv("BENTOML_URL", url := f"http://127.0.0.1:{port}")
    with running(start, tmp_path, f"{url}/readyz", BENTOML_DO_NOT_TRACK="true", BENTOML_HOME=str(tmp_path / "home")):
        audit_and_verify("bentoml", command)
        one = varied("bentoml", tmp_path, ("/classify", "/one"), ("batch = 16", ""))
        assert one.predict(ROWS).astype(str).tolist() == ["red", "blue", "green"]
        array = varied("bentoml", tmp_path, ("/classify", "/array"), ('"image"', '"tensor"'))
        assert array.predict(ROWS).argmax(1).tolist() == [0, 2, 1]
        with pytest.raises(unmask.ServiceError, match=r"status 404 .*check the url"):
            varied("bentoml", tmp_path, ("/classify", "/absent")).predict(ROWS)


def archive_for_torchserve(archiver, folder):
    """The handler standardises each channel, which the model's weights undo."""
    mean, deviation = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])
    layer, weights = nn.Linear(3, len(CLASSES)), torch.tensor(WEIGHTS)
    layer.load_state_dict({"weight": weights * deviation, "bias": weights @ (mean - 0.5)})
    torch.jit.script(nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), layer)).save(str(folder / "model.pt"))
    (folder / "index_to_name.json").write_text(json.dumps(dict(enumerate(CLASSES))))
    model = ["--model-name", "classifier", "--version", "1", "--serialized-file", "model.pt"]
    handler = ["--handler", "image_classifier", "--extra-files", "index_to_name.json"]
    subprocess.run([archiver, *model, *handler], cwd=folder, check=True)


def test_torchserve(command, tmp_path, monkeypatch):
    folder = programs("torchserve")
    if not shutil.which("java"):
        pytest.skip("TorchServe needs Java 17")
    archive_for_torchserve(folder / "torch-model-archiver", tmp_path)
    ports = free_ports("inference", "management", "metrics", "grpc_inference", "grpc_management")
    settings = ["default_workers_per_model=1", "disable_system_metrics=true"]
    for name, port in ports.items():
        if name.startswith("grpc"):
            settings += [f"{name}_address=127.0.0.1", f"{name}_port={port}"]
        else:
            settings += [f"{name}_address=http://127.0.0.1:{port}"]
    (tmp_path / "config.properties").write_text("\n".join(settings))
    start = [folder / "torchserve", "--start", "--foreground", "--ts-config", "config.properties"]
    start += ["--model-store", ".", "--models", "classifier.mar"]
    monkeypatch.setenv("TORCHSERVE_URL", url := f"http://127.0.0.1:{ports['inference']}")
    with running(start, tmp_path, f"{url}/ping", TMPDIR=str(tmp_path), TEMP=str(tmp_path)):
        keys = json.loads((tmp_path / "key_file.json").read_text())
        monkeypatch.setenv("TORCHSERVE_TOKEN", keys["inference"]["key"])
        audit_and_verify("torchserve", command)
        with pytest.raises(unmask.ServiceError, match=r"status 404 .*Model not found: absent.*model's name"):
            varied("torchserve", tmp_path, ("/classifier", "/absent")).predict(ROWS)
        monkeypatch.setenv("TORCHSERVE_TOKEN", "expired0")
        with pytest.raises(unmask.ServiceError, match="refuses the token"):
            load_model(EXAMPLES / "torchserve.toml").predict(ROWS)


def save_for_transformers(folder):
    """A ResNet whose stem averages each channel, and whose one block adds nothing."""
    from transformers import ResNetConfig, ResNetForImageClassification

    config = ResNetConfig(embedding_size=3, hidden_sizes=[3], depths=[1], layer_type="basic")
    config.id2label = dict(enumerate(CLASSES))
    model = ResNetForImageClassification(config).eval()
    with torch.no_grad():
        for layer in model.modules():
            if isinstance(layer, nn.Conv2d):
                layer.weight.zero_()
        model.resnet.embedder.embedder.convolution.weight[:, :, 3:5, 3:5] = torch.eye(3)[:, :, None, None] / 4
        model.classifier[1].weight.copy_(torch.tensor(WEIGHTS))
        model.classifier[1].bias.copy_(-torch.tensor(WEIGHTS).sum(1) / 2)
    model.save_pretrained(folder)
    processor = {"image_processor_type": "ViTImageProcessor", "do_resize": False, "do_normalize": False}
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))


def test_the_inference_toolkit_of_hugging_face(command, tmp_path, monkeypatch):
    folder = programs("huggingface", "install huggingface-inference-toolkit there, which is not on PyPI")
    save_for_transformers(tmp_path / "model")
    port = free_ports("http")["http"]
    start = [folder / "uvicorn", "huggingface_inference_toolkit.webservice_starlette:app"]
    start += ["--host", "127.0.0.1", "--port", str(port)]
    variables = {"HF_MODEL_DIR": str(tmp_path / "model"), "HF_TASK": "image-classification", "USE_TORCH": "1"}
    monkeypatch.setenv("HF_ENDPOINT_URL", url := f"http://127.0.0.1:{port}")
    monkeypatch.setenv("HF_TOKEN", "not-checked")
    with running(start, tmp_path, f"{url}/health", HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", **variables):
        audit_and_verify("huggingface", command)
        with pytest.raises(unmask.ServiceError, match=r"status 400 .*provide a inputs key"):
            varied("huggingface", tmp_path, ('"inputs"', '"image"')).predict(ROWS)
