"""The wording that the terminal and the page share."""

from collections.abc import Sequence
from typing import NamedTuple

from unmask.record import Interval, Record
from unmask.threats import THREATS


class Figure(NamedTuple):
    name: str
    value: str
    basis: str  # its denominator and interval


def percent(share: float | None) -> str:
    return "undefined" if share is None else f"{share:.1%}"


def number(value: float | None) -> str:
    return "undefined" if value is None else f"{value:.4g}"


def listed(rows: Sequence[int]) -> str:
    more = f" and {len(rows) - 5} more" if len(rows) > 5 else ""
    return f"row{'s' * (len(rows) > 1)} {', '.join(map(str, rows[:5]))}{more}"


def budget(record: Record) -> str:
    threat = record.threat
    symbol = THREATS[threat.name].symbol if threat.name in THREATS else threat.name
    levels = threat.eps * 255
    in_levels = (
        threat.bounds == (0, 1) and 0 < levels < 128 and abs(levels - round(levels)) < 1e-6 and round(levels) % 51
    )
    return f"{symbol} {round(levels)}/255" if in_levels else f"{symbol} {threat.eps:.4g}"


def threat_model(record: Record) -> str:
    threat = record.threat
    parts = [f"{budget(record)} in {threat.unit}", f"{threat.levels} levels" * bool(threat.levels)]
    parts += ["targeted and untargeted" if threat.targeted else "untargeted", f"access to {record.access}"]
    return "; ".join(filter(None, parts))


def meaning(record: Record) -> str:
    if record.verdict == "masked":
        return "The gradient was hidden. It was repaired, and the figures come from the repaired attack."
    if record.verdict == "inconclusive":
        return "The attacks cannot be trusted here, so the model may be much weaker than these figures."
    return "The checks found no sign that the attacks were broken."


def caveat(record: Record) -> str:
    made = "An attack made for this defence was run: " + ", ".join(record.adaptive)
    return (
        f"Attacks give an upper bound on robustness. {made if record.adaptive else 'None was made for this defence'}."
    )


def figures(record: Record) -> list[Figure]:
    """The story in order: clean, claimed, found."""
    counts, intervals, sizes = record.counts, record.intervals, record.sizes
    attacked = counts.broken + counts.robust
    found = [_share("Clean accuracy", attacked, counts.evaluated, "rows", intervals.clean_accuracy)]
    if record.repair and (claim := record.repair.claim):
        basis = f"{round((claim.claimed_accuracy or 0) * claim.rows)} of {claim.rows} rows; {claim.attack}"
        if claim.claimed_accuracy is None:
            found.append(Figure("Stock PGD would claim", "nothing", "it crashes, since no gradient reaches the input"))
        else:
            same = (
                ""
                if claim.rows == counts.evaluated
                else f"; the audit leaves {percent(claim.audited_accuracy)} of these"
            )
            found.append(Figure("Stock PGD would claim", percent(claim.claimed_accuracy), basis + same))
    found += [
        _share("Robust accuracy, at most", counts.robust, counts.evaluated, "rows", intervals.robust_accuracy),
        _share("Attack success", counts.broken, attacked, "rows that were right", intervals.attack_success_rate),
    ]
    if targeted := record.targeted:
        found.append(_share("Target reached", targeted.hits, targeted.rows, "rows aimed at it", targeted.interval))
    if expected := record.expected:
        basis = f"{percent(expected.clean_accuracy)} clean; mean of {expected.draws} fresh draws a row"
        found.append(
            Figure("Expected accuracy", percent(expected.robust_accuracy), basis + _range(expected.robust_interval))
        )
    median = "none found" if sizes.median is None and sizes.rows else number(sizes.median)
    found.append(
        Figure("Median distance", median, f"over {sizes.rows} rows that were right; {sizes.found} have an example")
    )
    if counts.unevaluated:
        found.append(Figure("Unevaluated", str(counts.unevaluated), "rows, which are in none of these figures"))
    return found


def _share(name: str, count: int, total: int, of: str, interval: Interval | None) -> Figure:
    return Figure(name, percent(count / total if total else None), f"{count} of {total} {of}{_range(interval)}")


def _range(interval: Interval | None) -> str:
    return "" if interval is None else f"; 95% interval {100 * interval[0]:.1f} to {100 * interval[1]:.1f}"
