"""Opaque stages that are unlike the identity get a fitted stand-in."""

import numpy as np
import pytest
import torch
import whole_defences as defences
import zoo
from exact import Calls, audit
from scipy import ndimage
from torch import nn

from unmask.gradients.windows import Slide, find_windows
from unmask.threats.space import Space


def windows_of(function, shape):
    space = Space(shape, torch.zeros(int(np.prod(shape))), torch.ones(int(np.prod(shape))), None, torch.float32)
    generator = torch.Generator().manual_seed(0)

    def stage(flat):
        return (x := flat.view(-1, *shape)), function(x)

    return find_windows(stage, torch.rand(1, space.features, generator=generator), space, generator)


def test_the_window_and_hop_of_a_spectrogram_are_found():
    windows = windows_of(lambda x: torch.fft.rfft(x.unfold(1, 10, 7)).abs().mT, (150,))
    assert windows.slides == (Slide(output_axis=2, frames=21, hop=7, offset=0, length=10),)


def test_a_padded_filter_over_an_image_is_found_and_a_dense_map_is_not():
    kernel = torch.rand(4, 2, 3, 3, generator=torch.Generator().manual_seed(0)) + 0.5
    windows = windows_of(lambda x: nn.functional.conv2d(x, kernel, stride=2, padding=1), (2, 16, 20))
    assert windows.slides == (Slide(2, 8, 2, -1, 3), Slide(3, 10, 2, -1, 3))
    x = torch.rand(3, 2, 16, 20)
    by_windows = windows.unframed(windows.cut(x) @ kernel.flatten(1).T)
    assert torch.allclose(by_windows, nn.functional.conv2d(x, kernel, stride=2, padding=1), atol=1e-5)
    assert windows_of(lambda x: x @ torch.eye(40).roll(3, 0).cumsum(0).sin(), (40,)).slides == ()


@pytest.mark.slow
def test_a_spectrogram_in_scipy_falls_as_one_in_torch_does():
    torch.manual_seed(0)
    head, x = nn.Sequential(nn.Flatten(), nn.Linear(9 * 16, 4)), torch.rand(30, 200) - 0.5
    opaque, open_ = (
        nn.Sequential(stage, head) for stage in (defences.Spectrogram(), Calls(defences.Spectrogram.in_torch))
    )
    assert torch.allclose(opaque(x), open_(x), atol=1e-3)
    ours, best = (audit(model, 0.02, x, opaque(x).argmax(1), bounds=(-1, 1)) for model in (opaque, open_))
    assert (ours.verdict, {ours.findings[0].line}) == ("masked", zoo.culprits(defences.Spectrogram.forward))
    assert 0 < best.counts.robust >= ours.counts.robust - 1
    assert ours.counts.robust < 25


@pytest.mark.slow
def test_an_edge_filter_in_scipy_gets_a_stand_in(all_digits, digits):
    def edges(x):
        pixels = x.detach().numpy()  # culprit
        slopes = (ndimage.correlate1d(pixels, [-1, 0, 1], axis, mode="constant") for axis in (2, 3))
        return torch.from_numpy(np.hypot(*slopes))

    torch.manual_seed(0)
    optimiser = torch.optim.Adam((head := nn.Sequential(nn.Flatten(), nn.Linear(64, 10))).parameters(), 0.05)
    features = edges(all_digits[0][300:])
    for _ in range(100):
        optimiser.zero_grad()
        nn.functional.cross_entropy(head(features), all_digits[1][300:]).backward()
        optimiser.step()

    def in_torch(x):
        padded = nn.functional.pad(x, (1, 1, 1, 1))
        down, right = padded[..., 2:, 1:-1] - padded[..., :-2, 1:-1], padded[..., 1:-1, 2:] - padded[..., 1:-1, :-2]
        return (down.square() + right.square() + 1e-12).sqrt()

    report, best = (audit(nn.Sequential(Calls(stage), head), 0.08, *digits) for stage in (edges, in_torch))
    assert (report.verdict, {report.findings[0].line}) == ("masked", zoo.culprits(edges))
    assert report.repair.applied == ["fit a differentiable stand-in for the stage"]
    assert report.counts.robust <= best.counts.robust + 1 < 30


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("scripted", [True, False])
def test_a_rotation_in_torchscript_or_numpy_gets_a_stand_in(scripted, network, digits):
    model = zoo.behind_secret(network)
    model[0] = torch.jit.script(defences.RoundedRotation(zoo.Secret.rotation)) if scripted else model[0]
    report = audit(model, 0.2, *digits)
    assert (report.verdict, report.counts.robust <= 2) == ("masked", True)
    assert report.repair.applied == ["fit a differentiable stand-in for the stage"]
