"""What the benchmarks share: where the published networks and data lie, and how figures are printed."""

import csv
import importlib
import os
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from types import ModuleType

import numpy as np
from PIL import Image

import unmask

SHARED = Path(os.environ.get("UNMASK_SHARED", Path(__file__).resolve().parents[2] / "shared"))

# Network, L∞ budget, test rows from 0, and the rows that AutoAttack leaves (pyautoattack 0.2.0, standard, seed 0).
AUTOATTACK = [
    ("mnist_fast_fgsm", 0.3, 500, 400),
    ("mnist_convex", 0.1, 500, 478),
    ("mnist_trades_smallcnn", 0.3, 200, 182),
    ("cifar10_resnet2b", 2 / 255, 500, 267),
    ("cifar10_resnet4b", 2 / 255, 500, 301),
]


def reference(name: str) -> ModuleType:
    if not (SHARED / "reference" / f"{name}.py").exists():
        sys.exit(f"{SHARED} has no reference/{name}.py: set UNMASK_SHARED to the folder with the published networks")
    sys.path.insert(0, str(SHARED / "reference"))
    return importlib.import_module(name)


def network_and_rows(name: str, start: int, stop: int):
    networks = reference("networks")
    return networks.load(name), *networks.rows(f"{name.split('_')[0]}_test", start, stop)


def photos(side: int, count: int | None = None) -> tuple[np.ndarray, np.ndarray]:
    """The middle of each 256 × 256 photo, channels first, as uint8."""
    folder, edge = SHARED / "data" / "imagenet200", (256 - side) // 2
    with (folder / "labels.csv").open() as file:
        rows = list(csv.DictReader(file))[:count]
    x = np.stack([np.asarray(Image.open(folder / row["file"]).convert("RGB")) for row in rows]).transpose(0, 3, 1, 2)
    return x[..., edge : edge + side, edge : edge + side].copy(), np.array([int(row["label"]) for row in rows])


def verifier_verdicts() -> dict[tuple[Path, float], dict[int, str]]:
    """By ONNX file and budget, what VNN-COMP 2021's verifiers made of each MNIST test row."""
    verdicts, folder = defaultdict(dict), SHARED / "data" / "models"
    with (folder / "mnist_fc_verdicts.csv").open() as file:
        for row in csv.DictReader(file):
            verdicts[folder / row["model"], float(row["eps_linf"])][int(row["test_index"])] = row["verdict"]
    return verdicts


def line(*cells) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def head(*names) -> None:
    print("\n| " + " | ".join(names) + " |\n" + "|---" * len(names) + "|", flush=True)


def verified(model, x, y, **options):
    with tempfile.TemporaryDirectory() as folder:
        report = unmask.audit(model, x, y, out=folder, **options)
        assert (result := unmask.verify(folder, model, x, y)), result.problems
    return report
