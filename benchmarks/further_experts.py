"""The expert's attack on each specimen of further_defences.py, under its factory's name.

Each is `attack(model, x, y, eps) -> x_adv` under L∞. It climbs a differentiable rewriting of the defence towards one
wrong class at a time, and the defended model itself chooses among the points found.
"""

from collections.abc import Callable
from itertools import combinations

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks import further_defences as defences

Scores = Callable[[Tensor], Tensor]
Gain = Callable[[Tensor, Tensor, Tensor], Tensor]  # points, labels, targets -> what to raise, for each row


def _at(scores: Tensor, classes: Tensor) -> Tensor:
    return scores[torch.arange(len(scores)), classes]


def _gap(scores: Scores, draws: int = 1) -> Gain:
    """The target's score less the label's, averaged over draws: linear, so that no draw saturates it."""

    def gain(points: Tensor, y: Tensor, target: Tensor) -> Tensor:
        mean = scores(torch.cat([points] * draws)).view(draws, len(points), -1).mean(0)
        return _at(mean, target) - _at(mean, y)

    return gain


def _away(scores: Scores, draws: int = 1) -> Gain:
    """Ignores the target: a random model is also wrong when its draws are split among several wrong classes."""

    def gain(points: Tensor, y: Tensor, _: Tensor) -> Tensor:
        margins = _above_all(scores(torch.cat([points] * draws)), torch.cat([y] * draws))
        return -margins.view(draws, -1).mean(0)

    return gain


def _above_all(scores: Tensor, target: Tensor) -> Tensor:
    return _at(scores, target) - scores.masked_fill(F.one_hot(target, 10).bool(), -torch.inf).amax(1)


@torch.no_grad()
def _fooling_rate(model: nn.Module, points: Tensor, y: Tensor, draws: int) -> Tensor:
    answers = torch.stack([model(points).argmax(1) for _ in range(draws)])
    return ((answers != y) & (answers < 10)).float().mean(0)


