"""The findings about a finished run that arrays and tables share. Each domain adds its own."""

import errno
import os

from unmask.attacks.base import Attack
from unmask.checks.checklist import Checklist
from unmask.checks.codes import by_severity
from unmask.core.judge import DRAWS
from unmask.data.dataset import Dataset
from unmask.defenses import parts
from unmask.engine.domain import Domain, Finished
from unmask.engine.extra_inputs import report_unused_inputs
from unmask.errors import OutOfQueries, ServiceError, first_line
from unmask.execution.tasks import passes
from unmask.models.arguments import secrets_in
from unmask.record import Check, Finding, Status
from unmask.render.words import listed
from unmask.report.sharing import without_values
from unmask.schedule.run import Run

MOST_NARROW = 0.05  # past this share of the attacked rows, those left uncounted make the figure wrong
LOST_IN_TRANSFER = 0.1  # past this share, the wrapper is no guide to the service


def review(audit: Finished, domain: Domain, data: Dataset) -> tuple[list[Finding], list[Check]]:
    """The report's findings, the gravest first, and its checklist."""
    run, checklist, diagnosis = audit.run, audit.run.total.sheet, audit.run.adversary.diagnosis
    _assumptions(audit, checklist, data)
    _coverage(audit, checklist)
    for check in domain.checks:
        check(audit, checklist)
    _service(run, checklist)
    findings = _merged(diagnosis.findings if diagnosis else [], checklist.findings)
    named = {(found.file, found.line) for found in findings if found.file}
    findings += [
        found for found in (run.deployment.findings if run.deployment else []) if (found.file, found.line) not in named
    ]
    checks = checklist.items(domain.questions, *_why_not_checked(audit))
    secrets = [*secrets_in(audit.options.model_args)]
    return without_values(by_severity(findings), secrets), without_values(checks, secrets)


def _merged(diagnosed: list[Finding], later: list[Finding]) -> list[Finding]:
    """One finding for each line with a fault: errors before notes, and one counted in rows before one from a sample."""
    best: dict[tuple[object, ...], Finding] = {}
    for found in by_severity([*later, *diagnosed]):
        if found.kind and found.line:
            best.setdefault((found.file, found.line), found)
    return [own for own in [*diagnosed, *later] if not own.kind or best.get((own.file, own.line), own) is own]


def _why_not_checked(audit: Finished) -> tuple[Status, str]:
    case, recipe, diagnosis = audit.run.case, audit.run.adversary.recipe, audit.run.adversary.diagnosis
    if recipe.with_gradients and case.target.access != "gradients":
        return "not applicable", "The model gives no gradients."
    if audit.execution.stopped_by is not None:
        return "not run", "The audit stopped early."
    if not recipe.in_input_space:
        return "not applicable", "It needs an Lp threat."
    if diagnosis is None or not case.threat.eps:
        return "not run", "There was nothing to attack."
    return "not run", "No gradient arrives." if diagnosis.after and diagnosis.after.missing else "A named attack ran."


def _assumptions(audit: Finished, checklist: Checklist, data: Dataset) -> None:
    """What the audit left out or decided by itself, and how the run went."""
    run, store = audit.run, audit.execution.store
    if absent := [layer.name for layer in parts.layers(audit.options.model) if layer.runs == "training"]:
        checklist.report("training-only-stage", f"Absent from this audit, as from the service: {', '.join(absent)}.")
    report_unused_inputs(checklist, data)
    for assumption in data.assumptions:
        checklist.report("assumption", assumption)
    if layout := data.reading.get("layout"):
        checklist.report(
            "assumption", f"The rows were given to the model in the layout {layout}, with shape {run.case.space.shape}."
        )
    if audit.options.classes is None and run.case.classes.tolist() == data.folders:
        checklist.report("assumption", "The class folders were taken as the model's classes, in sorted order.")
    if rows := run.total.counts["calibrated on"]:
        checklist.report(
            "threshold-calibrated", f"A detector had no threshold, so it got one from {rows} of the audited clean rows."
        )
    if store is not None and store.resumed:
        further = f", in round {store.state.round + 1} of its cap" * bool(store.state.round)
        message = f"This run went on from an earlier one{further}, and trusts that the model is the same."
        older = f" The rows that were finished then were searched by {store.state.began_under}."
        checklist.report("resumed", message + older * bool(store.state.began_under))
    if (most := run.total.most_rows or passes(run)["most_rows"]) is not None:
        checklist.report(
            "batch-halved",
            f"The model or its memory failed on a larger batch, so it got at most {most} rows at a time.",
        )


