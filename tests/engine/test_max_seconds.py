"""The clock is a counter here, which the model advances with each row that it is sent. No test is timed."""

import json
from types import SimpleNamespace

import pytest
import torch
from exact import codes, linear_case, linear_distances
from torch import nn

import unmask
from unmask.targets.clock import running_clock

NET, X, Y = linear_case(5, shape=(1, 8, 8), classes=4, rows=16)
EPS = 0.03
ROBUST = int((linear_distances(NET, X, Y, "linf") > EPS).sum())


class Slow(nn.Module):
    """Each row takes a millisecond, and as much work as a purifier if it has `rounds`."""

    def __init__(self, monkeypatch, rounds=0):
        super().__init__()
        self.net, self.rounds, self.clock = NET, rounds, SimpleNamespace(now=0.0)
        monkeypatch.setattr("unmask.targets.clock.time", SimpleNamespace(monotonic=lambda: self.clock.now))

    def forward(self, x):
        self.clock.now += len(x) / 1000
        for _ in range(self.rounds):
            x = x + 0 * x.detach().flatten(1).repeat(1, 8000).tanh().mean()
        return self.net((x * 4096).round() / 4096)


def audited(model, seconds, **options):
    return unmask.audit(model, X, Y, threat=unmask.Linf(EPS), max_seconds=seconds, **options)


@pytest.mark.parametrize("seconds", [0.5, 2, 5])
def test_it_stops_in_time_and_says_that_it_did(seconds, monkeypatch):
    report = audited(model := Slow(monkeypatch), seconds)
    assert model.clock.now <= seconds
    assert (report.complete, report.verdict, "stopped-early" in codes(report)) == (False, "inconclusive", True)
    assert report.counts.robust + report.counts.unevaluated >= ROBUST
    if seconds >= 2:
        assert (report.counts.robust, report.counts.unevaluated) == (ROBUST, 0)


def test_a_diagnosis_that_is_cut_short_still_names_the_line_that_it_has_proved(monkeypatch):
    model = Slow(monkeypatch)

    def takes_too_long(*arguments):
        model.clock.now += 50
        running_clock().check()

    monkeypatch.setattr("unmask.gradients.diagnosis.tried", takes_too_long)
    report = audited(model, 100)
    assert (report.complete, report.counts.robust) == (False, ROBUST)
    assert ["round()" in found.source for found in report.findings if found.code == "masked-gradient"] == [True]


def test_enough_time_changes_nothing(monkeypatch):
    timed, untimed = audited(Slow(monkeypatch), 1e6), audited(Slow(monkeypatch), None)
    assert (timed.complete, timed.rows, timed.cost.forward) == (True, untimed.rows, untimed.cost.forward)


def test_the_same_folder_goes_on_with_more_time(monkeypatch, tmp_path):
    assert not audited(Slow(monkeypatch), 1, out=tmp_path).complete
    assert unmask.verify(tmp_path, Slow(monkeypatch), X, Y)
    report = audited(Slow(monkeypatch), None, out=tmp_path)
    assert (report.complete, report.counts.robust) == (True, ROBUST)


@pytest.mark.slow
def test_a_dear_model_has_a_report_on_disk_long_before_its_audit_ends(monkeypatch, tmp_path):
    model, first = Slow(monkeypatch, rounds=4), {}

    def look(*_):
        if not first and (tmp_path / "report.json").exists():
            first.update(json.loads((tmp_path / "report.json").read_text()), seconds=model.clock.now)
            raise KeyboardInterrupt

    model.register_forward_pre_hook(look)
    with pytest.raises(KeyboardInterrupt):
        audited(model, None, out=tmp_path)
    assert (first["complete"], first["counts"]["broken"]) == (False, len(X) - ROBUST)
    assert first["seconds"] < 0.5


@pytest.mark.parametrize("seconds", [0, -1, float("inf"), "soon"])
def test_a_time_that_is_none_is_refused(seconds):
    with pytest.raises(unmask.InputError, match="max_seconds is"):
        audited(NET, seconds)


def test_proofs_stop_at_the_deadline_too(monkeypatch):
    ticks = iter(range(10**9))
    monkeypatch.setattr("unmask.targets.clock.time", SimpleNamespace(monotonic=lambda: next(ticks)))
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 4))
    report = unmask.audit(model, X, model(X).argmax(1), threat=unmask.Linf(0.05), prove=True, max_seconds=600)
    assert not report.complete
    assert next(ticks) < 700
