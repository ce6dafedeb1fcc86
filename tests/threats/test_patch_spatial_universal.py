"""Patches, rotations and universal perturbations, against exact answers."""

import itertools
from pathlib import Path

import numpy as np
import pytest
import torch
from exact import Calls, codes, linear_case
from scipy import ndimage

import unmask
from unmask.defenses import ConfidenceThreshold


def audit(model, x, y, threat, **options):
    return unmask.audit(model, x, y, threat=threat, **{"effort": "quick", **options})


def rewritten(folder, **changes):
    with np.load(folder / "examples.npz") as stored:
        np.savez(
            folder / "examples.npz", **{**stored, **{name: change(stored[name]) for name, change in changes.items()}}
        )


def patch_case(shape=(3, 7, 9), rows=24):
    model, x, _ = linear_case(4, shape, classes=5, rows=rows)
    model[1].bias.data[0] += 16
    return model, x, model(x).argmax(1)


def smallest_sides(model, x, y, channels_last=False):
    """By trying every place, with each value at the end of its range that helps most."""
    weight, scores, sides = model[1].weight.detach().view(-1, *x.shape[1:]), model(x).detach(), []
    for row, z, label in zip(x, scores, y, strict=True):
        slopes = weight - weight[label]
        gains = torch.maximum(slopes * (1 - row), -slopes * row).sum(3 if channels_last else 1)
        height, width = gains.shape[1:]
        works = (
            side
            for side, top, left in itertools.product(range(1, 10), range(height), range(width))
            if (gains[:, top : top + side, left : left + side].sum((1, 2)) > z[label] - z).any()
        )
        sides.append(next(works))
    return np.array(sides)


@pytest.mark.parametrize("shape", [(3, 7, 9), (7, 9, 3)])
def test_a_patch_matches_the_exact_count_at_every_side(shape, tmp_path):
    model, x, y = patch_case(shape)
    exact = smallest_sides(model, x, y, channels_last=shape[2] == 3)
    report = audit(model, x, y, unmask.Patch(2), out=tmp_path)
    assert [row.size for row in report.rows] == [side if side <= 4 else None for side in exact]
    assert 0 < report.counts.broken == (exact <= 2).sum() < len(x)
    assert all(point.robust_accuracy == (exact > point.eps).mean() for point in report.curve)
    assert (report.verdict, bool(unmask.verify(tmp_path, model, x, y))) == ("consistent", True)


def test_verify_rejects_a_change_outside_the_square(tmp_path):
    model, x, y = patch_case(rows=8)
    audit(model, x, y, unmask.Patch(3), out=tmp_path)

    def with_two_corners(examples):
        examples[0, 0, [0, -1], [0, -1]] = 0.123
        return examples

    rewritten(tmp_path, x_adv=with_two_corners)
    assert "over budget" in unmask.verify(tmp_path, model, x, y).problems[0]


def test_a_patch_by_scores_alone_comes_within_a_pixel():
    model, x, y = patch_case(rows=6)
    report, exact = audit(model, x, y, unmask.Patch(4), access="scores"), smallest_sides(model, x, y)
    assert all(side <= row.size <= side + 1 for row, side in zip(report.rows, exact, strict=True))
    assert {run.name for run in report.attacks} == {"sparse-rs"}


def test_a_place_that_no_gradient_points_to_is_found():
    """Only a bright square at one place turns it, and there the clean gradient is the weakest of all."""

    def model(x):
        hidden = x[:, 0, 5:7, 1:3].mean((1, 2))
        return (30 * (hidden - 0.2) ** 2 - 10 + 0.05 * (x.sum((1, 2, 3)) - 4 * hidden) + 0.01 * hidden)[:, None]

    assert (
        audit(Calls(model), torch.full((2, 1, 8, 8), 0.2), [0, 0], unmask.Patch(2), effort="standard").counts.broken
        == 2
    )


