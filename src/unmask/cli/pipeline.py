"""The commands for a release pipeline."""

from pathlib import Path
from typing import Annotated, Any

import typer

import unmask
from unmask.cli import values
from unmask.cli.flags import FAILED, FLAGS, option, parsed, with_flags
from unmask.cli.output import say
from unmask.data.files import make_folder, write_whole
from unmask.errors import InputError, unknown


def gate(
    folder: Annotated[Path, typer.Argument(help="The folder that an audit wrote.", metavar="DIR")],
    max_success_rate: Annotated[float | None, option("The largest share of right rows that may be broken.")] = None,
    baseline: Annotated[Path | None, option("An audit of the same rows to be no worse than.", "DIR")] = None,
    max_increase: Annotated[float, option("How much worse than the baseline it may be; 0 by default.")] = 0,
    min_clean_accuracy: Annotated[float | None, option("Also require this clean accuracy.")] = None,
    min_proved_accuracy: Annotated[float | None, option("The least share of rows that must be proved safe.")] = None,
    eps: Annotated[str | None, option("The budget that the audit must have had.", "NUMBER")] = None,
    count_doubtful: Annotated[
        bool | None, option("Count rows in doubt as broken; by default, with gradients, if most that stand are.")
    ] = None,
    markdown: Annotated[Path | None, option("Write the decision for a pull request.", "FILE")] = None,
    junit: Annotated[Path | None, option("Write it as JUnit XML.", "FILE")] = None,
) -> None:
    """Pass or fail a release on an audit's attack success rate, or on its proved accuracy."""
    for path in (markdown, junit):  # an earlier pass must not outlive a refusal
        if path is not None and path.is_file():
            path.write_bytes(b"")
    decision = unmask.gate(
        folder, max_success_rate=max_success_rate, baseline=baseline, max_increase=max_increase,
        min_clean_accuracy=min_clean_accuracy, min_proved_accuracy=min_proved_accuracy,
        eps=None if eps is None else values.number(eps, "eps"), count_doubtful=count_doubtful,
    )  # fmt: skip
    print(decision)
    for path, contents in ((markdown, decision.markdown), (junit, decision.junit)):
        if path is not None:
            make_folder(path.parent)
            write_whole(path, contents())
    raise typer.Exit(0 if decision else FAILED)


@with_flags("title", "client", "note", "class_names")
def report(
    folders: Annotated[list[Path], typer.Argument(help="Folders that unmask wrote.", metavar="DIR...")],
    table: Annotated[
        str | None, option("Print their figures as one table for a paper: markdown or latex.", "FORMAT")
    ] = None,
    **cover: Any,
) -> None:
    """Draw the pages of stored audits again, or print a table of their figures."""
    from unmask.report.pages.paper_table import FORMATS
    from unmask.studies.redraw import redraw, unedited

    if table is None:
        for path in (path for folder in folders for path in redraw(folder, **parsed(cover))):
            say(f"Wrote {path}")
    elif table.lower() not in FORMATS:
        raise unknown("table", table, FORMATS)
    elif parsed(cover):
        raise InputError("a title, a client, a note and class names are for the pages: leave them out, or --table")
    else:
        print(FORMATS[table.lower()]([*map(unedited, folders)]))


@with_flags("allow_pickle")
def compare(
    folders: Annotated[list[Path], typer.Argument(help="Two or more audits of the same rows.", metavar="DIR...")],
    model: Annotated[list[str] | None, option("To replay examples: each audit's model, in order.", "MODEL")] = None,
    weights: Annotated[list[str] | None, option("And its checkpoint, if they have them.", "FILE")] = None,
    data: Annotated[str | None, option(f"To replay examples. {FLAGS['data'].help}", "DATA")] = None,
    out: Annotated[Path | None, option("The folder to write; by default a new unmask-comparison.", "DIR")] = None,
    **shared: Any,
) -> None:
    """Put audits side by side, row by row."""
    from unmask.cli.running import free_folder, print_summary
    from unmask.report.pages.comparison import summary

    comparison = unmask.compare(folders, models=model or (), x=data, weights=weights or (), **parsed(shared))
    comparison.save(out := out or free_folder("unmask-comparison"))
    print_summary(summary(comparison), "", f"Report: {out / 'comparison.html'}")


def plan(
    config: Annotated[Path, typer.Argument(help="A TOML file with candidates, threats and a time.", metavar="CONFIG")],
    out: Annotated[Path | None, option("The folder for its commands; by default a new unmask-plan.", "DIR")] = None,
) -> None:
    """Fit audits of several defences and threats into a time budget."""
    from unmask.cli.planning import run_plan
    from unmask.cli.running import free_folder

    run_plan(config, out or free_folder("unmask-plan"))
