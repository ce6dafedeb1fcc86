"""Whether a report is as the audit wrote it, as far as that shows without the model. `verify` and `gate` both ask.

The checksums catch an edit. They are no signature: whoever can edit the folder can compute them again.
"""

import hashlib
import json
import re
from collections.abc import Iterator
from dataclasses import replace

from unmask.checks.codes import CODES, WEAK_SEARCHES, verdict
from unmask.checks.effort import LEAST_GRADIENTS, least_queries
from unmask.core.rows import Row
from unmask.record import Checksums, Record
from unmask.report.pages.words import proved_rows
from unmask.threats import THREATS, Threat
from unmask.threats.universal import Universal

WITHOUT_CHECKSUMS = "0.1.0"
# How a run went and what things are called are no results. They differ between two runs of one audit.
_CIRCUMSTANCES = {
    *("cost", "spending", "versions", "device", "attacks", "gallery", "cover", "checksums", "identity", "invocation"),
}
_ABOUT_THE_RUN = ("resumed", "batch-halved")


def checksums(record: Record, rows: list[Row]) -> Checksums:
    return Checksums(report=_record_checksum(record), rows=_rows_checksum(rows))


def signs_of_editing(record: Record, rows: list[Row] | None) -> list[str]:
    """List what shows that the report was edited. `rows` is None where only report.json was kept."""
    signs = list(_contradictions(record))
    if record.checksums is None:
        newer_keys = record.batches is not None or record.cross_check is not None
        lacking = newer_keys or record.versions.get("unmask") != WITHOUT_CHECKSUMS
        return signs + ["report.json has lost its checksums"] * lacking
    if record.checksums.report != _record_checksum(record):
        signs.append("report.json was changed after the audit: its checksum does not fit")
    if rows is not None and record.checksums.rows != _rows_checksum(rows):
        signs.append("rows.csv was changed after the audit: its checksum does not fit")
    return signs


def _record_checksum(record: Record) -> str:
    """Hash the values and not the bytes, so as to survive a change of layout, and a later release's new keys."""
    stored = Record.model_validate_json(record.model_dump_json(exclude={"gallery"}))
    stored.findings = [found for found in stored.findings if found.code not in _ABOUT_THE_RUN]
    fields = stored.model_dump(mode="json", exclude=_CIRCUMSTANCES, exclude_defaults=True)
    fields["subject"] |= {"model": None, "data": None}
    fields["subject"].pop("class_names", None)
    if record.identity is not None and record.identity.test:
        fields["test"] = record.identity.test
    return _digest(fields)


def resealed(original: Record, changed: Record) -> Checksums | None:
    """The checksums for a copy that unmask itself has changed. Those of an edited record go on showing the edit."""
    if original.checksums is None or original.checksums.report != _record_checksum(original):
        return original.checksums
    return original.checksums.model_copy(update={"report": _record_checksum(changed)})


def _rows_checksum(rows: list[Row]) -> str:
    """Hash the rows without their sizes, which a spreadsheet may round and which `verify` works out again."""
    cells = [replace(row, size=None).cells for row in rows]
    return _digest([line[:-1] if row.doubtful is None else line for row, line in zip(rows, cells, strict=True)])


def _digest(values: object) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()


def _contradictions(record: Record) -> Iterator[str]:
    """Yield each way in which the record contradicts itself. These also show in a report without checksums."""
    findings, codes, effort = record.findings, {found.code for found in record.findings}, record.effort
    if record.verdict != (due := verdict(findings)):
        yield f"verdict in report.json disagrees with the evidence, which gives {due}"
    counts = record.counts
    is_exact = counts.robust == proved_rows(record) and not counts.unevaluated
    for found in findings:
        is_excused = is_exact and found.severity == "note" and found.code in WEAK_SEARCHES
        if found.code in CODES and found.severity != CODES[found.code].severity and not is_excused:
            yield f"the finding {found.code} in report.json has another severity than {CODES[found.code].severity}"
    for check in record.checks:
        explained = any(check.detail.startswith(found.message) for found in findings)
        if check.status == "failed" and not explained and check.name != "gradient-repeats":
            yield f"the check {check.name} failed, but report.json has no finding for it"
    kind = Universal if record.threat.universal else THREATS.get(record.threat.name, Threat)
    barely_searched = (
        (record.access == "gradients" or not re.match(r"\w+-v\d+/", record.recipe))
        and record.table is None
        and bool(record.threat.eps and record.counts.open)
        and (effort.median_backward or 0) < LEAST_GRADIENTS
        and (effort.median_forward or 0) < least_queries(record.access, kind.least_queries)
    )
    called_for = {
        "stopped-early": not record.complete,
        "low-effort": barely_searched,
        "masked-gradient": record.repair is not None and bool(record.repair.profiles),
    }
    for code in (code for code, due in called_for.items() if due and code not in codes):
        yield f"report.json lacks the finding {code}, which its own figures call for"
    if record.threat.eps and record.counts.robust and not record.attacks and not record.table:
        yield "report.json has robust rows, but lists no attack"
    if record.counts.unevaluated and record.verdict != "inconclusive":
        yield "report.json has unevaluated rows, so its verdict must be inconclusive"
