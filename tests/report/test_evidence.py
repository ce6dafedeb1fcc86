"""Saving, loading, and a `verify` that fails on everything that it should."""

import copy
import json
import shutil

import numpy as np
import pytest
import torch
from exact import Calls, audit

import unmask
from unmask.data import npz


@pytest.fixture(scope="module")
def saved(network, digits, tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    return audit(network, 0.12, *digits, rows=slice(5, 35), out=folder), folder


@pytest.fixture
def folder(saved, tmp_path):
    return shutil.copytree(saved[1], tmp_path / "copy")


def edit_examples(path, change):
    with np.load(path) as archive:
        row, x_adv = archive["row"], archive["x_adv"]
    row, x_adv = change(row, x_adv) or (row, x_adv)
    np.savez(path, row=row, x_adv=x_adv)


def edit_report(folder, change):
    record = json.loads((folder / "report.json").read_text())
    change(record)
    (folder / "report.json").write_text(json.dumps(record))


def problems(folder, network, digits):
    result = unmask.verify(folder, network, *digits)
    assert result.ok == (not result.problems) == bool(result)
    return " | ".join(result.problems)


def test_the_folder_follows_the_contract(saved, network, digits):
    report, folder = saved
    record = json.loads((folder / "report.json").read_text())
    assert record["schema_version"] == 1
    assert {
        "threat",
        "access",
        "recipe",
        "hashes",
        "complete",
        "counts",
        "curve",
        "cost",
        "verdict",
        "findings",
    } <= set(record)
    with np.load(folder / "examples.npz", allow_pickle=False) as archive:
        row, x_adv = archive["row"], archive["x_adv"]
    assert 0 < len(row) == record["counts"]["broken"] < 30
    assert row.min() >= 5
    assert np.abs(x_adv.astype(float) - digits[0][row].numpy()).max() <= 0.12 + 1e-6
    assert (network(torch.from_numpy(x_adv)).argmax(1) != digits[1][row]).all()
    assert problems(folder, network, digits) == ""
    assert str(report).startswith("The model fails under attack.")


def test_a_loaded_report_saves_the_same_bytes(saved, tmp_path, monkeypatch):
    monkeypatch.setattr(npz, "PIECE_BYTES", 600)
    report, folder = saved
    loaded = unmask.Report.load(folder)
    assert (loaded.model_dump(), loaded.rows) == (report.model_dump(), report.rows)
    assert len(list(loaded.examples.pieces())) > 2
    loaded.save(tmp_path)
    unmask.Report.load(tmp_path).save(tmp_path)
    assert {f.name: f.read_bytes() for f in tmp_path.iterdir()} == {f.name: f.read_bytes() for f in folder.iterdir()}


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda row, x_adv, x: x_adv[0].put(0, 0.9), "over budget"),
        (lambda row, x_adv, x: x_adv[0].put(0, -0.01), "out of bounds"),
        (lambda row, x_adv, x: x_adv[0].put(0, np.nan), "not finite"),
        (lambda row, x_adv, x: np.copyto(x_adv[1], x[row[1]]), "harmless"),
        (lambda row, x_adv, x: (row[1:], x_adv[1:]), "exactly one example"),
        (lambda row, x_adv, x: (row.repeat(2), x_adv.repeat(2, 0)), "exactly one example"),
        (lambda row, x_adv, x: (row + 100, x_adv), "not audited"),
        (lambda row, x_adv, x: (row, x_adv[:, 0]), "shape"),
    ],
)
def test_bad_examples_fail(change, expected, folder, network, digits):
    edit_examples(folder / "examples.npz", lambda row, x_adv: change(row, x_adv, digits[0].numpy()))
    assert expected in problems(folder, network, digits)


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda record: record["counts"].update(broken=0, robust=record["counts"]["evaluated"]), "counts"),
        (lambda record: record.update(robust_accuracy=0.99), "robust_accuracy"),
        (lambda record: record.update(attack_success_rate=None), "attack_success_rate"),
        (lambda record: record.update(verdict="masked"), "verdict"),
        (lambda record: record["curve"][3].update(robust_accuracy=0.01), "curve"),
        (lambda record: record.update(curve=[]), "curve"),
        (lambda record: record["threat"].update(eps=0.3), "said to be robust"),
        (lambda record: record["threat"].update(eps=0.05), "over budget"),
        (lambda record: record["threat"].update(bounds=[0, 0.5]), "bounds"),
    ],
)
def test_figures_that_disagree_with_the_evidence_fail(change, expected, folder, network, digits):
    edit_report(folder, change)
    assert expected in problems(folder, network, digits)


