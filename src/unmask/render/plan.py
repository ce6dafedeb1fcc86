"""A plan in the terminal."""

from collections import defaultdict

from rich.console import Group, RenderableType
from rich.padding import Padding

from unmask.record.plan import PlanRecord
from unmask.render.phrases import Table
from unmask.render.styled import styled
from unmask.render.terminal import grid


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


def summary(record: PlanRecord) -> RenderableType:
    total, screen = sum(phase.seconds for phase in record.phases), record.phases[-2]
    prices = [
        [
            own.candidate,
            duration(own.retrain) if own.retrain else "none",
            duration(own.fixed + screen.rows * own.per_row),
        ]
        for own in record.prices
        if own.per_row or not own.skipped
    ]
    phases = [
        [own.name, str(own.candidates), str(own.rows or ""), own.effort, duration(own.seconds)] for own in record.phases
    ]
    groups = defaultdict(list)
    for own in record.attacks:
        applies = f"Apply under {', '.join(own.threats)}" if own.threats else "Do not apply"
        groups[f"{applies} ({own.reason})" if own.reason else applies].append(own.attack)
    return Group(
        styled(
            f"About {duration(total)} of {duration(record.seconds)}"
            + ": even the least plan does not fit" * (not record.fits),
            "bold",
        ),
        styled(f"Threats: {'; '.join(record.threats)}. From a pilot of {duration(record.pilot_seconds)}.", "dim"),
        Padding(
            grid(Table("", ["Candidate", "Retraining", f"A sweep of {screen.rows} rows"], prices, "")),
            (1, 0),
            expand=False,
        ),
        *(
            styled(f"Left out: {own.candidate}, since {own.skipped}.", "yellow").append("\n")
            for own in record.prices
            if own.skipped
        ),
        Padding(
            grid(Table("", ["Phase", "Candidates", "Rows", "Effort", "Time"], phases, "")), (0, 0, 1, 0), expand=False
        ),
        styled(f"Attacks, with access to {record.access}. The default audit applies under every threat."),
        *(styled(f"  {name}: {', '.join(attacks)}") for name, attacks in sorted(groups.items())),
    )
