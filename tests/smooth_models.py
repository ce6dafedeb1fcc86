"""Linear models for audits with few queries, with rows of which exactly the even ones can be broken."""

import copy
import math

import numpy as np
import torch
from exact import linear_distances
from scipy import fft
from torch import nn

ROWS = 8
NEAR, FAR = 0.45, 1.1  # in budgets: half of the rows lie at each distance


def scene(shape, norm, eps, seed=0, waves=60):
    """A model that is sensitive to low frequencies, as networks are, and rows of which the even ones can be broken."""
    rng, features = np.random.default_rng(seed), math.prod(shape)
    radius = np.linalg.norm(np.indices(shape).reshape(len(shape), -1), axis=0)
    spectrum = rng.normal(size=features) * np.where(radius <= np.sort(radius)[min(waves, features - 1)], 1, 1e-3)
    weight = torch.tensor(fft.idctn(spectrum.reshape(shape), norm="ortho")).flatten().float()
    weight *= 3 / eps / weight.norm(1 if norm == "linf" else 2)  # the budget is worth three logits
    model = nn.Sequential(nn.Flatten(), nn.Linear(features, 2)).requires_grad_(False)
    model[1].weight[:], model[1].bias[:] = torch.stack([0 * weight, weight]), torch.tensor([0, -0.5 * weight.sum()])
    x, y = torch.tensor(rng.uniform(0.4, 0.6, (ROWS, features))).float(), torch.arange(ROWS) // 2 % 2
    wanted = 3 * torch.tensor([NEAR, FAR]).repeat(ROWS // 2) * (2 * y - 1)
    x += (wanted - model(x)[:, 1])[:, None] * weight / weight.square().sum()
    x = ((x * 255).round() / 255).view(ROWS, *shape)
    assert list(linear_distances(model, x, y, norm) < eps) == [True, False] * (ROWS // 2)
    return model, x, y


def noisy_copy(model, seed, noise):
    other, generator = copy.deepcopy(model), torch.Generator().manual_seed(seed)
    weight = other[1].weight
    weight += noise * weight[1].std() * torch.randn(weight.shape, generator=generator) / math.sqrt(2)
    other[1].bias[:] = -0.5 * weight.sum(1)
    return other
