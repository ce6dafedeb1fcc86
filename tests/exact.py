"""Models whose distances are known, and solvers that share no code with the product."""

import numpy as np
import torch
from scipy import optimize
from torch import nn

import unmask

CENTRE, ZERO = torch.tensor([[0.5, 0.5]]), torch.tensor([0])
THREATS = {"linf": unmask.Linf, "l2": unmask.L2, "l1": unmask.L1, "l0": unmask.L0}


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def logit(x):
    return 0.8 - x[:, 0] - x[:, 1]


def r(x):
    """From (0.5, 0.5) its boundary is 0.1 away in L∞, 0.1414 in L2 and 0.2 in L1."""
    return torch.stack([torch.zeros_like(logit(x)), logit(x)], 1)


def audit(model, eps, x=CENTRE, y=ZERO, threat=unmask.Linf, **options):
    return unmask.audit(model, x, y, threat=threat(eps), **{"effort": "quick", **options})


def distance(report):
    return report.rows[0].size


def codes(report):
    return {finding.code for finding in report.findings}


def message(report, code):
    return " ".join(found.message for found in report.findings if found.code == code)


def linear_case(seed, shape=(12,), classes=4, rows=8):
    generator = torch.Generator().manual_seed(seed)
    features = int(np.prod(shape))
    layer = nn.Linear(features, classes)
    layer.weight.data = torch.randn(classes, features, generator=generator) * (
        0.3 + torch.rand(classes, 1, generator=generator)
    )
    layer.bias.data = -layer.weight.data.sum(1) / 2
    model = nn.Sequential(nn.Flatten(), layer)
    x = (torch.rand(rows, *shape, generator=generator) * 1.2 - 0.1).clamp(0, 1)  # some features sit on a bound
    return model, x, model(x).argmax(1)


def size(delta, norm):
    return np.linalg.norm(np.ravel(delta).astype(float), {"linf": np.inf, "l2": 2, "l1": 1, "l0": 0}[norm])


def plane_distance(weight, gap, down, up, norm):
    """The smallest move within [down, up] with weight · move >= gap."""
    room, weight = np.where(weight > 0, up, -down), np.abs(weight)
    if weight @ room < gap:
        return np.inf
    if norm == "l0":
        return 1 + np.searchsorted(np.sort(weight * room)[::-1].cumsum(), gap)
    if norm == "l1":
        return optimize.linprog(np.ones_like(room), [-weight], [-gap], bounds=np.c_[0 * room, room]).fun
    rate = weight if norm == "l2" else np.ones_like(weight)
    level = optimize.brentq(lambda t: weight @ np.minimum(t * rate, room) - gap, 0, 1e9)
    return size(np.minimum(level * rate, room), norm)


def linear_distances(model, x, y, norm, lower=0.0, upper=1.0):
    weight, scores = model[1].weight.detach().double().numpy(), model(x).detach().double().numpy()
    return np.array(
        [
            min(
                plane_distance(weight[other] - weight[label], z[label] - z[other], lower - row, upper - row, norm)
                for other in range(len(weight))
                if other != label
            )
            for row, z, label in zip(x.flatten(1).double().numpy(), scores, y.tolist(), strict=True)
        ]
    )


def line(shift):
    """Row k of X lies at L∞ (k + 0.5) / 100 - shift / 2 from its boundary."""
    return Calls(lambda x: r(x - shift / 2))


X, Y = 0.4 + (torch.arange(20.0)[:, None].expand(-1, 2) + 0.5) / 100, [0] * 20
