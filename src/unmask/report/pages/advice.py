"""The end of a report: what to do next, and what was not tested."""

from unmask.checks.codes import CODES
from unmask.record import Record
from unmask.report.pages import attacker, doubt
from unmask.report.pages.answer import Answer
from unmask.report.pages.findings import place
from unmask.report.pages.phrases import percent, plural
from unmask.report.pages.table_words import LIFTED
from unmask.report.pages.words import budget, has_classes
from unmask.threats import SMOOTH_THREATS

MOST_FINDINGS = 5


def next_steps(record: Record, answer: Answer) -> list[str]:
    """The most pressing step comes first."""
    mends: dict[str, str] = {}
    for found in record.findings:
        if found.severity != "note" and found.code in CODES:
            mends.setdefault(CODES[found.code].mend, "; ".join(filter(None, [found.code, place(found)])))
    from_findings = [f"{mend.rstrip('.')} ({source})." for mend, source in mends.items()][:MOST_FINDINGS]
    if doubt.rows_in_doubt(record) and record.verdict != "inconclusive":
        from_findings.append(doubt.remedy(record))
    if answer.outcome == "unknown":
        return from_findings or ["Audit the model again, with a budget above 0 and into a new folder."]
    if answer.outcome in ("fails", "weak"):
        return [*_hardening(record), *from_findings, "After any change, audit again, and compare with unmask gate."]
    return [*from_findings, *_confirming(record), "Keep this folder as the baseline for unmask gate."]


def _hardening(record: Record) -> list[str]:
    steps = ["Decide whether someone could make such changes where the model is used, and what a wrong answer costs."]
    if table := record.table:
        if used := table.features_used[:3]:
            steps.append(
                f"Make the model rely less on {', '.join(own.name for own in used)}, which attacks change most."
            )
        best = max(table.relaxations, key=lambda line: line.evaded or 0, default=None)
        if best and (best.evaded or 0) > record.counts.broken:
            lifted = LIFTED.get(best.name, best.name).lower()
            steps.append(f"Check that the threat file's limits are real. With {lifted}, {percent(best.rate)} get past.")
    else:
        trainable = has_classes(record) and record.threat.name in SMOOTH_THREATS and not record.universal
        how = " For a network, unmask train does so." * trainable
        steps.append(f"Retrain the model on attacked examples at {budget(record)}.{how}")
    if record.setting == "endpoint":
        hidden = "Hiding the scores and limiting" if record.access == "scores" else "Limiting"
        steps.append(f"{hidden} each client's queries raises the attacker's effort, but does not mend the model.")
    return steps


def _confirming(record: Record) -> list[str]:
    if record.table:
        return ["Check that the threat file allows all that an attacker can do."]
    if not record.counts.open:
        return ["Check that this kind and size of change is the one that matters to you."]
    provable = record.counts.proved is None and record.threat.name in ("linf", "l2") and not record.universal
    steps = {
        "Audit at standard effort before you quote this.": record.effort.level == "quick",
        "Audit the model itself, as an attacker with a copy would.": record.access != "gradients",
        "If the network is small, add --prove for a guarantee.": record.access == "gradients" and provable,
        "If the model has a defence, also write an attack tailored to it.": not record.adaptive,
    }
    return ["Quote the robust accuracy as an upper bound.", *(step for step, applies in steps.items() if applies)]


def not_tested(record: Record) -> list[str]:
    counts, noun = record.counts, attacker.noun(record)
    others = "Changes that the threat file does not list" if record.table else "Changes of another kind"
    several = has_classes(record) and len(record.subject.classes) > 2
    lines = {
        f"An attacker who makes a change for each {noun}, and so succeeds more often.": record.universal,
        f"{plural(counts.unevaluated, noun)} that the audit did not finish.": counts.unevaluated,
        f"Any {noun} but the {counts.evaluated:,} that were audited.": counts.evaluated,
        f"{others}, or larger ones than {budget(record)}.": True,
        "The deployed service. The figures are about a local model.": record.setting == "lab",
        f"These parts of the service, as declared: {', '.join(record.left_out)}.": record.left_out,
        "An attacker who has a copy of the model.": record.access != "gradients" and not record.table,
        "An attacker who wants one particular wrong answer.": several and not record.threat.targeted,
        "An attack that an expert has tailored to this model's defences.": not record.adaptive and counts.open,
        "Changes to real objects, which must survive a camera or a microphone.": noun in ("image", "sound"),
        "Attacks of other classes: poisoned training data, backdoors, and theft of the model or of its data.": True,
    }
    return [line for line, applies in lines.items() if applies]
