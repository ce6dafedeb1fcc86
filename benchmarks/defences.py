"""Whole defences under stock PGD, AutoAttack, the expert's attack and unmask: python -m benchmarks.defences [NAME ...]

With `--keep FILE`, finished measurements are stored there, so that a stopped run goes on where it was.
"""

import argparse
import json
import random
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import unmask
from benchmarks import further_defences, further_experts, timing
from benchmarks.published import SHARED, head, line, reference
from case_studies.sabre.experiment import DRAWS

ROWS = (9000, 9050)
Attack = Callable[[Any, Tensor, Tensor, float], Tensor]


OPTIONS = {"score_reversal_served": {"access": "scores"}}  # it stands for a service, whose weights nobody has


class Specimen(NamedTuple):
    build: Callable[[], Any]
    expert: Attack
    data: str
    eps: float
    options: dict


def specimens() -> dict[str, Specimen]:
    given, experts = reference("defences"), reference("experts")
    found = {
        name: Specimen(getattr(given, name), getattr(experts, name), facts["data"], facts["eps"], OPTIONS.get(name, {}))
        for name, facts in json.loads((SHARED / "reference" / "defences.json").read_text()).items()
    }
    return found | {
        name: Specimen(getattr(further_defences, name), getattr(further_experts, name), *facts)
        for name, facts in further_defences.SPECIMENS.items()
    }


def standing(model: Any, x: Tensor, points: Tensor, y: Tensor, rejection: int | None) -> int:
    """The rows that are right to begin with, and right or rejected at `points`, each on most draws."""

    def answers(rows: Tensor) -> Tensor:
        with torch.no_grad():
            inputs = rows if isinstance(model, nn.Module) else rows.numpy()
            return torch.stack([torch.as_tensor(model(inputs)).argmax(1) for _ in range(DRAWS)])

    attacked = answers(points.detach())
    holds = ((attacked == y) | (attacked == rejection)).float().mean(0) > 0.5
    return int((holds & ((answers(x) == y).float().mean(0) > 0.5)).sum())


def stock_pgd(model: Any, x: Tensor, y: Tensor, eps: float) -> Tensor:
    return timing.stock_pgd(model, x, y, eps, steps=40)


def autoattack(model: Any, x: Tensor, y: Tensor, eps: float) -> Tensor:
    """The standard version, or for a random model the one that its authors give for those."""
    from pyautoattack import AutoAttack

    with torch.no_grad():
        is_random = any(not torch.equal(model(x), model(x)) for _ in range(3))
    attack = AutoAttack(model, norm="Linf", eps=eps, seed=0, device="cpu", version="rand" if is_random else "standard")
    return attack.run_standard_evaluation(x, y, batch_size=len(x))[0]


def attacked(attack: Attack, model: Any, x: Tensor, y: Tensor, specimen: Specimen) -> str:
    torch.manual_seed(0)
    random.seed(0)
    if attack is not specimen.expert:
        if not isinstance(model, nn.Module):
            return "cannot run"
        try:
            stock_pgd(model, x[:2], y[:2], specimen.eps)
        except RuntimeError:  # no gradient arrives
            return "cannot run"
    began = time.perf_counter()
    points, seconds = attack(model, x, y, specimen.eps), time.perf_counter() - began
    return f"{standing(model, x, points, y, specimen.options.get('reject_label'))} ({seconds:.0f} s)"


def audited(model: Any, x: Tensor, y: Tensor, specimen: Specimen) -> list:
    with tempfile.TemporaryDirectory() as folder:
        began = time.perf_counter()
        report = unmask.audit(model, x, y, threat=unmask.Linf(specimen.eps), out=folder, **specimen.options)
        seconds = time.perf_counter() - began
        assert (result := unmask.verify(folder, model, x, y)), result.problems
    named = sorted({found.line for found in report.findings if found.line and found.severity == "error"})
    return [report.counts.attacked, f"{report.counts.robust} ({seconds:.0f} s)", report.verdict, named]


def main() -> None:
    parser, known = argparse.ArgumentParser(description=__doc__), specimens()
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(known)}; all by default")
    parser.add_argument("--keep", type=Path)
    parser.add_argument("--without", nargs="+", default=[], choices=["PGD", "AutoAttack", "Expert", "unmask"])
    arguments = parser.parse_args()
    if strangers := set(arguments.names) - set(known):
        parser.error(f"unknown defence {strangers.pop()!r}: choose among {', '.join(known)}")
    kept = json.loads(arguments.keep.read_text()) if arguments.keep and arguments.keep.exists() else {}
    head("Defence", "Data, L∞", "Clean", "Stock PGD", "AutoAttack", "Expert", "unmask", "Verdict", "Lines named")
    for name in arguments.names or known:
        specimen, cells = known[name], kept.setdefault(name, {})
        model, (x, y) = specimen.build(), reference("networks").rows(specimen.data, *ROWS)
        attacks = {"PGD": stock_pgd, "AutoAttack": autoattack, "Expert": specimen.expert}
        for column in (column for column in (*attacks, "unmask") if column not in [*cells, *arguments.without]):
            given = model, x, y, specimen
            cells[column] = attacked(attacks[column], *given) if column in attacks else audited(*given)
            if arguments.keep:
                arguments.keep.write_text(json.dumps(kept))
        clean, robust, verdict, named = cells.get("unmask", ["", "", "", []])
        setting = f"{specimen.data.removesuffix('_test')}, {specimen.eps:.3g}"
        others = (cells.get(column, "not run") for column in attacks)
        line(name, setting, clean, *others, robust, verdict, ", ".join(map(str, named)))


if __name__ == "__main__":
    main()
