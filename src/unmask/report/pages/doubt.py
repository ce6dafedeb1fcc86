"""The rows in doubt, in words: how many weigh, why they are in doubt, and what would settle it."""

from unmask.core.effort import EFFORTS, THOROUGH
from unmask.record import DoubtBasis, Record
from unmask.report.pages.phrases import duration, plural
from unmask.report.pages.words import proved_rows

# Doubt is grave once it covers these shares of the rows that stand without a proof, and of all that were right.
GRAVE_AMONG_OPEN, GRAVE_AMONG_RIGHT = 0.5, 0.1
# The passes that a row near breaking takes, as do the hard rows of benchmarks/doubt.py.
PASSES_AT = {"standard": 1000, "thorough": 3000}
PASSES_WITH_GRADIENTS = 200

WHY: dict[DoubtBasis, str] = {
    "gradient": "On the rows in doubt, the searches came close.",
    "stand-in": "The searches came fairly close on the rows in doubt, along a gradient that can be far off.",
    "untested stand-in": "The searches followed a stand-in for the gradient, which has not shown that it finds enough.",
    "queries": "The attacks had to go by trial and error. That misses much, and nothing shows that they were done.",
    "grid": "The points that were tried came close, or gave no scores, so one between them may well succeed.",
    "none": "Nothing shows how near the searches came to the best attack.",
}


def rows_in_doubt(record: Record) -> int:
    """Those that the default searches broke after a named attack are left out, since no doubt remains about them."""
    missed = len(record.cross_check.broken) if record.cross_check else 0
    return max(0, (record.counts.doubtful or 0) - missed)


def is_grave(record: Record) -> bool:
    doubtful, counts = rows_in_doubt(record), record.counts
    open_rows = counts.robust - proved_rows(record)
    return doubtful > GRAVE_AMONG_OPEN * open_rows and doubtful > GRAVE_AMONG_RIGHT * counts.attacked


def explanation(record: Record) -> str:
    """Why rows are in doubt and what would settle that, or else that none is. It is empty if there is no estimate."""
    if record.counts.doubtful is None or record.counts.robust == proved_rows(record) or not record.threat.eps:
        return ""
    if not rows_in_doubt(record):
        return "No row that stands is in doubt. That is an estimate, and no proof."
    why = WHY[record.doubt_basis or "none"]
    if (planted := record.binarization) and planted.found < planted.rows:
        why += f" They missed {planted.rows - planted.found} of {planted.rows} examples that were planted to test them."
    return f"{why} {remedy(record)}"


def remedy(record: Record) -> str:
    """The next step that would settle the doubt, with its rough cost."""
    count = rows_in_doubt(record)
    again = f"audit the {plural(count, 'row')} that rows.csv marks as doubtful"
    stronger = {"quick": "standard", "standard": "thorough"}.get(record.effort.level)
    if record.access != "gradients" and not record.table:
        own = f"To settle it, audit a copy of the model itself: about {count * PASSES_WITH_GRADIENTS:,} runs of it."
        if stronger is None:
            return own
        return f"{own} Without one, --effort {stronger} takes {count * EFFORTS[stronger].queries:,} queries or more."
    if stronger is not None and record.doubt_basis in ("gradient", "grid"):
        return f"To settle most of it, {again} with --effort {stronger}, {_cost(record, stronger)}."
    if record.doubt_basis == "gradient" and record.counts.proved is None and record.threat.name in ("linf", "l2"):
        return f"Only a proof can settle it: {again} with --prove, which takes up to a minute a row on a small network."
    if record.table:
        return "Only a proof can settle it, which takes a model of trees or a threat file that allows few changes."
    expert = "an attack that an expert tailors to this model, which is usually days of work"
    if stronger is None:
        return f"Settling it takes {expert}."
    return f"To narrow it, {again} with --effort {stronger}, {_cost(record, stronger)}. Settling it takes {expert}."


def _cost(record: Record, effort: str) -> str:
    """At the pace of this audit. A row gets at least twice the work that it has had."""
    cost, had = record.cost, (record.effort.median_forward or 0) + (record.effort.median_backward or 0)
    passes = rows_in_doubt(record) * max(PASSES_AT[effort], 2 * had)
    seconds = passes * cost.seconds / max(1, cost.forward + cost.backward)
    branches = effort == THOROUGH.name and record.doubt_basis == "gradient" and record.threat.name in ("linf", "l2")
    return f"which takes about {duration(seconds)}" + ", and up to a minute a row more on a small network" * branches
