"""The short summary."""

import io

from rich.console import Console, Group, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from unmask.checks.codes import CODES
from unmask.record import Finding, Record
from unmask.render import words

_COLOURS = {"consistent": "green", "masked": "red", "inconclusive": "yellow", "error": "red", "warning": "yellow"}


def summary(record: Record) -> RenderableType:
    """Built from Text, so that brackets in a user's code are never read as markup."""
    table = Table.grid(padding=(0, 2))
    for justify in ("left", "right", "left"):
        table.add_column(justify=justify, no_wrap=len(table.columns) < 2)
    for figure in words.figures(record):
        table.add_row(Text(figure.name), Text(figure.value, "bold"), Text(figure.basis, "dim"))
    cost = record.cost
    return Group(
        Text.assemble((record.verdict.upper(), f"bold {_COLOURS[record.verdict]}"), f"  {words.meaning(record)}"),
        Text(words.threat_model(record), "dim"),
        Padding(table, (1, 0), expand=False),
        *map(_finding, record.findings),
        Text(
            f"{words.CAVEAT}\n{cost.forward:,} forward and {cost.backward:,} backward passes in {cost.seconds:.1f} s.",
            "dim",
        ),
    )


def plain_summary(record: Record) -> str:
    console = Console(file=(text := io.StringIO()), width=110, color_system=None, force_jupyter=False)
    console.print(summary(record))
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())


def _finding(finding: Finding) -> Text:
    kind = f" ({finding.kind})" if finding.kind else ""
    text = Text.assemble(
        (f"{finding.severity} {finding.code}{kind}", _COLOURS.get(finding.severity, "dim")), ": ", finding.message
    )
    if where := words.place(finding):
        text.append(f"\n  {where}", "cyan")
    if finding.source:
        text.append(f"\n    {finding.source}", "bold")
    if finding.repair:
        text.append(f"\n  Repair: {finding.repair}.")
    elif finding.severity != "note" and finding.code in CODES:
        text.append(f"\n  {CODES[finding.code].mend}")
    return text.append("\n")
