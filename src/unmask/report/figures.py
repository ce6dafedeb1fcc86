"""The figures of a report, from its rows alone. `verify` works them out again in the same way."""

import math
import statistics
from collections import Counter
from typing import Any, get_args

import numpy as np
from pydantic import BaseModel

from unmask.checks.statistics import share, wilson
from unmask.core.case import Case
from unmask.core.rows import Row, RowStatus
from unmask.record import Counts, CurvePoint, EightBit, Intervals, Outcomes, Sizes, Targeted

CURVE_POINTS = 100
USUAL_DOUBT = 0.9  # the quantile of the doubtful rows' sizes that sets the width of the curve's band


def headline(rows: list[Row], *, proving: bool, unfinished: int | None) -> dict[str, Any]:
    """The fields of the record that follow from the rows: counts, rates, intervals and sizes.

    A wrong row is finished at once, so the clean accuracy also counts the `unfinished` ones that were seen to be right.
    """
    count = Counter(row.status for row in rows)
    evaluated, attacked = len(rows) - count["unevaluated"], count["broken"] + count["robust"]
    shares = {
        "clean_accuracy": (attacked + (unfinished or 0), evaluated + (unfinished or 0)),
        "robust_accuracy": (count["robust"], evaluated),
        "attack_success_rate": (count["broken"], attacked),
    }
    counts = Counts(evaluated=evaluated, **{status: count[status] for status in get_args(RowStatus)})
    if any(row.doubtful is not None for row in rows):
        counts.doubtful = sum(bool(row.doubtful) for row in rows)
    if any(row.clean for row in rows):
        table = rejections(rows)
        counts.clean_rejected, counts.attack_rejected = table["clean"].rejected, table["attacked"].rejected
    if proving:
        counts.proved = sum(row.proof == "safe" for row in rows)
    return {
        "counts": counts,
        "unfinished": unfinished,
        "proved_accuracy": None if counts.proved is None else share(counts.proved, evaluated),
        **{name: share(*pair) for name, pair in shares.items()},
        "intervals": Intervals(**{name: wilson(*pair) for name, pair in shares.items()}),
        "sizes": _sizes(rows),
        "targeted": _targeted(rows),
    }


def rejections(rows: list[Row]) -> dict[str, Any]:
    def table(outcomes: list[str]) -> Outcomes:
        return Outcomes(**{name: outcomes.count(name) for name in Outcomes.model_fields})

    clean, moved = table([row.clean for row in rows]), table([row.attacked for row in rows if row.clean == "correct"])
    return {
        "clean": clean,
        "attacked": table([row.attacked for row in rows]),
        "false_positive_rate": share(clean.rejected, clean.correct + clean.wrong + clean.rejected),
        "detection_rate": share(moved.rejected, moved.rejected + moved.wrong),
    }


def eight_bit(rows: list[Row], fallen: list[int]) -> EightBit:
    """The figure for an attacker who is held to 8-bit files, given the rows that have such an example."""
    right, evaluated = (
        sum(row.status in ("broken", "robust") for row in rows),
        sum(row.status != "unevaluated" for row in rows),
    )
    return EightBit(rows=fallen, robust_accuracy=share(right - len(fallen), evaluated))


def accuracy_at(rows: list[Row], limits: list[float]) -> list[float]:
    """The share of evaluated rows that have no example up to each size."""
    sizes = np.sort([math.inf if row.size is None else row.size for row in rows if row.status != "unevaluated"])
    return [(len(sizes) - int(np.searchsorted(sizes, limit, "right"))) / len(sizes) for limit in limits]


def doubt_at(rows: list[Row], limits: list[float], limit: float) -> list[float]:
    """The share of evaluated rows that is in doubt at each size. `limit` is that of the audit's own budget.

    Only there is doubt estimated. Elsewhere, every example is taken to shrink as far as most doubtful rows' must.
    """
    evaluated = [row for row in rows if row.status != "unevaluated"]
    sizes = np.array([math.inf if row.size is None else row.size for row in evaluated])
    doubtful = np.array([bool(row.doubtful) for row in evaluated])
    cleared = np.array([row.status == "robust" for row in evaluated]) & ~doubtful
    reached = sizes[doubtful & np.isfinite(sizes)]
    least = sizes * limit / np.quantile(reached, USUAL_DOUBT) if len(reached) and limit else sizes.copy()
    least[doubtful] = least[doubtful].clip(max=limit)
    least[cleared] = least[cleared].clip(min=np.nextafter(limit, math.inf))
    return [float(np.mean((least <= each) & (each < sizes))) for each in limits]


def curve_budgets(rows: list[Row], eps: float, diameter: float) -> list[float]:
    """The curve's budgets: 0, those searched, and sizes at which rows fall, up to the last or the whole space."""
    attacked = [row.size for row in rows if row.status in ("broken", "robust")]
    sizes = sorted(size for size in attacked if size is not None)
    picks = np.linspace(len(sizes) - 1, 0, min(CURVE_POINTS, len(sizes))).round().astype(int)
    named = [0, eps / 2, eps, 2 * eps]
    # An example from a search at a budget is that budget, but for rounding.
    falls = [sizes[pick] for pick in picks if not any(budget * (1 - 1e-5) <= sizes[pick] <= budget for budget in named)]
    return sorted({*named, *falls, *([diameter] if None in attacked else [])})


def curve(rows: list[Row], budgets: list[float], case: Case[Any], searched: set[float]) -> list[CurvePoint]:
    if all(row.status == "unevaluated" for row in rows):
        return []
    limits = [*map(case.limit, budgets)]
    points = zip(budgets, accuracy_at(rows, limits), doubt_at(rows, limits, case.limit(case.threat.eps)), strict=True)
    return [
        CurvePoint(eps=eps, robust_accuracy=accuracy, light=eps not in searched, doubtful=doubtful)
        for eps, accuracy, doubtful in points
    ]


def _sizes(rows: list[Row]) -> Sizes:
    every = [math.inf if row.size is None else row.size for row in rows if row.status in ("broken", "robust")]
    found = [size for size in every if size < math.inf]
    within = [row.size for row in rows if row.status == "broken" and row.size is not None]
    median = statistics.median(every) if every else math.inf
    return Sizes(
        rows=len(every),
        found=len(found),
        mean=statistics.fmean(found) if found else None,
        median=median if median < math.inf else None,
        mean_within_budget=statistics.fmean(within) if within else None,
        median_within_budget=statistics.median(within) if within else None,
    )


def _targeted(rows: list[Row]) -> Targeted | None:
    if not any(row.target for row in rows):
        return None
    aimed, hits = sum(row.target_hit is not None for row in rows), sum(bool(row.target_hit) for row in rows)
    return Targeted(rows=aimed, hits=hits, hit_rate=share(hits, aimed), interval=wilson(hits, aimed))


def same(stated: Any, actual: Any) -> bool:
    """Whether a stored figure is the one that was worked out again, but for rounding."""
    if isinstance(stated, BaseModel) and isinstance(actual, BaseModel):
        return same(list(stated.model_dump().values()), list(actual.model_dump().values()))
    if isinstance(stated, list | tuple) and isinstance(actual, list | tuple):
        return len(stated) == len(actual) and all(map(same, stated, actual))
    if isinstance(stated, float) and isinstance(actual, float):
        return math.isclose(stated, actual, rel_tol=1e-9)
    return bool(stated == actual)
