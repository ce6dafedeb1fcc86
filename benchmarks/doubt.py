"""Whether the rows that an audit misses are in doubt: python -m benchmarks.doubt [GROUP ...] [--keep FILE]

A row is missed if it stands in one audit, and has an example that is published or that a stronger audit finds. With
`--keep`, finished audits are stored, so that a stopped run goes on where it was. `signs` needs the `onnx` extra.
"""

import argparse
import gzip
import json
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np

import unmask
from benchmarks import defences
from benchmarks.published import SHARED, head, line, network_and_rows, reference
from unmask import L0, L1, L2, Linf
from unmask.attacks import softening
from unmask.engine.steps.by_gradients import GradientSearches
from unmask.gradients.repairs import REPAIRS

FIRST_ROW = 6000
HONEST = [
    ("mnist_fast_fgsm", Linf(0.3), 300),
    ("mnist_fast_pgd", Linf(0.3), 200),
    ("mnist_convex", Linf(0.1), 200),
    ("mnist_trades_smallcnn", Linf(0.3), 100),
    ("mnist_lenet5_standard", Linf(0.1), 100),
    ("cifar10_resnet2b", Linf(2 / 255), 200),
    ("cifar10_resnet4b", Linf(4 / 255), 200),
    ("mnist_fast_pgd", L2(1), 100),
    ("cifar10_resnet2b", L2(0.25), 200),
    ("mnist_fast_pgd", L1(2), 100),
    ("cifar10_resnet2b", L1(2), 100),
    ("cifar10_resnet2b", L0(3), 100),
]
BY_QUERIES = [
    ("mnist_convex", L2(1.5)),
    ("mnist_lenet5_standard", Linf(0.13)),
    ("cifar10_resnet2b", Linf(6 / 255)),
    ("cifar10_resnet2b", L2(0.6)),
]
QUERIED_ROWS, QUERIES = 40, 1000
# The kinds of repair that break most of each defence's rows.
WINNING_MOVES = {
    "anti_adversary": ("InnerNetwork", "BypassedNetwork", "FirstScores"),
    "deep_knn": ("SoftVote",),
    "spiking": ("InnerNetwork",),
    "dent": ("InnerNetwork", "FirstScores"),
    "kwta": ("Step",),
    "mixed_precision_vote": ("InnerNetwork",),
    "activation_pruning": ("WithoutNoise",),
}
DEFENCE_ROWS = (9200, 9240)
SIGN_LEVELS = (1, 3, 5, 10, 15)


class Audited(NamedTuple):
    broken: list[int]
    standing: list[int]
    doubtful: list[int]
    passes: int
    seconds: float


class Audits:
    """Runs each audit once."""

    def __init__(self, file: Path | None) -> None:
        self.file = file
        self.kept = json.loads(file.read_text()) if file and file.exists() else {}

    def of(self, key: str, model, x, y, **options) -> Audited:
        if key not in self.kept:
            report = unmask.audit(model, x, y, device="cpu", **options)
            self.kept[key] = Audited(
                [row.row for row in report.rows if row.status == "broken"],
                [row.row for row in report.rows if row.status == "robust"],
                [row.row for row in report.rows if row.doubtful],
                report.cost.forward + report.cost.backward,
                report.cost.seconds,
            )
            if self.file:
                self.file.write_text(json.dumps(self.kept))
        return Audited(*self.kept[key])

    def of_network(self, name: str, threat, rows: int, variant: str = "", **options) -> Audited:
        given = network_and_rows(name, FIRST_ROW, FIRST_ROW + rows)
        return self.of(f"{name} {threat} {rows} {options} {variant}", *given, threat=threat, **options)


class Misses:
    """A table of audits beside the rows that are known to have an example."""

    def __init__(self, title: str) -> None:
        self.total = np.zeros(4, int)
        head(title, "Standing", "In doubt", "Missed", "Missed, and in doubt")

    def add(self, name: str, audited: Audited, known: list[int]) -> None:
        missed = set(audited.standing).intersection(known)
        counts = [len(audited.standing), len(audited.doubtful), len(missed), len(missed.intersection(audited.doubtful))]
        self.total += counts
        line(name, *counts)

    def end(self) -> None:
        line("All", *self.total)


def hard(audits: Audits) -> None:
    sets, table, thorough = reference("verifier_sets"), Misses("Hard rows"), []
    for name, eps in sets.EPS.items():
        given = getattr(sets, name)(**{"hard": True} if name.startswith("cifar10") else {}), *sets.hard_rows(name)
        standard = audits.of(f"hard {name}", *given, threat=Linf(eps))
        table.add(name, standard, standard.standing)
        thorough.append(audits.of(f"hard {name} thorough", *given, threat=Linf(eps), effort="thorough"))
    table.end()
    head("Hard rows", "Broken at thorough", "Standing", "In doubt", "Seconds")
    for name, each in zip(sets.EPS, thorough, strict=True):
        line(name, len(each.broken), len(each.standing), len(each.doubtful), f"{each.seconds:.0f}")


