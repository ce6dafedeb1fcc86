"""What an audit says about somebody's claim, as a paragraph that a reviewer can paste."""

import shlex
from pathlib import PurePath
from typing import NamedTuple

from unmask.checks.codes import MASKS, MISREAD
from unmask.record import Finding, Record
from unmask.record.claims import JudgedClaim
from unmask.report.pages import doubt
from unmask.report.pages.phrases import percent, plural, within
from unmask.report.pages.words import budget

MOST_USEFUL_ROWS = 1_000_000


class Paragraph(NamedTuple):
    headline: str
    text: str


def paragraph(record: Record, replay: str | None = None) -> Paragraph | None:
    """It is None unless a claim or an evaluation was given. `replay` is the command that verifies the audit."""
    if record.claim is None and record.evaluation is None:
        return None
    sentences = [_claimed(record), _theirs(record), _ours(record), _sampling(record), *_causes(record)]
    if record.counts.broken:
        sentences.append(f"To replay the examples, run: {replay or _verify(record)}")
    return Paragraph(_headline(record), " ".join(filter(None, sentences)))


def _headline(record: Record) -> str:
    claim = record.claim
    if claim is None:
        if _faults(record):
            return "Their attack has a fault."
        is_examined = all(found.code != "evaluation-unfinished" for found in record.findings)
        return "No fault was found in their attack." if is_examined else "Their attack was not examined in full."
    if claim.refuted:
        return "The claim is refuted."
    is_weak = record.verdict == "inconclusive" or doubt.is_grave(record) or _is_misread(record)
    return "The claim is undecided." if is_weak or claim.rows_to_decide else "The claim is not refuted."


def _claimed(record: Record) -> str:
    if record.claim is None:
        return ""
    return f"The claimed robust accuracy is {percent(record.claim.robust_accuracy)} at {budget(record)}."


def _theirs(record: Record) -> str:
    if (theirs := record.evaluation) is None:
        return ""
    right = f"{theirs.standing:,} of {plural(theirs.rows, 'row')} right ({percent(theirs.standing / theirs.rows)})"
    return f"Their own attack leaves {right}."


def _ours(record: Record) -> str:
    counts, claim = record.counts, record.claim
    rows = counts.evaluated + counts.unevaluated
    standing = counts.robust + counts.unevaluated if claim is None else claim.standing
    interval = record.intervals.robust_accuracy if standing == counts.robust and not counts.unevaluated else None
    share = percent(standing / rows) + within(interval)
    return f"unmask leaves at most {standing:,} of {plural(rows, 'row')} ({share})."


def _sampling(record: Record) -> str:
    if (claim := record.claim) is None:
        return ""
    if _is_misread(record):
        return "That decides nothing until the setup is checked."
    if any(found.code == "examples-do-not-replay" for found in record.findings):
        return "That decides nothing, since some examples failed when they were sent again."
    if claim.refuted:
        return f"If the claim were true, the chance of so few on rows drawn at random would be {_chance(claim)}."
    if claim.rows_to_decide is None:
        return "That agrees with the claim, but does not prove it: a stronger attack may leave fewer."
    if claim.rows_to_decide > MOST_USEFUL_ROWS:
        return "That is too close to the claim for any test set to tell them apart."
    return f"That is within sampling error of the claim; about {claim.rows_to_decide:,} rows would decide it."


def _chance(claim: JudgedClaim) -> str:
    return "below one in a million" if claim.chance < 1e-6 else f"about 1 in {float(f'{1 / claim.chance:.2g}'):,.0f}"


def _causes(record: Record) -> list[str]:
    causes = [f"The fault in their attack is{_at(found)}: {_clause(found)}" for found in _faults(record)[:1]]
    if masks := [found for found in record.findings if found.code in MASKS]:
        hides = "hides its gradient" if masks[0].code == "masked-gradient" else "gives misleading scores"
        more = f", and at {plural(len(masks) - 1, 'more line')}" * (len(masks) > 1)
        causes.append(f"The model {hides}{_at(masks[0])}{more}.")
    return causes


def _at(found: Finding) -> str:
    if not (found.file and found.line):
        return f" in {found.node}" if found.node else " this" * (found.code == "faulty-evaluation")
    return f" at {PurePath(found.file).name}:{found.line}" + (f" (`{found.source}`)" if found.source else "")


def _clause(found: Finding) -> str:
    return found.message[0].lower() + found.message[1:]


def _faults(record: Record) -> list[Finding]:
    return [found for found in record.findings if found.code == "faulty-evaluation"]


def _is_misread(record: Record) -> bool:
    return any(found.code in MISREAD for found in record.findings)


def _verify(record: Record) -> str:
    """A page does not know the name of its own folder."""
    subject = record.subject
    return shlex.join(["unmask", "verify", "FOLDER", subject.model, subject.data or "DATA"])
