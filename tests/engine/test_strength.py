"""The default audit's strength on small robust networks, which these tests train themselves.

Each is compared with a far dearer attack that shares no search with the audit: many restarts of a plain loop, towards
every wrong class.
"""

import functools

import pytest
import torch
from torch import nn

import unmask

pytestmark = pytest.mark.slow

ROWS, EPS = 120, 0.15
NETWORKS = {
    "dense": lambda: nn.Sequential(
        nn.Flatten(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10)
    ),
    "convolutional": lambda: nn.Sequential(
        nn.Conv2d(1, 8, 3, padding=1),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(128, 32),
        nn.ReLU(),
        nn.Linear(32, 10),
    ),
}


def step(gradient, order):
    if order == torch.inf:
        return gradient.sign()
    return gradient / gradient.flatten(1).norm(dim=1).clamp(min=1e-12).view(-1, 1, 1, 1)


def projected(x, point, eps, order):
    change = point - x
    if order == torch.inf:
        change = change.clamp(-eps, eps)
    else:
        change = change * (eps / change.flatten(1).norm(dim=1).clamp(min=eps)).view(-1, 1, 1, 1)
    return (x + change).clamp(0, 1)


@pytest.fixture(scope="module")
def trained(all_digits):
    @functools.cache
    def train(name):
        """With one step from a random start, which leaves a rougher loss than many steps do."""
        torch.manual_seed(0)
        model, x, y = NETWORKS[name](), all_digits[0][300:], all_digits[1][300:]
        optimiser = torch.optim.Adam(model.parameters(), 5e-3)
        for _ in range(500):
            rows = torch.randint(len(x), (128,))
            point = projected(x[rows], x[rows] + EPS * (2 * torch.rand(128, 1, 8, 8) - 1), EPS, torch.inf)
            loss = nn.functional.cross_entropy(model(point.requires_grad_()), y[rows])
            point = projected(x[rows], point + 1.25 * EPS * torch.autograd.grad(loss, point)[0].sign(), EPS, torch.inf)
            optimiser.zero_grad()
            nn.functional.cross_entropy(model(point.detach()), y[rows]).backward()
            optimiser.step()
        return model.eval().requires_grad_(False)

    return train


@functools.cache
def broken_by_brute_force(model, x, y, eps, order, restarts=3, steps=40):
    """2,160 passes a row."""
    torch.manual_seed(0)
    shifts = torch.arange(1, 10).repeat_interleave(len(x))
    lanes, labels = x.repeat(9, 1, 1, 1), y.repeat(9)
    fooled = torch.zeros(len(lanes), dtype=torch.bool)
    for _ in range(restarts):
        point = projected(lanes, lanes + eps * (2 * torch.rand_like(lanes) - 1), eps, order)
        for number in range(steps):
            scores = model(point := point.detach().requires_grad_())
            fooled |= scores.argmax(1) != labels
            lead = scores.gather(1, ((labels + shifts) % 10)[:, None]) - scores.gather(1, labels[:, None])
            direction = step(torch.autograd.grad(lead.sum(), point)[0], order)
            point = projected(lanes, point + eps * (1 - number / steps) / 2 * direction, eps, order)
    return fooled.view(9, -1).any(0) & (model(x).argmax(1) == y)


@pytest.fixture(scope="module")
def rows(all_digits):
    return all_digits[0][:ROWS], all_digits[1][:ROWS]


def missed(report, model, rows, threat):
    broken = broken_by_brute_force(model, *rows, threat.eps, threat.order)
    assert 0.1 * ROWS < broken.sum() < 0.8 * ROWS
    return int(broken.sum()) - report.counts.broken


@pytest.mark.parametrize("name", NETWORKS)
@pytest.mark.parametrize("threat", [unmask.Linf(EPS), unmask.L2(0.6)], ids=lambda threat: threat.name)
@pytest.mark.parametrize(
    ("effort", "most_missed", "most_passes"),
    [("quick", 3, 100), ("standard", 0, 250), pytest.param("thorough", 0, 1500, marks=pytest.mark.long)],
)
def test_gradients_break_what_brute_force_does(name, threat, effort, most_missed, most_passes, trained, rows):
    report = unmask.audit(trained(name), *rows, threat=threat, effort=effort)
    assert report.verdict == "consistent"
    assert missed(report, trained(name), rows, threat) <= most_missed
    assert report.cost.forward + report.cost.backward <= most_passes * ROWS


@pytest.mark.long
@pytest.mark.parametrize(("access", "most_missed"), [("scores", 3), ("labels", 10)])
def test_queries_break_most_of_those(access, most_missed, trained, rows):
    model, threat = trained("dense"), unmask.Linf(EPS)
    report = unmask.audit(model, *rows, threat=threat, access=access, max_queries=1000 * ROWS)
    assert (report.complete, report.verdict) == (True, "consistent")
    assert missed(report, model, rows, threat) <= most_missed
