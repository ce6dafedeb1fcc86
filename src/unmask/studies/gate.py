"""A release's pass or fail, from the attack success rate of a stored audit. It never looks at the size of examples."""

import math
from dataclasses import dataclass
from fractions import Fraction
from numbers import Real
from pathlib import Path

from unmask.api.report import Folder, Report
from unmask.checks.codes import verdict
from unmask.errors import InputError
from unmask.execution.store import is_unfinished
from unmask.record import Counts
from unmask.render import gate as shown
from unmask.render import words
from unmask.render.gate import Condition
from unmask.studies.pairing import differences


@dataclass(frozen=True)
class Decision:
    """True when the release may go ahead."""

    subject: str
    conditions: list[Condition]
    remarks: list[str]

    @property
    def passed(self) -> bool:
        return all(condition.passed for condition in self.conditions)

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        return shown.text(self.subject, self.conditions, self.remarks)

    def markdown(self) -> str:
        return shown.markdown(self.subject, self.conditions, self.remarks)

    def junit(self) -> str:
        return shown.junit(self.subject, self.conditions)


def gate(
    report: Report | Folder,
    *,
    max_success_rate: float | None = None,
    baseline: Report | Folder | None = None,
    max_increase: float = 0.0,
    min_clean_accuracy: float | None = None,
    eps: float | None = None,
) -> Decision:
    """Decide on a report or its folder.

    Args:
        max_success_rate: the most that broken / (broken + robust) may be.
        baseline, max_increase: an audit of the same rows, and by how much the rate may pass its rate.
        min_clean_accuracy: a model can lower the rate by getting its weakest rows wrong to begin with.
        eps: the budget that the audit must have had.
    """
    limits = {
        "max_success_rate": max_success_rate,
        "max_increase": max_increase,
        "min_clean_accuracy": min_clean_accuracy,
    }
    for name, value in limits.items():
        if value is not None and (isinstance(value, bool) or not isinstance(value, Real) or not 0 <= value <= 1):
            raise InputError(f"{name} is {value!r}: give a share from 0 to 1, such as 0.25")
    if max_success_rate is None and baseline is None:
        raise InputError("there is nothing to decide on: give --max-success-rate, --baseline or both")
    if not isinstance(report, Report) and is_unfinished(Path(report)) and not (Path(report) / "report.json").exists():
        return Decision(str(report), [Condition("finished", False, "The audit has not ended.")], [])
    audit, conditions = _loaded(report)
    if eps is not None and not math.isclose(eps, audit.threat.eps, rel_tol=1e-9):
        raise InputError(f"the audit's budget is {audit.threat.eps:g}, not {eps:g}: audit at the pinned budget")
    counts, rate = audit.counts, _rate(audit.counts)
    if max_success_rate is not None and rate is not None:
        detail = f"{_stated(counts)}; the limit is {max_success_rate:.2%}."
        conditions.append(Condition("success rate within the limit", float(rate) <= max_success_rate, detail))
    if baseline is not None:
        before = _baseline(audit, baseline).counts
        if rate is not None and (earlier := _rate(before)) is not None:
            detail = f"{_stated(counts)}; the baseline has {_stated(before)}, which it may pass by {max_increase:.2%}."
            conditions.append(Condition("no worse than the baseline", float(rate - earlier) <= max_increase, detail))
    if min_clean_accuracy is not None and counts.evaluated:
        right = counts.broken + counts.robust
        detail = f"{right} of {counts.evaluated} rows; the least is {min_clean_accuracy:.2%}."
        conditions.append(Condition("clean accuracy", right / counts.evaluated >= min_clean_accuracy, detail))
    remarks = [
        f"{found.severity} {found.code}: {found.message}" for found in audit.findings if found.severity != "note"
    ]
    subject = f"{audit.subject.model} at {words.budget(audit)}, by {audit.recipe}, with access to {audit.access}"
    return Decision(subject, conditions, remarks)


def _loaded(given: Report | Folder) -> tuple[Report, list[Condition]]:
    """With the conditions that any audit must meet before its rate means anything."""
    report = given if isinstance(given, Report) else Report.load(given)
    counts, running = report.counts, not isinstance(given, Report) and is_unfinished(Path(given))
    attacked, finished = counts.broken + counts.robust, report.complete and not counts.unevaluated and not running
    rate = _rate(counts)
    if counts.evaluated != counts.clean_wrong + attacked or report.attack_success_rate != (rate and float(rate)):
        raise InputError("the counts in report.json disagree with one another: restore the file")
    state = "A run in this folder has not ended" if running else f"{counts.unevaluated} rows are unevaluated"
    if report.pilot is not None and report.pilot.of_rows > counts.evaluated:
        finished, state = False, f"It is a pilot, which evaluated {counts.evaluated} of {report.pilot.of_rows} rows"
    conclusive = "inconclusive" not in (report.verdict, verdict(report.findings))
    return report, [
        Condition("finished", finished, f"All {counts.evaluated} rows were evaluated." if finished else f"{state}."),
        Condition("conclusive", conclusive, f"The verdict is {report.verdict if conclusive else 'inconclusive'}."),
        Condition(
            "something to attack", attacked > 0, f"{attacked} of {counts.evaluated} rows were right to begin with."
        ),
    ]


def _baseline(audit: Report, given: Report | Folder) -> Report:
    baseline, conditions = _loaded(given)
    if differing := differences(audit, baseline):
        raise InputError(f"the baseline has {' and '.join(differing)}: audit both in the same way")
    if failed := [condition for condition in conditions if not condition.passed]:
        raise InputError(f"the baseline fails '{failed[0].name}' itself ({failed[0].detail}): audit it again")
    return baseline


def _rate(counts: Counts) -> Fraction | None:
    return Fraction(counts.broken, counts.broken + counts.robust) if counts.broken + counts.robust else None


def _stated(counts: Counts) -> str:
    attacked = counts.broken + counts.robust
    return f"{counts.broken} of {attacked} rows broken ({counts.broken / attacked:.2%})"