@pytest.mark.parametrize("options", [{}, {"defenses": [ConfidenceThreshold(0.4)]}, {"target_class": 1}])
def test_a_patch_behind_a_rounding_line(options, tmp_path):
    inner, x, y = patch_case(rows=8)
    x = (x * 64).round() / 64
    model = Calls(lambda x: inner((x * 64).round() / 64))
    report = audit(model, x, y := inner(x).argmax(1), unmask.Patch(3), out=tmp_path, **options)
    assert (report.verdict, report.counts.robust) == ("masked", (smallest_sides(inner, x, y) > 3).sum())
    assert unmask.verify(tmp_path, model, x, y)


HEIGHT, WIDTH = 33, 41
DOWN, ACROSS = torch.meshgrid(torch.arange(HEIGHT) - 16.0, torch.arange(WIDTH) - 20.0, indexing="ij")


def spots(angles):
    """A soft spot 10 pixels from the centre, at each of these angles above the horizontal."""
    angles = torch.tensor(angles, dtype=torch.float32).deg2rad().view(-1, 1, 1, 1)
    return torch.exp(-((DOWN + 10 * angles.sin()) ** 2 + (ACROSS - 10 * angles.cos()) ** 2) / 4)


def below_the_middle(x):
    return ((x * DOWN).sum((1, 2, 3)) / x.sum((1, 2, 3)))[:, None]


@pytest.mark.parametrize("access", ["gradients", "scores", "labels"])
@pytest.mark.parametrize(("degrees", "shift", "broken"), [(20, 0, 2), (20, 2, 3), (0, 2, 1)])
def test_rotation_and_shift_match_the_exact_count_at_every_access(degrees, shift, broken, access, tmp_path):
    """A spot at the angle a is 10 sin(a - degrees) - shift above the middle at the least."""
    model, x = Calls(below_the_middle), spots([7, 19, 31, 33, 60])
    report = audit(model, x, [0] * 5, unmask.Spatial(degrees, shift), access=access, out=tmp_path)
    assert [row.status for row in report.rows] == ["broken"] * broken + ["robust"] * (5 - broken)
    assert (report.verdict, bool(unmask.verify(tmp_path, model, x, [0] * 5))) == ("consistent", True)


def test_a_rotation_is_the_usual_one():
    x, threat = spots([40])[:, 0] + 0.3 * spots([200])[:, 0], unmask.Spatial(30, 3)
    variable = torch.tensor([[0.5, 1, -1 / 3]])
    ours = threat.apply(variable, torch.full((1, 1, 1, 1), 30.0), x[:, None])[0, 0]
    theirs = ndimage.shift(ndimage.rotate(x[0], 15, reshape=False, order=1), (-1, 3), order=1)
    assert ours.numpy() == pytest.approx(theirs, abs=1e-4)


@pytest.mark.parametrize(
    ("changes", "fault"),
    [
        ({"hidden": lambda codes: codes * [1, 1, 3, 3]}, "pass their bound"),
        ({"hidden": lambda codes: codes + np.array([30, 0, 0, 0])}, "over budget"),
        ({"x_adv": lambda examples: np.roll(examples, 4, 2)}, "do not render to"),
    ],
)
def test_verify_rejects_a_larger_turn_or_shift(changes, fault, tmp_path):
    audit(model := Calls(below_the_middle), x := spots([19, 31]), [0, 0], unmask.Spatial(20, 2), out=tmp_path)
    rewritten(tmp_path, **changes)
    assert fault in " ".join(unmask.verify(tmp_path, model, x, [0, 0]).problems)


def universal_case(rows=60):
    """All rows are of one class of a linear model, so one change is the best for all."""
    generator = torch.Generator().manual_seed(0)
    weight = torch.randn(1, 6, 6, generator=generator)
    weight[0, 1:3, 3:5] *= 4
    x = 0.3 + 0.4 * torch.rand(rows, 1, 6, 6, generator=generator)
    level = (x * weight).sum((1, 2, 3)).max() + 0.01
    return Calls(lambda x: ((x * weight).sum((1, 2, 3)) - level)[:, None]), x, [0] * rows, weight


