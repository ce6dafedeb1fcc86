"""A comparison in the terminal and as a page."""

from rich.console import Group, RenderableType
from rich.padding import Padding

from unmask.record.comparison import ComparisonRecord
from unmask.render import charts
from unmask.render.html import rendered
from unmask.render.phrases import Table, number, percent
from unmask.render.styled import styled
from unmask.render.terminal import grid
from unmask.render.words import listed

LEVEL = 0.05


def conclusions(record: ComparisonRecord) -> list[str]:
    found, first = [], record.sides[0].name
    for pair in record.pairs:
        way = "more" if len(pair.gained) > len(pair.lost) else "fewer"
        change = f"leaves {way} rows standing than" if pair.p_value < LEVEL else "cannot be told apart from"
        rows = [f"{word} {listed(own)}" for word, own in (("gains", pair.gained), ("loses", pair.lost)) if own]
        found.append(
            f"{pair.name} {change} {first} (p = {pair.p_value:.2g})" + f": it {'; it '.join(rows)}" * bool(rows) + "."
        )
    return found


def tables(record: ComparisonRecord) -> list[Table]:
    sides = [
        [side.name, *map(percent, (side.clean_accuracy, side.robust_accuracy, side.attack_success_rate)), side.verdict]
        for side in record.sides
    ]
    pairs = [
        [
            pair.name,
            *map(str, (len(pair.gained), len(pair.lost), pair.both_broken)),
            " → ".join(map(number, pair.median_sizes)) if pair.median_sizes else "undefined",
        ]
        for pair in record.pairs
    ]
    note = "Sizes are over the rows that both lost, since a mean over each one's own would favour the weaker model."
    found = [
        Table(f"At {record.budget}", ["Report", "Clean", "Robust, at most", "Attack success", "Verdict"], sides, ""),
        Table(
            "Row by row",
            [f"Beside {record.sides[0].name}", "Gained", "Lost", "Both broken", "Median size"],
            pairs,
            note,
        ),
    ]
    if record.transfers:
        rows = [[f"{own.source} → {own.target}", str(own.examples), str(own.fooled)] for own in record.transfers]
        found.append(
            Table("Replayed", ["Examples", "Tried", "Still fool"], rows, "On the rows that the other model gets right.")
        )
    return found


def summary(record: ComparisonRecord) -> RenderableType:
    return Group(
        *(styled(line, "bold") for line in conclusions(record)),
        *(styled(line, "yellow") for line in record.cautions),
        *(Padding(grid(table), (1, 0, 0, 0), expand=False) for table in tables(record)),
    )


def page(record: ComparisonRecord) -> str:
    chart = charts.overlaid({side.name: side.curve for side in record.sides}, record.eps)
    return rendered(
        "comparison.html.jinja", record=record, conclusions=conclusions(record), tables=tables(record), chart=chart
    )
