"""Patches, rotations and universal perturbations, beside ART's and Foolbox's attacks on the same rows.

python -m benchmarks.image_threats [patch spatial universal universal-patch]
"""

import itertools
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

import unmask
from benchmarks.published import head, line, network_and_rows
from benchmarks.timing import now

NETWORK, FIRST = "cifar10_resnet20_standard", 1000  # the schedules were tuned on earlier rows


def for_art(model):
    from art.estimators.classification import PyTorchClassifier

    return PyTorchClassifier(model, torch.nn.CrossEntropyLoss(), (3, 32, 32), 10, clip_values=(0, 1))


def wrong(model, x, y) -> torch.Tensor:
    with torch.no_grad():
        return model(torch.as_tensor(x)).argmax(1) != y


def compare(name: str, rows: int, threat, rival: str, attack: Callable[..., float], **options) -> None:
    """`attack` gets the right rows and those to fit on, and returns how many it broke. The audit includes its curve."""
    model, x, y = network_and_rows(NETWORK, FIRST, FIRST + rows)
    with tempfile.TemporaryDirectory() as folder:
        began = now()
        report = unmask.audit(model, x, y, threat=threat, effort="quick", out=folder, **options)
        ours = now() - began
        assert (result := unmask.verify(folder, model, x, y)), result.problems
        fitted = np.load(Path(folder, "perturbation.npz"))["fitted_rows"] if report.universal else []
    right = [row.row for row in report.rows if row.status != "clean_wrong"]
    landed = report.universal and report.universal.success_rate
    np.random.seed(torch.manual_seed(0).initial_seed())
    began = now()
    theirs = attack(model, x[right], y[right], x[fitted], y[fitted])
    broken = landed * len(right) if landed else report.counts.broken
    line(name, len(right), rival, f"{theirs:.0f} ({now() - began:.0f} s)", f"{broken:.0f} ({ours:.0f} s)")


def patch(side: int = 3) -> None:
    def masked_pgd(model, x, y, *_):
        """ART has no search for a place, so it gets 25, and each row leaves once it is broken."""
        from art.attacks.evasion import ProjectedGradientDescent

        attack = ProjectedGradientDescent(for_art(model), eps=1.0, eps_step=0.1, max_iter=40, verbose=False)
        standing = torch.arange(len(x))
        for top, left in itertools.product(np.linspace(4, 28 - side, 5).astype(int), repeat=2):
            mask = np.zeros(x.shape[1:], np.float32)
            mask[:, top : top + side, left : left + side] = 1
            if len(standing):
                changed = attack.generate(x[standing].numpy(), y[standing].numpy(), mask=mask)
                standing = standing[~wrong(model, changed, y[standing])]
        return len(x) - len(standing)

    compare(f"Patch of {side} × {side}", 50, unmask.Patch(side), "ART's PGD with a mask, at 25 places", masked_pgd)


def spatial() -> None:
    def grid(model, x, y, *_):
        import foolbox

        attack = foolbox.attacks.SpatialAttack(max_translation=2, max_rotation=10)
        return int(wrong(model, attack.run(foolbox.PyTorchModel(model, (0, 1)), x, y), y).sum())

    compare("10° and 2 pixels", 200, unmask.Spatial(10, 2), "Foolbox's SpatialAttack", grid)


def universal(eps: float = 8 / 255) -> None:
    def moosavi(model, x, y, fit_x, fit_y):
        from art.attacks.evasion import UniversalPerturbation

        step = {"eps": eps / 4}
        attack = UniversalPerturbation(for_art(model), "fgsm", step, 0.0, 10, eps, np.inf, verbose=False)
        attack.generate(fit_x.numpy(), fit_y.numpy())
        return int(wrong(model, (x + torch.as_tensor(attack.noise)).clamp(0, 1), y).sum())

    compare("Universal, L∞ 8/255", 1000, unmask.Linf(eps), "ART's UniversalPerturbation", moosavi, universal=True)


def universal_patch(side: int = 8) -> None:
    def brown(model, x, y, fit_x, fit_y):
        from art.attacks.evasion import AdversarialPatchPyTorch

        size = {"scale_min": side / 32, "scale_max": side / 32, "patch_shape": (3, side, side), "patch_type": "square"}
        fit = {"learning_rate": 0.05, "max_iter": 20, "batch_size": 64, "targeted": False, "verbose": False}
        attack = AdversarialPatchPyTorch(for_art(model), rotation_max=0.0, **size, **fit)
        attack.generate(fit_x.numpy(), np.eye(10)[fit_y])
        return np.mean([wrong(model, attack.apply_patch(x.numpy(), side / 32), y).sum() for _ in range(10)])

    name, threat = f"Universal patch of {side} × {side}, anywhere", unmask.Patch(side, placement="random")
    compare(name, 1000, threat, "ART's AdversarialPatchPyTorch", brown, universal=True)


if __name__ == "__main__":
    groups = {"patch": patch, "spatial": spatial, "universal": universal, "universal-patch": universal_patch}
    if set(sys.argv[1:]) - set(groups):
        sys.exit(__doc__)
    head("Threat", "Right", "Rival", "It breaks", "unmask breaks")
    for group in sys.argv[1:] or groups:
        groups[group]()
