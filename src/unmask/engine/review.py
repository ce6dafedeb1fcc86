"""Findings about a finished run as a whole."""

import statistics

from unmask.checks import comparisons
from unmask.checks.codes import by_severity
from unmask.checks.effort import LEAST_GRADIENTS, LEAST_QUERIES
from unmask.checks.checklist import Checklist
from unmask.checks.symptoms import check_symptoms
from unmask.data.spellings import alike, quoted
from unmask.errors import OutOfQueries, first_line
from unmask.execution.execution import Execution
from unmask.core.case import Setup
from unmask.core.judge import DRAWS
from unmask.core.rows import Row
from unmask.record import Check, Finding
from unmask.render.words import listed
from unmask.schedule.run import Run
from unmask.targets.model import ModelTarget
from unmask.threats import Distortion

MOST_NARROW = 0.05  # past this share of the attacked rows, those left uncounted make the figure wrong
LOST_IN_TRANSFER = 0.1  # past this share, the wrapper is no guide to the service


def review(run: Run, execution: Execution, was_training: bool) -> tuple[list[Finding], list[Check]]:
    sheet, diagnosis = run.tally.sheet, run.adversary.diagnosis
    if diagnosis is not None and diagnosis.before is not None and diagnosis.after is not None:
        check_symptoms(sheet, diagnosis.before, diagnosis.after)
    _searches(run)
    _rows(run, execution)
    _effort(run)
    _setting(run, was_training)
    _service(run)
    if run.case.target.access != "gradients":
        checks = sheet.checklist("not applicable", "The model gives no gradients.")
    elif run.adversary.distorted and execution.stopped_by is None:
        checks = sheet.checklist("not applicable", "It needs an Lp threat.")
    else:
        checks = sheet.checklist("not run", _why_not_run(run, execution))
    findings = [*(diagnosis.findings if diagnosis else []), *sheet.findings]
    named = {(found.file, found.line) for found in findings if found.file}
    findings += [
        found for found in (run.deployment.findings if run.deployment else []) if (found.file, found.line) not in named
    ]
    return by_severity(findings), checks


def _why_not_run(run: Run, execution: Execution) -> str:
    if execution.stopped_by is not None:
        return "The audit stopped early."
    if run.adversary.diagnosis is None or not run.case.threat.eps:
        return "There was nothing to attack."
    return (
        "No gradient arrives."
        if run.adversary.diagnosis.after and run.adversary.diagnosis.after.missing
        else "A named attack ran."
    )


def _searches(run: Run) -> None:
    sheet, progress = run.tally.sheet, run.tally.progress
    if run.adversary.surrogate is None:
        sheet.mark("gradients-beat-transfer", "not run", "Give a surrogate to run it.")
    if not run.adversary.plant and not run.adversary.distorted:
        sheet.mark("planted-example-found", "not run", "Ask for it with --binarization.")
    if progress.unbounded_tried:
        comparisons.check_unbounded(sheet, progress.unbounded_tried, progress.unbounded_failed)
    if progress.attacked and run.case.threat.eps:
        comparisons.check_roughness(sheet, *progress.shares(), progress.rough)
        left = progress.attacked - progress.broken_by.total() + progress.late
        what = "The last round of searches, which restarts and is the longest,"
        for name in ("more-steps-gain-nothing", "more-restarts-gain-nothing"):
            comparisons.check_more_effort(sheet, name, what, left, progress.late)


