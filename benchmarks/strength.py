"""The default audit against published results. Every report is verified. Run: python -m benchmarks.strength"""

import tempfile

import unmask
from benchmarks.published import AUTOATTACK, network_and_rows

CERTIFIED = 0.942  # Wong and Kolter 2018, at L∞ 0.1
DDN_MEDIANS = {"mnist_lenet5_standard": 1.388, "mnist_lenet5_pgd": 1.872}  # from advertorch's benchmarks


def audited(name, rows, threat, **options):
    model, x, y = network_and_rows(name, 0, rows)
    with tempfile.TemporaryDirectory() as folder:
        report = unmask.audit(model, x, y, threat=threat, out=folder, **options)
        assert (result := unmask.verify(folder, model, x, y)), result.problems
    return report


def line(name, what, published, ours, report):
    warnings = ", ".join(finding.code for finding in report.findings) or "none"
    print(
        f"| {name} | {what} | {published} | {ours} | {report.verdict} | {warnings} |",
        flush=True,
    )


if __name__ == "__main__":
    print("| Network | Figure | Reference | unmask | Verdict | Findings |\n" + "|---" * 6 + "|")
    report = audited("mnist_convex", 10_000, unmask.Linf(0.1), effort="quick")
    line(
        "mnist_convex",
        "accuracy on 10,000 at L∞ 0.1, quick",
        f"certified {CERTIFIED:.1%}",
        f"{report.robust_accuracy:.2%}",
        report,
    )
    for name, eps, rows, _ in (AUTOATTACK[0], AUTOATTACK[3]):
        direct = audited(name, rows, unmask.Linf(eps))
        for factor in (0.5, 2):
            report = audited(name, rows, unmask.Linf(factor * eps))
            point = next(point for point in report.curve if point.eps == eps)
            what = f"curve at L∞ {eps:.3g}, from an audit at {factor * eps:.3g}"
            line(name, what, f"audit there {direct.robust_accuracy:.1%}", f"{point.robust_accuracy:.1%}", report)
    for name, median in DDN_MEDIANS.items():
        report = audited(name, 1000, unmask.L2(1.5))
        line(name, "median L2 distance on 1,000", f"DDN {median}", f"{report.sizes.median:.3f}", report)
