"""The summary of an audit in the terminal, and the tables that all summaries use."""

import io

from rich.console import Console, Group, RenderableType
from rich.padding import Padding, PaddingDimensions
from rich.table import Table
from rich.text import Text

from unmask.record import Record
from unmask.render import phrases, words
from unmask.render.findings import finding_text
from unmask.render.phrases import styled

_COLOURS = {"consistent": "green", "masked": "red", "inconclusive": "yellow"}


def summary(record: Record) -> RenderableType:
    table = Table.grid(padding=(0, 2))
    for justify in ("left", "right", "left"):
        table.add_column(justify=justify, no_wrap=len(table.columns) < 2)
    for figure in words.figures(record):
        table.add_row(styled(figure.name), styled(figure.value, "bold"), styled(figure.basis, "dim"))
    verdict, cost = styled(record.verdict.upper(), f"bold {_COLOURS[record.verdict]}"), record.cost
    return Group(
        Text.assemble(verdict, "  ", styled(words.meaning(record))),
        styled(words.threat_model(record), "dim"),
        *(styled(line, "dim") for line in words.scope(record)),
        Padding(table, (1, 0), expand=False),
        *(Padding(styled(line, "bold"), (0, 0, 1, 0), expand=False) for line in filter(None, [words.bracket(record)])),
        *(grid(found, (0, 0, 1, 0)) for found in words.tables(record)),
        *map(finding_text, record.findings),
        styled(words.caveat(record), "dim"),
        styled(f"{cost.forward:,} forward and {cost.backward:,} backward passes in {cost.seconds:.1f} s.", "dim"),
    )


def grid(content: phrases.Table, padding: PaddingDimensions) -> Padding:
    table = Table(box=None, padding=(0, 2, 0, 0), header_style="dim")
    for position, name in enumerate(content.head):
        table.add_column(styled(name), justify="right" if position else "left")
    for row in content.rows:
        table.add_row(*(styled(str(cell)) for cell in row))
    return Padding(table, padding, expand=False)


def as_plain_text(content: RenderableType) -> str:
    console = Console(file=(text := io.StringIO()), width=110, color_system=None, force_jupyter=False)
    console.print(content)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())
