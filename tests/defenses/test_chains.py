"""Stages against the libraries that define them, and chains under audit."""

import copy
import io
from pathlib import Path

import numpy as np
import pytest
import torch
from exact import CENTRE, ZERO, Calls, audit, codes, distance, logit, r
from PIL import Image
from scipy import ndimage
from torch import nn

import unmask
from unmask import defenses as d
from unmask.cli.config import read_stages

IMAGES = torch.randint(256, (2, 3, 20, 27), generator=torch.Generator().manual_seed(0)) / 255


def through(stage, x):
    return d.Chain(nn.Identity(), [stage])(x)


def pillow(x):
    return Image.fromarray((255 * x).round().byte().permute(1, 2, 0).squeeze(2).numpy())


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("gradients", [False, True])
def test_jpeg_is_the_real_thing(channels, gradients):
    x = IMAGES[:, :channels].clone().requires_grad_(gradients)
    pillow(x[1].detach()).save(file := io.BytesIO(), "JPEG", quality=60)
    expected = torch.tensor(np.atleast_3d(Image.open(file)).copy()).permute(2, 0, 1) / 255
    assert torch.equal(through(d.JPEG(60), x)[1], expected)


def test_the_gradient_of_jpeg_passes_coarse_changes_and_drops_fine_ones():
    x = torch.full((1, 3, 16, 16), 0.5, requires_grad=True)
    checks = (torch.arange(16)[:, None] + torch.arange(16)) % 2 * 2.0 - 1
    output = through(d.JPEG(75), x)
    coarse, fine = (
        torch.autograd.grad((output * way).sum(), x, retain_graph=True)[0].abs().mean() for way in (1, checks)
    )
    assert coarse > 0.8
    assert fine < 0.2


def test_resize_is_pillows():
    expected = torch.tensor(np.array(pillow(IMAGES[0]).resize((9, 12), Image.Resampling.BILINEAR))).permute(2, 0, 1)
    assert (255 * through(d.Resize((12, 9)), IMAGES)[0] - expected).abs().max() < 1.01


@pytest.mark.parametrize("size", [2, 3, 4])
def test_the_median_is_scipys(size):
    expected = ndimage.median_filter(IMAGES.numpy(), (1, 1, size, size), mode="nearest")
    assert np.array_equal(through(d.MedianSmoothing(size), IMAGES), expected)


def test_bit_depth_follows_the_bounds():
    chain = d.Chain(nn.Identity(), [d.BitDepth(2)], bounds=(-3, 3))
    assert chain(torch.tensor([[-2.5, -1.9, 0.1, 2.1]])).tolist() == [[-3, -1, 1, 3]]


@pytest.mark.parametrize(
    ("stage", "expected"),
    [
        (d.Rounding(1), [0.1, 0.6, 0.3]),
        (d.TopK(2), [0, 0.61, 0.27]),
        (d.LabelOnly(), [0, 1, 0]),
        (d.Postprocessor(lambda p: p.flip(1)), [0.27, 0.61, 0.12]),
    ],
)
@pytest.mark.parametrize("form", [torch.log, torch.clone])
def test_postprocessors_act_on_probabilities(stage, expected, form):
    assert through(stage, form(torch.tensor([[0.12, 0.61, 0.27]])))[0].tolist() == pytest.approx(expected)


@pytest.mark.parametrize("stage", [d.GaussianNoise(0.05), d.ScoreNoise(0.05)])
def test_noise_has_its_stated_size(stage):
    assert (through(stage, torch.full((4000, 2), 0.5)) - 0.5).std() == pytest.approx(0.05, rel=0.1)


def test_stages_run_in_order_and_in_their_phase():
    double, add = d.Preprocessor(lambda x: 2 * x, runs="both"), d.Preprocessor(lambda x: x + 1)
    chain = d.Chain(nn.Identity(), [add, double, d.Preprocessor(lambda x: x + 10, runs="training")])
    assert [chain(torch.ones(1, 1)).item(), chain.train()(torch.ones(1, 1)).item()] == [4, 12]


def test_a_stage_of_training_is_absent_and_the_report_says_so():
    chain = d.Chain(Calls(r), [d.GaussianNoise(5, runs="training"), d.Rounding(6)]).train()
    report = audit(chain, 0.11, keep_mode=True, left_out=["<firewall>"])
    assert distance(report) == pytest.approx(0.1, abs=1e-3)
    assert [(layer.name, layer.runs) for layer in report.layers] == [("noise", "training"), ("rounding", "inference")]
    assert "training-only-stage" in codes(report)
    assert "Covers the model and: rounding (decimals 6)." in str(report)
    assert "Left out, as declared: <firewall>." in str(report)
    assert chain.training


