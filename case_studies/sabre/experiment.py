"""Train a specimen, and measure it under the paper's attacks, the fix by hand, and the audit."""

from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import unmask
from case_studies.sabre.parts import rmse

DRAWS = 51  # a row is right when most draws are, as in the audit


@dataclass(frozen=True)
class Task:
    name: str
    train: tuple[Tensor, Tensor]
    test: tuple[Tensor, Tensor]
    eps: float
    epochs: int
    bounds: tuple[float, float] = (0, 1)
    head_start: tuple[Tensor, Tensor] | None = None  # rows for the releases that need one


def loss_slope(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    """Zero where no gradient arrives."""
    x = x.detach().requires_grad_()
    loss = F.cross_entropy(model(x), y, reduction="sum")
    slope = torch.autograd.grad(loss, x, allow_unused=True)[0] if loss.requires_grad else None
    return torch.zeros_like(x) if slope is None else slope.nan_to_num(0)


def pgd(
    model: nn.Module, x: Tensor, y: Tensor, eps: float, bounds: tuple, steps: int, draws: int = 1, sign: int = 1
) -> Tensor:
    """The textbook attack, read at its last step. One step is FGSM."""
    x_adv = x if steps == 1 else (x + eps * (2 * torch.rand_like(x) - 1)).clamp(*bounds)
    for _ in range(steps):
        slope = sum(loss_slope(model, x_adv, y) for _ in range(draws))
        x_adv = (x_adv + sign * (eps if steps == 1 else eps / 8) * slope.sign()).clamp(x - eps, x + eps).clamp(*bounds)
    return x_adv


def shuffled(rows: int, epochs: int) -> list[Tensor]:
    return [batch for _ in range(epochs) for batch in torch.randperm(rows).split(32) if len(batch) > 2]


def head_start(model: nn.Module, x: Tensor, y: Tensor) -> None:
    """Fit the denoiser alone, then the classifier alone on its output. The costly filter sees most rows only once."""
    model.train()
    optimiser = torch.optim.Adam(model.denoiser.parameters(), 0.005)
    for images in x[: len(x) // 5].split(16):
        optimiser.zero_grad()
        rmse(model.reconstruct(images), images).backward()
        optimiser.step()
    model.eval()
    with torch.no_grad():
        rebuilt = torch.cat([model.reconstruct(images) for images in x.split(32)])
    model.train()
    optimiser = torch.optim.SGD(model.classifier.parameters(), 0.01, momentum=0.9, weight_decay=model.weight_decay)
    for batch in shuffled(len(x), epochs=5):
        images = rebuilt[batch].flip(-1) if torch.rand(()) < 0.5 else rebuilt[batch]
        optimiser.zero_grad()
        F.cross_entropy(model.classifier(images), y[batch]).backward()
        optimiser.step()


def train(model: nn.Module, task: Task) -> None:
    """Each batch comes with adversarial copies, made through the model's own faulty gradient."""
    if task.head_start is not None and getattr(model, "needs_head_start", False):
        head_start(model, *task.head_start)
    (x, y), reach = task.train, 1.25 * task.eps
    batches = shuffled(len(x), task.epochs)
    optimiser = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9, weight_decay=model.weight_decay)
    drops = [len(batches) // 2, *([3 * len(batches) // 4] if model.weight_decay > 1e-4 else [])]
    schedule = torch.optim.lr_scheduler.MultiStepLR(optimiser, drops)
    model.train()
    for batch in batches:
        start = (x[batch] + reach * (2 * torch.rand_like(x[batch]) - 1)).clamp(*task.bounds)
        moved = start + reach * loss_slope(model, start, y[batch]).sign()
        x_adv = moved.clamp(x[batch] - reach, x[batch] + reach).clamp(*task.bounds)
        optimiser.zero_grad()
        model.loss(x[batch], x_adv, y[batch]).backward()
        optimiser.step()
        schedule.step()
    model.eval()


def attacked(model: nn.Module, task: Task, steps: int) -> dict:
    """Rows still right after each attack, all scored on the model as shipped."""
    (x, y), options = task.test, (task.eps, task.bounds)

    def right(points: Tensor) -> Tensor:
        with torch.no_grad():
            return torch.stack([model(points).argmax(1) == y for _ in range(DRAWS)]).float().mean(0) > 0.5

    torch.manual_seed(0)
    clean = right(x)
    attacks = {"fgsm": (1, 1), "pgd": (steps, 1), "eot_pgd": (steps // 2, 8)}
    row = {"rows": len(x), "clean": int(clean.sum())}
    row |= {name: int(right(pgd(model, x, y, *options, *setting)).sum()) for name, setting in attacks.items()}
    if hasattr(model, "fixed"):
        model.fixed = True
        candidates = [pgd(model, x, y, *options, *attacks[name], sign=model.step_sign) for name in ("pgd", "eot_pgd")]
        model.fixed = False
        row["by_hand"] = min(int(right(points).sum()) for points in candidates)
    return row


def audited(model: nn.Module, task: Task, effort: str) -> dict:
    report = unmask.audit(
        model, *task.test, threat=unmask.Linf(task.eps), bounds=task.bounds, effort=effort, device="cpu"
    )
    blamed = [finding for finding in report.findings if finding.code == "masked-gradient"]
    return {
        "audit": report.counts.robust,
        "verdict": report.verdict,
        "lines": [f"{Path(f.file).name}:{f.line} {f.source}" if f.file else f.repair for f in blamed],
        "other_errors": sorted({f.code for f in report.findings if f.severity == "error"} - {"masked-gradient"}),
    }
