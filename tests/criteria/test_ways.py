"""A model without classes can be wrong in several ways, and the one that looks nearest is not always the one."""

import pytest
import torch
from exact import Calls
from torch import nn

import unmask

pytestmark = pytest.mark.slow


def broken(model, x, y, eps, criterion):
    report = unmask.audit(model, x, y, threat=unmask.Linf(eps), criterion=criterion)
    return {row.row for row in report.rows if row.status == "broken"}


def test_a_rounded_output_is_pushed_to_whichever_side_is_within_reach():
    generator = torch.Generator().manual_seed(0)
    x, weights = torch.rand(60, 400, generator=generator), torch.randn(1, 400, generator=generator)
    model, eps = Calls(lambda x: (x @ weights.T).round()), 0.13 / float(weights.abs().sum())
    y = model(x)
    moved = [model((x + side * eps * weights.sign()).clamp(0, 1)) != y for side in (1, -1)]
    assert all(side.sum() >= 4 for side in moved)
    assert broken(model, x, y, eps, unmask.Regression(0.5)) == set((moved[0] | moved[1]).nonzero()[:, 0].tolist())


def test_both_sides_together_break_what_each_side_breaks_alone():
    torch.manual_seed(4)
    model = nn.Sequential(nn.Linear(200, 48), nn.Tanh(), nn.Linear(48, 48), nn.Tanh(), nn.Linear(48, 4)).eval()
    for layer in model[::2]:
        nn.init.kaiming_normal_(layer.weight)
    model[0].weight.data *= 4
    model[0].bias.data -= model[0].weight.data.sum(1) / 2
    x = torch.rand(60, 200)
    y = model(x).detach() + 0.03 * torch.randn(60, 4)
    both, lower, higher = (
        broken(model, x, y, 0.02, unmask.Regression(1.2, side)) for side in ("both", "lower", "higher")
    )
    assert lower - higher and higher - lower
    assert both >= lower | higher