@pytest.mark.parametrize(
    "stage",
    [
        d.JPEG(75),
        d.BitDepth(3),
        d.MedianSmoothing(2),
        d.Resize(8),
        d.Rounding(1),
        d.TopK(1),
        d.LabelOnly(),
        d.Quantisation(4),
    ],
    ids=lambda stage: stage.name,
)
@pytest.mark.slow
def test_no_stage_saves_a_weak_network(stage, network, digits, tmp_path):
    report = audit(network, 0.3, *digits, defenses=[stage], out=tmp_path)
    assert (report.access, report.verdict, report.counts.robust) == ("gradients", "consistent", 0)
    assert unmask.verify(tmp_path, network, *digits)
    assert unmask.verify(tmp_path, d.Chain(network, [stage]), *digits)
    assert "other weights or stages" in unmask.verify(tmp_path, network, *digits, defenses=[d.BitDepth(1)]).problems[0]


@pytest.mark.parametrize("stage", [d.GaussianNoise(0.05), d.ScoreNoise(0.05)], ids=lambda stage: stage.name)
@pytest.mark.slow
def test_nor_does_noise(stage, network, digits, tmp_path):
    report = audit(network, 0.3, *digits, rows=slice(12), defenses=[stage], out=tmp_path)
    assert report.counts.robust == 0
    assert report.expected.robust_accuracy < 0.1
    assert unmask.verify(tmp_path, network, *digits)


def test_a_chain_around_a_function_has_no_gradients():
    def scores(x):
        return logit(np.asarray(x))

    reports = [audit(scores, 0.11, defenses=[stage]) for stage in (d.Rounding(4), d.LabelOnly())]
    assert [report.access for report in reports] == ["scores", "labels"]
    assert [distance(report) for report in reports] == pytest.approx([0.1, 0.1], abs=2e-3)


def test_a_mask_in_ones_own_stage_is_named(network, digits):
    report = audit(network, 0.3, *digits, defenses=[d.Preprocessor(lambda x: (16 * x).round() / 16), d.LabelOnly()])
    assert (report.verdict, report.counts.robust) == ("masked", 0)
    assert report.findings[0].file == __file__


def test_quantisation_returns_a_new_model_with_few_levels(network):
    before = copy.deepcopy(network.state_dict())
    weight = d.Chain(network, [d.Quantisation(3)]).model[1].weight
    assert max(len(row.unique()) for row in weight) <= 7
    assert ((weight - network[1].weight).abs() <= network[1].weight.abs().amax(1, keepdim=True) / 5.99).all()
    assert all(torch.equal(value, before[name]) for name, value in network.state_dict().items())


def test_distillation_sharpens_scores_and_defends_nothing(network, all_digits, digits):
    chain = d.Chain(network, [d.Distillation(all_digits[0][300:], epochs=20, learning_rate=0.02)])
    assert chain(digits[0]).abs().mean() > 20 * network(digits[0]).abs().mean()
    report = audit(chain, 0.3, *digits)
    assert report.clean_accuracy > 0.9
    assert (report.verdict, report.counts.robust) == ("masked", 0)


@pytest.mark.slow
def test_ablation_shows_which_stage_does_the_work(tmp_path):
    stages = [d.Preprocessor(lambda x: 0.5 + (x - 0.5) / 4), d.BitDepth(12), d.GaussianNoise(1, runs="training")]
    audit(Calls(r), 0.2, defenses=stages, ablate=True, out=tmp_path)
    report = unmask.Report.load(tmp_path)
    assert report.robust_accuracy == 1
    lines = [(line.without, line.robust_accuracy) for line in report.ablation]
    assert lines == [("preprocessor", 0), ("bit-depth", 1), ("every stage", 0)]
    assert "every stage" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_one_cap_covers_every_audit_of_an_ablation():
    sent = []
    model = Calls(lambda x: sent.append(len(x)) or r(x))
    report = audit(model, 0.05, defenses=[d.BitDepth(8), d.Rounding(3)], ablate=True, access="scores", max_queries=800)
    assert len(report.ablation) == 3
    assert 400 < sum(sent) <= 800


CONFIG = """
model = "models.py:build"
data = "data.npz"
eps = 0.2
effort = "quick"
ablate = true
left_out = ["rate limiter"]

[[defenses]]
type = "bit-depth"
bits = 8
runs = "both"

[[defenses]]
type = "detector"
function = "models.py:detector"
threshold = -0.45
"""