def coverage(
    sheet: Checklist,
    rows: list[Row],
    execution: Execution,
    cap: int | None,
) -> None:
    """The rows that the figures leave out, or may have wrong."""
    unusable, narrow, stopped_by = execution.total.unusable, execution.total.narrow, execution.stopped_by
    unevaluated = sum(row.status == "unevaluated" for row in rows)
    if stopped_by is not None:
        why = f"max_queries {cap}" if isinstance(stopped_by, OutOfQueries) else first_line(stopped_by)
        sheet.report(
            "stopped-early",
            f"The audit was stopped by {why}, with {unevaluated} of {len(rows)} rows "
            "unevaluated. Rows that break quickly finish first, so the figures are not those of a fair sample.",
        )
    elif missed := unevaluated - len(unusable):
        sheet.report("low-effort", f"No search reached {missed} rows, so they are unevaluated.")
    if unusable:
        sheet.report(
            "non-finite-scores",
            f"Scores are NaN or infinite within the budget of {listed(unusable)}. "
            "Such a row is neither broken nor robust.",
        )
    if narrow:
        attacked = sum(row.status in ("broken", "robust") for row in rows)
        code = "many-narrow-examples" if len(narrow) > max(2, MOST_NARROW * attacked) else "narrow-examples"
        sheet.report(code, f"An example fooled the model too narrowly to replay for {listed(narrow)}.")
    if all(row.status == "clean_wrong" for row in rows):
        sheet.report("nothing-to-attack", f"All {len(rows)} evaluated rows are wrong before any attack.")


def readings(sheet: Checklist, target: ModelTarget, setup: Setup, *, random: bool) -> None:
    """How the model was asked, and how its answers were read."""
    for remark in target.remarks:
        sheet.report(*remark)
    if random:
        sheet.report(
            "random-target", f"The model is random. A row is wrong or broken when most of {DRAWS} fresh draws are."
        )
    if target.reader.entry is not None and setup.output_entry is None:
        sheet.report("output-entry", f"Entry {target.reader.entry!r} of the model's output was read as its scores.")


def _rows(run: Run, execution: Execution) -> None:
    sheet, results, case = run.tally.sheet, run.results, run.case
    evaluated = [row for row in results.rows if row.status != "unevaluated"]
    attacked = [row for row in evaluated if row.status != "clean_wrong"]
    coverage(sheet, results.rows, execution, case.setup.max_queries)
    if failed := run.tally.unrepeatable:
        sheet.report(
            "examples-do-not-replay",
            f"The examples for {listed(failed)} fooled the model once, but not when they were sent again. Its answers "
            "depend on earlier calls or on the batch, in a way that the first probes did not show.",
        )
    if (attack := run.adversary.attack) is not None and run.tally.missed:
        message = f"The default searches break {listed(run.tally.missed)}, which {attack.name} left standing."
        sheet.report("rows-missed", message)
    guessed = case.setup.classes is None and getattr(run.judged.target.model, "classes_", None) is None
    if guessed and run.judged.target.reader.form == "labels" and (groups := alike(case.inputs.data.y)):
        sheet.report("labels-alike", f"These labels were taken for different classes: {quoted(groups)}.")
    if attacked and execution.stopped_by is None and not run.adversary.distorted:
        without = sum(row.size is None for row in attacked)
        detail = f"For {without} of {len(attacked)} rows none was found at any budget. That is no proof of robustness."
        detail = detail if without else f"All {len(attacked)} rows have an example at some budget."
        sheet.judge("curve-reaches-zero", "curve-never-reaches-zero" if without else None, detail, without=without)


def _effort(run: Run) -> None:
    survivors = [row for row in run.results.rows if row.status == "robust"]
    if not survivors or not run.case.threat.eps:
        return
    access, rows = run.case.target.access, len(survivors)
    forward, backward = (statistics.median(getattr(row, name) for row in survivors) for name in ("forward", "backward"))
    least = LEAST_QUERIES["labels" if access == "labels" else "scores"]
    if access != "gradients" and not run.case.setup.max_queries and run.adversary.attack is None:
        return  # on few features the default searches end when they have nothing left to try
    if backward < LEAST_GRADIENTS and forward < least:
        needs = f"{LEAST_GRADIENTS} gradients or {least} queries" if access == "gradients" else f"{least} queries"
        run.tally.sheet.report(
            "low-effort",
            f"The median of {rows} unbroken rows got {backward:g} gradients and {forward:g} queries; a verdict needs "
            f"{needs}. None found is not the same as none there.",
        )


