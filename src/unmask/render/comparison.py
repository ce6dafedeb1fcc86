"""A comparison in the terminal and as a page."""

from rich.console import Group, RenderableType

from unmask.record.comparison import ComparisonRecord
from unmask.render import charts
from unmask.render.html import rendered
from unmask.render.phrases import Table, number, percent, styled
from unmask.render.terminal import grid
from unmask.render.words import listed

LEVEL = 0.05


def conclusions(record: ComparisonRecord) -> list[str]:
    found, first = [], record.sides[0].name
    for pair in record.pairs:
        way = "more" if len(pair.gained) > len(pair.lost) else "fewer"
        change = f"leaves {way} rows standing than" if pair.p_value < LEVEL else "cannot be told apart from"
        rows = [f"{word} {listed(own)}" for word, own in (("gains", pair.gained), ("loses", pair.lost)) if own]
        detail = f": it {'; it '.join(rows)}" if rows else ""
        found.append(f"{pair.name} {change} {first} (p = {pair.p_value:.2g}){detail}.")
    return found


def tables(record: ComparisonRecord) -> list[Table]:
    sides = [
        [side.name, *map(percent, (side.clean_accuracy, side.robust_accuracy, side.attack_success_rate)), side.verdict]
        for side in record.sides
    ]
    found = [Table(["Report", "Clean", "Robust, at most", "Attack success", "Verdict"], sides, f"At {record.budget}")]
    head, rows = [f"Beside {record.sides[0].name}", "Gained", "Lost", "Both broken", "Median size"], []
    for pair in record.pairs:
        sizes = " → ".join(map(number, pair.median_sizes)) if pair.median_sizes else "undefined"
        rows.append([pair.name, len(pair.gained), len(pair.lost), pair.both_broken, sizes])
    note = "Sizes are over the rows that both lost, since a mean over each one's own would favour the weaker model."
    found.append(Table(head, rows, "Row by row", note))
    if record.transfers:
        rows = [[f"{own.source} → {own.target}", own.examples, own.fooled] for own in record.transfers]
        note = "On the rows that the other model gets right."
        found.append(Table(["Examples", "Tried", "Still fool"], rows, "Replayed", note))
    return found


def summary(record: ComparisonRecord) -> RenderableType:
    return Group(
        *(styled(line, "bold") for line in conclusions(record)),
        *(styled(line, "yellow") for line in record.cautions),
        *(grid(table, (1, 0, 0, 0)) for table in tables(record)),
    )


def page(record: ComparisonRecord) -> str:
    chart = charts.overlaid({side.name: side.curve for side in record.sides}, record.eps)
    return rendered("comparison", record, conclusions=conclusions(record), tables=tables(record), chart=chart)
