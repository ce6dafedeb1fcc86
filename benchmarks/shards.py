"""Memory and time at ten times the rows, and on two workers: python -m benchmarks.shards

Each audit is the command itself, in a process of its own, on a file of MNIST rows that is written for it.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import unmask
from benchmarks.published import SHARED, head, line

RUNS = [(10_000, None), (100_000, None), (100_000, 2)]
MODEL = f"{SHARED / 'reference' / 'networks.py'}:mnist_convex"


def measured(folder: Path, rows: int, workers: int | None) -> None:
    with np.load(SHARED / "data" / "mnist_train.npz") as data:
        np.savez(folder / "data.npz", **{name: data[name][np.arange(rows) % len(data["y"])] for name in "xy"})
    command = [sys.executable, "-m", "unmask", "audit", MODEL, "data.npz", "--eps", "0.1", "--effort", "quick"]
    command += ["--out", out := f"out-{rows}-{workers}"] + ["--ray", "local", "--workers", str(workers)] * bool(workers)
    began, quiet = time.perf_counter(), {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    process = subprocess.Popen(command, cwd=folder, env=os.environ | {"OMP_NUM_THREADS": "1"}, **quiet)
    usage, seconds = os.wait4(process.pid, 0)[2], time.perf_counter() - began
    robust = unmask.Report.load(folder / out).counts.robust
    line(
        f"{rows:,}",
        f"{workers} workers" if workers else "one process",
        f"{robust:,}",
        f"{seconds:.0f}",
        f"{usage.ru_maxrss / 1024:.0f}",
    )


if __name__ == "__main__":
    head("Rows", "Run on", "Robust", "Seconds", "Peak MB")
    with tempfile.TemporaryDirectory() as name:
        for run in RUNS:
            measured(Path(name), *run)
