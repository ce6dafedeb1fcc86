"""The UAR score, its tables, and calibration."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from exact import Calls, codes
from PIL import Image
from released import STORED
from small_models import MODEL, TABLE, fresh

import unmask
from unmask.studies.ata import AtaTable
from unmask.studies.calibration import chosen_ranks


@pytest.fixture
def table(tmp_path):
    (path := tmp_path / "ata.toml").write_text(TABLE)
    return path


@pytest.mark.parametrize(
    ("name", "distortion", "total", "published"),
    [
        ("imagenet100", "linf", 26.46, 7.29),
        ("imagenet100", "linf", 299.56, 82.56),
        ("imagenet100", "fog", 103.94, 23.12),
        ("imagenet100", "fog", 410.00, 91.20),
        ("cifar10", "linf", 67.97, 16.94),
        ("cifar10", "linf", 332.54, 82.87),
        ("cifar10", "elastic", 160.96, 43.24),
    ],
)
def test_the_formula_gives_the_published_scores(name, distortion, total, published):
    assert AtaTable.read(name).distortions[distortion].uar([total / 6] * 6) == pytest.approx(published, abs=0.05)


def test_published_sizes_are_in_levels_only_where_they_are_pixels():
    table = AtaTable.read("ImageNet-100")
    firsts = [table.threats(name, 1)[0].eps for name in ("linf", "l1", "fog", "gabor", "snow", "elastic", "jpeg-l2")]
    assert firsts == pytest.approx([1 / 255, 37.5, 128 / 255, 6.25 / 255, 0.0625, 0.25, 8])


def test_the_protocol_gives_the_exact_accuracies_of_a_linear_model(table):
    table.write_text(TABLE.replace("classes = 10", "classes = 2"))
    distances = torch.tensor([-0.1, 0.005, 0.03, 0.05, 0.1, 0.2, 0.35, 0.4])
    x = (0.5 + distances).view(-1, 1, 1, 1).expand(-1, 1, 8, 8)
    model = Calls(lambda x: torch.stack([x.mean((1, 2, 3)), torch.full((len(x),), 0.5)], 1))
    scored = unmask.uar(model, x, [0] * 8, table=table, distortions=["linf"]).models[0]
    assert scored.scores["linf"].accuracies == [75, 75, 62.5, 50, 37.5, 25]
    assert (scored.clean_accuracy, scored.mean_uar) == (87.5, pytest.approx(100 * 325 / 470))


@pytest.mark.slow
def test_several_models_give_a_matrix_with_its_warnings(table, network, all_digits, tmp_path):
    x, y = all_digits[0][:100], all_digits[1][:100]
    fragile = Calls(lambda x: network((x - 0.4).relu() * 1.6) + 60 * torch.eye(10)[3] * (x[:, 0, 0, :1] > 0.1))
    options = {"table": table, "trained_against": ["nothing", "linf"], "out": tmp_path / "out"}
    report = unmask.uar({"plain": network, "<b>hardened": fragile}, x, y, **options)
    plain = report.models[0]
    assert {"negative-transfer", "narrow-range"} <= set(codes(report))
    assert "fog" in next(found.message for found in report.findings if found.code == "negative-transfer")
    both = [
        [a == b == "1" for a, b in zip(*pair, strict=True)]
        for pair in zip(*(s.right for s in plain.scores.values()), strict=True)
    ]
    assert plain.worst_case == pytest.approx(100 * np.mean(both, 1))
    assert plain.mean_uar == pytest.approx(np.mean([score.uar for score in plain.scores.values()]))
    assert unmask.UarReport.load(tmp_path / "out") == report
    assert "<b>hardened" not in (tmp_path / "out" / "uar.html").read_text()
    assert Image.open(tmp_path / "out" / "contact_sheet.png").width > 7 * 100
    with pytest.raises(unmask.InputError, match="holds other scores"):
        unmask.uar(network, x[:50], y[:50], table=table, out=tmp_path / "out")


@pytest.mark.slow
def test_outcomes_are_kept_and_do_not_depend_on_the_batch(table, network, digits, tmp_path):
    attacks = []
    first = unmask.uar(network, *digits, table=table, out=tmp_path)
    again = unmask.uar(network, *digits, table=table, out=tmp_path, progress=lambda *news: attacks.append(news))
    assert (again, attacks) == (first, [])
    assert unmask.uar(network, *digits, table=table, batch_size=7).models == first.models


def test_the_same_weights_behind_other_preprocessing_get_their_own_outcomes(table, network, digits, tmp_path):
    models = [torch.nn.Sequential(Calls(first), network) for first in (lambda x: x, lambda x: 1 - x)]
    plain, inverted = unmask.uar(models, *digits, table=table, distortions=["linf"], out=tmp_path).models
    assert inverted.clean_accuracy < 50 < plain.clean_accuracy


def test_a_hidden_gradient_gains_no_score(table, network, digits):
    report = unmask.uar([network, Calls(lambda x: network((x * 255).round() / 255))], *digits, table=table)
    assert report.models[1].mean_uar == pytest.approx(report.models[0].mean_uar, abs=3)
    assert "masked-gradient" in codes(report)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"table": None}, "no published table is for images of shape"),
        ({"table": "cifar10"}, r"is for images of shape \(3, 32, 32\), not \(1, 8, 8\)"),
        ({"table": "cifar"}, "did you mean 'cifar10'"),
        ({"steps": 3}, "attacks of 8 steps, not 3"),
        ({"distortions": ["snow"]}, "no sizes for snow"),
        ({"distortions": ["fogg"]}, "did you mean 'fog'"),
        ({"trained_against": ["fog", "linf"]}, "one for each"),
    ],
)
def test_what_does_not_fit_is_refused(options, message, table, network, digits):
    with pytest.raises(unmask.InputError, match=message):
        unmask.uar(network, *digits, **{"table": table, **options})


def test_a_table_that_does_not_fit_can_be_marked(table, network, digits):
    report = unmask.uar(network, *digits, table=table, steps=2, allow_mismatch=True)
    assert (report.comparable, "table-mismatch" in codes(report), "does not fit" in str(report)) == (False, True, True)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("0.01, 0.02", "0.02, 0.01", "must rise"),
        ("98, 97, 95, 90, 70, 20", "0.98, 0.97, 0.9, 0.8, 0.7, 0.2", "in percent"),
        ("70, 20", "70", "at least 6"),
        ("steps", "step", "did you mean 'steps'"),
        ("fog", "mist", "unknown distortion"),
        ("steps", "format_version = 2\nsteps", "upgrade"),
    ],
)
def test_a_mistake_in_a_table_is_named(old, new, message, table):
    table.write_text(TABLE.replace(old, new))
    with pytest.raises(unmask.InputError, match=message):
        AtaTable.read(table)


def test_sizes_are_matched_to_those_of_linf():
    ata = {"linf": [95, 94, 88, 80, 65, 40, 15, 2], "fog": [94, 93.5, 92, 87, 81, 60, 41, 38]}
    assert chosen_ranks(ata, clean=96) == {"linf": [1, 2, 3, 4, 5, 6], "fog": [0, 3, 4, 5, 6, 7]}


@pytest.mark.slow
def test_a_calibration_says_its_cost_first_and_resumes(all_digits, digits, tmp_path, monkeypatch):
    def run(**options):
        data = (all_digits[0][300:900], all_digits[1][300:900]), digits
        settings = {"distortions": ["elastic"], "grid": 6, "steps": 5, "smallest": {"linf": 0.01}}
        training = {"epochs": 3, "steps": 2, "learning_rate": 0.03}
        return unmask.calibrate(fresh(), *data, out=tmp_path, training=training, **settings, **options)

    def interrupt(done, total, _):
        if done == 4:
            raise KeyboardInterrupt

    assert "12 reference models" in run(dry_run=True).cost
    assert ((tmp_path / "grid_sheet.png").exists(), (tmp_path / "models").exists()) == (True, False)
    with pytest.raises(KeyboardInterrupt):
        run(progress=interrupt)
    kept = {path: path.stat().st_mtime_ns for path in (tmp_path / "models").iterdir()}
    result = run()
    assert "of which 4 are done" in result.cost
    assert all(path.stat().st_mtime_ns == time for path, time in kept.items())
    table = AtaTable.read(result.table)
    assert (table.steps, table.distortions["linf"].sizes[:2]) == (5, [0.01, 0.02])
    assert [model.trained_against for model in result.report.models] == ["nothing", "linf", "elastic"]
    for model in result.report.models[1:]:
        assert 80 < model.scores[model.trained_against].uar <= 100 + 1e-6


@pytest.mark.slow
def test_the_command_scores_weights_and_calibrates(command, table, all_digits):
    Path("net.py").write_text(MODEL)
    np.savez("data.npz", x=all_digits[0][:400], y=all_digits[1][:400])
    for eps in ("0", "0.1"):
        command("train", "net.py:build", "data.npz", "--eps", eps, "--epochs", "2", "--out", f"{eps}.safetensors")
    scoring = "uar", "net.py:build", "data.npz", "--rows", "0:20"
    status, text, _ = command(
        *scoring, "--table", str(table), "--weights", "0.safetensors", "--weights", "0.1.safetensors"
    )
    scored = json.loads(Path("unmask-uar/uar.json").read_text())["models"]
    assert (status, "Mean" in text, [model["trained_against"] for model in scored]) == (0, True, ["nothing", "linf"])
    status, text, _ = command(*scoring, "--calibrate", "data.npz", "--smallest", "linf=2/255", "--dry-run")
    assert (status, "56 reference models" in text) == (0, True)
    assert "needs --calibrate" in command(*scoring, "--grid", "6")[2]


def test_scores_that_are_not_finite_are_not_right(tmp_path):
    def scores(x):
        z = (x.mean((1, 2, 3)) - 0.5) * 20
        return torch.stack([0 * z, z], 1) + torch.where(z > 0, torch.nan, 0)[:, None]

    x, table = torch.full((2, 1, 4, 4), 0.45), STORED / "settings" / "ata.toml"
    for _ in range(2):  # the second reads the kept trials
        report = unmask.uar(Calls(scores), x, [0, 0], table=table, out=tmp_path)
        assert (report.models[0].scores["linf"].accuracies[-1], "non-finite-scores" in codes(report)) == (0, True)


def test_no_denormal_gradient_reaches_the_model():
    slopes = []

    def scores(x):
        z = (x.mean((1, 2, 3)) - 0.5) * 400
        if z.requires_grad:
            z.register_hook(slopes.append)
        return torch.stack([-z, 0 * z], 1)

    x, table = torch.full((32, 1, 4, 4), 0.49), STORED / "settings" / "ata.toml"
    report = unmask.uar(Calls(scores), x, [0] * 32, table=table, steps=100, allow_mismatch=True)
    sizes = torch.cat(slopes).abs()
    assert report.models[0].scores["linf"].accuracies[-1] == 0
    assert 1e-30 < sizes[sizes > 0].min() < 1e-20
