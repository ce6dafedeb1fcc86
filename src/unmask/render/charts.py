"""Lay out the page's line charts for inline SVG. It scales with the page, and needs no plotting library's start-up."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from itertools import cycle, pairwise

from unmask.record import CurvePoint, Profile, Record, Threshold
from unmask.render import words

WIDTH, HEIGHT = 520, 300
LEFT, RIGHT, TOP, BOTTOM = 52, 504, 12, 254
STYLES = ("found", "claimed", "third", "fourth", "fifth", "sixth")

Point = tuple[float, float]


@dataclass
class Line:
    label: str
    style: str
    points: list[Point]
    dots: list[Point] = field(default_factory=list)


@dataclass
class Chart:
    """In the drawing's own coordinates."""

    title: str
    x_label: str
    y_label: str
    lines: list[Line]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    marker: float  # a vertical rule at the budget


def curve_chart(record: Record) -> Chart | None:
    if len(record.curve) < 2:
        return None
    if record.table:
        return _evasion_chart(record)
    eps, points = record.threat.eps, [(point.eps, 100 * point.robust_accuracy) for point in record.curve]
    # A few far rows must not squeeze the rest of the curve into a corner.
    nearly_zero = next((size for size, accuracy in points if accuracy <= 0.02 * points[0][1]), points[-1][0])
    end = max(2 * eps, min(points[-1][0], 1.5 * nearly_zero)) * 1.03 or 1.0
    searched = [(point.eps, 100 * point.robust_accuracy) for point in record.curve if not point.light]
    lines = [Line("this audit", "found", _stairs(points, end), searched)]
    if record.repair and record.repair.claim and record.repair.claim.curve:
        claimed = [(point.eps, 100 * point.robust_accuracy) for point in record.repair.claim.curve]
        lines.append(Line("stock PGD, unrepaired", "claimed", claimed, claimed))
    label = f"budget ({words.budget(record).split()[0]})"
    return _laid_out(Chart("Accuracy against budget", label, "accuracy (%)", lines, [], [], eps), (0, end), (0, 100))


def _evasion_chart(record: Record) -> Chart | None:
    if not (detected := record.clean_accuracy):
        return None
    eps, points = record.threat.eps, [(p.eps, 100 * (1 - p.robust_accuracy / detected)) for p in record.curve]
    searched = [point for point, own in zip(points, record.curve, strict=True) if not own.light]
    end = 2.06 * eps or 1.0
    top = min(100, max(10, 1.3 * max(rate for cost, rate in points if cost <= end)))
    lines = [Line("this audit", "found", _stairs(points, end), searched)]
    return _laid_out(
        Chart("Evasion against cost", "cost", "evaded (% of detected)", lines, [], [], eps), (0, end), (0, top)
    )


def overlaid(curves: Mapping[str, list[CurvePoint]], eps: float) -> Chart:
    end, lines = 2.06 * eps or 1.0, []
    for (name, curve), style in zip(curves.items(), cycle(STYLES)):
        points = [(point.eps, 100 * point.robust_accuracy) for point in curve]
        lines += [Line(name, style, _stairs(points, end))] if points else []
    return _laid_out(Chart("Accuracy against budget", "budget", "accuracy (%)", lines, [], [], eps), (0, end), (0, 100))


def _stairs(points: list[Point], end: float) -> list[Point]:
    stairs = [corner for before, after in pairwise(points) for corner in (before, (after[0], before[1]))]
    stairs = [(min(size, end), height) for size, height in [*stairs, points[-1]]]
    return stairs[: next((index + 1 for index, (size, _) in enumerate(stairs) if size >= end), len(stairs))]


def profile_chart(profiles: list[Profile]) -> Chart | None:
    if not profiles:
        return None
    lines = [
        Line(f"along the {profile.label} direction", style, list(zip(profile.steps, profile.margins, strict=True)))
        for profile, style in zip(profiles, ("claimed", "found"), strict=False)
    ]
    margins = [0, *(margin for profile in profiles for margin in profile.margins)]
    room = 0.05 * (max(margins) - min(margins)) or 1.0
    chart = Chart(
        "The loss along the attack's direction", "share of the attack's move", "mean margin", lines, [], [], 0
    )
    return _laid_out(chart, (-1, 1), (min(margins) - room, max(margins) + room))


def threshold_chart(points: list[Threshold]) -> Chart | None:
    if len(points) < 2:
        return None
    detected = [(100 * p.false_positive_rate, 100 * p.detection_rate) for p in points if p.detection_rate is not None]
    robust = [(100 * p.false_positive_rate, 100 * p.robust_accuracy) for p in points]
    lines = [Line("robust accuracy", "found", robust, robust), Line("detection rate", "claimed", detected, detected)]
    audited = next(100 * point.false_positive_rate for point in points if point.audited)
    chart = Chart("Other thresholds", "false positives on clean rows (%)", "share (%)", lines, [], [], audited)
    return _laid_out(chart, (0, max(1, robust[-1][0])), (0, 100))


def _laid_out(chart: Chart, x_range: Point, y_range: Point) -> Chart:
    across, down = _scale(x_range, LEFT, RIGHT), _scale(y_range, BOTTOM, TOP)
    for line in chart.lines:
        line.points, line.dots = ([(across(x), down(y)) for x, y in points] for points in (line.points, line.dots))
    chart.x_ticks = [(across(tick), f"{tick:.4g}") for tick in _ticks(*x_range)]
    chart.y_ticks = [(down(tick), f"{tick:.4g}") for tick in _ticks(*y_range)]
    chart.marker = across(chart.marker)
    return chart


def _scale(values: Point, first: float, last: float) -> Callable[[float], float]:
    return lambda value: round(first + (last - first) * (value - values[0]) / (values[1] - values[0]), 1)


def _ticks(low: float, high: float) -> list[float]:
    decade = 10.0 ** math.floor(math.log10((high - low) / 6))
    step = next(decade * factor for factor in (1, 2, 5, 10) if (high - low) / (decade * factor) <= 6)
    return [step * index for index in range(math.ceil(low / step), math.floor(high / step) + 1)]
