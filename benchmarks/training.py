"""Adversarial training on MNIST at L∞ 0.3, and its audit: python -m benchmarks.training FOLDER [METHOD...]"""

import sys
import time
from pathlib import Path

import torch
from torch import nn

import unmask
from benchmarks.published import SHARED, head, line, reference, verified

SETTINGS = {"pgd": {"epochs": 14, "steps": 8}, "fast": {"epochs": 10}, "trades": {"epochs": 5, "steps": 8}}
THREAT = unmask.Linf(0.3)


def network() -> nn.Module:
    torch.manual_seed(0)
    convolutions = nn.Conv2d(1, 16, 4, 2, 1), nn.ReLU(), nn.Conv2d(16, 32, 4, 2, 1), nn.ReLU()
    return nn.Sequential(*convolutions, nn.Flatten(), nn.Linear(1568, 200), nn.ReLU(), nn.Linear(200, 10))


def main(folder: str, *methods: str) -> None:
    x, y = reference("networks").rows("mnist_test", 0, 2000)
    head("Method", "Settings", "Minutes", "Clean", "Robust", "Verdict")
    for method in methods or SETTINGS:
        began, out = time.perf_counter(), Path(folder) / f"{method}.safetensors"
        model = unmask.train(
            network(), SHARED / "data" / "mnist_train.npz", threat=THREAT, method=method, out=out, **SETTINGS[method]
        )
        minutes, report = (time.perf_counter() - began) / 60, verified(model, x, y, threat=THREAT)
        settings = ", ".join(f"{value} {name}" for name, value in SETTINGS[method].items())
        line(
            method,
            settings,
            f"{minutes:.1f}",
            f"{report.clean_accuracy:.1%}",
            f"{report.robust_accuracy:.1%}",
            report.verdict,
        )


if __name__ == "__main__":
    main(*sys.argv[1:]) if sys.argv[1:] else sys.exit(__doc__)
