"""The wording of a table's audit."""

from unmask.record import Record
from unmask.record.tables import TableFigures
from unmask.report.pages.phrases import Figure, Table, in_doubt, number, percent, share

LIFTED = {
    "cost": "Any cost",
    "direction": "Either direction",
    "integers": "Fractions for integers",
    "consistency": "No rules or formulas",
    "frozen columns": "No frozen columns",
}
MOST_FEATURES = 8


def threat_model(record: Record, table: TableFigures) -> str:
    features, evade = list(table.threat["features"]), table.threat.get("evade")
    named = ", ".join(features) if len(features) <= MOST_FEATURES else f"{len(features)} features"
    rows = "rows of every class" if evade is None else f"rows of class {evade}"
    goal = f", to pass as {table.threat['goal']}" if "goal" in table.threat else ""
    return f"Changes to {named} at a cost of up to {record.threat.eps:g}; {rows}{goal}; access to {record.access}"


def figures(record: Record, table: TableFigures, has_classes: bool) -> list[Figure]:
    counts, intervals, proofs = record.counts, record.intervals, table.proofs
    detected, settled = counts.attacked, f"rows; {proofs.evaded} evaded and {proofs.undecided} undecided"
    cheapest = f"; proved cheapest: {proofs.proved_cheapest}" if proofs.proved_cheapest else ""
    found = [
        share(
            "Detected" if has_classes else "Right untouched",
            detected,
            counts.evaluated,
            "rows to attack",
            intervals.clean_accuracy,
        ),
        share(
            "Evasion rate, at least",
            counts.broken,
            detected,
            "detected rows" if has_classes else "right rows",
            intervals.attack_success_rate,
        ),
        *in_doubt(counts),
        Figure("Proved safe", str(proofs.proved_safe), settled + cheapest),
    ]
    if space := table.feature_space:
        factor = "no real evasion was found" if space.factor is None else f"{space.factor:.2g} times the real rate"
        basis = f"{space.evaded} of {detected} at L∞ {space.deviations:g} standard deviations; {factor}"
        found.append(Figure("Feature space, not achievable", percent(space.rate), basis))
    if counts.broken:
        found.append(Figure("Median cost", number(record.sizes.median_within_budget), f"of {counts.broken} evasions"))
    return found


def tables(record: Record, table: TableFigures) -> list[Table]:
    found = []
    if table.relaxations:
        cells = [["Nothing", record.counts.broken, percent(record.attack_success_rate)]]
        note = (
            "The constraint whose lifting gains most does the protecting. A freed column costs "
            f"{table.threat['default_cost']:g} per standard deviation, or per change of category."
        )
        for line in table.relaxations:
            name = LIFTED.get(line.name, line.name)
            cells.append([name, "not run", ""] if line.evaded is None else [name, line.evaded, percent(line.rate)])
            note += f" {name}: {line.note}." if line.note else ""
        found.append(Table(["Allowed as well", "Evaded", "Rate"], cells, "One constraint lifted", note))
    if table.features_used:
        head, cells = ["Feature", "Evasions", "Share of cost", "Median change"], []
        for use in table.features_used[:MOST_FEATURES]:
            change = "" if use.median_change is None else f"{use.median_change:+.4g}"
            cells.append([use.name, use.examples, percent(use.cost_share), change])
        found.append(Table(head, cells, "Features most used", "In the cheapest evasion found for each row."))
    return found


def cell(text: str) -> str:
    """A cell's text with long numbers cut short; examples.csv has them whole."""
    try:
        # Text such as the version 1.10 is not how a number would have been written.
        return f"{float(text):.7g}" if "." in text and repr(float(text)) == text else text or "empty"
    except ValueError:
        return text
