"""Rows that came as image files get examples that survive as image files."""

import numpy as np
import pytest
import torch
from exact import Calls, audit
from PIL import Image

import unmask
from unmask.defenses import LabelOnly

# Row k is a plain grey that lies 0.3, 1.3, 2.3 or 3.3 levels above the boundary.
GREYS = [100, 101, 102, 103]


def brightness(x):
    return 20 * (99.7 / 255 - x.reshape(len(x), -1).mean(1))[:, None]


@pytest.fixture
def photos(tmp_path):
    (tmp_path / "photos" / "0").mkdir(parents=True)
    for grey in GREYS:
        Image.new("RGB", (5, 4), (grey, grey - 1, grey + 1)).save(tmp_path / "photos" / "0" / f"{grey}.png")
    return tmp_path / "photos"


def fooled_by_files(folder):
    files = {int(path.stem): np.array(Image.open(path)) / 255 for path in (folder / "examples_8bit").iterdir()}
    return sorted(row for row, pixels in files.items() if brightness(pixels[None]) > 0)


@pytest.mark.parametrize(
    ("threat", "levels", "broken", "on_grid"),
    [(unmask.Linf, 2.5, 3, 2), (unmask.Linf, 0.5, 1, 0), (unmask.L2, 4.5, 1, 1), (unmask.L2, 10.1, 2, 1)],
)
def test_the_figure_on_the_grid_stands_beside_the_continuous_one(threat, levels, broken, on_grid, photos, tmp_path):
    """Under L2, whole levels need a length of √19 to turn the first row, and √117 against 10.07 for the second."""
    model = Calls(brightness)
    report = audit(model, levels / 255, photos, None, threat, output="logits", out=tmp_path / "out")
    assert (report.counts.broken, report.eight_bit.robust_accuracy) == (broken, 1 - on_grid / 4)
    assert fooled_by_files(tmp_path / "out") == report.eight_bit.rows == [*range(on_grid)]
    assert unmask.verify(tmp_path / "out", model, photos)


@pytest.mark.parametrize("options", [{"access": "labels"}, {"defenses": [LabelOnly()]}, {"served": brightness}])
def test_at_any_access(options, photos, tmp_path):
    report = audit(Calls(lambda x: 3 * brightness(x)), 2.5 / 255, photos, None, out=tmp_path / "out", **options)
    assert fooled_by_files(tmp_path / "out") == report.eight_bit.rows == [0, 1]


def test_verify_replays_the_files(photos, tmp_path):
    audit(model := Calls(brightness), 2.5 / 255, photos, None, out=tmp_path / "first")
    unmask.Report.load(tmp_path / "first").save(out := tmp_path / "out")
    assert unmask.verify(out, model, photos)
    for grey, fault in ((100, "harmless"), (90, "over budget")):
        Image.new("RGB", (5, 4), (grey,) * 3).save(out / "examples_8bit" / "0.png")
        assert fault in unmask.verify(out, model, photos).problems[0]
    (out / "examples_8bit" / "0.png").unlink()
    assert "0.png is missing" in unmask.verify(out, model, photos).problems[0]
    audit(model, 0.1, torch.rand(1, 3, 4, 5), [0], out=out, overwrite=True)
    assert not (out / "examples_8bit").exists()