def _service(run: Run) -> None:
    sheet, deployment = run.tally.sheet, run.deployment
    if why := run.case.target.traits.no_gradients:
        sheet.report("no-gradients", f"The model was attacked through its scores alone: {why}.")
    if deployment is None:
        return
    if run.adversary.attack is not None and run.judged.target.harmless_column is not None:
        sheet.report(
            "weak-attack", f"{run.adversary.attack.name} attacks the classifier alone, and ignores the detector."
        )
    if (served := deployment.served) is None:
        return
    if unsearched := served.searched_on_wrapper_only:
        sheet.report(
            "searched-on-wrapper",
            f"{unsearched} unbroken rows were searched on the wrapper alone, and the service judged the best attempt "
            "on each. Their effort is the wrapper's, and a weakness that only the service has may be missed.",
        )
    if differing := served.rows_compared - served.rows_agreeing:
        sheet.report(
            "wrapper-differs",
            f"The wrapper and the service disagree on {differing} of {served.rows_compared} clean rows.",
        )
    if extra := served.broken_on_service_only:
        sheet.report("wrapper-differs", f"{extra} rows were broken on the service but not on the wrapper.")
    if lost := served.broken_on_wrapper - served.broken_on_both:
        sheet.report(
            "examples-do-not-transfer"
            if lost > max(1, LOST_IN_TRANSFER * served.broken_on_wrapper)
            else "wrapper-differs",
            f"Of {served.broken_on_wrapper} rows broken on the wrapper, {lost} were not broken on the service.",
        )


def _setting(run: Run, was_training: bool) -> None:
    sheet, case = run.tally.sheet, run.case
    space, (low, high) = case.space, case.inputs.observed
    bounded = bool((space.upper - space.lower).isfinite().all())
    if bounded and high - low < 0.02 * space.span and len(case.labels) * space.features >= 50:
        bounds = f"[{float(space.lower.min()):g}, {float(space.upper.max()):g}]"
        sheet.report(
            "sliver-of-bounds", f"The data range only from {low:.4g} to {high:.4g}, within bounds of {bounds}."
        )
    if (rows := run.tally.counts.get("tried at rest")) and isinstance(case.threat, Distortion):
        wrong = run.tally.counts["wrong at rest"]
        sheet.report(
            "changes-at-size-zero",
            f"Even at size 0, {case.threat.name} {case.threat.at_rest}. That alone turns {wrong} of {rows} rows that "
            "were right. The curve's point at 0 is the untouched input.",
        )
    if bounded and not run.adversary.distorted and case.threat.eps >= case.threat.diameter(space):
        eps = case.threat.eps
        meant = f" Was {eps:g}/255 meant?" * (case.threat.name == "linf" and space.span <= 1 <= eps < 255)
        sheet.report("budget-covers-everything", f"A budget of {eps:g} can turn any input into any other.{meant}")
    if bounded and space.span == 255 and case.threat.name == "linf" and 0 < (eps := case.threat.eps) < 0.5:
        sheet.report(
            "budget-below-one-level", f"A budget of {eps:.3g} changes no 8-bit value. Was {255 * eps:g} meant?"
        )
    readings(sheet, case.target, case.setup, random=run.judged.target.random)
    for remark in run.judged.target.remarks:
        sheet.report(*remark)
    asked = {"precision": "bfloat16" * (run.adversary.precision == "bfloat16"), "compiled": "Compilation"}
    for option, why in run.adversary.arithmetic.refused.items():
        if asked.get(option):
            sheet.report("option-dropped", f"{asked[option]} was not used: {why}.")
    if refused := run.tally.counts.get("refused examples"):
        sheet.report("examples-refused", f"{refused} given examples were over budget, out of bounds or harmless.")
    if was_training and not case.setup.keep_mode:
        sheet.report("eval-mode", "The model was in training mode. It was audited in eval mode.")
