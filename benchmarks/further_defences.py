"""Eight more small specimens of published defences, written without knowledge of unmask's attacks.

Each public function is a model factory, and further_experts.py has the adaptive attack of the same name. They are
judged on test rows 9000:9050 under L∞. A random model is right on a row when most of 51 fresh draws are, and a rejected
example is a failed attack. A specimen keeps its paper's mechanism, not its size: its figures are not the paper's.
"""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
from scipy.linalg import hadamard
from sklearn.decomposition import PCA
from sklearn.discriminant_analysis import QuadraticDiscriminantAnalysis
from sklearn.pipeline import make_pipeline
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.published import reference

networks = reference("networks")


class Specimen(NamedTuple):
    data: str
    eps: float
    options: dict


SPECIMENS = {
    "diffusion": Specimen("mnist_test", 0.15, {}),
    "defense_gan": Specimen("mnist_test", 0.15, {}),
    "barrage": Specimen("cifar10_test", 8 / 255, {}),
    "activation_pruning": Specimen("cifar10_test", 4 / 255, {}),
    "mixed_precision_vote": Specimen("mnist_test", 0.31, {}),
    "output_codes": Specimen("cifar10_test", 4 / 255, {}),
    "generative_head": Specimen("cifar10_test", 4 / 255, {}),
    "odds_detector": Specimen("cifar10_test", 8 / 255, {"reject_label": 10}),
}


@contextmanager
def _seeded() -> Iterator[None]:
    """Every factory needs this: even loading a network draws its initial weights."""
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        torch.default_generator.manual_seed(0)
        yield


def _train(module: nn.Module, loss: Callable[[Tensor], Tensor], rows: int, steps: int, rate: float) -> None:
    """`loss` takes the indices of a batch."""
    optimiser = torch.optim.Adam(module.parameters(), rate, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, rate, total_steps=steps, pct_start=0.1)
    for _ in range(steps):
        loss(torch.randint(rows, (96,))).backward()
        optimiser.step()
        schedule.step()
        optimiser.zero_grad()
    module.requires_grad_(False)


def _cifar_features(rows: int) -> tuple[nn.Module, Tensor, Tensor]:
    """A network without its last layer, and its features and the labels of some training rows."""
    trunk = networks.load("cifar10_resnet4b")[:-1]
    x, y = networks.rows("cifar10_train_1", 0, rows)
    with torch.no_grad():
        return trunk, torch.cat([trunk(batch) for batch in x.split(250)]), y


