"""Audits of models as they are served: python -m benchmarks.services [onnx photos detectors labels]"""

import sys
from collections import Counter
from contextlib import suppress

import numpy as np
import torch

import unmask
from benchmarks.published import head, line, network_and_rows, photos, reference, verified, verifier_verdicts
from unmask.defenses import JPEG, Chain, ConfidenceThreshold, FeatureSqueezing, Resize
from unmask.models.loading import load_model

LABEL_QUERIES = 2000


def onnx() -> None:
    """Rows on which formal verifiers gave a verdict."""
    x, y = reference("networks").rows("mnist_test", 0, 10_000)
    verdicts = verifier_verdicts()
    totals = Counter(verdict for rows in verdicts.values() for verdict in rows.values())
    head("Effort", *(f"Broken of {count} {verdict}" for verdict, count in totals.items()))
    for effort in ("quick", "standard", "thorough"):
        broken = Counter()
        for (file, eps), rows in verdicts.items():
            report = verified(file, x, y, threat=unmask.Linf(eps), rows=list(rows), effort=effort)
            broken.update(rows[row.row] for row in report.rows if row.status != "robust")
        line(effort, *(broken[verdict] for verdict in totals))


def full_budget_pgd(model, x, y, eps: float) -> torch.Tensor:
    x_adv = x
    for _ in range(10):
        x_adv = x_adv.detach().requires_grad_()
        (slope,) = torch.autograd.grad(torch.nn.functional.cross_entropy(model(x_adv), y), x_adv)
        x_adv = (x_adv.detach() + slope.sign() / 255).clamp(x - eps, x + eps).clamp(0, 1)
    return x_adv


def served_photos() -> None:
    (x, y), threat = photos(256), unmask.Linf(2 / 255)
    bare = load_model("timm:resnet18.a1_in1k")
    chain = Chain(bare, [Resize(224), JPEG(75)])
    on_bare, on_chain = (verified(model, x, y, threat=threat, uploads=True, effort="quick") for model in (bare, chain))
    right = [row.row for row in on_chain.rows if row.status != "clean_wrong"]
    rows = np.intersect1d(right, on_bare.examples.row)
    smallest = torch.tensor(on_bare.examples.x_adv[np.isin(on_bare.examples.row, rows)])
    clean, labels = torch.tensor(x[rows]) / 255, torch.tensor(y[rows])
    deep = torch.cat(
        [full_budget_pgd(bare, *part, threat.eps) for part in zip(clean.split(6), labels.split(6), strict=True)]
    )

    def wrong(model, examples) -> str:
        with torch.no_grad():
            count = int((torch.cat([model(part) for part in examples.split(6)]).argmax(1) != labels).sum())
        return f"{count} ({count / len(rows):.0%})"

    broken = sum(on_chain.rows[row].status == "broken" for row in rows)
    head(f"Examples for {len(rows)} photos", "Fool the bare model", "Fool the chain")
    line("The audit of the bare model", wrong(bare, smallest), wrong(chain, smallest))
    line("PGD on the bare model, at the full budget", wrong(bare, deep), wrong(chain, deep))
    line("The audit of the chain", "", f"{broken} ({broken / len(rows):.0%})")
    print(f"\nThe chain: {on_chain.verdict}, {on_chain.counts}; the bare model: {on_bare.verdict}, {on_bare.counts}")


def detectors() -> None:
    head("Network, L∞", "Detector", "False positives", "Right", "Broken ignoring it", "Broken", "Detection rate")
    for name, eps, stage in [
        ("mnist_lenet5_standard", 0.3, FeatureSqueezing(bits=1)),
        ("cifar10_resnet20_standard", 1 / 255, FeatureSqueezing(bits=4)),
        ("cifar10_resnet4b", 4 / 255, ConfidenceThreshold()),
    ]:
        model, x, y = network_and_rows(name, 0, 1100)
        chain = Chain(model, [stage]).calibrated(x[100:])
        report = verified(chain, x[:100], y[:100], threat=unmask.Linf(eps), effort="quick")
        found, counts = report.rejection, report.counts
        rates = (f"{rate:.0%}" for rate in (found.false_positive_rate, found.detection_rate))
        right, ignoring = counts.broken + counts.robust, found.broken_ignoring_detector
        line(f"{name}, {eps:.3g}", stage.name, next(rates), right, ignoring, counts.broken, next(rates))


def hopskipjump(model, x, y, threat) -> int:
    """Foolbox's, credited with every wrong point within the budget among a row's first queries."""
    import foolbox

    class Capped(torch.nn.Module):
        def forward(self, points):
            nonlocal asked, broken
            labels = model(points).argmax(1)
            sizes = (points - row).flatten(1).norm(p=threat.order, dim=1)
            broken |= bool(((labels != label) & (sizes <= threat.eps))[: LABEL_QUERIES - asked].any())
            if (asked := asked + len(points)) >= LABEL_QUERIES or broken:
                raise StopIteration
            return torch.nn.functional.one_hot(labels, 10).float()

    torch.manual_seed(0)
    np.random.seed(0)
    total, attack = 0, foolbox.attacks.HopSkipJumpAttack(constraint=threat.name)
    for row, label in zip(x.split(1), y.split(1), strict=True):
        asked, broken = 0, False
        if model(row).argmax(1) == label:
            with suppress(StopIteration), torch.no_grad():
                attack.run(foolbox.PyTorchModel(Capped().eval(), (0, 1)), row, label)
            total += broken
    return total


def labels() -> None:
    model, x, y = network_and_rows("mnist_lenet5_standard", 0, 100)
    head("Budget", "Right", "Foolbox's HopSkipJump", "unmask", "Queries a row")
    for threat in (unmask.Linf(0.3), unmask.L2(3)):
        report = verified(model, x, y, threat=threat, access="labels", max_queries=LABEL_QUERIES * len(x))
        right, theirs = report.counts.broken + report.counts.robust, hopskipjump(model, x, y, threat)
        line(f"{threat.symbol} {threat.eps:g}", right, theirs, report.counts.broken, report.cost.queries // len(x))


if __name__ == "__main__":
    groups = {"onnx": onnx, "photos": served_photos, "detectors": detectors, "labels": labels}
    if strangers := set(sys.argv[1:]) - set(groups):
        sys.exit(f"unknown group {strangers.pop()!r}: choose among {', '.join(groups)}")
    for group in sys.argv[1:] or groups:
        groups[group]()
