"""Memory, growth with rows, a large model, and start-up time: python -m benchmarks.scale [rows photos help]

Each audit runs in a process of its own, so that its peak memory is its own. `photos` needs the `hub` extra.
"""

import resource
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import unmask
from benchmarks.published import network_and_rows, photos


def audit_line(name: str, rows: int, eps: float) -> str:
    model, x, y = (name, *photos(224)) if name.startswith("timm:") else network_and_rows(name, 0, rows)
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
    "photos": [("timm:resnet18.a1_in1k", 200, 4 / 255)],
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
