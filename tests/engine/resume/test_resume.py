"""Runs that are really killed, starved or crowded out, and go on."""

import json
import os
import signal
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from exact import CENTRE, ZERO, Calls, audit, codes, r
from loans import leave_out, loans, pipeline, threat
from service import serving, tensors

import unmask
from unmask.data.reading import read_data
from unmask.data.stored import StoredRows
from unmask.defenses import BitDepth
from unmask.targets import call_log

# It counts the rows that it is sent, and past DIE of them does to its own process what HOW says.
MODEL = """
import os, resource, signal, time, torch
import unmask.targets.call_log
unmask.targets.call_log.UNLOGGED_SECONDS = 0

class Model(torch.nn.Sequential):
    sent = 0
    def forward(self, x):
        self.sent += len(x)
        with open(os.environ.get("COUNT", os.devnull), "a") as file:
            file.write(f"{len(x)}\\n")
        if self.sent > float(os.environ.get("DIE", "inf")):
            os.environ["DIE"] = "inf"
            if os.environ["HOW"] == "disk":
                resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))
            else:
                signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts by ignoring it
                os.kill(os.getpid(), getattr(signal, os.environ["HOW"]))
        return super().forward(x)

def build():
    return Model(torch.nn.Linear(6, 24), torch.nn.ReLU(), torch.nn.Linear(24, 3))
"""
AUDIT = "audit", "model.py:build", "data.npz", "--eps", "0.15", "--effort", "quick"
POSIX = pytest.mark.skipif(os.name != "posix", reason="needs signals and resource limits")


def run(folder, *arguments, **environment):
    command = [sys.executable, "-m", "unmask", *arguments]
    return subprocess.run(command, cwd=folder, env=os.environ | environment, capture_output=True, text=True)


def sent(path):
    return sum(map(int, path.read_text().split()))


def outcome(folder):
    report = unmask.Report.load(folder)
    return report.counts, report.curve, report.rows, report.cost.forward, (folder / "examples.npz").read_bytes()


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """Three shards, and their unbroken audit."""
    from unmask.engine.sources import model_from

    (folder := tmp_path_factory.mktemp("project")).joinpath("model.py").write_text(MODEL)
    x, before = torch.rand(1200, 6, generator=torch.Generator().manual_seed(0)), call_log.UNLOGGED_SECONDS
    np.savez(folder / "data.npz", x=x, y=model_from(f"{folder / 'model.py'}:build")[0](x).argmax(1))
    call_log.UNLOGGED_SECONDS = before
    assert run(folder, *AUDIT, "--out", "whole").returncode == 0
    return folder, unmask.Report.load(folder / "whole").cost.forward


@POSIX
@pytest.mark.parametrize(
    ("how", "status"),
    [("SIGKILL", -signal.SIGKILL), *(pytest.param(how, 3, marks=pytest.mark.long) for how in ("SIGINT", "disk"))],
)
@pytest.mark.slow
def test_the_same_command_goes_on_and_ends_alike(how, status, project, tmp_path):
    (folder, total), out, count = project, tmp_path / "out", tmp_path / "count"
    assert run(folder, *AUDIT, "--out", out, DIE=str(0.58 * total), HOW=how).returncode == status
    assert not unmask.gate(out, max_success_rate=1)
    assert run(folder, *AUDIT, "--out", out, COUNT=str(count)).returncode == 0
    assert outcome(out) == outcome(folder / "whole")
    assert sent(count) < 0.5 * total  # the second shard too went on from its middle
    assert "resumed" in codes(unmask.Report.load(out))
    assert {path.name for path in out.iterdir()} == {path.name for path in (folder / "whole").iterdir()}


@POSIX
@pytest.mark.slow
def test_a_folder_in_use_is_refused_until_its_run_is_dead(project, tmp_path):
    folder, command = project[0], [sys.executable, "-m", "unmask", *AUDIT, "--out", tmp_path]
    with subprocess.Popen(command, cwd=folder, env=os.environ | {"DIE": "5000", "HOW": "SIGSTOP"}) as first:
        try:
            while not (tmp_path / "progress" / "state.json").exists() and first.poll() is None:
                time.sleep(0.05)
            with pytest.raises(unmask.InputError, match="another run is using"):
                audit(Calls(r), 0.1, out=tmp_path, overwrite=True)
        finally:
            first.kill()
    with pytest.raises(unmask.InputError, match=r"unfinished audit that differs in threat, .*hashes"):
        audit(Calls(r), 0.1, out=tmp_path)
    with pytest.raises(unmask.InputError, match="unfinished audit"):
        audit(Calls(r), 0.1).save(tmp_path)
    assert audit(Calls(r), 0.1, out=tmp_path, overwrite=True).complete