@pytest.mark.slow
def test_a_chain_from_the_config_file(command):
    Path("project").mkdir()
    Path("project/models.py").write_text(
        "import torch\nclass build(torch.nn.Module):\n    def forward(self, x):\n        return 0.8 - x.sum(1)\n"
        "def detector():\n    return lambda x: -x[:, 0]\n"
    )
    np.savez("project/data.npz", x=CENTRE, y=ZERO)
    Path("project/audit.toml").write_text(CONFIG)
    status, printed, _ = command("audit", "--config", "project/audit.toml", "--out", "out")
    assert (status, "Under attack" in printed, "every stage" in printed) == (0, True, True)
    assert 0.15 - 1 / 255 <= distance(unmask.Report.load("out")) <= 0.2
    assert command("verify", "out", "--config", "project/audit.toml")[0] == 0
    assert "--config" in command("verify", "out", "project/models.py:build", "project/data.npz")[2]
    for old, new, message in [("bits =", "bit =", "did you mean 'bits'"), ('"bit-depth"', '"bitdepth"', "'bit-depth'")]:
        Path("project/audit.toml").write_text(CONFIG.replace(old, new))
        assert message in command("audit", "--config", "project/audit.toml")[2]


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: d.JPEG(0), "whole number from 1 to 100"),
        (lambda: d.JPEG(runs="train"), "did you mean 'training'"),
        (lambda: d.ConfidenceThreshold(90), "from 0 to 1"),
        (lambda: d.Chain(Calls(r), [d.JPEG]), "no stage"),
        (lambda: d.Chain(r, [d.Quantisation()]), "needs a torch module"),
        (lambda: d.Chain(Calls(r), [d.FeatureSqueezing()])(CENTRE), "no threshold"),
        (lambda: through(d.JPEG(), torch.rand(1, 8, 8, 3)), r"\(channels, height, width\)"),
        (lambda: audit(d.Chain(Calls(r), [d.BitDepth()]), 1, bounds=(0, 255)), "give both the same"),
        (lambda: audit(Calls(r), 0.1, ablate=True), "needs a chain"),
    ],
)
def test_mistakes_are_named(attempt, message):
    with pytest.raises(unmask.InputError, match=message):
        attempt()


@pytest.mark.parametrize(
    ("model", "options"),
    [
        (lambda x: logit(np.asarray(x))[:, None], {"gradient": lambda x, weights: -weights * np.ones_like(x)}),
        (lambda x: 0.8 - x.sum(dim=1), {}),
        (Calls(lambda x: {"embedding": x, "head": r(x)}), {"output_entry": "head"}),
    ],
    ids=["supplied gradient", "function of tensors", "dict"],
)
@pytest.mark.slow
def test_every_kind_of_model_keeps_its_gradient_in_a_chain(model, options, tmp_path):
    report = audit(model, 0.11, defenses=[d.BitDepth(10), d.Rounding(5)], **options, out=tmp_path)
    assert (report.access, report.verdict) == ("gradients", "consistent")
    assert distance(report) == pytest.approx(0.1, abs=2e-3)
    assert unmask.verify(tmp_path, model, CENTRE, ZERO)


def test_a_step_exactly_at_the_budget_is_reached():
    """0.5 + 0.1 rounds up in float32, by less than the 1e-6 that an L∞ example is allowed."""
    model = Calls(lambda x: 10 * (x[:, 0] >= 0.6) + x[:, 0] - 1)
    assert audit(model, 0.1).counts.broken == 1


def test_a_stage_that_cannot_be_removed_does_not_stop_the_ablation(network, digits):
    x = digits[0].repeat_interleave(2, 2)
    report = audit(network, 0.05, x, digits[1], defenses=[d.Resize(8), d.Rounding(4)], ablate=True)
    assert [line.verdict for line in report.ablation] == [None, "consistent", None]
    assert "shape" in report.ablation[0].refused
    assert "cannot run" in str(report)


@pytest.mark.parametrize(
    ("wanted", "others"),
    [("x", []), ("x", ["data"]), ("images", []), ("arr_0", []), ("x_train", ["x_test"]), ("train_images", ["x", "y"])],
)
def test_distillation_in_a_config_takes_the_training_rows_without_labels(tmp_path, wanted, others):
    rows = np.arange(6, dtype=np.float32).reshape(3, 2)
    np.savez(tmp_path / "rows.npz", **dict.fromkeys(others, -rows), **{wanted: rows})
    (stage,) = read_stages([{"type": "distillation", "x": "rows.npz"}], tmp_path / "audit.toml")
    assert np.array_equal(stage.x, rows)


def test_distillation_in_a_config_does_not_train_on_the_test_split(tmp_path):
    np.savez(tmp_path / "rows.npz", x_test=np.zeros((3, 2)), y_test=np.zeros(3))
    with pytest.raises(unmask.InputError, match="has no array 'x_train' or 'x', only \\['x_test', 'y_test'\\]"):
        read_stages([{"type": "distillation", "x": "rows.npz"}], tmp_path / "audit.toml")
