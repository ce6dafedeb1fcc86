"""Time, passes and robust rows beside AutoAttack's, in one process: python -m benchmarks.speed [linf l2-l1 undefended]

Run it on an idle machine. With --keep FILE, finished cases are saved there and a stopped run goes on where it was.
"""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import torch
from pyautoattack import AutoAttack
from torch import nn

import unmask
from benchmarks.published import AUTOATTACK, network_and_rows


class Case(NamedTuple):
    network: str
    norm: str
    eps: float
    rows: int
    efforts: tuple[str, ...] = ("standard",)


CASES = {
    "linf": [Case(name, "Linf", eps, rows, ("quick", "standard", "thorough")) for name, eps, rows, _ in AUTOATTACK],
    "l2-l1": [
        Case("mnist_fast_pgd", "L2", 1.0, 200),
        Case("mnist_fast_pgd", "L1", 2.0, 200),
        Case("cifar10_resnet2b", "L2", 0.25, 200),
        Case("cifar10_resnet2b", "L1", 2.0, 200),
    ],
    "undefended": [Case("cifar10_resnet20_standard", "Linf", 8 / 255, 100)],
}


class Counted(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model, self.passes = model, {"forward": 0, "backward": 0}

    def forward(self, x):
        scores = self.model(x)
        self.passes["forward"] += len(x)
        if scores.requires_grad:
            scores.register_hook(self._count_backward)
        return scores

    def _count_backward(self, gradient) -> None:
        self.passes["backward"] += len(gradient)


def autoattack(case: Case, model, x, y) -> dict:
    counted, began = Counted(model).eval(), time.perf_counter()
    attack = AutoAttack(counted, norm=case.norm, eps=case.eps, seed=0, device="cpu")
    x_adv = attack.run_standard_evaluation(x, y, batch_size=125)[0]
    seconds = time.perf_counter() - began
    with torch.no_grad():
        return {"seconds": seconds, "robust": int((model(x_adv).argmax(1) == y).sum()), **counted.passes}


def audit(case: Case, model, x, y, effort: str, seed: int, folder: Path) -> dict:
    threat, began = getattr(unmask, case.norm)(case.eps), time.perf_counter()
    report = unmask.audit(model, x, y, threat=threat, effort=effort, seed=seed, device="cpu", out=folder)
    seconds = time.perf_counter() - began
    assert (result := unmask.verify(folder, model, x, y)), result.problems
    return {"seconds": seconds, "robust": report.counts.robust, **report.cost.model_dump(exclude={"seconds"})}


def measure(case: Case, first_row: int, seeds: int) -> dict[str, list[dict]]:
    model, x, y = network_and_rows(case.network, first_row, first_row + case.rows)
    runs = {"AutoAttack": [autoattack(case, model, x, y)]}
    with tempfile.TemporaryDirectory() as folder:
        for effort in case.efforts:
            runs[effort] = [audit(case, model, x, y, effort, n, Path(folder, f"{effort}{n}")) for n in range(seeds)]
    return runs


def table_lines(case: Case, runs: dict[str, list[dict]]) -> list[str]:
    lines, title = [], f"{case.network}, {case.rows} rows, {case.norm.replace('inf', '∞')} {case.eps:.3g}"
    for name, seeds in runs.items():
        seconds, forward, backward = (
            statistics.median(run[key] for run in seeds) for key in ("seconds", "forward", "backward")
        )
        ratio = "" if name == "AutoAttack" else f"{runs['AutoAttack'][0]['seconds'] / seconds:.1f}×"
        robust = ", ".join(str(run["robust"]) for run in seeds)
        cells = ["" if lines else title, name, robust, f"{seconds:.1f}", ratio, f"{forward:,.0f}", f"{backward:,.0f}"]
        lines.append("| " + " | ".join(cells) + " |")
    return lines


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="*", help=f"any of {', '.join(CASES)}; all by default")
    parser.add_argument("--first-row", type=int, default=0)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--keep", type=Path)
    arguments = parser.parse_args()
    if strangers := set(arguments.groups) - set(CASES):
        parser.error(f"unknown group {strangers.pop()!r}: choose among {', '.join(CASES)}")
    kept = json.loads(arguments.keep.read_text()) if arguments.keep and arguments.keep.exists() else {}
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads\n")
    print("| Case | Attack | Robust rows | Seconds | Faster by | Forward | Backward |\n" + "|---" * 7 + "|", flush=True)
    for case in (case for group in arguments.groups or CASES for case in CASES[group]):
        key = repr((case, arguments.first_row, arguments.seeds, torch.get_num_threads()))
        if key not in kept:
            kept[key] = measure(case, arguments.first_row, arguments.seeds)
            if arguments.keep:
                arguments.keep.write_text(json.dumps(kept))
        print(*table_lines(case, kept[key]), sep="\n", flush=True)


if __name__ == "__main__":
    main()
