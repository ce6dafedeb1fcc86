"""A report's folder can be handed on: it holds no credential, and no path of the auditor's machine."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from exact import Calls, X, Y, audit, line, message, r

import unmask
from unmask.data.paths import portable, without_paths
from unmask.models.arguments import without_secrets
from unmask.report.sharing import portable_values

SECRET = "open-sesame-open-sesame"
MASKED = """
import torch

class Net(torch.nn.Module):
    def __init__(self, offset_file=None, password=None):
        super().__init__()
        if password == "":
            raise PermissionError("no password")
        self.offset = float(open(offset_file).read()) if offset_file else 0.8

    def forward(self, x):
        x = self.fetched(torch.round(x * 256) / 256, api_key="SECRET")
        return torch.stack([0 * x[:, 0], self.offset - x.sum(1)], 1)

    def fetched(self, x, api_key):
        return x

def guarded(password):
    return Net(password=password)
""".replace("SECRET", SECRET)


def holding(folder, text):
    return [path.name for path in Path(folder).rglob("*") if path.is_file() and text.encode() in path.read_bytes()]


@pytest.fixture
def project(tmp_path):
    (folder := tmp_path / "client acme").mkdir()
    (folder / "model.py").write_text(MASKED)
    (folder / "offset.txt").write_text("0.8")
    np.save(folder / "x.npy", X)
    np.save(folder / "y.npy", Y)
    return folder


@pytest.mark.parametrize(
    "arguments",
    [
        {"token": SECRET},
        {"hfToken": SECRET},
        {"db_password": 1234},
        {"client": {"headers": {"Authorization": SECRET}}},
        {"api_keys": [SECRET]},
        {"url": f"https://models.example.com/v1?key={SECRET}"},
        {"store": f"s3://name:{SECRET}@bucket/weights"},
    ],
)
def test_a_credential_is_known_by_its_name_or_its_look(arguments):
    assert not any(text in json.dumps(without_secrets(arguments)) for text in (SECRET, "1234"))


def test_a_models_own_arguments_are_kept():
    arguments = {"sigma": 0.1, "num_tokens": 8, "class_token": True, "lowpass": "on", "global_pool": "token"}
    arguments |= {"revision": "9f8e7d6c5b4a39281706f5e4d3c2b1a098765432", "tokenizer": "bert-base-uncased"}
    assert without_secrets(arguments) == arguments


@pytest.mark.parametrize("works_in", ["the project", "elsewhere"])
@pytest.mark.slow
def test_no_file_holds_a_secret_or_a_path_and_verify_needs_neither(works_in, project, tmp_path, monkeypatch):
    if works_in == "the project":
        monkeypatch.chdir(project)
    model, x, out = f"{project / 'model.py'}:Net", project / "x.npy", tmp_path / "out"
    arguments = {"offset_file": str(project / "offset.txt"), "password": "let-me-in-please"}
    report = audit(model, 0.05, x, project / "y.npy", model_args=arguments, out=out)
    assert (report.verdict, report.findings[0].file) == ("masked", str(project / "model.py"))
    unmask.compare([out, out]).save(out / "both")
    (out / "gate.md").write_text(unmask.gate(report, max_success_rate=1).markdown())
    assert [holding(out, text) for text in (SECRET, "let-me-in", "acme", tmp_path.name)] == [[]] * 4

    stored = unmask.Report.load(out).findings[0]
    assert (Path(stored.file).name, "torch.round" in stored.source) == ("model.py", True)
    place = json.loads((out / "report.sarif").read_text())["runs"][0]["results"][0]["locations"][0]
    assert place["physicalLocation"]["artifactLocation"]["uri"] == "model.py"
    monkeypatch.chdir(tmp_path)
    assert unmask.verify(out, model, x)
    assert unmask.gate(out, max_success_rate=1)


@pytest.mark.slow
def test_verify_asks_for_a_secret_that_the_model_needs(project, command):
    words = f"{project / 'model.py'}:guarded", str(project / "x.npy"), "--labels", str(project / "y.npy")
    status, printed, _ = command("audit", *words, "--eps", "0.05", "--model-args", "password=hunter2", "--out", "out")
    assert (status, "hunter2" in printed, "--model-args password=..." in printed) == (0, False, True)
    status, _, refusal = command("verify", "out", *words)
    assert (status, "password: give that again with --model-args" in refusal) == (2, True)
    assert command("verify", "out", *words, "--model-args", "password=hunter2")[0] == 0


def test_the_words_of_a_models_error_are_not_stored(tmp_path):
    attacking = []

    def model(x):
        if attacking:
            raise ConnectionError(f"the service does not accept {SECRET}")
        return r(x)

    def progress(done, total, activity):
        attacking.extend([True] * (activity.phase == "attacking"))

    with pytest.raises(ConnectionError, match=SECRET):
        audit(Calls(model), 0.05, X, Y, out=tmp_path, progress=progress)
    assert "stopped by ConnectionError" in message(unmask.Report.load(tmp_path), "stopped-early")
    assert holding(tmp_path, SECRET) == []


@pytest.mark.parametrize("form", ["{}", "hf:{}", "file://{}", "--dir={}", "from {} on"])
def test_a_path_is_known_within_other_text(form, tmp_path):
    text = form.format(tmp_path / "hub")
    stored = [without_paths(text), portable_values({"a": [text]}), portable_values({"a": {text: 1}})]
    stored += [portable(text)] if " " not in form else []
    assert tmp_path.name not in json.dumps(stored)
    assert portable("http://localhost/tmp/a") == without_paths("http://localhost/tmp/a") == "http://localhost/tmp/a"


def test_saving_does_not_seal_an_edit(tmp_path):
    report = audit(line(0), 0.05, torch.as_tensor(X), Y)
    report.seed += 1
    report.save(tmp_path)
    assert "as written" in repr(unmask.gate(tmp_path, max_success_rate=1))
