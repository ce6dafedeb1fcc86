"""Projections and shortest moves, against general-purpose solvers."""

import itertools

import numpy as np
import pytest
import torch
from exact import THREATS, plane_distance, size
from scipy import optimize

import unmask
from unmask.threats import Space


def problem(seed, features=6, rows=12, dtype=torch.float64, levels=None):
    generator = torch.Generator().manual_seed(seed)

    def uniform(*shape):
        return torch.rand(*shape, generator=generator, dtype=dtype)

    lower = -uniform(features)
    upper = lower + 2 * uniform(features)
    space = Space((features,), lower, upper, upper - lower, dtype, levels)
    x = space.on_grid(space.clip(lower + (1.4 * uniform(rows, features) - 0.2) * space.width))
    delta = (uniform(rows, features) - 0.5) * 4 * uniform(rows, 1)
    return space.around(x, 0.05 + 2.5 * uniform(rows) ** 2), delta, generator


def nearest_by_solver(delta, down, up, radius, norm):
    if norm == "linf":
        return np.clip(delta, np.maximum(down, -radius), np.minimum(up, radius))
    if norm == "l0":
        masks = (mask for mask in itertools.product([0, 1], repeat=len(delta)) if sum(mask) <= radius)
        return min((np.clip(delta, down, up) * mask for mask in masks), key=lambda point: size(point - delta, "l2"))
    power, room = 2 if norm == "l2" else 1, np.where(delta > 0, up, -down)
    solved = optimize.minimize(
        lambda v: ((v - np.abs(delta)) ** 2).sum(),
        0 * delta,
        bounds=np.c_[0 * room, room],
        constraints={"type": "ineq", "fun": lambda v: radius**power - (v**power).sum()},
        tol=1e-13,
    )
    return solved.x * np.sign(delta)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("norm", THREATS)
def test_projections_are_feasible_and_nearest(norm, seed):
    region, delta, _ = problem(seed)
    projected = THREATS[norm](1).project(delta, region)
    for ours, given, down, up, (radius,) in zip(
        *(t.numpy() for t in (projected, delta, region.down, region.up, region.radius)), strict=True
    ):
        assert size(ours, norm) <= radius + 1e-12
        assert ((ours >= down) & (ours <= up)).all()
        assert size(ours - given, "l2") <= size(nearest_by_solver(given, down, up, radius, norm) - given, "l2") + 1e-6


@pytest.mark.parametrize("norm", THREATS)
def test_single_precision_projects_as_double_does_on_large_inputs(norm):
    region, delta, _ = problem(0, features=3000)
    space = region.space
    single = Space(space.shape, space.lower.float(), space.upper.float(), space.width.float(), torch.float32)
    ours = THREATS[norm](1).project(delta.float(), single.around(region.x.float(), region.radius[:, 0].float()))
    assert torch.allclose(ours.double(), THREATS[norm](1).project(delta, region), atol=1e-4)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("norm", THREATS)
def test_shortest_moves_are_exact(norm, seed):
    region, weight, _ = problem(seed, features=200)
    gap = region.radius * weight.abs().sum(1, keepdim=True) / 12
    moves = THREATS[norm](1).shortest_move(weight, gap, region)
    for move, w, (needed,), down, up in zip(
        *(t.numpy() for t in (moves, weight, gap, region.down, region.up)), strict=True
    ):
        assert move @ w >= needed * (1 - 1e-9)
        assert size(move, norm) == pytest.approx(plane_distance(w, needed, down, up, norm), rel=1e-6)


@pytest.mark.parametrize("norm", THREATS)
def test_noise_has_the_right_norm(norm):
    region, _, generator = problem(0, features=300)
    threat = THREATS[norm](1)
    region = region.with_radius(torch.full((len(region),), 0.2 if norm == "linf" else 3.0).double())
    noise = threat.extreme(region, generator)
    assert torch.allclose(threat.size(noise), region.radius[:, 0])
    assert torch.equal(noise, region.clip(noise))


@pytest.mark.parametrize("norm", THREATS)
def test_a_grid_keeps_the_budget_and_uses_it(norm):
    region, delta, _ = problem(1, features=400, levels=16)
    threat = THREATS[norm](1)
    region = region.with_radius(torch.full((len(region),), 0.2 if norm == "linf" else 2.0).double())
    stored = threat.render(threat.project(100 * delta, region), region)
    assert torch.equal(stored, region.space.on_grid(stored))
    used = threat.measure(stored, region.x, region.space) / region.radius[:, 0]
    assert ((used <= 1 + 1e-6) & (used > 0.9)).all()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("norm", ["linf", "l2", "l1"])
def test_settling_never_passes_the_budget(norm, dtype):
    generator = torch.Generator().manual_seed(0)
    space = Space((500,), torch.zeros(500), torch.full((500,), 255.0), torch.full((500,), 255.0), dtype)
    x, threat = space.storable(255 * torch.rand(20, 500, generator=generator)), THREATS[norm](77.7)
    region = space.around(x, threat.eps)
    stored = threat.settle(threat.render(threat.extreme(region, generator), region), x, threat.eps, space)
    assert torch.equal(stored, space.storable(stored))
    sizes = threat.measure(stored, x, space)
    assert 0.8 * threat.eps < sizes.min() <= sizes.max() <= threat.eps


@pytest.mark.parametrize("eps", [-1, float("nan"), float("inf"), "8/255", None])
def test_bad_budgets_are_refused(eps):
    with pytest.raises(unmask.InputError, match="eps"):
        unmask.Linf(eps)
