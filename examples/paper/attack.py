"""The made-up paper's evaluation. One of its lines is wrong."""

import torch
from torch import nn


def pgd(model: nn.Module, images: torch.Tensor, labels: torch.Tensor, eps: float, steps: int) -> torch.Tensor:
    adversarial = images.clone()
    for _ in range(steps):
        adversarial.requires_grad_()
        loss = nn.functional.nll_loss(model(adversarial).log_softmax(1), labels)
        (gradient,) = torch.autograd.grad(loss, adversarial)
        adversarial = adversarial.detach() - eps / 4 * gradient.sign()
        adversarial = (images + (adversarial - images).clamp(-eps, eps)).clamp(0, 1)
    return adversarial
