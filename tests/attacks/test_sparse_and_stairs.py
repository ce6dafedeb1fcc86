"""The searches for few features, and the slopes of a rounding."""

import numpy as np
import pytest
import torch
from exact import Calls, audit, linear_case, linear_distances
from torch import nn

import unmask
from unmask.attacks.softening import STAIRS, Slopes, Softened, soft_stairs
from unmask.attacks.sparse import BestCorners, FewestCorners, PricedAscent
from unmask.core.case import open_alone
from unmask.core.ledger import Ledger
from unmask.core.shard import Layer, Shard
from unmask.data.reading import read_data


def shrunk(search, threat, model, x, y):
    """The sizes that the search reaches from an example that changes every feature."""
    weight = model[1].weight.detach()
    corners = ((weight[1 - y] - weight[y]) > 0).float()
    with open_alone(model, read_data(x, y, None), threat) as case:
        ledger = Ledger.opened(case, slice(0, len(x)))
        search.attempt(Shard(ledger, case.target), ledger.every_row(), 0, start=corners - x)
    return ledger.size.numpy()


@pytest.mark.parametrize("seed", range(3))
def test_the_fewest_corners_of_a_linear_model_are_found_from_far_away(seed):
    model, x, y = linear_case(seed, shape=(300,), classes=2)
    sizes = shrunk(FewestCorners(steps=30), unmask.L0(1), model, x, y)
    exact = linear_distances(model, x, y, "l0")
    assert (exact <= sizes).all()
    assert sizes.sum() <= exact.sum() + 2


@pytest.mark.parametrize("seed", range(3))
def test_the_best_corners_break_what_is_well_within_the_budget(seed):
    model, x, y = linear_case(seed, shape=(300,), classes=2)
    exact = linear_distances(model, x, y, "l0")
    eps = float(np.sort(exact)[4])
    broken = BestCorners(steps=30)(model, x, y, unmask.L0(eps)).success
    assert broken[exact < eps].all()
    assert not broken[exact > eps].any()


@pytest.mark.parametrize("scale", [1e-6, 1, 1e6])
def test_the_priced_ascent_comes_near_the_distance_at_any_scale_of_scores(scale):
    model, x, y = linear_case(0, shape=(300,), classes=2)
    exact = linear_distances(model, x, y, "l1")
    model[1].weight.data *= scale
    model[1].bias.data *= scale
    sizes = shrunk(PricedAscent(steps=55), unmask.L1(1), model, x, y)
    assert (sizes >= exact * 0.999).all()
    assert sizes.sum() < 1.15 * exact.sum()


@pytest.mark.parametrize("width", [0.02, 0.2, 50])
def test_soft_stairs_keep_a_mean_slope_of_1_and_gather_it_at_the_jumps(width):
    values = torch.linspace(0, 4, 4001)[None].requires_grad_()
    with Softened([(1, Slopes({Layer(STAIRS, (4001,)): [width]}, 1))]):
        climbed = soft_stairs(values)
    slopes = torch.autograd.grad(climbed.sum(), values)[0][0]
    assert torch.equal(climbed, values)
    assert float(slopes.mean()) == pytest.approx(1, rel=0.01)
    assert float(slopes[1000] / slopes[1500]) == pytest.approx(min(np.cosh(0.25 / width), np.cosh(6)) ** 2, rel=0.01)


@pytest.mark.slow
def test_the_budget_goes_to_the_features_that_lie_just_below_a_rounding_s_jump():
    """Ten of 400 features flip for 0.01 each, and the others, which weigh more, for 0.45. Five flips are enough."""
    weights = torch.cat([torch.ones(10), torch.full((390,), 1.2)])
    x = torch.cat([torch.full((10,), 0.49), torch.full((390,), 0.05)]).expand(4, -1)
    model = nn.Sequential(Calls(lambda x: x.round() @ weights), Calls(lambda s: torch.stack([4.5 - s, 0 * s], 1)))
    report = audit(model, 0.15, x, [0] * 4, unmask.L1, effort="standard")
    assert report.counts.broken == 4
    assert all(run.broke == 0 for run in report.attacks if run.access != "gradients")