@pytest.mark.parametrize("access", ["gradients", "scores"])
@pytest.mark.parametrize("threat", [unmask.Linf(0.08), unmask.L2(0.3)], ids=repr)
def test_a_universal_perturbation_is_scored_on_other_rows(threat, access, tmp_path):
    model, x, y, weight = universal_case()
    report = audit(model, x, y, threat, universal=True, access=access, out=tmp_path)
    saved, rows = np.load(tmp_path / "perturbation.npz"), [row.row for row in report.rows]
    assert (len(rows), sorted([*rows, *saved["fitted_rows"]])) == (30, [*range(60)])
    falls = model(x[rows] + torch.tensor(saved["perturbation"]))[:, 0] > 0
    assert [row.status == "broken" for row in report.rows] == falls.tolist()
    assert report.examples.x_adv == pytest.approx(x[report.examples.row].numpy() + saved["perturbation"], abs=1e-6)
    best = threat.eps * (weight.abs().sum() if threat.name == "linf" else weight.norm())
    assert (weight * torch.tensor(saved["perturbation"])).sum() > (0.999 if access == "gradients" else 0.9) * best
    assert 0 < report.counts.broken < 30 and report.verdict == "consistent"
    assert report.curve[0].robust_accuracy > report.robust_accuracy > report.curve[-1].robust_accuracy
    assert unmask.verify(tmp_path, model, x, y)


def test_verify_holds_every_example_to_the_one_perturbation(tmp_path):
    model, x, y, _ = universal_case()
    audit(model, x, y, unmask.Linf(0.08), universal=True, out=tmp_path)
    saved = dict(np.load(tmp_path / "perturbation.npz"))
    for changes, fault in (
        ({"perturbation": -saved["perturbation"]}, "another"),
        ({"fitted_rows": range(60)}, "fitted"),
    ):
        np.savez(tmp_path / "perturbation.npz", **saved | changes)
        assert fault in unmask.verify(tmp_path, model, x, y).problems[0]
    np.savez(tmp_path / "perturbation.npz", **saved)
    rewritten(tmp_path, hidden=lambda codes: codes * np.r_[1, np.full(36, 1.1)].astype(np.float32))
    assert "pass their bound" in unmask.verify(tmp_path, model, x, y).problems[0]


def test_a_universal_patch_finds_its_place_and_a_rounding_line(tmp_path):
    inner, x, y, weight = universal_case()
    model = Calls(lambda x: inner((x * 256).round() / 256))
    report = audit(model, x, y, unmask.Patch(2), universal=True, fit_rows=40, out=tmp_path)
    saved = np.load(tmp_path / "perturbation.npz")
    assert (saved["place"].tolist(), saved["perturbation"].tolist()) == ([1, 3], (weight[:, 1:3, 3:5] > 0).tolist())
    changed = (report.examples.x_adv != x[report.examples.row].numpy()).any((0, 1))
    assert (np.argwhere(changed).tolist(), report.counts.evaluated) == ([[1, 3], [1, 4], [2, 3], [2, 4]], 20)
    assert (report.verdict, bool(unmask.verify(tmp_path, model, x, y))) == ("masked", True)


def test_a_patch_that_lands_at_random_gets_the_figure_over_fresh_placements(command):
    """A bright 2 by 2 patch works where it touches the top row, which is one landing in five."""
    Path("m.py").write_text(
        "from exact import Calls\ndef build():\n    return Calls(lambda x: x[:, 0, 0].sum(1, keepdim=True) - 3.7)"
    )
    np.savez("rows.npz", x=np.full((200, 1, 6, 6), 0.5, np.float32), y=[0] * 200)
    flags = ["m.py:build", "rows.npz", "--threat", "patch", "--eps", "2", "--placement", "random", "--effort", "quick"]
    assert "add universal" in command("audit", *flags)[2]
    assert command("audit", *flags, "--universal", "--out", "upright")[0] == 0
    fit = unmask.Report.load("upright").universal
    assert (fit.landings, fit.interval[0] < 0.2 < fit.interval[1]) == (10, True)
    assert command("audit", *flags, "--universal", "--rotation", "45", "--scale", "0.5", "--out", "turned")[0] == 0
    turned = unmask.Report.load("turned")
    assert turned.universal.success_rate < fit.interval[0]
    assert (abs(turned.examples.hidden[:, 3]) <= 45).all() and len(set(turned.examples.hidden[:, 3])) > 1
    assert command("verify", "turned", *flags[:2])[0] == 0