def test_the_rest_of_the_curve_needs_evidence_too(folder, network, digits):
    edit_examples(folder / "curve_examples.npz", lambda row, x_adv: (row[1:], x_adv[1:]))
    assert "sizes in rows.csv" in problems(folder, network, digits)


def test_a_false_clean_status_fails(folder, network, digits):
    (folder / "rows.csv").write_text((folder / "rows.csv").read_text().replace(",robust,", ",clean_wrong,", 1))
    assert "said to be wrong before any attack" in problems(folder, network, digits)


@pytest.mark.parametrize("name", ["examples.npz", "rows.csv", "bounds.npz"])
def test_missing_or_damaged_evidence_fails(name, folder, network, digits):
    (folder / name).write_bytes((folder / name).read_bytes()[:150])
    assert problems(folder, network, digits)
    (folder / name).unlink()
    assert name in problems(folder, network, digits)


def test_other_weights_or_data_fail(folder, network, digits):
    other, (x, y) = copy.deepcopy(network), digits
    other[1].bias.data[0] += 1e-6
    assert "other weights" in problems(folder, other, digits)
    assert "other data" in problems(folder, network, (x * 0.9999, y))
    assert "other data" in problems(folder, network, (x, y.roll(1)))
    assert "other data" in problems(folder, network, (x.flatten(1), y))
    assert "other data" in problems(folder, network, (x * 16, y))
    assert "other data" in problems(folder, network, (x[:20], y[:20]))


def test_a_random_target_is_verified_statistically(network, digits, tmp_path):
    model = Calls(lambda x: network(x + 0.05 * torch.randn_like(x)))
    report = audit(model, 0.2, *digits, rows=slice(0, 8), out=tmp_path)
    assert report.counts.broken >= 6
    assert problems(tmp_path, model, digits) == ""
    edit_examples(tmp_path / "examples.npz", lambda row, x_adv: (row, digits[0][row].numpy()))
    assert "harmless" in problems(tmp_path, model, digits)


def test_another_audit_is_never_overwritten_silently(folder, network, digits):
    before = (folder / "report.json").read_bytes()
    with pytest.raises(unmask.InputError, match="differs in threat"):
        audit(network, 0.05, *digits, rows=slice(5, 35), out=folder)
    with pytest.raises(unmask.InputError, match="holds this audit in full"):
        audit(network, 0.12, *digits, rows=slice(5, 35), out=folder, max_queries=500)
    assert (folder / "report.json").read_bytes() == before
    audit(network, 0.05, *digits, rows=[0], out=folder, overwrite=True)
    assert unmask.Report.load(folder).threat.eps == 0.05


def test_a_users_own_file_is_not_replaced(saved, tmp_path):
    (tmp_path / "rows.csv").write_text("mine")
    with pytest.raises(unmask.InputError, match=r"already holds rows\.csv"):
        saved[0].save(tmp_path)
    assert (tmp_path / "rows.csv").read_text() == "mine"


def test_reports_that_cannot_be_read_say_why(folder):
    edit_report(folder, lambda record: record.pop("counts"))
    with pytest.raises(unmask.InputError, match="damaged at counts"):
        unmask.Report.load(folder)
    edit_report(folder, lambda record: record.update(schema_version=2))
    with pytest.raises(unmask.InputError, match="upgrade unmask"):
        unmask.Report.load(folder)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("layout", [np.asarray, np.asfortranarray, lambda x: x.astype(">f4")])
def test_chosen_rows_are_read_in_pieces(save, layout, tmp_path, monkeypatch):
    monkeypatch.setattr(npz, "PIECE_BYTES", 100)
    x, rows = np.arange(240, dtype=np.float32).reshape(40, 2, 3), np.array([0, 3, 4, 17, 39])
    save(tmp_path / "data.npz", x=layout(x))
    assert np.array_equal(npz.Archive(tmp_path / "data.npz").read("x", rows), x[rows])


def test_the_page_stands_alone_and_keeps_names_as_text(network, digits, tmp_path):
    names = [f"<script>{digit}</script>" for digit in range(10)]
    report = audit(network, 0.2, digits[0][:5], [names[label] for label in digits[1][:5]], classes=names, out=tmp_path)
    page = (tmp_path / "report.html").read_text()
    assert page.count('src="data:image/png') == page.count("src=") == 3 * report.counts.broken > 0
    assert "<polyline" in page
    assert report.hashes.weights in page
    assert "&lt;script&gt;" in page
    assert not any(text in page for text in ("<script", "http:", "https:"))