def interrupted(after):
    def progress(done, total, activity):
        calls.append(activity)
        if len(calls) == after:
            raise KeyboardInterrupt

    calls = []
    return progress


@pytest.mark.slow
def test_a_random_model_resumes_exactly_from_a_log_that_was_cut_short(network, digits, tmp_path, monkeypatch):
    monkeypatch.setattr(call_log, "UNLOGGED_SECONDS", 0)
    model, rows = Calls(lambda x: network(x + 0.05 * torch.randn_like(x))), (digits[0][:8], digits[1][:8])
    with pytest.raises(KeyboardInterrupt):
        audit(model, 0.1, *rows, out=tmp_path, progress=interrupted(7))
    (log,) = tmp_path.glob("progress/calls-*")
    log.write_bytes(log.read_bytes()[:-11])
    resumed, whole = audit(model, 0.1, *rows, out=tmp_path), audit(model, 0.1, *rows)
    assert (resumed.rows, resumed.expected) == (whole.rows, whole.expected)


@pytest.mark.slow
def test_a_table_resumes_without_solving_again(tmp_path, monkeypatch):
    from unmask.provers.trees.program import Program

    monkeypatch.setattr(call_log, "UNLOGGED_SECONDS", 0)
    minimise, solves = Program.minimise, []

    def counted(*arguments):
        solves.append(1)
        if len(solves) == stop:
            raise KeyboardInterrupt
        return minimise(*arguments)

    monkeypatch.setattr(Program, "minimise", counted)
    leave_out(monkeypatch, "exhaust")
    model, file = pipeline("tree"), unmask.TableThreat(threat(derived={"load": "cards + 2 * debts"}), 2)
    stop, options = 0, {"threat": file, "effort": "quick", "relax": False}
    whole = unmask.audit(model, loans(20, 0), **options)
    needed, stop, solves[:] = len(solves), 4, []
    with pytest.raises(KeyboardInterrupt):
        unmask.audit(model, loans(20, 0), out=tmp_path, **options)
    assert unmask.audit(model, loans(20, 0), out=tmp_path, **options).rows == whole.rows
    assert len(solves) == needed + 1


