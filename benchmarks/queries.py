"""Rows broken with few queries, beside two short prototypes: python -m benchmarks.queries [table others]"""

import sys

import torch

import unmask
from benchmarks.published import head, line, network_and_rows, reference

BUDGETS = (100, 300, 1000)  # queries a row
TABLE = [
    ("mnist_lenet5_standard", unmask.L2(2), 8200, 8240),
    ("mnist_lenet5_standard", unmask.Linf(0.13), 8200, 8240),
    ("cifar10_resnet2b", unmask.L2(0.6), 8200, 8240),
    ("cifar10_resnet2b", unmask.L2(0.6), 8240, 8300),
    ("cifar10_resnet2b", unmask.Linf(6 / 255), 8200, 8240),
    ("cifar10_resnet20_standard", unmask.Linf(4 / 255), 8200, 8240),
    ("mnist_fast_fgsm", unmask.Linf(0.33), 8200, 8240),
]
OTHERS = [
    ("cifar10_resnet4b", unmask.Linf(8 / 255), 8200, 8240),
    ("mnist_convex", unmask.L2(2), 8200, 8240),
    # No search was tuned on these three cases.
    ("mnist_fast_pgd", unmask.Linf(0.35), 8200, 8240),
    ("cifar10_resnet20_standard", unmask.L2(0.5), 8200, 8240),
    ("mnist_lenet5_pgd", unmask.Linf(0.35), 8200, 8240),
]


def by_prototype(model, x, y, threat, access: str, budget: int) -> int:
    rivals = reference("query_rivals")
    torch.manual_seed(0)
    with torch.no_grad():
        if access == "scores":
            examples = rivals.by_scores(model, x, y, threat.eps, threat.order, budget)
        else:
            examples = rivals.by_labels(lambda rows: model(rows).argmax(1), x, y, threat.eps, threat.order, budget)
        return int(((model(x).argmax(1) == y) & (model(examples).argmax(1) != y)).sum())


def compare(cases) -> None:
    head("Network, budget, rows", "Access", "Prototype", "unmask")
    totals = [0, 0]
    for name, threat, first, last in cases:
        model, x, y = network_and_rows(name, first, last)
        for access in ("scores", "labels"):
            theirs = [by_prototype(model, x, y, threat, access, budget) for budget in BUDGETS]
            capped = ({"access": access, "max_queries": budget * len(x)} for budget in BUDGETS)
            ours = [unmask.audit(model, x, y, threat=threat, **options).counts.broken for options in capped]
            counts = (", ".join(map(str, each)) for each in (theirs, ours))
            line(f"{name}, {threat.symbol} {threat.eps:.3g}, {len(x)}", access, *counts)
            totals = [totals[0] + sum(theirs), totals[1] + sum(ours)]
    line("In all", "", *totals)


if __name__ == "__main__":
    groups = {"table": TABLE, "others": OTHERS}
    if strangers := set(sys.argv[1:]) - set(groups):
        sys.exit(f"unknown group {strangers.pop()!r}: choose among {', '.join(groups)}")
    for group in sys.argv[1:] or groups:
        compare(groups[group])
