"""Audits of many kinds on a device other than the CPU, each of which must replay on the CPU.

`python -m tests.on_device [--no-float64] [NAME ...]` runs them on the stand-in of benchmarks/other_device.py.
"""

import sys
import tempfile

import numpy as np
import torch
from sklearn.datasets import load_digits
from torch import nn

import unmask
from tests import whole_defences
from tests.exact import Calls


def trained(model, x, y):
    optimiser = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(60):
        optimiser.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        optimiser.step()
    optimiser.zero_grad()
    return model.eval()


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.cells, self.head = nn.LSTM(8, 24, batch_first=True), nn.Linear(24, 10)

    def forward(self, x):
        return self.head(self.cells(x[:, 0])[0][:, -1])


class Shifted(nn.Module):
    """It holds a tensor that is no buffer."""

    def __init__(self):
        super().__init__()
        self.shift = torch.full((8, 8), 0.01)

    def forward(self, x):
        return x - self.shift


class Neighbours(nn.Module):
    def __init__(self, network, x, y):
        super().__init__()
        self.trunk, self.bank, self.labels = network[:3], network[:3](x).detach(), y

    def forward(self, x):
        nearest = torch.cdist(self.trunk(x), self.bank).argmin(1)
        return torch.eye(10, device=x.device)[self.labels[nearest]]


class HeadInNumPy(nn.Module):
    def __init__(self, network):
        super().__init__()
        self.trunk, self.weights = network[:3], [part.detach().numpy() for part in network[3].parameters()]

    def forward(self, x):
        scores = self.trunk(x).detach().cpu().numpy() @ self.weights[0].T + self.weights[1]
        return torch.from_numpy(np.eye(10, dtype=np.float32)[scores.argmax(1)])


def through_numpy(x):
    return torch.from_numpy(np.round(x.detach().cpu().numpy() * 16) / 16).to(x.device)


def rotated_in_numpy(x):
    return torch.from_numpy(np.tanh(x.detach().cpu().numpy().reshape(len(x), 64) @ ROTATION)).to(x.device)


ROTATION = np.linalg.qr(np.random.default_rng(0).normal(size=(64, 64)))[0].astype(np.float32)
DIGITS = load_digits()
X, Y = torch.tensor(DIGITS.images[:600, None] / 16, dtype=torch.float32), torch.tensor(DIGITS.target[:600])


def plain(*front):
    torch.manual_seed(0)
    layers = nn.Sequential(nn.Flatten(), nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10))
    return trained(nn.Sequential(*front, layers) if front else layers, X, Y)


# The model, the verdict, and any options.
AUDITS = {
    "plain": lambda: (plain(Shifted()), "consistent", {}),
    "grid": lambda: (plain(), "consistent", {"levels": 17}),
    "l2": lambda: (plain(), "consistent", {"threat": unmask.L2(0.4)}),
    "l1": lambda: (plain(), "consistent", {"threat": unmask.L1(1.5)}),
    "l0": lambda: (plain(), "consistent", {"threat": unmask.L0(2)}),
    "proofs": lambda: (plain(Shifted()), "consistent", {"prove": True}),
    "elastic": lambda: (plain(), "consistent", {"threat": unmask.Elastic(0.3)}),
    "labels": lambda: (plain(), "consistent", {"access": "labels", "rows": slice(0, 2)}),
    "recurrent": lambda: (trained(Recurrent(), X, Y), "consistent", {}),
    "numpy": lambda: (plain(Calls(through_numpy)), "masked", {"rows": slice(0, 4)}),
    "fitted stage": lambda: (plain(Calls(rotated_in_numpy)), "masked", {}),
    "random": lambda: (plain(Calls(lambda x: x + 0.01 * torch.randn_like(x))), "consistent", {}),
    "neighbours": lambda: (Neighbours(plain(), X[20:200], Y[20:200]), "masked", {}),
    "fitted head": lambda: (HeadInNumPy(plain()), "masked", {}),
    "detector": lambda: (plain(), "consistent", {"defenses": [unmask.defenses.ConfidenceThreshold()]}),
    "inner loop": lambda: (whole_defences.AntiAdversary(plain()), "masked", {"threat": unmask.Linf(0.12)}),
}


def check(name, device):
    torch.manual_seed(0)
    model, verdict, options = AUDITS[name]()
    options = {"threat": unmask.Linf(0.07), "rows": slice(0, 12), "effort": "quick"} | options
    with tempfile.TemporaryDirectory() as folder:
        report = unmask.audit(model, X, Y, device=device, out=folder, **options)
        assert (report.verdict, report.device) == (verdict, str(device)), (
            report.verdict,
            report.device,
            report.findings,
        )
        assert report.counts.proved != 0
        assert (result := unmask.verify(folder, model, X, Y, device="cpu")), result.problems
    return report


if __name__ == "__main__":
    from benchmarks import other_device

    torch.set_num_threads(1)
    elsewhere = other_device.install()
    other_device.Elsewhere.has_float64 = "--no-float64" not in sys.argv
    names = [name for name in sys.argv[1:] if name != "--no-float64"]
    for name in names or [name for name in AUDITS if name != "recurrent"]:  # which needs cuDNN
        check(name, elsewhere)
        print(name, flush=True)