@pytest.mark.parametrize(
    "options", [{"threat": unmask.Patch(2)}, {"threat": unmask.Spatial(20, 1)}, {"universal": True}]
)
def test_a_regression_model_under_each_and_after_a_break(options, tmp_path):
    model, x, _, _ = universal_case(12)
    options = {"threat": unmask.Linf(0.08), "criterion": unmask.Regression(2.5), **options}
    calls = itertools.count()

    def stopping(done, total, search):
        if next(calls) == 4:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        audit(model, x, model(x), progress=stopping, out=tmp_path, **options)
    resumed, whole = audit(model, x, model(x), out=tmp_path, **options), audit(model, x, model(x), **options)
    assert ("resumed" in codes(resumed), resumed.rows) == (True, whole.rows)
    assert whole.counts.broken and unmask.verify(tmp_path, model, x, model(x))
    assert not unmask.gate(tmp_path, max_success_rate=0)


@pytest.mark.parametrize(
    ("threat", "options", "message"),
    [
        (unmask.Patch(2), {"attack": "pgd"}, "overstates robustness"),
        (unmask.Patch(2), {"attack": "autoattack"}, "does not search under patch"),
        (unmask.Spatial(5), {"attack": "fgsm"}, "searches a grid"),
        (unmask.Spatial(5), {"surrogate": Calls(below_the_middle)}, "searched with gradients"),
        (unmask.Spatial(5), {"universal": True}, "an Lp threat or a patch"),
        (unmask.Linf(0.1), {"universal": True, "attack": "pgd"}, "each row on its own"),
        (unmask.Linf(0.1), {"universal": True, "access": "labels"}, "labels alone"),
        (unmask.Linf(0.1), {"universal": True, "fit_rows": 4}, "there are 4 rows"),
        (unmask.Patch(2), {"binarization": True}, "needs an Lp threat"),
    ],
)
def test_what_does_not_apply_is_refused_with_the_reason(threat, options, message):
    with pytest.raises(unmask.InputError, match=message):
        audit(Calls(below_the_middle), spots([7, 19, 31, 33]), [0] * 4, threat, **options)


@pytest.mark.parametrize(
    "make",
    [
        lambda: unmask.Patch(2.5),
        lambda: unmask.Patch(2, rotation=10),
        lambda: unmask.Spatial(200),
        lambda: unmask.Spatial(5, -1),
    ],
)
def test_bad_settings(make):
    with pytest.raises(unmask.InputError):
        make()


def test_a_value_of_a_universal_patch_can_leave_its_bound_again():
    """The best values are 0.9, which the first long steps overshoot."""
    model = Calls(lambda x: 0.005 - (x[:, 0, :2, :2] - 0.9).square().sum((1, 2))[:, None])
    assert audit(model, torch.zeros(8, 1, 4, 4), [0] * 8, unmask.Patch(2), universal=True).counts.broken == 4


def falls_to(change):
    """A model that is wrong only on nearly this one image, and gives no hint of that elsewhere."""
    return Calls(lambda x: 0.5 - (x - change).abs().flatten(1).sum(1, keepdim=True).clamp(max=1))


TEXTURE = (torch.rand(1, 1, 24, 24, generator=torch.Generator().manual_seed(0)) > 0.5).float()


@pytest.mark.parametrize("effort", ["quick", "standard"])
@pytest.mark.parametrize(("degrees", "shift", "down", "right"), [(0, 3, 1, -2), (25, 3.5, 2, 1), (5, 17, -11, 13)])
def test_every_shift_by_whole_pixels_is_tried(degrees, shift, down, right, effort):
    moved = torch.tensor(ndimage.shift(TEXTURE, (0, 0, down, right), order=0))
    assert audit(falls_to(moved), TEXTURE, [0], unmask.Spatial(degrees, shift), effort=effort).counts.broken == 1


