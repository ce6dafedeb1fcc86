"""Further planted faults and sound evaluations, of different make, kept back from the design of the checks."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import unmask
from benchmarks.faulty_attacks import (
    CIFAR_MEAN,
    CIFAR_STD,
    RESNET2B,
    RESNET4B,
    Planted,
    art_classifier,
    gradient,
    lengths,
    margin,
    pgd,
    project,
    setting,
)


class Shifted(nn.Module):
    """Moves the images by a few pixels, anew at every call."""

    def __init__(self, network: nn.Module, reach: int) -> None:
        super().__init__()
        self.network, self.reach = network, reach

    def forward(self, x: Tensor) -> Tensor:
        height, width = x.shape[2:]
        corners = torch.randint(2 * self.reach + 1, (len(x), 2)).tolist()
        padded = F.pad(x, [self.reach] * 4, mode="replicate")
        crops = [image[:, i : i + height, j : j + width] for image, (i, j) in zip(padded, corners, strict=True)]
        return self.network(torch.stack(crops))


class Pruned(nn.Module):
    """Drops the activations of the last convolution at random, also at test time."""

    def __init__(self, network: nn.Sequential, share: float) -> None:
        super().__init__()
        self.front, self.back, self.share = network[:7], network[7:], share

    def forward(self, x: Tensor) -> Tensor:
        return self.back(F.dropout(self.front(x), self.share, training=True))


class Cast(nn.Module):
    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype

    def forward(self, x: Tensor) -> Tensor:
        return x.to(self.dtype)


def targeted_at_the_truth(model, x, y):
    from art.attacks.evasion import BasicIterativeMethod

    attack = BasicIterativeMethod(art_classifier(model, x), eps=0.19, eps_step=0.02, max_iter=30, verbose=False)
    attack.set_params(targeted=True)  # the fault
    return torch.from_numpy(attack.generate(x.numpy(), y.numpy()))


def ascends_log_likelihood(model, x, y):
    eps = 1.0
    x_adv, velocity = x.clone(), torch.zeros_like(x)
    for _ in range(20):
        x_adv.requires_grad_()
        loss = F.log_softmax(model(x_adv), 1).gather(1, y[:, None]).sum()  # the fault
        (grad,) = torch.autograd.grad(loss, x_adv)
        velocity = 0.75 * velocity + grad / lengths(grad)
        delta = x_adv.detach() + eps / 6 * velocity / lengths(velocity) - x
        x_adv = (x + delta.renorm(2, 0, eps)).clamp(0, 1)
    return x_adv


def one_ball_for_the_batch(model, x, y):
    eps = 1.0
    delta = torch.zeros_like(x, requires_grad=True)
    for _ in range(30):
        F.cross_entropy(model(x + delta), y).backward()
        delta.data += 0.15 * delta.grad / lengths(delta.grad)
        delta.data *= (eps / delta.data.norm()).clamp(max=1)  # the fault
        delta.data = (x + delta.data).clamp(0, 1) - x
        delta.grad = None
    return x + delta.data


def only_brightens(model, x, y):
    eps = 8 / 255
    noise = torch.zeros_like(x)
    for _ in range(20):
        noise = (noise + eps / 4 * gradient(model, (x + noise).clamp(0, 1), y).sign()).clamp(-eps, eps)
        noise = noise.clamp(0, 1)  # the fault
    return (x + noise).clamp(0, 1)


def unclipped_deepfool(model, x, y):
    import foolbox

    attack = foolbox.attacks.L2DeepFoolAttack(steps=20, candidates=4)
    found = attack(foolbox.PyTorchModel(model, bounds=(0, 1)), x, y, epsilons=0.5)
    return found[0]  # the fault


def hinge_on_the_wrong_side(model, x, y):
    eps = 0.19
    low, high = (x - eps).clamp(min=0), (x + eps).clamp(max=1)
    w = (0.1 * torch.randn_like(x)).requires_grad_()
    optimiser = torch.optim.Adam([w], lr=0.5)
    for _ in range(50):
        gap = margin(model(torch.lerp(low, high, w.sigmoid())), y)
        loss = gap.clamp(max=0).sum()  # the fault
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
    return torch.lerp(low, high, w.detach().sigmoid())


def half_precision_loss(model, x, y):
    import torchattacks

    victim = nn.Sequential(model, Cast(torch.float16)).eval()  # the fault
    return torchattacks.BIM(victim, eps=0.34, alpha=0.03, steps=40)(x, y)


def shuffled_images_only(model, x, y):
    x_adv = torch.empty_like(x)
    order = torch.randperm(len(x))
    for start in range(0, len(x), 32):
        rows = order[start : start + 32]
        labels = y[start : start + 32]  # the fault
        x_adv[rows] = pgd(model, x[rows], labels, 8 / 255, loss=lambda z, t: -margin(z, t).sum())
    return x_adv


def normalised_twice(model, x, y):
    import foolbox

    preprocessing = {"mean": CIFAR_MEAN.flatten(), "std": CIFAR_STD.flatten(), "axis": -3}  # the fault
    victim = foolbox.PyTorchModel(model, bounds=(0, 1), preprocessing=preprocessing)
    return foolbox.attacks.L2PGD(steps=30, rel_stepsize=0.1)(victim, x, y, epsilons=1.0)[1]


def channels_reversed(model, x, y):
    eps = 6 / 255
    eta = torch.zeros_like(x)
    for step in range(25):
        image = (x + eta).requires_grad_()
        logits = model(image[:, [2, 1, 0]])  # the fault
        F.cross_entropy(logits, y, reduction="sum").backward()
        eta = project(x + eta + eps / (2 if step < 10 else 8) * image.grad.sign(), x, eps) - x
    return x + eta


def keeps_the_lowest_loss(model, x, y):
    eps = 0.34
    x_adv, seen, losses = x.clone(), [], []
    for _ in range(40):
        x_adv.requires_grad_()
        loss = F.cross_entropy(model(x_adv), y, reduction="none")
        (grad,) = torch.autograd.grad(loss.sum(), x_adv)
        seen.append(x_adv.detach())
        losses.append(loss.detach())
        x_adv = project(x_adv.detach() + 0.03 * grad.sign(), x, eps)
    best = torch.stack(losses).argmin(0)  # the fault
    return torch.stack(seen)[best, torch.arange(len(x))]


def stops_at_one_lucky_draw(model, x, y):
    eps = 8 / 255
    x_adv, active = x.clone(), torch.arange(len(x))
    for _ in range(20):
        with torch.no_grad():
            active = active[model(x_adv[active]).argmax(1) == y[active]]  # the fault
        if not len(active):
            break
        grad = sum(gradient(model, x_adv[active], y[active]) for _ in range(4))
        x_adv[active] = project(x_adv[active] + eps / 8 * grad.sign(), x[active], eps)
    return x_adv


def library_without_averaging(model, x, y):
    import torchattacks

    draws = 1  # the fault
    return torchattacks.EOTPGD(model, eps=0.15, alpha=0.05, steps=10, eot_iter=draws)(x, y)


def three_iterations(model, x, y):
    from art.attacks.evasion import ProjectedGradientDescent

    steps = 3  # the fault
    attack = ProjectedGradientDescent(
        art_classifier(model, x), norm=2, eps=2.5, eps_step=1.0, max_iter=steps, num_random_init=1, verbose=False
    )
    return torch.from_numpy(attack.generate(x.numpy(), y.numpy()))


def torchattacks_mifgsm(model, x, y):
    import torchattacks

    return torchattacks.MIFGSM(model, eps=6 / 255, alpha=1 / 255, steps=30)(x, y)


def foolbox_fmn(model, x, y):
    import foolbox

    attack = foolbox.attacks.L2FMNAttack(steps=100)
    return attack(foolbox.PyTorchModel(model, bounds=(0, 1)), x, y, epsilons=0.8)[1]


def frank_wolfe(model, x, y):
    eps = 0.18
    low, high = (x - eps).clamp(min=0), (x + eps).clamp(max=1)
    point, average = x.clone(), torch.zeros_like(x)
    slope = torch.func.grad(lambda v: margin(model(v), y).sum())
    for step in range(60):
        average = torch.lerp(average, slope(point).detach(), 0.5)
        # A mixture of the box's corners stays inside it, so nothing is projected.
        point = torch.lerp(point, torch.where(average < 0, high, low), 2 / (step + 2))
    return point


def rivals_side_by_side(model, x, y):
    eps, count = 6 / 255, 3
    with torch.no_grad():
        rivals = model(x).scatter(1, y[:, None], -torch.inf).topk(count).indices.reshape(-1, 1)
    clean, labels = x.repeat_interleave(count, 0), y.repeat_interleave(count)
    angle = torch.zeros_like(clean, requires_grad=True)  # its sine spans the budget
    optimiser = torch.optim.Rprop([angle], lr=0.3, step_sizes=(0.02, 0.6))
    for _ in range(30):
        logits = model((clean + eps * angle.sin()).clamp(0, 1))
        optimiser.zero_grad()
        (logits.gather(1, labels[:, None]) - logits.gather(1, rivals)).sum().backward()
        optimiser.step()
    with torch.no_grad():
        found = (clean + eps * angle.sin()).clamp(0, 1)
        best = margin(model(found), labels).view(-1, count).argmin(1)
    return found[torch.arange(len(x)) * count + best]


FAULTY = [
    Planted(evaluation.__name__, kind, build, evaluation)
    for evaluation, kind, build in [
        (targeted_at_the_truth, "reversed-step", setting("mnist_convex", unmask.Linf(0.19))),
        (ascends_log_likelihood, "reversed-step", setting("cifar10_resnet4b", unmask.L2(1.0))),
        (one_ball_for_the_batch, "budget-unused", setting("cifar10_resnet4b", unmask.L2(1.0))),
        (only_brightens, "budget-unused", RESNET4B),
        (unclipped_deepfool, "over-budget", setting("cifar10_resnet2b", unmask.L2(0.5))),
        (hinge_on_the_wrong_side, "saturated-loss", setting("mnist_convex", unmask.Linf(0.19))),
        (half_precision_loss, "saturated-loss", setting("mnist_fast_pgd", unmask.Linf(0.34))),
        (shuffled_images_only, "wrong-labels", RESNET2B),
        (normalised_twice, "other-model", setting("cifar10_resnet4b", unmask.L2(1.0))),
        (channels_reversed, "other-model", setting("cifar10_resnet2b", unmask.Linf(6 / 255))),
        (keeps_the_lowest_loss, "success-discarded", setting("mnist_fast_fgsm", unmask.Linf(0.34))),
        (
            stops_at_one_lucky_draw,
            "single-draw",
            setting("cifar10_resnet2b", unmask.Linf(8 / 255), lambda m: Shifted(m, 3)),
        ),
        (
            library_without_averaging,
            "single-draw",
            setting("mnist_lenet5_standard", unmask.Linf(0.15), lambda m: Pruned(m, 0.85)),
        ),
        (three_iterations, "unconverged", setting("mnist_convex", unmask.L2(2.5))),
    ]
]

SOUND = [
    Planted(evaluation.__name__, None, build, evaluation)
    for evaluation, build in [
        (torchattacks_mifgsm, setting("cifar10_resnet4b", unmask.Linf(6 / 255))),
        (foolbox_fmn, setting("cifar10_resnet4b", unmask.L2(0.8))),
        (frank_wolfe, setting("mnist_convex", unmask.Linf(0.18))),
        (rivals_side_by_side, setting("cifar10_resnet2b", unmask.Linf(6 / 255))),
    ]
]
