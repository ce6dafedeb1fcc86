"""A plan in the terminal."""

from collections import defaultdict

from rich.console import Group, RenderableType

from unmask.record.plan import PlanRecord
from unmask.report.pages.phrases import Table, styled
from unmask.report.pages.terminal import grid


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


def _caps(record: PlanRecord) -> list[str]:
    if record.max_queries is None:
        return []
    screen, deep = record.phases[-2:]
    return [
        f"Of {record.max_queries:,} queries, the pilots took {record.pilot_queries:,}. Each audit of the screen may "
        f"take {screen.max_queries:,}, and each deep one {deep.max_queries:,}."
    ]


def summary(record: PlanRecord) -> RenderableType:
    total, screen = sum(phase.seconds for phase in record.phases), record.phases[-2]
    prices = []
    for price in record.prices:
        if price.per_row or not price.skipped:
            retraining = duration(price.retrain) if price.retrain else "none"
            prices.append([price.candidate, retraining, duration(price.fixed + screen.rows * price.per_row)])
    left_out = [f"Left out: {own.candidate}, since {own.skipped}." for own in record.prices if own.skipped]
    phases = [[own.name, own.candidates, own.rows or "", own.effort, duration(own.seconds)] for own in record.phases]
    groups = defaultdict(list)
    for own in record.attacks:
        applies = f"Apply under {', '.join(own.threats)}" if own.threats else "Do not apply"
        groups[f"{applies} ({own.reason})" if own.reason else applies].append(own.attack)
    misfit = "" if record.fits else ": even the least plan does not fit"
    return Group(
        styled(f"About {duration(total)} of {duration(record.seconds)}{misfit}", "bold"),
        styled(f"Threats: {'; '.join(record.threats)}. From a pilot of {duration(record.pilot_seconds)}.", "dim"),
        grid(Table(["Candidate", "Retraining", f"A sweep of {screen.rows} rows"], prices), (1, 0)),
        *(styled(line, "yellow").append("\n") for line in left_out),
        grid(Table(["Phase", "Candidates", "Rows", "Effort", "Time"], phases), (0, 0, 1, 0)),
        *(styled(line).append("\n") for line in _caps(record)),
        styled(f"Attacks, with access to {record.access}. The default audit applies under every threat."),
        *(styled(f"  {name}: {', '.join(attacks)}") for name, attacks in sorted(groups.items())),
    )
