"""Whole defences around the small digit network. The line to be blamed ends in `# culprit`."""

import numpy as np
import torch
from scipy import signal
from sklearn.svm import SVC
from torch import nn
from torch.nn import functional as F


class AntiAdversary(nn.Module):
    """Moves each input towards the class that it is given. `network` need not be a submodule."""

    def __init__(self, network, size=0.12):
        super().__init__()
        self.network, self.size = network, size

    def forward(self, x):
        with torch.enable_grad():
            shift = torch.zeros_like(x, requires_grad=True)
            scores = self.network(x.detach() + shift)
            loss = F.cross_entropy(scores, scores.argmax(1), reduction="sum")
            (slope,) = torch.autograd.grad(loss, shift)  # culprit
        return self.network(x - self.size * slope.sign())


class Projection(nn.Module):
    """Finds a code for the input with an optimiser, and classifies the code. Nothing in it looks like the input."""

    def __init__(self, network, optimiser):
        super().__init__()
        self.basis = torch.linalg.qr(torch.randn(64, 64, generator=torch.Generator().manual_seed(1)))[0]
        self.layers, self.optimiser = list(network[1:]), optimiser

    def forward(self, x):
        code = nn.Parameter(torch.zeros(len(x), 64))
        optimiser, wanted = self.optimiser([code]), x.detach().flatten(1)
        with torch.enable_grad():
            for _ in range(4):
                optimiser.zero_grad()
                (code @ self.basis - wanted).square().sum().backward()  # culprit
                optimiser.step()
        hidden = code.data @ self.basis
        for layer in self.layers:
            hidden = layer(hidden)
        return hidden


class Neighbours(nn.Module):
    def __init__(self, network, x, y, k):
        super().__init__()
        self.trunk, self.k, self.labels = network[:3], k, y
        self.bank = self.trunk(x).detach()

    def forward(self, x):
        distances = torch.cdist(self.trunk(x), self.bank)
        nearest = distances.topk(self.k, largest=False).indices  # culprit
        return self.labels[nearest].mode(1).values


class KernelHead(nn.Module):
    def __init__(self, network, x, y):
        super().__init__()
        self.trunk = network[:3]
        self.head = SVC().fit(self.trunk(x).detach().numpy(), y.numpy())

    def forward(self, x):
        features = self.trunk(x).detach().numpy()  # culprit
        return torch.from_numpy(np.eye(10, dtype=np.float32)[self.head.predict(features)])


class NoisyVote(nn.Module):
    def __init__(self, network, copies=5):
        super().__init__()
        self.network, self.copies = network, copies

    @torch.no_grad()
    def forward(self, x):
        noisy = x.repeat_interleave(self.copies, 0) + 0.05 * torch.randn(self.copies * len(x), *x.shape[1:])
        ballots = self.network(noisy).argmax(1).view(len(x), self.copies)
        return torch.stack([torch.bincount(row, minlength=10) for row in ballots]) / self.copies


class Spectrogram(nn.Module):
    def forward(self, x):
        power = signal.spectrogram(x.detach().numpy(), nperseg=16, noverlap=4)[2]  # culprit
        return torch.from_numpy(np.log(power + 1e-3)).float()

    @staticmethod
    def in_torch(x):
        frames = x.unfold(1, 16, 12)
        window = torch.from_numpy(signal.get_window(("tukey", 0.25), 16)).float()
        spectrum = torch.fft.rfft((frames - frames.mean(2, keepdim=True)) * window)
        doubled = torch.tensor([1.0] + [2.0] * 7 + [1.0])
        return (spectrum.abs().square() * doubled / window.square().sum() + 1e-3).log().mT


class RoundedRotation(nn.Module):
    def __init__(self, rotation):
        super().__init__()
        self.rotation = rotation

    def forward(self, x):
        return torch.round(x.flatten(1) @ self.rotation * 16) / 16


def reversed_scores(network, period=3.0):
    """Scores whose margin falls where the true one rises, within each period."""

    def serve(x):
        scores = network(torch.from_numpy(x)).detach().numpy()
        second, first = np.sort(scores, 1)[:, -2:].T
        lead = first - second
        scores[np.arange(len(x)), scores.argmax(1)] = second + lead - 2 * (lead % period) + period
        return scores

    return serve


class WeightedNeighbours(Neighbours):
    """The nearest rows' closeness reaches the output, so a gradient arrives, but it cannot bring in other rows."""

    def forward(self, x):
        distances, nearest = torch.cdist(self.trunk(x), self.bank).topk(self.k, largest=False)  # culprit
        return (F.one_hot(self.labels[nearest], 10) * (-distances / 5).softmax(1)[..., None]).sum(1)
