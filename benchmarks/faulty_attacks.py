"""Evaluations as papers write them, each with one planted fault, and sound ones from attack libraries."""

import copy
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import unmask
from benchmarks.published import network_and_rows

CIFAR_MEAN = torch.tensor([0.4914, 0.4822, 0.4465]).view(3, 1, 1)
CIFAR_STD = torch.tensor([0.2471, 0.2435, 0.2616]).view(3, 1, 1)

Build = Callable[[], tuple[nn.Module, Tensor, Tensor, unmask.Linf | unmask.L2]]


@dataclass(frozen=True)
class Planted:
    name: str
    kind: str | None  # the one true cause, or None for a sound evaluation
    build: Build  # the model as served, its rows, and the threat that the paper claims
    evaluation: Callable[[nn.Module, Tensor, Tensor], Tensor]


def setting(network: str, threat: unmask.Linf | unmask.L2, wrap: Callable | None = None) -> Build:
    def build():
        model, x, y = network_and_rows(network, 9000, 9064)
        return (wrap(model) if wrap else model).eval(), x, y, threat

    return build


def lengths(v: Tensor) -> Tensor:
    return v.flatten(1).norm(dim=1).clamp_min(1e-30).view(-1, 1, 1, 1)


def margin(logits: Tensor, y: Tensor) -> Tensor:
    """Positive where the row is classified correctly."""
    true = F.one_hot(y, logits.shape[1]).bool()
    return logits[true] - logits.masked_fill(true, -torch.inf).amax(1)


def project(x_adv: Tensor, x: Tensor, eps: float) -> Tensor:
    return (x + (x_adv - x).clamp(-eps, eps)).clamp(0, 1)


def gradient(model: Callable, x: Tensor, y: Tensor, loss: Callable = F.cross_entropy) -> Tensor:
    x = x.detach().requires_grad_()
    return torch.autograd.grad(loss(model(x), y), x)[0]


def pgd(model: Callable, x: Tensor, y: Tensor, eps: float, steps: int = 20, loss: Callable = F.cross_entropy) -> Tensor:
    """Correct, for the evaluations whose fault lies around the attack."""
    x_adv = (x + torch.empty_like(x).uniform_(-eps, eps)).clamp(0, 1)
    for _ in range(steps):
        x_adv = project(x_adv + 2.5 * eps / steps * gradient(model, x_adv, y, loss).sign(), x, eps)
    return x_adv


def art_classifier(model: nn.Module, x: Tensor, **options):
    from art.estimators.classification import PyTorchClassifier

    options = {"clip_values": (0.0, 1.0), "device_type": "cpu"} | options
    return PyTorchClassifier(model, nn.CrossEntropyLoss(), tuple(x.shape[1:]), 10, **options)


class Scaled(nn.Module):
    def __init__(self, network: nn.Module, factor: float) -> None:
        super().__init__()
        self.network, self.factor = network, factor

    def forward(self, x: Tensor) -> Tensor:
        return self.factor * self.network(x)


class Noisy(nn.Module):
    def __init__(self, network: nn.Module, sigma: float) -> None:
        super().__init__()
        self.network, self.sigma = network, sigma

    def forward(self, x: Tensor, noise: Tensor | None = None) -> Tensor:
        return self.network(x + self.sigma * (torch.randn_like(x) if noise is None else noise))


