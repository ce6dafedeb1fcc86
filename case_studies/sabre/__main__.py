"""Train and measure every specimen, and print the table: python -m case_studies.sabre [mnist cifar10 fsdd]

Weights and finished rows are cached, so a stopped run goes on where it was.
"""

import argparse
import json
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_model, save_model
from torch import nn

from benchmarks.published import SHARED, reference
from case_studies.sabre import baselines, parts
from case_studies.sabre.baselines import Listening, Preprocessed
from case_studies.sabre.experiment import Task, attacked, audited, train
from case_studies.sabre.releases import Release1, Release2, Release3, Release4

STEPS = 40
COLUMNS = {
    "clean": "Clean",
    "fgsm": "FGSM",
    "pgd": "PGD",
    "eot_pgd": "EOT-PGD",
    "by_hand": "By hand",
    "audit": "unmask",
}
Builders = dict[str, Callable[[], nn.Module]]


def releases(channels: int, side: int, eps: float) -> Builders:
    kinds = (Release1, Release2, Release3, Release4)
    return {f"release {number}": partial(kind, channels, side, eps) for number, kind in enumerate(kinds, 1)}


def mnist() -> tuple[Task, Builders, Builders]:
    """The task, the specimens to train, and those that come trained."""
    networks = reference("networks")
    task = Task("mnist", networks.rows("mnist_train", 0, 10_000), networks.rows("mnist_test", 0, 50), 0.314, epochs=3)
    trained_here = releases(1, 28, task.eps) | {
        "release 2, one decimal": partial(Release2, 1, 28, task.eps, decimals=1),
        "binarisation alone": lambda: Preprocessed(baselines.binarised, parts.classifier(1, 28)),
    }
    published = {
        "feature squeezing": lambda: Preprocessed(baselines.squeezed, networks.load("mnist_lenet5_standard")),
        "TRADES": networks.mnist_trades_smallcnn,
    }
    return task, trained_here, published


def cifar10() -> tuple[Task, Builders, Builders]:
    networks = reference("networks")
    halves = [networks.rows(f"cifar10_train_{half}", 0, 10_000) for half in (1, 2)]
    x, y = (torch.cat(column) for column in zip(*halves, strict=True))
    task = Task(
        "cifar10", (x[:7000], y[:7000]), networks.rows("cifar10_test", 0, 40), 0.032, epochs=2, head_start=(x, y)
    )
    trained_here = releases(3, 32, task.eps) | {
        "ME-Net": lambda: Preprocessed(baselines.matrix_estimate, parts.classifier(3, 32))
    }
    published = {
        "feature squeezing": lambda: Preprocessed(baselines.squeezed, networks.load("cifar10_resnet20_standard")),
        "adversarially trained": networks.cifar10_resnet4b,
    }
    return task, trained_here, published


def fsdd() -> tuple[Task, Builders, Builders]:
    with np.load(SHARED / "data" / "fsdd.npz") as archive:
        x, y, held_out = (
            torch.from_numpy(archive["x"] / np.float32(32768)),
            torch.from_numpy(archive["y"]),
            archive["take"] < 5,
        )
    task = Task(
        "fsdd", (x[~held_out], y[~held_out]), (x[held_out][::6], y[held_out][::6]), 0.002, epochs=4, bounds=(-1, 1)
    )
    return task, {"release 1": lambda: Listening(Release1(1, 32, 0.032))}, {}


def specimen(build: Callable[[], nn.Module], task: Task, weights: Path | None) -> nn.Module:
    torch.manual_seed(0)
    model = build()
    if weights is not None and weights.exists():
        load_model(model, weights)
    elif weights is not None:
        train(model, task)
        save_model(model, str(draft := weights.with_suffix(".partial")))
        draft.replace(weights)
    return model.eval()


def table_line(task: Task, name: str, row: dict) -> str:
    figures = [f"{100 * row[key] / row['rows']:.0f}" if key in row else "" for key in COLUMNS]
    verdict = row["verdict"] + "".join(f", {code}" for code in row["other_errors"])
    return (
        "| "
        + " | ".join([task.name, name, *figures, verdict, "<br>".join(f"`{line}`" for line in row["lines"])])
        + " |"
    )


def main() -> None:
    tasks = {build.__name__: build for build in (mnist, cifar10, fsdd)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", help=f"any of {', '.join(tasks)}; all by default")
    parser.add_argument("--only", nargs="+", metavar="MODEL", help='such as "release 2"; give the tasks before it')
    parser.add_argument("--cache", type=Path, default=Path.home() / ".cache" / "unmask" / "sabre")
    parser.add_argument("--effort", default="quick", help="of the audit; each gradient averages many draws")
    parser.add_argument("--audit-again", action="store_true", help="keep the weights and the other attacks' figures")
    arguments = parser.parse_args()
    if strangers := set(arguments.tasks) - set(tasks):
        parser.error(f"unknown task {strangers.pop()!r}: choose among {', '.join(tasks)}")
    chosen = [tasks[name]() for name in arguments.tasks or tasks]
    known = dict.fromkeys(name for _, trained_here, published in chosen for name in trained_here | published)
    if strangers := set(arguments.only or ()) - set(known):
        parser.error(f"unknown model {strangers.pop()!r}: choose among {', '.join(map(repr, known))}")
    torch.set_flush_denormal(True)  # thresholds multiply by 1e-12, and denormal numbers are very slow
    arguments.cache.mkdir(parents=True, exist_ok=True)
    print(
        "| Data | Model | " + " | ".join(COLUMNS.values()) + " | Verdict | Lines named |\n" + "|---" * 10 + "|",
        flush=True,
    )
    for task, trained_here, published in chosen:
        for name, build in (trained_here | published).items():
            if arguments.only and name not in arguments.only:
                continue
            weights = arguments.cache / f"{task.name} {name}.safetensors"
            model = specimen(build, task, weights if name in trained_here else None)
            attacks, audit = (weights.with_suffix(f".{part}.json") for part in ("attacks", arguments.effort))
            if not attacks.exists():
                attacks.write_text(json.dumps(attacked(model, task, STEPS)))
            if arguments.audit_again or not audit.exists():
                audit.write_text(json.dumps(audited(model, task, arguments.effort)))
            print(table_line(task, name, json.loads(attacks.read_text()) | json.loads(audit.read_text())), flush=True)


if __name__ == "__main__":
    main()
