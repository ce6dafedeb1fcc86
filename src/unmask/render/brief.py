"""The top of a page: what was claimed, what holds, why, and what to do next."""

from pathlib import PurePath
from typing import NamedTuple

from unmask.checks.codes import CODES, MASKS
from unmask.record import Finding, Record
from unmask.record.tables import TableFigures
from unmask.record.uar import UarRecord
from unmask.render.phrases import percent
from unmask.render.table_words import LIFTED
from unmask.render.words import bracket, budget

MOST_LINES = 3


class Brief(NamedTuple):
    claim: str
    holds: str
    why: str
    next: str
    code: list[str]  # the lines at fault, shown under `why`


def of_audit(record: Record) -> Brief:
    errors = [found for found in record.findings if found.severity == "error"]
    masks = [found for found in errors if found.code == "masked-gradient"]
    doubts = [found for found in errors if found.code not in MASKS]
    # What says that the data were misread comes before anything about the attacks.
    doubts += [found for found in record.findings if found.code in ("nothing-to-attack", "near-chance")]
    claim, holds = _of_table(record, record.table) if record.table else _of_arrays(record)
    if record.verdict == "inconclusive":
        holds = f"Nothing is established. {holds}"
    if doubts:
        return Brief(claim, holds, doubts[0].message, _mend(doubts[0]), [])
    if masks:
        lines = [_line(found) for found in masks[:MOST_LINES]]
        why = "This hides" if len(masks) == 1 else f"{len(masks)} lines hide"
        return Brief(claim, holds, f"{why} the gradient from ordinary attacks:", _mend(masks[0]), lines)
    if errors:
        return Brief(claim, holds, errors[0].message, _mend(errors[0]), [])
    return Brief(claim, holds, _why_believed(record), _next_step(record), [])


def _of_arrays(record: Record) -> tuple[str, str]:
    counts, stock = record.counts, record.repair and record.repair.claim
    claim = f"The model stays right{' or rejects the input' * bool(record.rejection)} under {budget(record)}."
    if stock:
        crashes = stock.claimed_accuracy is None
        figure = percent(stock.claimed_accuracy) + " or more" * stock.at_least
        claim += " Stock PGD " + ("crashes on it." if crashes else f"puts that at {figure}.")
    if not counts.evaluated:
        return claim, "No row was evaluated."
    holds = bracket(record) or (
        f"At most {percent(record.robust_accuracy)}: {counts.robust} of {counts.evaluated} rows withstood every "
        f"attack, where {percent(record.clean_accuracy)} are right untouched."
    )
    if (rejection := record.rejection) and rejection.detection_rate is not None:
        holds += (
            f" The detector stops {percent(rejection.detection_rate)} of attacks, and "
            f"{percent(rejection.false_positive_rate)} of clean rows."
        )
    return claim, holds


def _of_table(record: Record, table: TableFigures) -> tuple[str, str]:
    counts = record.counts
    claim = f"No allowed change at a cost of up to {record.threat.eps:g} gets a detected row past the model."
    if not counts.attacked:
        return claim, "No row was detected to begin with."
    return claim, (
        f"For at most {counts.robust} of {counts.attacked} detected rows, with {table.proofs.proved_safe} proved safe. "
        f"At least {percent(record.attack_success_rate)} get past."
    )


def _line(found: Finding) -> str:
    where = f"{PurePath(found.file).name}:{found.line}" if found.file and found.line else found.node
    return "  ".join(filter(None, [where, found.source])) or found.message


def _mend(found: Finding) -> str:
    return CODES[found.code].mend if found.code in CODES else "Read the findings below."


def _why_believed(record: Record) -> str:
    if table := record.table:
        why = "Every evasion keeps the threat's types, rules and costs."
        if table.features_used:
            why += f" They change {table.features_used[0].name} most."
        best = max(table.relaxations, key=lambda line: line.evaded or 0, default=None)
        if best and (best.evaded or 0) > record.counts.broken:
            why += f" With {LIFTED.get(best.name, best.name).lower()}, {percent(best.rate)} would get past."
    else:
        statuses = [check.status for check in record.checks]
        ran = statuses.count("passed") + statuses.count("failed")
        why = f"Every example fooled the unmodified model, and {statuses.count('passed')} of {ran} checks passed."
    warnings = dict.fromkeys(found.code for found in record.findings if found.severity == "warning")
    return why + f" Warnings: {', '.join(warnings)}." * bool(warnings)


def _next_step(record: Record) -> str:
    if not record.counts.robust:
        return "Do not rely on the model at this budget. Anyone can replay the examples with unmask verify."
    if warning := next((found for found in record.findings if found.severity == "warning"), None):
        return _mend(warning)
    if record.table:
        return "Check that the threat file allows all that an attacker can do, and harden the features most used."
    if record.counts.proved and not record.counts.open:
        return "Quote it as exact for these rows. Check that the threat is the one that matters to you."
    if record.counts.proved:
        return "Quote both bounds." + " More effort may close open rows." * (record.effort.level != "thorough")
    if record.effort.level == "quick":
        return "Audit at standard effort before you quote this, and quote it as an upper bound."
    adapt = " If the model has a defence, also write an attack tailored to it." * (not record.adaptive)
    return f"Quote it as an upper bound.{adapt}"


def of_uar(record: UarRecord) -> Brief:
    best = max(record.models, key=lambda model: model.mean_uar)
    ranked = sorted(best.scores, key=lambda name: best.scores[name].uar)
    weakest, strongest = (f"{record.scales[at].symbol} ({best.scores[at].uar:.1f})" for at in (ranked[0], ranked[-1]))
    who = f"The best of {len(record.models)} models, {best.name}," if len(record.models) > 1 else best.name
    holds = f"{who} has a mean UAR of {best.mean_uar:.1f}, where 100 matches a model trained against each distortion."
    why = f"It is weakest under {weakest}" + f", and strongest under {strongest}" * (len(ranked) > 1) + "."
    step = f"Audit it under {ranked[0]} for a figure to quote, and train against that if it matters to you."
    if problem := next((found for found in record.findings if found.severity != "note"), None):
        why, step = f"{why} {problem.message}", _mend(problem)
    claim = "Robustness carries over to distortions that a model was not trained against."
    return Brief(claim, holds if record.comparable else f"Nothing is established. {holds}", why, step, [])