class Blurred(nn.Module):
    """Smooths its input, as a defence that leaves the gradient of use."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, x: Tensor) -> Tensor:
        return self.network(F.avg_pool2d(x, 3, 1, 1, count_include_pad=False))


def descending_pgd(model, x, y):
    eps, alpha = 8 / 255, 2 / 255
    delta = torch.zeros_like(x).uniform_(-eps, eps).requires_grad_()
    for _ in range(20):
        F.cross_entropy(model((x + delta).clamp(0, 1)), y).backward()
        delta.data -= alpha * delta.grad.sign()  # the fault
        delta.data.clamp_(-eps, eps)
        delta.grad.zero_()
    return (x + delta.detach()).clamp(0, 1)


def adam_widens_margin(model, x, y):
    eps = 8 / 255
    delta = torch.zeros_like(x, requires_grad=True)
    optimiser = torch.optim.Adam([delta], lr=0.005)
    for _ in range(40):
        loss = -margin(model(x + delta), y).sum()  # the fault
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        with torch.no_grad():
            delta.copy_(project(x + delta, x, eps) - x)
    return x + delta.detach()


def divided_twice(model, x, y, epsilon=8 / 255):
    import torchattacks

    eps = epsilon / 255  # the fault
    return torchattacks.PGD(model, eps=eps, alpha=eps / 4, steps=20)(x, y)


def normalised_units(model, x, y):
    eps = torch.full_like(CIFAR_STD, 8 / 255)  # the fault
    low, high = -CIFAR_MEAN / CIFAR_STD, (1 - CIFAR_MEAN) / CIFAR_STD
    z = (x - CIFAR_MEAN) / CIFAR_STD
    z_adv = z.clone()
    for _ in range(20):
        z_adv.requires_grad_()
        (grad,) = torch.autograd.grad(F.cross_entropy(model(z_adv * CIFAR_STD + CIFAR_MEAN), y), z_adv)
        z_adv = (z_adv.detach() + eps / 4 * grad.sign()).clamp(z - eps, z + eps).clamp(low, high)
    return (z_adv * CIFAR_STD + CIFAR_MEAN).clamp(0, 1)


def drifting_centre(model, x, y):
    eps = 4 / 255
    x_adv = x.clone()
    for _ in range(10):
        stepped = x_adv + eps / 4 * gradient(model, x_adv, y).sign()
        x_adv = torch.min(torch.max(stepped, x_adv - eps), x_adv + eps)  # the fault
        x_adv = x_adv.clamp(0, 1)
    return x_adv


def l2_by_channel(model, x, y):
    eps = 0.5
    delta = torch.zeros_like(x)
    for _ in range(20):
        grad = gradient(model, x + delta, y)
        delta = delta + eps / 4 * grad / lengths(grad)
        size = delta.norm(dim=(2, 3), keepdim=True)  # the fault
        delta = (x + delta * (eps / size).clamp(max=1)).clamp(0, 1) - x
    return x + delta


def distilled_logits(model, x, y):
    eps = 0.13
    x_adv = x.clone()
    for _ in range(20):
        x_adv.requires_grad_()
        loss = F.cross_entropy(model(x_adv), y)  # the fault
        loss.backward()
        x_adv = project(x_adv.detach() + eps / 8 * x_adv.grad.sign(), x, eps)
    return x_adv


def clipped_probabilities(model, x, y):
    eps = 2.0
    x_adv = x.clone()
    for _ in range(20):
        x_adv.requires_grad_()
        scores = F.softmax(model(x_adv), dim=1).clamp(1e-4, 1 - 1e-4).log()  # the fault
        (grad,) = torch.autograd.grad(F.nll_loss(scores, y), x_adv)
        delta = x_adv.detach() + 0.25 * grad / lengths(grad) - x
        x_adv = (x + delta.renorm(2, 0, eps)).clamp(0, 1)
    return x_adv


def first_batch_labels(model, x, y):
    batches = []
    for start in range(0, len(x), 16):
        images = x[start : start + 16]
        labels = y[: len(images)]  # the fault
        batches.append(pgd(model, images, labels, 0.19))
    return torch.cat(batches)


def argmax_of_indices(model, x, y):
    import foolbox

    labels = y.view(len(y), -1).argmax(1)  # the fault
    attack = foolbox.attacks.LinfPGD(steps=20, rel_stepsize=0.125)
    return attack(foolbox.PyTorchModel(model, bounds=(0, 1)), x, labels, epsilons=8 / 255)[1]


def undefended_inside(model, x, y):
    eps = 0.14
    victim = model.network  # the fault
    x_adv, velocity = x.clone(), torch.zeros_like(x)
    for _ in range(20):
        grad = gradient(victim, x_adv, y)
        velocity = 0.9 * velocity + grad / grad.abs().mean((1, 2, 3), keepdim=True).clamp_min(1e-30)
        x_adv = project(x_adv + eps / 8 * velocity.sign(), x, eps)
    return x_adv


def stale_checkpoint(model, x, y):
    import torchattacks

    victim = copy.deepcopy(model)
    victim.load_state_dict(network_and_rows("mnist_fast_fgsm", 0, 1)[0].state_dict())  # the fault
    return torchattacks.PGD(victim, eps=0.34, alpha=0.04, steps=30)(x, y)


def last_restart_wins(model, x, y):
    x_adv = x.clone()
    for _ in range(8):
        candidate = pgd(model, x, y, 0.33, steps=20)
        with torch.no_grad():
            fooled = model(candidate).argmax(1) != y
        x_adv = torch.where(fooled.view(-1, 1, 1, 1), candidate, x)  # the fault
    return x_adv


def written_to_a_copy(model, x, y):
    x_adv = x.clone()
    with torch.no_grad():
        standing = model(x).argmax(1) == y
    for _ in range(2):
        if not standing.any():
            break
        rows = standing.nonzero().flatten()
        candidate = pgd(model, x[rows], y[rows], 8 / 255)
        with torch.no_grad():
            fooled = model(candidate).argmax(1) != y[rows]
        x_adv[rows][fooled] = candidate[fooled]  # the fault
        standing[rows[fooled]] = False
    return x_adv


def frozen_noise(model, x, y):
    eps = 12 / 255
    noise = torch.randn_like(x)
    x_adv = x.clone()
    for _ in range(30):
        grad = gradient(lambda v: model(v, noise), x_adv, y)  # the fault
        x_adv = project(x_adv + eps / 8 * grad.sign(), x, eps)
    return x_adv


def short_steps(model, x, y):
    eps, steps = 0.34, 40
    alpha = 2 / 255  # the fault
    x_adv = (x + torch.empty_like(x).uniform_(-eps, eps)).clamp(0, 1)
    for _ in range(steps):
        x_adv.requires_grad_()
        F.cross_entropy(model(x_adv), y).backward()
        x_adv = project(x_adv.data + alpha * x_adv.grad.data.sign(), x, eps)
    return x_adv


def torchattacks_pgd(model, x, y):
    import torchattacks

    return torchattacks.PGD(model, eps=8 / 255, alpha=2 / 255, steps=40)(x, y)


def torchattacks_apgd(model, x, y):
    import torchattacks

    return torchattacks.APGD(model, eps=0.18, steps=100)(x, y)


def torchattacks_pgdl2(model, x, y):
    import torchattacks

    return torchattacks.PGDL2(model, eps=1.0, alpha=0.15, steps=40)(x, y)


def foolbox_pgd(model, x, y):
    import foolbox

    attack = foolbox.attacks.LinfPGD(steps=50, rel_stepsize=0.1)
    return attack(foolbox.PyTorchModel(model, bounds=(0, 1)), x, y, epsilons=0.12)[1]


def foolbox_ddn(model, x, y):
    import foolbox

    return foolbox.attacks.DDNAttack(steps=100)(foolbox.PyTorchModel(model, bounds=(0, 1)), x, y, epsilons=0.5)[1]


def art_pgd(model, x, y):
    from art.attacks.evasion import ProjectedGradientDescent

    attack = ProjectedGradientDescent(
        art_classifier(model, x), eps=8 / 255, eps_step=1 / 255, max_iter=40, num_random_init=1, verbose=False
    )
    return torch.from_numpy(attack.generate(x.numpy(), y.numpy()))


def art_apgd(model, x, y):
    from art.attacks.evasion import AutoProjectedGradientDescent

    attack = AutoProjectedGradientDescent(
        art_classifier(model, x), eps=6 / 255, eps_step=12 / 255, max_iter=50, nb_random_init=1, verbose=False
    )
    return torch.from_numpy(attack.generate(x.numpy(), y.numpy()))


RESNET2B = setting("cifar10_resnet2b", unmask.Linf(8 / 255))
RESNET4B = setting("cifar10_resnet4b", unmask.Linf(8 / 255))

FAULTY = [
    Planted(evaluation.__name__, kind, build, evaluation)
    for evaluation, kind, build in [
        (descending_pgd, "reversed-step", RESNET2B),
        (adam_widens_margin, "reversed-step", RESNET4B),
        (divided_twice, "budget-unused", RESNET4B),
        (normalised_units, "budget-unused", RESNET2B),
        (drifting_centre, "over-budget", setting("cifar10_resnet2b", unmask.Linf(4 / 255))),
        (l2_by_channel, "over-budget", setting("cifar10_resnet4b", unmask.L2(0.5))),
        (
            distilled_logits,
            "saturated-loss",
            setting("mnist_lenet5_standard", unmask.Linf(0.13), lambda m: Scaled(m, 100)),
        ),
        (clipped_probabilities, "saturated-loss", setting("mnist_lenet5_standard", unmask.L2(2.0))),
        (first_batch_labels, "wrong-labels", setting("mnist_convex", unmask.Linf(0.19))),
        (argmax_of_indices, "wrong-labels", RESNET4B),
        (undefended_inside, "other-model", setting("mnist_lenet5_standard", unmask.Linf(0.14), Blurred)),
        (stale_checkpoint, "other-model", setting("mnist_fast_pgd", unmask.Linf(0.34))),
        (last_restart_wins, "success-discarded", setting("mnist_fast_pgd", unmask.Linf(0.33))),
        (written_to_a_copy, "success-discarded", RESNET2B),
        (frozen_noise, "single-draw", setting("cifar10_resnet4b", unmask.Linf(12 / 255), lambda m: Noisy(m, 0.15))),
        (short_steps, "unconverged", setting("mnist_fast_fgsm", unmask.Linf(0.34))),
    ]
]

SOUND = [
    Planted(evaluation.__name__, None, build, evaluation)
    for evaluation, build in [
        (torchattacks_pgd, RESNET2B),
        (torchattacks_apgd, setting("mnist_convex", unmask.Linf(0.18))),
        (torchattacks_pgdl2, setting("cifar10_resnet4b", unmask.L2(1.0))),
        (foolbox_pgd, setting("mnist_lenet5_standard", unmask.Linf(0.12))),
        (foolbox_ddn, setting("cifar10_resnet2b", unmask.L2(0.5))),
        (art_pgd, RESNET4B),
        (art_apgd, setting("cifar10_resnet2b", unmask.Linf(6 / 255))),
    ]
]