def _signs() -> Iterator[tuple[int, Path, np.ndarray, np.ndarray]]:
    folder = SHARED / "data" / "vnncomp" / "traffic_signs"
    for side in (30, 48):
        (packed,), rows = folder.glob(f"onnx/3_{side}_*.onnx.gz"), np.load(folder / f"rows_{side}.npz")
        with tempfile.TemporaryDirectory() as unpacked:
            file = Path(unpacked, "signs.onnx")
            file.write_bytes(gzip.decompress(packed.read_bytes()))
            yield side, file, rows["x"].astype("float32"), rows["y"]


def signs(audits: Audits) -> None:
    head("Traffic signs", "Properties", "Broken", "Slowest, in seconds")
    for side, file, x, y in _signs():
        properties = [
            audits.of(f"signs {side} {row} {eps}", file, x, y, threat=Linf(eps), bounds=(0, 255), rows=[row])
            for row in range(len(x))
            for eps in SIGN_LEVELS
        ]
        slowest = max(each.seconds for each in properties)
        line(f"{side} pixels", len(properties), sum(len(each.broken) for each in properties), f"{slowest:.0f}")
    table = Misses("Traffic signs at one level")
    for side, file, x, y in _signs():
        given = {"threat": Linf(1), "bounds": (0, 255)}
        audited = audits.of(f"signs {side} quick", file, x, y, effort="quick", **given)
        table.add(f"{side} pixels, quick", audited, audited.standing)
        with mock.patch.object(softening, "has_torch_function", lambda _: False):  # so steps keep one wide slope
            audited = audits.of(f"signs {side} unmeasured", file, x, y, **given)
        table.add(f"{side} pixels, without measured slopes", audited, audited.standing)
    table.end()


def queries(audits: Audits) -> None:
    table = Misses(f"{QUERIES:,} queries a row, beside gradients")
    for name, threat in BY_QUERIES:
        known = audits.of_network(name, threat, QUERIED_ROWS).broken
        for access in ("scores", "labels"):
            audited = audits.of_network(name, threat, QUERIED_ROWS, access=access, max_queries=QUERIES * QUERIED_ROWS)
            table.add(f"{name}, {threat.in_short()}, {access}", audited, known)
    table.end()


def efforts(audits: Audits) -> None:
    for effort in ("quick", "standard"):
        table = Misses(f"{effort}, beside thorough")
        for name, threat, rows in HONEST:
            known = audits.of_network(name, threat, rows, effort="thorough").broken
            table.add(f"{name}, {threat.in_short()}", audits.of_network(name, threat, rows, effort=effort), known)
        table.end()


def cost(audits: Audits) -> None:
    head("Network", "Passes", "Over those without the last effort")
    for name, threat, rows in HONEST:
        passes = audits.of_network(name, threat, rows, effort="standard").passes
        with mock.patch.object(GradientSearches, "settle", lambda _: None):
            without = audits.of_network(name, threat, rows, "without the last effort").passes
        line(f"{name}, {threat.in_short()}", f"{passes:,}", f"{passes / without:.2f}")


@contextmanager
def _without(moves: tuple[str, ...]) -> Iterator[None]:
    kept = [kind for kind in REPAIRS if kind.__name__ not in moves]
    assert len(kept) == len(REPAIRS) - len(moves)
    with mock.patch("unmask.gradients.diagnosis.REPAIRS", kept):
        yield


def moves(audits: Audits) -> None:
    table = Misses("Without its winning move")
    for name, winning in WINNING_MOVES.items():
        specimen = defences.specimens()[name]
        rows = reference("networks").rows(specimen.data, *DEFENCE_ROWS)
        options = {"threat": Linf(specimen.eps), **specimen.options}
        known = audits.of(name, specimen.build(), *rows, **options).broken
        with _without(winning):
            table.add(name, audits.of(f"{name} without its move", specimen.build(), *rows, **options), known)
    table.end()


GROUPS: dict[str, Callable[[Audits], None]] = {
    group.__name__: group for group in (hard, signs, queries, efforts, cost, moves)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="*", help=f"any of {', '.join(GROUPS)}; all by default")
    parser.add_argument("--keep", type=Path)
    arguments = parser.parse_args()
    if strangers := set(arguments.groups) - set(GROUPS):
        parser.error(f"unknown group {strangers.pop()!r}: choose among {', '.join(GROUPS)}")
    audits = Audits(arguments.keep)
    for group in arguments.groups or GROUPS:
        GROUPS[group](audits)


if __name__ == "__main__":
    main()
