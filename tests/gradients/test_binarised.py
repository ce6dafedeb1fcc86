"""Networks of signs, whose repaired gradient helps only if its slopes are as narrow as the budget moves each layer."""

import pytest
import torch
from torch import nn

import unmask
from unmask.attacks.softening import Slopes, Softened, soft_step
from unmask.core.shard import Layer

EPS = 0.001


class Binarised(nn.Module):
    """With a `width`, its signs have the slopes of an expert's attack."""

    def __init__(self, features=256, units=512):
        super().__init__()
        generator = torch.Generator().manual_seed(0)
        shapes = (features, units), (units, units), (units, units), (units, 2)
        self.weights = [torch.randn(shape, generator=generator).sign() / shape[0] ** 0.5 for shape in shapes]

    def forward(self, x, widths=None):
        x = 4 * (x - 0.5)
        for depth, weight in enumerate(self.weights[:-1]):
            inputs = x @ weight + 0.01
            x = inputs.sign()
            if widths:
                soft = (inputs / widths[depth]).sigmoid()
                x = x.detach() + soft - soft.detach()
        return x @ self.weights[-1]


def slope(values, searches):
    x = torch.tensor(values, requires_grad=True)
    with Softened(searches):
        return torch.autograd.grad(soft_step(x).sum(), x)[0]


def sigmoid_slope(values, steepness):
    level = (torch.tensor(values) * steepness).sigmoid()
    return steepness * level * (1 - level)


@pytest.mark.parametrize(("strength", "steepness"), [(1, 2), (2, 1), (0, 8)])
def test_a_step_gets_its_measured_width_and_never_fades_below_a_quarter_of_it(strength, steepness):
    slopes = Slopes({Layer("step", (2,)): [0.5]}, strength)
    assert torch.allclose(slope([[0.25, -0.5]], [(1, slopes)]), sigmoid_slope([[0.25, -0.5]], steepness))


def test_a_lane_without_slopes_keeps_the_repairs_own():
    values, slopes = [[1.0, -3.0], [1.0, -3.0]], Slopes({Layer("step", (2,)): [0.5]}, 1)
    expected = torch.cat([sigmoid_slope(values[:1], 2), sigmoid_slope(values[:1], 2 / 2)])
    assert torch.allclose(slope(values, [(1, slopes), (1, None)]), expected)


def broken_by_expert(model, x, y, restarts=2, steps=50):
    """Tries loose and tight slopes in turn."""
    fooled = torch.zeros(len(x), dtype=torch.bool)
    torch.manual_seed(0)
    for width in [0.5, 0.15, 0.05, 0.015] * restarts:
        change = EPS * (2 * torch.rand_like(x) - 1)
        for step in range(steps):
            scores = model((x + change.requires_grad_()).clamp(0, 1), [width, 3 * width, 6 * width])
            fooled |= scores.argmax(1) != y
            (gradient,) = torch.autograd.grad((scores.sum(1) - 2 * scores.gather(1, y[:, None])[:, 0]).sum(), change)
            change = (change.detach() + EPS * (1 - step / steps) / 2 * gradient.sign()).clamp(-EPS, EPS)
    return fooled


@pytest.mark.slow
def test_the_audit_breaks_what_an_expert_does_with_a_sweep_of_slopes():
    model, x = Binarised().eval(), torch.rand(2000, 256, generator=torch.Generator().manual_seed(1))
    x = x[model(x).diff().abs()[:, 0].topk(20).indices]
    y = model(x).argmax(1)
    by_expert = int(broken_by_expert(model, x, y).sum())
    report = unmask.audit(model, x, y, threat=unmask.Linf(EPS))
    assert report.verdict == "masked"
    assert 0 < by_expert <= report.counts.broken