def _coverage(audit: Finished, checklist: Checklist) -> None:
    """The rows that the figures leave out, or may have wrong."""
    rows, total, stopped_by = audit.run.results.rows, audit.run.total, audit.execution.stopped_by
    unevaluated = sum(row.status == "unevaluated" for row in rows)
    if stopped_by is not None:
        cause = _cause(stopped_by, audit.options.max_queries)
        checklist.report(
            "stopped-early",
            f"The audit was stopped by {cause}, with {unevaluated} of {len(rows)} rows "
            "unevaluated. Rows that break quickly finish first, so the figures are not those of a fair sample.",
        )
    elif missed := unevaluated - len(total.unusable):
        checklist.report("low-effort", f"No search reached {missed} rows, so they are unevaluated.")
    if total.unusable:
        message = f"Scores are NaN or infinite within the budget of {listed(total.unusable)}."
        checklist.report("non-finite-scores", f"{message} Such a row is neither broken nor robust.")
    if total.narrow:
        attacked = sum(row.status in ("broken", "robust") for row in rows)
        code = "many-narrow-examples" if len(total.narrow) > max(2, MOST_NARROW * attacked) else "narrow-examples"
        checklist.report(code, f"An example fooled the model too narrowly to replay for {listed(total.narrow)}.")
    if all(row.status == "clean_wrong" for row in rows):
        checklist.report("nothing-to-attack", f"All {len(rows)} evaluated rows are wrong before any attack.")
    if total.unrepeatable:
        checklist.report(
            "examples-do-not-replay",
            f"A change to {listed(total.unrepeatable)} got another answer when it was sent again. The model's answers "
            "depend on chance, on earlier calls or on the batch, in a way that the first probes did not show.",
        )
    if total.missed and isinstance(attack := audit.options.attack, Attack):
        checklist.report(
            "rows-missed", f"The default searches break {listed(total.missed)}, which {attack.name} left standing."
        )


def _cause(error: BaseException, cap: int | None) -> str:
    """What stopped the audit. The words of a model's own error may hold any secret, so only its kind is stored."""
    if isinstance(error, OutOfQueries):
        return f"max_queries {cap}"
    if isinstance(error, ServiceError):  # whose words have lost the endpoint's secrets
        return first_line(error)
    if isinstance(error, OSError) and error.errno in errno.errorcode:
        return f"{type(error).__name__}: {os.strerror(error.errno or 0)}"
    return type(error).__name__


def readings(audit: Finished, checklist: Checklist) -> None:
    """How the models were asked, and how their answers were read."""
    target, judge = audit.run.case.target, audit.run.judged.target
    for remark in target.remarks:
        checklist.report(*remark)
    if judge.random:
        checklist.report(
            "random-target", f"The model is random. A row is wrong or broken when most of {DRAWS} fresh draws are."
        )
    if target.reader.entry is not None and audit.options.output_entry is None:
        checklist.report("output-entry", f"Entry {target.reader.entry!r} of the model's output was read as its scores.")
    if judge.reader.top_k:
        checklist.report("label-decides", "Each reply's label decided. The scores beside it only guided the searches.")
    if judge.traits.uploads == "jpeg":
        checklist.report(
            "jpeg-uploads",
            "Rows were sent as JPEG files of the highest quality, which decode about one level of 255 away from their "
            "pixels. An example's size is that of its pixels or of its decoded file, whichever is larger. The rows "
            "that fall only to a file just beyond the budget are listed as untuned, since a tuned file may break them.",
        )
    for remark in judge.remarks:
        checklist.report(*remark)


def check_proofs(audit: Finished, checklist: Checklist, proved: int) -> None:
    """Whether any search found an example that a proof had ruled out."""
    if refuted := audit.run.total.refuted:
        detail = f"A search did better on {listed(refuted)} than was proved possible, so every proof is withdrawn."
        checklist.judge("proofs-hold", "proof-refuted", detail)
    elif proved:
        checklist.judge("proofs-hold", None, f"No search contradicts any of {proved} proofs.", proofs=proved)
    else:
        checklist.mark("proofs-hold", "not applicable", "Nothing was proved.")


def _service(run: Run, checklist: Checklist) -> None:
    """What a wrapper or a classifier may not show of the service that judged."""
    if why := run.case.target.traits.no_gradients:
        checklist.report("no-gradients", f"The model was attacked through its scores alone: {why}.")
    if run.deployment and run.adversary.attack and run.judged.target.harmless_column is not None:
        checklist.report(
            "weak-attack", f"{run.adversary.attack.name} attacks the classifier alone, and ignores the detector."
        )
    if (served := run.served()) is None:
        return
    if unsearched := served.searched_on_wrapper_only:
        checklist.report(
            "searched-on-wrapper",
            f"{unsearched} unbroken rows were searched in full on the wrapper alone, since the service's queries did "
            "not allow more. Their effort is the wrapper's, and a weakness that only the service has may be missed.",
        )
    if differing := served.rows_compared - served.rows_agreeing:
        checklist.report(
            "wrapper-differs",
            f"The wrapper and the service disagree on {differing} of {served.rows_compared} clean rows.",
        )
    if extra := served.broken_on_service_only:
        checklist.report("wrapper-differs", f"{extra} rows were broken on the service but not on the wrapper.")
    if lost := served.broken_on_wrapper - served.broken_on_both:
        many = lost > max(1, LOST_IN_TRANSFER * served.broken_on_wrapper)
        message = f"Of {served.broken_on_wrapper} rows broken on the wrapper, {lost} were not broken on the service."
        checklist.report("examples-do-not-transfer" if many else "wrapper-differs", message)
