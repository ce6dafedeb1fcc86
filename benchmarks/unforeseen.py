"""Distortions, UAR and a calibration: python -m benchmarks.unforeseen FOLDER [random uar calibration sheet]

UAR and the calibration keep their work in FOLDER, and go on from there.
"""

import sys
from pathlib import Path

import numpy as np
import torch
from torch import nn

import unmask
from benchmarks.published import head, line, network_and_rows, photos, reference, verified
from unmask.attacks import Noise

NETWORK = "cifar10_resnet20_standard"
THREATS = [
    *(unmask.JpegLinf(1 / 16), unmask.JpegL2(1), unmask.JpegL1(8), unmask.Elastic(0.25)),
    *(unmask.Fog(0.5), unmask.Gabor(12.5 / 255), unmask.Snow(1 / 16)),
]


def against_random(folder: Path) -> None:
    model, x, y = network_and_rows(NETWORK, 0, 100)
    head("Distortion", "Right", "One random draw", "Best of 20", "Audit", "Verdict")
    for threat in [*THREATS, unmask.L1(3)]:
        draws = [int(Noise(queries=count)(model, x, y, threat).success.sum()) for count in (1, 20)]
        attack = unmask.attacks.FrankWolfe(steps=30) if threat.name == "l1" else None
        report = verified(model, x, y, threat=threat, effort="quick", attack=attack)
        counts = report.counts
        line(f"{threat.name} {threat.eps:.3g}", counts.broken + counts.robust, *draws, counts.broken, report.verdict)


def published_table(folder: Path) -> None:
    print(unmask.uar(*network_and_rows(NETWORK, 0, 200), distortions=["linf"], out=folder / "linf"))


def small_digits(name: str, count: int) -> tuple[torch.Tensor, torch.Tensor]:
    x, y = reference("networks").rows(name, 0, count)
    return nn.functional.interpolate(x, 16, mode="bilinear", antialias=True).clamp(0, 1), y


def calibration(folder: Path) -> None:
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(1, 16, 4, 2, 1), nn.ReLU(), nn.Flatten(), nn.Linear(1024, 64), nn.ReLU(), nn.Linear(64, 10)
    )
    data = small_digits("mnist_train", 8000), small_digits("mnist_test", 200)
    smallest = {"linf": 1 / 255, "l1": 0.25, "jpeg-l2": 0.5, "elastic": 1 / 32}
    training = {"epochs": 3, "steps": 4, "learning_rate": 0.01}
    result = unmask.calibrate(
        model, *data, out=folder / "calibration", smallest=smallest, steps=30, training=training, announce=print
    )
    print(result.table.read_text(), result.report)


def sheet(folder: Path) -> None:
    """One photo at the published sizes, after a few steps against a ResNet-18."""
    x, y = photos(224)
    options = {"table": "imagenet100", "steps": 3, "allow_mismatch": True, "out": folder / "sheet"}
    unmask.uar("timm:resnet18.a1_in1k", x, y, rows=np.array([41]), **options)


if __name__ == "__main__":
    groups = {
        "random": against_random, "uar": published_table, "calibration": calibration,
        "sheet": sheet,
    }  # fmt: skip
    if len(sys.argv) < 2 or set(sys.argv[2:]) - set(groups):
        sys.exit(__doc__)
    for group in sys.argv[2:] or groups:
        groups[group](Path(sys.argv[1]))
