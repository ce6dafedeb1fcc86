"""Check a published table of results, without the model behind it."""

import os
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from unicodedata import normalize

from unmask.checks.codes import by_severity, finding
from unmask.claims import impossible, omissions
from unmask.claims.reading import Claim, Remark, read_claims
from unmask.claims.vocabulary import dataset_in, known, norm_in
from unmask.data.grids import read_grids
from unmask.errors import InputError, positive_number, unknown, whole_number
from unmask.record import Finding

ASSUMED_TEST_SIZE = 10_000
MOST_CLAIMS = 500  # for one defence on one data set; they are compared in pairs


def lint(
    table: str | os.PathLike[str],
    *,
    dataset: str | None = None,
    norm: str | None = None,
    eps: float | None = None,
    test_size: int | None = None,
    classes: int | None = None,
) -> list[Finding]:
    """Findings about a CSV, XLSX, Markdown or LaTeX table, errors first. The options fill in what it leaves unsaid."""
    path = Path(table)
    if norm is not None and norm_in(norm) is None:
        raise unknown("norm", norm, ("linf", "l2", "l1", "l0"))
    eps = None if eps is None else positive_number("eps", eps)
    test_size = None if test_size is None else whole_number("test_size", test_size, 1)
    classes = None if classes is None else whole_number("classes", classes, 2)

    groups: defaultdict[tuple[int, str, str], list[Claim]] = defaultdict(list)
    notes: list[str] = []
    for number, grid in enumerate(read_grids(path)):
        claims, skipped = read_claims(grid)
        if skipped:
            notes.append(f"These columns were not read as accuracies: {', '.join(skipped)}.")
        for claim in claims:
            claim = replace(claim, dataset=claim.dataset or dataset or "")
            if claim.family != "clean":
                claim = replace(claim, norm=claim.norm or (norm and norm_in(norm)), eps=claim.eps or eps)
            dataset_key = dataset_in(claim.dataset) or claim.dataset.casefold()
            defence_key = normalize("NFKC", claim.defence).casefold().rstrip(".")
            groups[number, defence_key, dataset_key].append(claim)
    if not groups:
        raise InputError(
            f"{path} has no accuracies that can be read: give it the columns attack and accuracy, or a column for "
            "each attack, headed like Clean, FGSM or PGD-20. Success and error rates are not read"
        )

    findings = []
    for claims in groups.values():
        subject = claims[0].defence + (f" on {claims[0].dataset}" if claims[0].dataset else "")
        if len(claims) > MOST_CLAIMS:
            raise InputError(f"{subject} has more than {MOST_CLAIMS} accuracies: split the table")
        for code, claim, message in _remarks(_completed(claims, notes), test_size, classes, notes):
            findings.append(finding(code, f"{subject}: {message}", file=str(path), line=claim.line))
    if not omissions.has_ablation([claims[0] for claims in groups.values()]):
        findings.append(finding("no-ablation", "No row shows a defence with a part removed.", file=str(path)))
    findings += [finding("assumption", note, file=str(path)) for note in dict.fromkeys(notes)]
    return by_severity(findings)


def _completed(claims: list[Claim], notes: list[str]) -> list[Claim]:
    """Fill in the norms and the scale of budgets that the table takes for granted."""
    facts = known()["datasets"].get(dataset_in(claims[0].dataset), {})
    stated = {claim.norm for claim in claims} - {None}
    # A table that marks some budgets as L2 and leaves others unmarked means L∞ by those.
    unmarked = any(claim.norm is None and claim.eps is not None for claim in claims)
    usual = next(iter(stated)) if len(stated) == 1 and (stated == {"linf"} or not unmarked) else None
    completed = []
    for claim in claims:
        if claim.family not in ("clean", "minimum-norm") and claim.norm is None:
            # On colour images 0.5 is the customary L2 budget, and an absurd one under L∞.
            customary_l2 = claim.eps == 0.5 and facts.get("colour") and "255" not in claim.eps_text
            one_budget = len({other.eps for other in claims} - {None}) == 1
            claim = replace(claim, norm=usual or ("l2" if customary_l2 and one_budget else "linf"))
            if claim.eps is not None and usual is None:
                where = f" on {claim.dataset}" if claim.dataset else ""
                notes.append(f"Budgets with no norm were read as {claim.norm}{where}.")
        completed.append(claim)

    unscaled = {own: own.eps for own in completed if own.norm == "linf" and own.eps and "/" not in own.eps_text}
    if any(eps > 1 or (eps == 1 and facts.get("colour")) for eps in unscaled.values()):
        notes.append("L∞ budgets above 1, and those beside them, were read as levels of 255.")
        return [replace(own, eps=unscaled[own] / 255) if unscaled.get(own, 0) >= 0.25 else own for own in completed]
    return completed


def _remarks(claims: list[Claim], test_size: int | None, classes: int | None, notes: list[str]) -> Iterator[Remark]:
    name = claims[0].dataset or "the data set"
    facts = known()["datasets"].get(dataset_in(name), {})
    rows = next(filter(None, [*(claim.test_size for claim in claims), test_size, facts.get("test_size")]), None)
    if rows is None:
        notes.append(f"The test-set size of {name} is not given, so {ASSUMED_TEST_SIZE:,} rows were assumed.")
    rows = rows or ASSUMED_TEST_SIZE
    yield from impossible.contradictions(claims, rows)

    count = next(filter(None, [*(claim.classes for claim in claims), classes, facts.get("classes")]), None)
    if count is None:
        share, basis = 0.5, "the share of one of two even classes, assumed since their number is not given"
    elif count == facts.get("classes") and "largest_share" in facts:
        share, basis = facts["largest_share"], "the share of the largest class"
    else:
        share, basis = 1 / count, f"the share of one of {count} even classes"
    yield from impossible.above_constant_classifier(claims, rows, share, basis)
    if not omissions.undefended(claims[0].defence):
        yield from omissions.missing_attacks(claims)
    yield from omissions.against_published(claims)