def test_a_shift_hides_no_turn_and_a_cap_that_skips_shifts_is_no_answer():
    turned = unmask.Spatial(7).apply(torch.tensor([[1.0, 0, 0]]), torch.tensor(7.0), TEXTURE)
    assert audit(falls_to(turned), TEXTURE, [0], unmask.Spatial(30, 2)).rows[0].size == pytest.approx(7)
    assert "low-effort" in codes(audit(falls_to(-TEXTURE), TEXTURE, [0], unmask.Spatial(30, 9), max_queries=1000))


@pytest.mark.parametrize("access", ["gradients", "scores"])
@pytest.mark.parametrize("threat", [unmask.Linf(0.08), unmask.Patch(2), unmask.Patch(3, placement="random")], ids=repr)
@pytest.mark.slow
def test_a_cap_shortens_the_universal_fit_and_every_row_is_scored(threat, access):
    model, x, y, _ = universal_case()
    tight, capped, free = (
        audit(model, x, y, threat, universal=True, access=access, max_queries=cap) for cap in (800, 9000, None)
    )
    assert (tight.complete, tight.verdict, "low-effort" in codes(tight)) == (True, "inconclusive", True)
    assert (capped.complete, capped.verdict, capped.cost.queries <= 9000) == (True, "consistent", True)
    assert capped.counts.broken >= free.counts.broken - 3 > 0


def test_each_point_of_a_universal_curve_is_the_work_of_one_perturbation():
    """Adding 0.1 turns the rows at 0.2. The best change of 0.2 goes past those, and turns the rows at 0.6 instead."""

    def model(x):
        return 1 - torch.minimum((x[:, :1] - 0.3).abs() / 0.05, (x[:, :1] - 0.8).abs() / 0.06)

    x = torch.tensor([[0.2], [0.6], [0.6]]).repeat(20, 1)
    report = audit(Calls(model), x, [0] * 60, unmask.Linf(0.1), universal=True, output="logits")
    scored = x[[row.row for row in report.rows]]
    assert report.counts.broken == (scored < 0.5).sum()
    assert 1 - report.curve[-1].robust_accuracy == pytest.approx((scored > 0.5).float().mean())


@pytest.mark.parametrize("access", ["gradients", "scores", "labels"])
def test_a_universal_fit_uses_the_surrogate_where_that_is_better(access):
    """The target's scores show nothing but the answer, and the surrogate is the model behind them."""
    inner, x, y, _ = universal_case()
    flat = Calls(lambda x: torch.tensor(np.sign(inner(x).detach().numpy())) + 0 * x.sum((1, 2, 3))[:, None])
    options = {"universal": True, "output": "logits"}
    direct = audit(inner, x, y, unmask.Linf(0.05), **options)
    guided = audit(flat, x, y, unmask.Linf(0.05), access=access, surrogate=inner, repair=False, **options)
    assert guided.counts.broken == direct.counts.broken > 0


def test_a_misleading_surrogate_does_not_weaken_a_universal_fit():
    model, x, y, _ = universal_case()
    backwards = Calls(lambda x: -model(x) - 20)
    report = audit(model, x, y, unmask.Linf(0.08), universal=True, access="scores", surrogate=backwards)
    assert report.counts == audit(model, x, y, unmask.Linf(0.08), universal=True, access="scores").counts


def test_a_universal_audit_that_goes_on_under_a_larger_cap_keeps_one_perturbation(tmp_path):
    model, x, y, _ = universal_case()
    options = {"threat": unmask.Linf(0.15), "universal": True, "access": "scores", "out": tmp_path}

    def stopping(done, total, search):
        if search == "curve":
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        audit(model, x, y, max_queries=2000, progress=stopping, **options)
    assert unmask.Report.load(tmp_path).counts.broken
    assert "resumed" in codes(audit(model, x, y, max_queries=5000, **options))
    assert unmask.verify(tmp_path, model, x, y).problems == []
