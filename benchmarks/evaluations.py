"""Faults in attacks, planted without sight of the checks: python -m benchmarks.evaluations [first further]"""

import sys

import unmask
from benchmarks import faulty_attacks, further_faulty_attacks
from benchmarks.published import head, line

SETS = {"first": faulty_attacks, "further": further_faulty_attacks}


def examine(planted: list[faulty_attacks.Planted]) -> None:
    head("Evaluation", "Planted", "Named first", "Its line", "Theirs", "Run again", "unmask", "Seconds")
    causes = lines = accused = 0
    for own in planted:
        model, x, y, threat = own.build()
        report = unmask.audit(model, x, y, threat=threat, evaluation=own.evaluation)
        first = next((found for found in report.findings if found.code == "faulty-evaluation"), None)
        kind, is_at_line = first and first.kind, bool(first and (first.source or "").endswith("# the fault"))
        again = next((rerun.after for rerun in report.evaluation.reruns if rerun.kind == kind), "")
        figures = report.evaluation.standing, again, report.counts.robust, f"{report.cost.seconds:.0f}"
        line(own.name, own.kind or "", kind or "", "yes" * is_at_line, *figures)
        causes += own.kind is not None and kind == own.kind
        lines += is_at_line
        accused += own.kind is None and kind is not None
    faulty = sum(own.kind is not None for own in planted)
    print(f"\nOf {faulty} faults, {causes} got the right cause first, and {lines} the very line.")
    print(f"Of {len(planted) - faulty} sound attacks, {accused} were accused.")


if __name__ == "__main__":
    if strangers := set(sys.argv[1:]) - set(SETS):
        sys.exit(f"unknown set {strangers.pop()!r}: choose among {', '.join(SETS)}")
    for name in sys.argv[1:] or SETS:
        examine([*SETS[name].FAULTY, *SETS[name].SOUND])
