"""What saves time must not change the answer."""

import shutil

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from zoo import Wrapped

import unmask
from unmask.attacks.smoothed_ascent import SmoothedAscent
from unmask.attacks.softening import Slopes, Softened, measure_widths
from unmask.core.case import open_case
from unmask.core.shard import Layer
from unmask.data.dataset import Dataset
from unmask.options import Setup

THREAT = unmask.Linf(0.1)


def codes(report):
    return [finding.code for finding in report.findings]


@pytest.mark.parametrize("relu", [F.relu, torch.relu, nn.ReLU(inplace=True), torch.Tensor.relu_])
def test_soft_slopes_leave_the_forward_pass_exact(relu):
    x = torch.tensor([[-1.0, 0.0, 2.0]], requires_grad=True)
    with Softened([(1, Slopes({Layer("relu", (3,)): [0.5]}, strength=4))]):
        out = relu(x * 1)
    out.sum().backward()
    assert out.tolist() == [[0, 0, 2]]
    assert torch.allclose(x.grad, torch.sigmoid(x / 2))


def test_each_layer_gets_the_width_by_which_its_input_moved():
    model, x = Wrapped(lambda x: (5 * (2 * x).relu()).relu()), torch.full((4, 2), 0.5)
    with open_case(model, Dataset.from_arrays(x, torch.zeros(4, dtype=int)), THREAT, Setup(output="logits")) as case:
        assert measure_widths(case.target, x, x + 0.25) == {("relu", (2,)): [0.5, 2.5]}


def test_soft_slopes_wake_a_dead_unit():
    def scores(x):
        return torch.stack([torch.ones(len(x)), 10 * (x.sum(1, keepdim=True) - 4.6).relu()[:, 0]], 1)

    x, y = torch.full((4, 8), 0.5), torch.zeros(4, dtype=int)
    assert not SmoothedAscent(steps=10)(Wrapped(scores), x, y, THREAT, output="logits").success.any()
    assert SmoothedAscent(steps=10, soften=0.7)(Wrapped(scores), x, y, THREAT, output="logits").success.all()


@pytest.fixture(scope="module")
def convolutional():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(144, 5)).eval()
    x = torch.rand(24, 3, 8, 8)
    return model, x, model(x).argmax(1)


@pytest.mark.slow
def test_examples_found_in_bfloat16_replay_in_full_precision(convolutional, tmp_path):
    threat = unmask.Linf(0.01)
    full = unmask.audit(*convolutional, threat=threat, precision="full", device="cpu")
    halved = unmask.audit(*convolutional, threat=threat, precision="bfloat16", device="cpu", out=tmp_path)
    assert (full.arithmetic.precision, halved.arithmetic.precision) == ("full", "bfloat16")
    assert 0.98 <= halved.arithmetic.agreement < 1
    assert halved.counts == full.counts
    assert 0 < full.counts.broken < 24
    assert unmask.verify(tmp_path, *convolutional)


def test_bfloat16_is_dropped_where_its_gradients_disagree():
    model = nn.Linear(16, 2)
    with torch.no_grad():
        model.weight.copy_(1 + 1e-3 * torch.randn(2, 16, generator=torch.Generator().manual_seed(0)))
        model.bias.zero_()
    x = torch.rand(12, 16)
    report = unmask.audit(model, x, model(x).argmax(1), threat=THREAT, precision="bfloat16", effort="quick")
    assert report.arithmetic.precision == "full"
    assert "cosine" in report.arithmetic.refused["precision"]
    assert "option-dropped" in codes(report)


def test_a_model_that_refuses_channels_last_runs_without(convolutional):
    model, x, y = convolutional
    calls = []  # which keep the view from being fused with the layers
    viewing = Wrapped(
        model[3], before=nn.Sequential(model[:2], Wrapped(lambda x: calls.append(1) or x.view(len(x), -1)))
    )
    reports = [unmask.audit(m, x, y, threat=unmask.Linf(0.01), effort="quick", device="cpu") for m in (model, viewing)]
    assert [report.arithmetic.channels_last for report in reports] == [True, False]
    assert all(report.arithmetic.fused for report in reports)
    assert reports[0].counts == reports[1].counts
    assert "option-dropped" not in codes(reports[1])


@pytest.mark.skipif(not shutil.which("g++"), reason="torch.compile needs a C++ compiler")
@pytest.mark.slow
@pytest.mark.long
def test_compiled_searches_find_the_same_rows(network, digits):
    plain, compiled = (
        unmask.audit(network, *digits, threat=THREAT, effort="quick", compile=on) for on in (False, True)
    )
    assert compiled.arithmetic.compiled
    assert compiled.counts == plain.counts


def test_an_option_that_cannot_apply_is_reported(network, digits):
    masked = Wrapped(network, before=lambda x: torch.round(x * 16) / 16)
    report = unmask.audit(masked, *digits, threat=THREAT, effort="quick", compile=True)
    assert not report.arithmetic.compiled
    assert {"masked-gradient", "option-dropped"} <= set(codes(report))
    with pytest.raises(unmask.InputError, match="bfloat16"):
        unmask.audit(network, *digits, threat=THREAT, precision="bfloat")
