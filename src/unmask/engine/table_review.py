"""Findings about the finished audit of a table."""

import re
import statistics

import numpy as np

from unmask.api import review
from unmask.engine.context import remarks
from unmask.checks.codes import by_severity
from unmask.checks.checklist import TABLE_QUESTIONS, Checklist
from unmask.data.spellings import alike, quoted
from unmask.data.table import INDEX_LEFT_OUT
from unmask.execution.execution import Execution
from unmask.core.rows import Row
from unmask.record import Check, Finding
from unmask.render.words import listed
from unmask.core.table_case import TableCase
from unmask.threats.tables.evaluation import evaluate
from unmask.tabular.run import TableRun, TableShard
from unmask.threats.tables.threat_file import ThreatFile

LEAST_QUERIES = 500  # for the median undecided row, under a cap
LEAST_CHANGES = 20  # without one; fewer mean that hardly any proposal was legal
MISMATCH = 1e-3  # of a formula, beyond the rounding in a file


def review_table(
    run: TableRun, stated: ThreatFile, execution: Execution, rows: list[Row]
) -> tuple[list[Finding], list[Check]]:
    case, shards, sheet = run.case, run.done, Checklist(TABLE_QUESTIONS)
    review.coverage(sheet, rows, execution, case.setup.max_queries)
    remarks(sheet, execution)
    if (flagged := run.others_flagged[0]) > (others := run.others_flagged[1]) / 2:
        sheet.report(
            "near-chance", f"The model gives an attacked class to {flagged} of {others} rows of other classes."
        )
    review.readings(sheet, case.target, case.setup, random=case.target.random)
    _data(sheet, case, stated)
    if execution.stopped_by is None:
        _searches(sheet, case, shards, rows)
    return by_severity(sheet.findings), sheet.checklist("not run", "The audit stopped early.")


def _data(sheet: Checklist, case: TableCase, stated: ThreatFile) -> None:
    constraints, originals = case.constraints, case.table.values[case.rows]
    breaches = "; ".join(f"{count} break {rule!r}" for rule, count in constraints.breaches(originals).items())
    detail = f"Of {len(originals)} real rows, {breaches}. They were attacked too, but may not be made worse."
    sheet.judge("rows-keep-rules", "rows-break-rules" if breaches else None, detail if breaches else "All do.")

    misses = {}
    for at in constraints.moving:
        due = evaluate(constraints.derived[at], originals)
        if count := int((~np.isclose(originals[:, at], due, rtol=MISMATCH, atol=1e-6, equal_nan=True)).sum()):
            misses[case.table.names[at]] = count
    detail = (
        f"Of {len(originals)} real rows, {', '.join(f'{count} differ in {name}' for name, count in misses.items())}. "
        "There the least change of an input makes the column jump to its formula, which may evade by itself."
    )
    if constraints.moving:
        sheet.judge("formulas-fit-rows", "derived-mismatch" if misses else None, detail if misses else "All do.")
    else:
        sheet.mark("formulas-fit-rows", "not applicable", "No change reaches a derived column.")

    if case.merged:
        sheet.report("assumption", f"These labels were taken for one class: {quoted(case.merged)}.")
    attacked, others = ({*case.y[rows].tolist()} for rows in (case.rows, case.others))
    if split := [names for names in alike(case.y) if attacked & {*names} and others & {*names}]:
        sheet.report(
            "labels-alike",
            f"The model has a class for each of {quoted(split)}, but the rows of only some of them were attacked.",
        )
    if unpriced := [name for name, own in stated.features.items() if own.cost is None and own.fixed_cost is None]:
        sheet.report(
            "assumption",
            f"No cost is stated for {', '.join(unpriced)}, so each costs {stated.default_cost:g} per standard "
            "deviation, or per change of category.",
        )
    padded = [
        column.name
        for column in (case.table.columns[at] for at in case.target.given)
        if any(re.fullmatch(r"\s.*|.*\s|0\d+", str(word)) for word in column.words)
    ]
    for remark in (*case.target.read_as_text(), *case.target.unseen_categories()):
        sheet.report("assumption", f"{remark}.")
    if case.table.has_index and 0 not in case.target.given:
        sheet.report("assumption", INDEX_LEFT_OUT)
    if padded:
        sheet.report(
            "assumption", f"The model was given {', '.join(padded)} as text, with its spaces or leading zeros."
        )


def _searches(sheet: Checklist, case: TableCase, shards: list[TableShard], rows: list[Row]) -> None:
    if reason := next((shard.refused["exact"] for shard in shards if "exact" in shard.refused), None):
        sheet.report("no-exact-search", f"The trees were searched through their scores alone: {reason}.")
    if any(shard.unsteady for shard in shards):
        sheet.report(
            "examples-do-not-replay",
            "A changed row got another answer when it was sent again. The model's answers depend on chance, on earlier "
            "calls or on the batch, in a way that the first probes did not show. So nothing was proved.",
        )
    if missed := [row for shard in shards for row in shard.missed]:
        sheet.report("rows-missed", f"The default searches break {listed(missed)}, which core-v1 left standing.")
    if refuted := [row for shard in shards for row in shard.refuted]:
        detail = f"A search evaded {listed(refuted)} for less than was proved possible."
        sheet.judge("proofs-hold", "proof-refuted", detail)
    elif proved := sum(bool(row.proof) for row in rows):
        sheet.judge("proofs-hold", None, f"No search contradicts any of {proved} proofs.", proofs=proved)
    else:
        sheet.mark("proofs-hold", "not applicable", "Nothing was proved.")

    undecided = [row for row in rows if row.status == "robust" and not row.proof]
    late = sum(shard.late for shard in shards) * bool(undecided)
    detail = f"The last search evaded {late} more rows, and left {len(undecided)} undecided."
    sheet.judge("more-restarts-gain-nothing", "still-improving" if late else None, detail, gained=late)
    least = LEAST_QUERIES if case.setup.max_queries else LEAST_CHANGES
    if undecided and (median := statistics.median(row.forward for row in undecided)) < least:
        cause = "" if case.setup.max_queries else " Hardly any change that was drawn keeps the rules: check them."
        sheet.report(
            "low-effort",
            f"The median of {len(undecided)} undecided rows got {median:g} queries; a verdict needs {least}.{cause}",
        )