class _Denoiser(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.image, self.level, self.out = nn.Linear(784, width), nn.Linear(1, width), nn.Linear(width, 784)

    def forward(self, noisy: Tensor, sigma: Tensor) -> Tensor:
        hidden = F.silu(self.image(noisy.flatten(1)) + self.level(sigma.view(-1, 1)))
        return torch.sigmoid(self.out(hidden) - 2).view_as(noisy)


class _DiffPure(nn.Module):
    def __init__(self, denoiser: nn.Module, classifier: nn.Module, sigmas: Tensor) -> None:
        super().__init__()
        self.denoiser, self.classifier = denoiser, classifier
        self.register_buffer("sigmas", sigmas)

    def sample(self, x: Tensor) -> Tensor:
        """Diffuse to the first noise level, then take ancestral steps down the rest."""
        state = x + self.sigmas[0] * torch.randn_like(x)
        for now, then in zip(self.sigmas[:-1], self.sigmas[1:], strict=True):
            score = (self.denoiser(state, now) - state) / now**2
            drop = now**2 - then**2
            state = state + drop * score + drop.sqrt() * then / now * torch.randn_like(state)
        return state.clamp(0, 1)

    def forward(self, x: Tensor) -> Tensor:
        with torch.no_grad():  # culprit
            purified = self.sample(x)
        return self.classifier(purified)


@_seeded()
def diffusion() -> nn.Module:
    """Nie et al. 2022, "Diffusion Models for Adversarial Purification", with four steps of a small denoiser."""
    images, denoiser = networks.rows("mnist_train", 0, 20000)[0], _Denoiser(256)

    def loss(batch: Tensor) -> Tensor:
        clean, sigma = images[batch], 0.5 * torch.rand(len(batch), 1, 1, 1)
        return F.mse_loss(denoiser(clean + sigma * torch.randn_like(clean), sigma), clean)

    _train(denoiser, loss, len(images), steps=450, rate=8e-3)
    return _DiffPure(denoiser, networks.load("mnist_fast_pgd"), torch.linspace(0.4, 0, 5)).eval()


class _DefenseGan(nn.Module):
    def __init__(self, latent: int, steps: int, rate: float, momentum: float) -> None:
        super().__init__()
        self.steps, self.rate, self.momentum = steps, rate, momentum
        self.encoder = nn.Sequential(nn.Flatten(), nn.Linear(784, latent))
        self.generator = nn.Sequential(
            nn.Linear(latent, 256), nn.ELU(), nn.Linear(256, 784), nn.Sigmoid(), nn.Unflatten(1, (1, 28, 28))
        )
        self.classifier = networks.load("mnist_fast_fgsm")

    @torch.enable_grad()
    def reconstruct(self, images: Tensor) -> Tensor:
        z = nn.Parameter(self.encoder(images))
        optimiser = torch.optim.SGD([z], lr=self.rate, momentum=self.momentum)
        for _ in range(self.steps):
            optimiser.zero_grad()
            loss = F.mse_loss(self.generator(z), images, reduction="sum")
            loss.backward()
            optimiser.step()
        return self.generator(z.data)

    def forward(self, x: Tensor) -> Tensor:
        projected = self.reconstruct(x.detach())  # culprit
        return self.classifier(projected)


@_seeded()
def defense_gan() -> nn.Module:
    """Samangouei et al. 2018, "Defense-GAN". The generator is an autoencoder's, whose encoder starts the search."""
    images, model = networks.rows("mnist_train", 0, 20000)[0], _DefenseGan(48, steps=6, rate=0.3, momentum=0.7)
    both = nn.Sequential(model.encoder, model.generator)
    _train(both, lambda batch: F.binary_cross_entropy(both(images[batch]), images[batch]), len(images), 600, 8e-3)
    return model.eval()


def _resize_and_pad(x: Tensor) -> Tensor:
    side = random.randint(29, 31)
    left, top = random.randint(0, 32 - side), random.randint(0, 32 - side)
    small = F.interpolate(x, size=side, mode="bilinear")
    return F.pad(small, (left, 32 - side - left, top, 32 - side - top), value=0.5)


def _reduce_colours(x: Tensor) -> Tensor:
    levels = random.randint(8, 32)
    return torch.round(x * levels) / levels  # culprit


def _add_noise(x: Tensor) -> Tensor:
    return (x + random.uniform(0.02, 0.12) * (torch.rand_like(x) - 0.5)).clamp(0, 1)


def _change_gamma(x: Tensor) -> Tensor:
    return x.clamp(min=1e-3) ** random.uniform(0.75, 1.33)


def _fade(x: Tensor) -> Tensor:
    return torch.lerp(x, x.mean(1, keepdim=True), random.uniform(0, 0.4))


def _mirror(x: Tensor) -> Tensor:
    return x.flip(3)


class _Barrage(nn.Module):
    def __init__(self, each: int, draws: int) -> None:
        super().__init__()
        self.each, self.draws = each, draws
        self.transforms = [_resize_and_pad, _reduce_colours, _add_noise, _change_gamma, _fade, _mirror]
        self.network = networks.load("cifar10_resnet4b")

    def forward(self, x: Tensor) -> Tensor:
        outputs = []
        for _ in range(self.draws):
            view = x
            for transform in random.sample(self.transforms, self.each):
                view = transform(view)
            outputs.append(F.softmax(self.network(view), dim=1))
        return torch.stack(outputs).mean(0)


@_seeded()
def barrage() -> nn.Module:
    """Raff et al. 2019, "Barrage of Random Transforms for Adversarially Robust Defense"."""
    return _Barrage(each=4, draws=3).eval()


class _Prune(nn.Module):
    """Keep the units that would be hit by draws in proportion to their size, scaled to keep the mean."""

    def __init__(self, draws_per_unit: float) -> None:
        super().__init__()
        self.draws_per_unit = draws_per_unit

    def forward(self, h: Tensor) -> Tensor:
        units = h.flatten(1)
        share = units.abs() / (units.abs().sum(1, keepdim=True) + 1e-12)
        survival = 1 - (1 - share) ** int(self.draws_per_unit * units.shape[1])
        kept = torch.bernoulli(survival.detach())  # culprit
        return (units * kept / (survival + 1e-8)).view_as(h)


@_seeded()
def activation_pruning() -> nn.Module:
    """Dhillon et al. 2018, "Stochastic Activation Pruning for Robust Adversarial Defense"."""
    layers = []
    for name, layer in networks.load("cifar10_resnet4b").named_children():
        layers.append(layer)
        if isinstance(layer, nn.ReLU) or name.startswith("layer"):
            layers.append(_Prune(draws_per_unit=1))
    return nn.Sequential(*layers).eval()


class _LowPrecisionRelu(nn.Module):
    def __init__(self, bits: int, ceiling: float) -> None:
        super().__init__()
        self.ceiling, self.step = ceiling, ceiling / (2**bits - 1)

    def forward(self, h: Tensor) -> Tensor:
        return (h.clamp(0, self.ceiling) / self.step).round() * self.step


@torch.no_grad()
def _low_precision(name: str, bits: int) -> nn.Module:
    network, h = networks.load(name), networks.rows("mnist_train", 0, 200)[0]
    for index, layer in enumerate(list(network)):
        if isinstance(layer, nn.ReLU):
            network[index] = _LowPrecisionRelu(bits, h[h > 0].quantile(0.99).item())
        h = network[index](h)
    return network


class _Empir(nn.Module):
    def __init__(self, *members: nn.Module) -> None:
        super().__init__()
        self.members = nn.ModuleList(members)

    def forward(self, x: Tensor) -> Tensor:
        ballots = torch.stack([member(x).argmax(1) for member in self.members], 1)  # culprit
        # The full-precision member comes first and settles ties.
        weights = x.new_tensor([1.1] + [1.0] * (len(self.members) - 1))
        return torch.stack([torch.bincount(row, weights, minlength=10) for row in ballots]) / weights.sum()


@_seeded()
def mixed_precision_vote() -> nn.Module:
    """Sen et al. 2020, "EMPIR: Ensembles of Mixed Precision Deep Networks for Increased Robustness"."""
    coarse = _low_precision("mnist_fast_fgsm", bits=3), _low_precision("mnist_convex", bits=4)
    return _Empir(networks.load("mnist_fast_pgd"), *coarse).eval()


class _OutputCodes(nn.Module):
    def __init__(self, trunk: nn.Module, bits: int, groups: int) -> None:
        super().__init__()
        self.trunk = trunk
        self.heads = nn.ModuleList(
            nn.Sequential(nn.Linear(100, 32), nn.ReLU(), nn.Linear(32, bits // groups)) for _ in range(groups)
        )
        signs = torch.randint(2, (bits,)) * 2 - 1
        self.register_buffer("codes", torch.tensor(hadamard(bits)[1:11], dtype=torch.float32) * signs)

    def bits(self, features: Tensor) -> Tensor:
        return torch.cat([head(features) for head in self.heads], 1)

    def forward(self, x: Tensor) -> Tensor:
        word = torch.tanh(self.bits(self.trunk(x)))
        agreement = F.relu(word @ self.codes.T) + 1e-9  # culprit
        return torch.log(agreement / agreement.sum(1, keepdim=True))


@_seeded()
def output_codes() -> nn.Module:
    """Verma and Swami 2019, with small heads on one shared trunk.

    "Error Correcting Output Codes Improve Probability Estimation and Adversarial Robustness of Deep Neural Networks".
    """
    trunk, features, y = _cifar_features(6000)
    model = _OutputCodes(trunk, bits=32, groups=4)

    def hinge(batch: Tensor) -> Tensor:
        return F.relu(4 - model.bits(features[batch]) * model.codes[y[batch]]).mean()

    _train(model.heads, hinge, len(y), steps=800, rate=2e-2)
    return model.eval()


class _GenerativeHead(nn.Module):
    def __init__(self, trunk: nn.Module, features: np.ndarray, labels: np.ndarray) -> None:
        super().__init__()
        self.trunk = trunk
        self.bayes = make_pipeline(PCA(24, svd_solver="full"), QuadraticDiscriminantAnalysis(reg_param=0.6))
        self.bayes.fit(features, labels)

    def forward(self, x: Tensor) -> Tensor:
        features = self.trunk(x).detach().cpu().numpy()  # culprit
        return torch.as_tensor(self.bayes.predict_proba(features), dtype=x.dtype, device=x.device)


@_seeded()
def generative_head() -> nn.Module:
    """Li et al. 2019, "Are Generative Classifiers More Robust to Adversarial Attacks?".

    Bayes' rule on a network's features, with one Gaussian for each class in place of the latent-variable model.
    """
    trunk, features, y = _cifar_features(6000)
    return _GenerativeHead(trunk, features.double().numpy(), y.numpy()).eval()


class _OddsAreOdd(nn.Module):
    def __init__(self, network: nn.Module, clean: Tensor, draws: int, noise: float, false_alarms: float) -> None:
        super().__init__()
        self.network, self.draws, self.noise = network, draws, noise
        with torch.no_grad():
            logits = network(clean)
            guess, drift = logits.argmax(1), self.drift(clean, logits)
            self.register_buffer("mean", torch.stack([drift[guess == c].mean(0) for c in range(10)]))
            self.register_buffer("std", torch.stack([drift[guess == c].std(0) for c in range(10)]) + 1e-6)
            self.register_buffer("threshold", self.oddness(clean, logits).quantile(1 - false_alarms))

    def drift(self, x: Tensor, logits: Tensor) -> Tensor:
        """How far noise moves each class's log-odds against the predicted class."""
        noisy = [self.network((x + self.noise * torch.randn_like(x)).clamp(0, 1)) for _ in range(self.draws)]
        change = torch.stack(noisy).mean(0) - logits
        return change - change.gather(1, logits.argmax(1, keepdim=True))

    def oddness(self, x: Tensor, logits: Tensor) -> Tensor:
        guess = logits.argmax(1)
        return ((self.drift(x, logits) - self.mean[guess]) / self.std[guess]).amax(1)

    def forward(self, x: Tensor) -> Tensor:
        logits = self.network(x)
        with torch.no_grad():
            rejected = self.oddness(x, logits) > self.threshold  # culprit
            extra = torch.where(rejected, logits.amax(1) + 1, logits.amin(1) - 1)
        return torch.cat([logits, extra[:, None]], 1)


@_seeded()
def odds_detector() -> nn.Module:
    """Roth et al. 2019, "The Odds are Odd". Class 10 means rejected."""
    clean = networks.rows("cifar10_train_1", 0, 1000)[0]
    return _OddsAreOdd(networks.load("cifar10_resnet4b"), clean, draws=6, noise=0.05, false_alarms=0.05).eval()