def test_another_function_of_the_same_name_is_not_resumed(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        audit(lambda x: 0.8 - x.sum(1), 0.11, out=tmp_path, output="logits", progress=interrupted(2))
    with pytest.raises(unmask.InputError, match="differs in the model's answers"):
        audit(lambda x: 0.9 - x.sum(1), 0.11, out=tmp_path, output="logits")


def test_shards_without_their_state_are_not_taken_for_another_models(tmp_path):
    def progress(done, total, activity):
        if activity == "report":
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        audit(Calls(lambda x: r(x + 0.4)), 0.11, out=tmp_path, progress=progress)
    (tmp_path / "progress" / "state.json").unlink()  # as after a kill while the folder is cleared
    assert audit(Calls(r), 0.11, out=tmp_path).counts.broken == 1


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({"defenses": [BitDepth(1)]}, {"defenses": [BitDepth(1), BitDepth(2)]}),
        ({"classes": [0, 1]}, {"classes": [1, 0]}),
        ({"bounds": ([0, 0.5], [1, 1])}, {"bounds": ([0.5, 0], [1, 1])}),
        ({"surrogate": torch.nn.Linear(2, 2)}, {"surrogate": torch.nn.Linear(2, 2)}),
        tuple({"adaptive": unmask.Adaptive(examples=CENTRE - step)} for step in (0.01, 0.105)),
    ],
)
@pytest.mark.slow
def test_other_options_are_not_resumed(before, after, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        audit(Calls(r), 0.11, out=tmp_path, progress=interrupted(1), **before)
    with pytest.raises(unmask.InputError, match="unfinished audit that differs"):
        audit(Calls(r), 0.11, out=tmp_path, **after)
    assert "resumed" in codes(audit(Calls(r), 0.11, out=tmp_path, **before))


def test_a_finished_audit_is_not_replaced_by_that_of_another_endpoint(tmp_path):
    with serving(tensors, tmp_path) as one, serving(tensors, tmp_path) as other:
        audit(one.file, 0.11, out=tmp_path / "service", **BRIEF)
        with pytest.raises(unmask.InputError, match="differs in model"):
            audit(other.file, 0.11, out=tmp_path / "service", **BRIEF)


def test_no_round_of_a_cap_replaces_a_full_audit(tmp_path):
    audit(Calls(r), 0.05, *ROWS, out=tmp_path)
    for cap in (40, 50):
        with pytest.raises(unmask.InputError, match="in full"):
            audit(Calls(r), 0.05, *ROWS, out=tmp_path, max_queries=cap)
    assert unmask.Report.load(tmp_path).complete


@pytest.mark.slow
def test_a_further_round_keeps_a_row_with_unusable_scores_unevaluated(tmp_path):
    def progress(done, total, activity):
        if activity == "report":
            raise KeyboardInterrupt

    model = Calls(lambda x: r(x) + 0 * (x[:, :1] - 0.49).sqrt())
    with pytest.raises(KeyboardInterrupt):
        audit(model, 0.05, out=tmp_path, access="scores", progress=progress)
    with pytest.raises(KeyboardInterrupt) as stop:
        audit(model, 0.05, out=tmp_path, access="scores", max_queries=9000, progress=interrupted(1))
    assert stop.value.partial_report.rows[0].status == "unevaluated"


@pytest.mark.slow
@pytest.mark.long
def test_the_command_finds_its_own_unfinished_folder(command):
    Path("model.py").write_text(
        "import os\ndef build():\n    def model(x):\n        calls.append(1)\n"
        "        if len(calls) > 400 and os.path.exists('fail'):\n            raise KeyboardInterrupt\n"
        "        return 0.8 - x.sum(1)\n    calls = []\n    return model"
    )
    np.savez("data.npz", x=CENTRE, y=ZERO)
    Path("fail").touch()
    arguments = "audit", "model.py:build", "data.npz", "--eps", "0.05", "--output", "logits"
    assert [command(*arguments)[0], command(*arguments, "--effort", "odd")[0]] == [3, 2]
    Path("fail").unlink()
    assert command(*arguments)[0] == 0
    assert [path.name for path in Path().glob("unmask-out*")] == ["unmask-out"]


ROWS = torch.tensor([[0.5, 0.5], [0.45, 0.4], [0.9, 0.8], [0.6, 0.55]]), ZERO.repeat(4)
BRIEF = {"attack": unmask.attacks.Square(queries=30)}


def asked(server):
    return Counter(json.dumps(row) for request in server.seen for row in request.json["instances"])


@pytest.mark.slow
@pytest.mark.long
def test_an_endpoint_with_a_daily_cap_is_asked_nothing_twice(tmp_path):
    with serving(tensors, tmp_path) as server:
        whole, once, days = audit(server.file, 0.11, *ROWS, **BRIEF), asked(server), 0
        server.seen.clear()
        while days := days + 1:
            before = asked(server).total()
            try:
                report = audit(server.file, 0.11, *ROWS, out=tmp_path / "out", daily_cap=once.total() // 3, **BRIEF)
                break
            except unmask.ServiceError:
                assert asked(server).total() - before == once.total() // 3
        assert (days in (3, 4), asked(server), report.rows) == (True, once, whole.rows)


def test_a_daily_cap_that_is_met_in_the_first_probes_keeps_their_answers(tmp_path):
    with serving(tensors, tmp_path) as server:
        for _ in range(2):
            with pytest.raises(unmask.ServiceError, match="daily cap"):
                audit(server.file, 0.11, *ROWS, out=tmp_path / "out", daily_cap=2, **BRIEF)
        assert len(asked(server)) == 4


@pytest.mark.slow
def test_a_service_that_runs_out_is_taken_up_the_next_day(tmp_path):
    def answer(request):
        return (429, {"Retry-After": "86400"}, b"") if request.number == 80 else tensors(request)

    with serving(answer, tmp_path) as server:
        with pytest.raises(unmask.ServiceError, match="asks for a wait"):
            audit(server.file, 0.11, *ROWS, out=tmp_path / "out", **BRIEF)
        report = audit(server.file, 0.11, *ROWS, out=tmp_path / "out", **BRIEF)
        assert asked(server).total() == report.cost.queries + len(server.seen[80].json["instances"])


@pytest.mark.slow
def test_a_cap_that_was_too_small_is_spent_again_on_the_rows_that_stand(tmp_path):
    with serving(tensors, tmp_path) as server:
        reports = []
        while not reports or (reports[-1].verdict == "inconclusive" and len(reports) < 12):
            server.seen.clear()
            reports.append(audit(server.file, 0.11, *ROWS, out=tmp_path / "out", max_queries=700))
            assert 0 < asked(server).total() <= 700
        assert unmask.verify(tmp_path / "out", server.file, *ROWS)
    assert (len(reports) > 1, reports[-1].verdict, reports[-1].counts.broken) == (True, "consistent", 2)
    assert reports[-1].cost.queries > reports[0].cost.queries
    assert not (tmp_path / "out" / "progress").exists()


def test_a_higher_cap_keeps_what_a_lower_one_found(network, digits, tmp_path):
    first = audit(network, 0.15, *digits, max_queries=400, out=tmp_path)
    second = audit(network, 0.15, *digits, max_queries=100_000, out=tmp_path)
    assert (first.complete, second.complete) == (False, True)
    assert all(new.size <= old.size for old, new in zip(first.rows, second.rows, strict=True) if old.size)
    assert unmask.verify(tmp_path, network, *digits)


@pytest.mark.parametrize("most", [3, 20])
@pytest.mark.slow
def test_running_out_of_memory_halves_the_batch(most, network, digits):
    def small(x):
        if len(x) > most:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return network(x)

    report = audit(Calls(small), 0.1, *digits)
    assert (report.verdict, "batch-halved" in codes(report)) == ("consistent", True)
    assert report.counts == audit(network, 0.1, *digits).counts


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_a_large_file_stays_on_disk(save, tmp_path):
    x = np.random.default_rng(0).integers(0, 256, (3000, 4, 1000), np.uint8)
    save(tmp_path / "data.npz", y=np.arange(3000) % 2, x=x)
    rows = np.flatnonzero(np.arange(3000) % 7)
    stored = read_data(tmp_path / "data.npz", None, rows).x
    assert isinstance(stored, StoredRows)
    assert np.array_equal(stored[1000:1300], x[rows[1000:1300]])
    assert np.array_equal(stored[np.array([9, 2, 2, 2570])], x[rows[[9, 2, 2, 2570]]])


class Cut:
    def __init__(self, at):
        self.at = at

    def get_params(self):
        return {"at": self.at}

    def predict(self, x):
        return (x[:, 0] > self.at).astype(int)


class OtherCut(Cut):
    pass


@pytest.mark.parametrize("defenses", [None, [BitDepth(8)]])
@pytest.mark.parametrize(("other", "difference"), [(Cut(0.22), "parameters"), (OtherCut(0.5), "model")])
def test_a_model_that_answers_the_first_rows_alike_is_still_another(other, difference, defenses, tmp_path):
    rows, options = (np.array([[0.2, 0.5], [0.8, 0.5]]), [0, 1]), {"out": tmp_path, "defenses": defenses}

    def interrupt(*_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        audit(Cut(0.5), 0.1, *rows, progress=interrupt, **options)
    with pytest.raises(unmask.InputError, match=f"unfinished audit that differs in {difference}"):
        audit(other, 0.1, *rows, **options)


@pytest.mark.slow
def test_saving_leaves_other_files_and_a_fuller_audit(tmp_path):
    def model(x):
        return r(torch.as_tensor(x)).numpy()

    audit(model, 0.05, out=tmp_path)
    (tmp_path / "uploaded").mkdir()
    (tmp_path / "examples.csv").touch()
    audit(model, 0.05, out=tmp_path, overwrite=True)
    assert ((tmp_path / "uploaded").exists(), (tmp_path / "examples.csv").exists()) == (True, True)
    with pytest.raises(unmask.InputError, match="holds this audit in full"):
        audit(model, 0.05, out=tmp_path, max_queries=300)
    assert unmask.Report.load(tmp_path).verdict == "consistent"
