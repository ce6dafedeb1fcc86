"""Memory, growth with rows, a large model, and start-up time: python -m benchmarks.scale [rows photos help]

Each audit runs in a process of its own, so that its peak memory is its own. `photos` needs the `hub` extra.
"""

import csv
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np
import torch
from PIL import Image

import unmask
from benchmarks.published import SHARED, network_and_rows


def photos(side: int) -> tuple[np.ndarray, np.ndarray]:
    """The middle of each 256 × 256 photo, channels first, as uint8."""
    folder, edge = SHARED / "data" / "imagenet200", (256 - side) // 2
    with (folder / "labels.csv").open() as file:
        rows = list(csv.DictReader(file))
    x = np.stack([np.asarray(Image.open(folder / row["file"]).convert("RGB")) for row in rows]).transpose(0, 3, 1, 2)
    return x[..., edge : edge + side, edge : edge + side].copy(), np.array([int(row["label"]) for row in rows])


def resnet18() -> torch.nn.Module:
    import timm
    from torchvision.transforms import Normalize

    network = timm.create_model("resnet18.a1_in1k", pretrained=True)
    return torch.nn.Sequential(Normalize(network.pretrained_cfg["mean"], network.pretrained_cfg["std"]), network)


def audit_line(name: str, rows: int, eps: float) -> str:
    model, x, y = (resnet18(), *photos(224)) if name == "resnet18" else network_and_rows(name, 0, rows)
    with tempfile.TemporaryDirectory() as folder:
        began = time.perf_counter()
        report = unmask.audit(model, x[:rows], y[:rows], threat=unmask.Linf(eps), device="cpu", out=folder)
        seconds = time.perf_counter() - began
    above_data = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - x.nbytes
    cells = [name, f"{eps:.3g}", rows, report.counts.robust, f"{seconds:.1f}", f"{above_data / 1e9:.2f}"]
    return "| " + " | ".join(map(str, [*cells, f"{report.cost.forward:,}", f"{report.cost.backward:,}"])) + " |"


def help_seconds() -> float:
    began = time.perf_counter()
    subprocess.run([sys.executable, "-m", "unmask", "--help"], check=True, capture_output=True)
    return time.perf_counter() - began


AUDITS = {
    "rows": [("cifar10_resnet2b", 500, 2 / 255), ("cifar10_resnet2b", 5000, 2 / 255)],
    "photos": [("resnet18", 200, 4 / 255)],
    "help": [],
}

if __name__ == "__main__":
    groups = sys.argv[1:] or list(AUDITS)
    if strangers := set(groups) - set(AUDITS):
        sys.exit(f"unknown group {strangers.pop()!r}: choose among {', '.join(AUDITS)}")
    print(
        "| Network | L∞ | Rows | Robust | Seconds | Peak GB above the data | Forward | Backward |\n" + "|---" * 8 + "|"
    )
    for audit in (audit for group in groups for audit in AUDITS[group]):
        with ProcessPoolExecutor(1, get_context("spawn")) as process:
            print(process.submit(audit_line, *audit).result(), flush=True)
    if "help" in groups:
        print(f"\nunmask --help: {statistics.median(help_seconds() for _ in range(9)):.2f} s, the median of 9")
