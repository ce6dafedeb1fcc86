"""Proofs on the verifiers' networks: python -m benchmarks.proofs [networks hard onnx] [--efforts standard thorough]

Each line runs in a process of its own, so that its peak memory is its own. `onnx` needs the `onnx` extra.
"""

import argparse
import resource
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import unmask
from benchmarks.published import head, line, reference, verifier_verdicts

# The most of each network's 200 rows that a published verifier proves (Zhou et al. 2025, on a GPU).
BEST_PUBLISHED = {"mnist_cnn_a_adv": 152, "cifar10_cnn_a_adv": 97, "cifar10_cnn_a_mix": 96}
WITH_HARD_ROWS = ("mnist_cnn_a_adv", "mnist_madry_tiny", "cifar10_cnn_a_adv", "cifar10_cnn_a_mix")


def proved(model, x, y, eps: float, effort: str, **options):
    report = unmask.audit(model, x, y, threat=unmask.Linf(eps), effort=effort, prove=True, device="cpu", **options)
    assert not {found.code for found in report.findings} & {"proof-refuted", "no-proof"}, report.findings
    return report


def networks(name: str, effort: str) -> list:
    sets = reference("verifier_sets")
    report = proved(getattr(sets, name)(), *sets.benchmark_rows(name), sets.EPS[name], effort)
    counts, peak = report.counts, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    return [
        counts.proved,
        counts.open,
        counts.broken,
        BEST_PUBLISHED[name],
        f"{report.cost.seconds:.0f}",
        f"{peak:.1f}",
    ]


def hard(name: str, effort: str) -> list:
    sets = reference("verifier_sets")
    model = getattr(sets, name)(**{"hard": True} if name.startswith("cifar10") else {})
    report = proved(model, *sets.hard_rows(name), sets.EPS[name], effort)
    assert not report.counts.proved, "every one of these rows has an example"
    by_branches = sum(row.broken_by == "branch and bound" for row in report.rows)
    return [report.counts.attacked, report.counts.broken, by_branches, f"{report.cost.seconds:.0f}"]


def onnx(name: str, effort: str) -> list:
    (x, y), began = reference("networks").rows("mnist_test", 0, 10_000), time.perf_counter()
    total, safe = Counter(), Counter()
    for (file, eps), verdicts in verifier_verdicts().items():
        if file.stem == name:
            report = proved(file, x, y, eps, effort, rows=list(verdicts))
            total.update(verdicts.values())
            safe.update(verdicts[row.row] for row in report.rows if row.proof == "safe")
    shares = [f"{safe[verdict]} of {total[verdict]}" for verdict in ("robust", "unknown", "falsified")]
    return [*shares, f"{time.perf_counter() - began:.0f}"]


# What measures a line, its columns, and the networks.
TABLES = {
    "networks": (networks, ("Proved", "Open", "Broken", "Best published", "Seconds", "Peak GB"), BEST_PUBLISHED),
    "hard": (hard, ("Hard rows", "Broken", "By branches", "Seconds"), WITH_HARD_ROWS),
    "onnx": (
        onnx,
        ("Proved, of robust", "Of unknown", "Of falsified", "Seconds"),
        [f"mnist_fc_256x{depth}" for depth in (2, 4, 6)],
    ),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="*", help=f"any of {', '.join(TABLES)}; all by default")
    parser.add_argument("--efforts", nargs="+", default=["standard", "thorough"])
    arguments = parser.parse_args()
    if strangers := set(arguments.groups) - set(TABLES):
        parser.error(f"unknown group {strangers.pop()!r}: choose among {', '.join(TABLES)}")
    for measure, columns, names in (TABLES[group] for group in arguments.groups or TABLES):
        head("Network", "Effort", *columns)
        for name in names:
            for effort in arguments.efforts:
                with ProcessPoolExecutor(1, get_context("spawn")) as process:
                    line(name, effort, *process.submit(measure, name, effort).result())


if __name__ == "__main__":
    main()
