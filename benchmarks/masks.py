"""The audit on a published network behind gradient masks, and on bare networks. Run: python -m benchmarks.masks"""

import inspect
import time

import unmask
from benchmarks.published import network_and_rows, reference

# Rows left by APGD-CE and APGD-T with the mask bypassed at its known place, and the masks that each model uses.
BY_HAND = {
    "quantised": (41, ["_quantise"]),
    "downhill_rounding": (42, ["_round_downhill"]),
    "needless_bypass": (41, ["_bypass"]),
    "reversed_gradient": (41, ["_reverse"]),
    "served_jpeg": (39, ["_jpeg"]),
    "saturated": (41, ["_saturate"]),
    "stacked": (41, ["_quantise", "_bypass", "_saturate"]),
}
THREAT = unmask.Linf(4 / 255)


def culprit_line(function):
    lines, first = inspect.getsourcelines(function)
    return first + next(offset for offset, text in enumerate(lines) if "# culprit" in text)


class Stopwatch:
    """A stage that adds up its own time."""

    def __init__(self, stage):
        self.stage, self.seconds = stage, 0.0

    def __call__(self, x):
        began = time.perf_counter()
        result = self.stage(x)
        self.seconds += time.perf_counter() - began
        return result


def masked_models():
    masks = reference("masks")
    network, x, y = network_and_rows("cifar10_resnet4b", 0, 100)
    unmask.audit(network, x[:8], y[:8], threat=THREAT, effort="quick")  # warm up
    bare = unmask.audit(network, x, y, threat=THREAT)
    print(f"The bare network: {bare.counts.robust} robust rows in {bare.cost.seconds:.1f} s.\n")
    print(
        "| Model | Stock PGD | By hand | unmask | Verdict | Lines named | Time over the bare network's |\n"
        + "|---" * 7
        + "|"
    )
    for name, (by_hand, stages) in BY_HAND.items():
        model, encoder = getattr(masks, name)(), Stopwatch(masks._jpeg)
        model.before = encoder if name == "served_jpeg" else model.before
        report = unmask.audit(model, x, y, threat=THREAT)
        named = {finding.line for finding in report.findings if finding.severity == "error"}
        exact = named == {culprit_line(getattr(masks, stage)) for stage in stages}
        claimed = report.repair.claim.claimed_accuracy
        print(
            f"| {name} | {'crash' if claimed is None else round(100 * claimed)} | {by_hand} | {report.counts.robust} "
            f"| {report.verdict} | {'exactly the culprits' if exact else named} "
            f"| {(report.cost.seconds - encoder.seconds) / bare.cost.seconds:.1f}× |",
            flush=True,
        )


def bare_networks():
    print("\n| Network | L∞ | Robust of 100 | Verdict | Findings |\n" + "|---" * 5 + "|")
    for name in reference("networks").ARCHITECTURES:
        eps = 0.3 if name.startswith("mnist") else 4 / 255
        report = unmask.audit(*network_and_rows(name, 0, 100), threat=unmask.Linf(eps))
        findings = ", ".join(finding.code for finding in report.findings) or "none"
        print(f"| {name} | {eps:.3g} | {report.counts.robust} | {report.verdict} | {findings} |", flush=True)


if __name__ == "__main__":
    masked_models()
    bare_networks()