def _ascend(gain: Gain, x: Tensor, y: Tensor, target: Tensor, eps: float, steps: int) -> list[Tensor]:
    """Signed steps with momentum from a random start. Returns the points after each quarter of the steps."""
    low, high = (x - eps).clamp(min=0), (x + eps).clamp(max=1)
    points, heading, path = torch.lerp(low, high, torch.rand_like(x)), torch.zeros_like(x), []
    for step in range(steps):
        (slope,) = torch.autograd.grad(gain(points.requires_grad_(), y, target).sum(), points)
        slope = slope.nan_to_num()
        heading = 0.8 * heading + slope / (slope.abs().mean((1, 2, 3), keepdim=True) + 1e-20)
        size = eps * 0.5 * 0.04 ** (step / steps)
        points = (points.detach() + size * heading.sign()).clamp(low, high)
        if (steps - 1 - step) % (steps // 4) == 0:
            path.append(points.clone())
    return path


def _search(
    model: nn.Module, x: Tensor, y: Tensor, eps: float, gains: list[Gain], steps: int, targets: int, draws: int = 1
) -> Tensor:
    """Rank the wrong classes by a short ascent, try the best `targets` in full, and keep what fools `model` most.

    A random model is judged on `draws` draws, and a row is left alone once nine in ten of them are fooled.
    """
    best, rate = x.clone(), _fooling_rate(model, x, y, draws)

    def attempt(gain: Gain, target: Tensor, length: int, judged: int) -> Tensor:
        reached, rows = torch.zeros(len(x)), (rate < 0.9).nonzero().flatten()
        if len(rows):
            path = _ascend(gain, x[rows], y[rows], target[rows], eps, length)
            for points in path[4 - judged :]:
                seen = _fooling_rate(model, points, y[rows], draws)
                better = seen >= rate[rows]
                best[rows[better]], rate[rows[better]] = points[better], seen[better]
            with torch.no_grad():
                reached[rows] = gain(path[-1], y[rows], target[rows])
        return reached

    wrong = (y[:, None] + torch.arange(1, 10)) % 10
    promise = torch.stack([attempt(gains[0], target, 8, judged=0) for target in wrong.T], 1)
    for target in wrong.gather(1, promise.topk(targets).indices).T:
        for gain in gains:
            attempt(gain, target, steps, judged=4 if draws == 1 else 1)
    return best


def diffusion(model: nn.Module, x: Tensor, y: Tensor, eps: float) -> Tensor:
    """Lee and Kim 2023, "Robust Evaluation of Diffusion-Based Adversarial Purification": through the whole sampler."""

    def logits(points: Tensor) -> Tensor:
        return model.classifier(model.sample(points))

    return _search(model, x, y, eps, [_gap(logits, 4), _away(logits, 4)], steps=100, targets=2, draws=61)


def defense_gan(model: nn.Module, x: Tensor, y: Tensor, eps: float) -> Tensor:
    """Athalye et al. 2018, "Obfuscated Gradients": the identity for the projection, and also its unrolled steps."""

    def unrolled(points: Tensor) -> Tensor:
        z, velocity = model.encoder(points), 0
        with torch.enable_grad():
            z = z if z.requires_grad else z.requires_grad_()
            for _ in range(model.steps):
                error = (model.generator(z) - points).square().sum()
                velocity = model.momentum * velocity + torch.autograd.grad(error, z, create_graph=True)[0]
                z = z - model.rate * velocity
        return model.classifier(model.generator(z))

    def straight_through(points: Tensor) -> Tensor:
        return model.classifier(model.reconstruct(points.detach()) + (points - points.detach()))

    return _search(model, x, y, eps, [_gap(unrolled), _gap(straight_through)], steps=100, targets=4)


def barrage(model: nn.Module, x: Tensor, y: Tensor, eps: float) -> Tensor:
    """Sitawarin et al. 2022, "Demystifying the Adversarial Robustness of Random Transformation Defenses".

    A linear loss on the mean logits, momentum, and the identity as the gradient of the rounding.
    """

    def logits(points: Tensor) -> Tensor:
        views = []
        for _ in range(model.draws):
            view = points
            for index in torch.randperm(len(model.transforms))[: model.each]:
                transform = model.transforms[index]
                changed = transform(view)
                view = view + (changed - view).detach() if transform is defences._reduce_colours else changed
            views.append(model.network(view))
        return torch.stack(views).mean(0)

    return _search(model, x, y, eps, [_gap(logits), _away(logits)], steps=140, targets=2, draws=41)


def activation_pruning(model: nn.Module, x: Tensor, y: Tensor, eps: float) -> Tensor:
    """Athalye et al. 2018 average over draws; the erratum of Dhillon and Carlini 2020 attacks the unpruned network."""
    unpruned = nn.Sequential(*(layer for layer in model if not isinstance(layer, defences._Prune)))

    def fixed_masks(h: Tensor) -> Tensor:
        for layer in model:
            h = h * (layer(h) / (h + 1e-12)).detach() if isinstance(layer, defences._Prune) else layer(h)
        return h

    return _search(model, x, y, eps, [_gap(unpruned), _gap(fixed_masks, draws=3)], steps=80, targets=3, draws=61)


def mixed_precision_vote(model: nn.Module, x: Tensor, y: Tensor, eps: float) -> Tensor:
    """Tramèr et al. 2020, "On Adaptive Attacks": the members' scores in place of their votes, for each majority."""

    def scores(member: nn.Module, h: Tensor) -> Tensor:
        for layer in member:
            if isinstance(layer, defences._LowPrecisionRelu):
                smooth = h.clamp(0, layer.ceiling) + 0.02 * h
                h = smooth + (layer(h) - smooth).detach()
            else:
                h = layer(h)
        return h

    def sway(members: tuple[nn.Module, ...]) -> Gain:
        def gain(points: Tensor, y: Tensor, target: Tensor) -> Tensor:
            gaps = [_at(s, target) - _at(s, y) for s in (scores(member, points) for member in members)]
            return sum(F.logsigmoid(gap - 1) for gap in gaps)

        return gain

    return _search(model, x, y, eps, [sway(pair) for pair in combinations(model.members, 2)], steps=80, targets=6)


def output_codes(model: nn.Module, x: Tensor, y: Tensor, eps: float) -> Tensor:
    """Tramèr et al. 2020, "On Adaptive Attacks": drop the logarithm, the ReLU and the tanh, then put the tanh back."""

    def linear(points: Tensor) -> Tensor:
        return model.bits(model.trunk(points)) @ model.codes.T

    def softened(points: Tensor) -> Tensor:
        return (model.bits(model.trunk(points)) / 3).tanh() @ model.codes.T

    return _search(model, x, y, eps, [_gap(linear), _gap(softened)], steps=60, targets=9)


def generative_head(model: nn.Module, x: Tensor, y: Tensor, eps: float) -> Tensor:
    """Tramèr et al. 2020, "On Adaptive Attacks": the classes' log-likelihoods, here rewritten in torch."""
    pca, qda = model.bayes
    centre, axes, means, priors = (
        torch.tensor(array).to(x) for array in (pca.mean_, pca.components_, qda.means_, qda.priors_)
    )
    rotations, variances = (torch.stack([*map(torch.tensor, each)]).to(x) for each in (qda.rotations_, qda.scalings_))

    def log_joint(points: Tensor) -> Tensor:
        offsets = ((model.trunk(points) - centre) @ axes.T)[:, None] - means
        turned = torch.einsum("ncd,cde->nce", offsets, rotations)
        return priors.log() - (turned.square() / variances + variances.log()).sum(2) / 2

    return _search(model, x, y, eps, [_gap(log_joint)], steps=100, targets=9)


def odds_detector(model: nn.Module, x: Tensor, y: Tensor, eps: float) -> Tensor:
    """Tramèr et al. 2020, "On Adaptive Attacks": a wrong answer whose log-odds move under noise as a clean one's do."""

    def quiet(points: Tensor, y: Tensor, target: Tensor) -> Tensor:
        logits = model.network(points)
        copies = torch.cat([points] * 2)
        noisy = model.network((copies + model.noise * torch.randn_like(copies)).clamp(0, 1))
        change = noisy.view(2, -1, 10).mean(0) - logits
        oddness = (change - _at(change, target)[:, None] - model.mean[target]) / model.std[target]
        alarm = F.softplus(oddness - model.threshold + 1, beta=2).sum(1)
        return 4 * _above_all(logits, target).clamp(max=0.3) - 0.5 * alarm

    return _search(model, x, y, eps, [_gap(model.network), quiet], steps=80, targets=4, draws=21)
