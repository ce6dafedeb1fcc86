"""Commands and their options."""

import inspect
import io
import sys
import warnings
from pathlib import Path
from typing import Annotated

import typer

import unmask
from unmask.cli import pipeline, studies
from unmask.cli.options import (
    BAD_INPUT,
    DATA,
    FAILED,
    MODEL,
    STOPPED_EARLY,
    AllowPickle,
    Bounds,
    Classes,
    Device,
    Keys,
    Labels,
    Layout,
    Rows,
    Seed,
    Served,
    Size,
    Weights,
    option,
)
from unmask.cli.output import format_warning, print_traceback, say
from unmask.data.files import is_full
from unmask.errors import InputError, ServiceError, ServiceInterrupted, first_line
from unmask.text import abridged

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"unmask {unmask.__version__}")
        raise typer.Exit


@app.callback()
def commands(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None:
    """Audit claims of adversarial robustness.

    Exit status: 0 done, 1 a check failed, 2 bad input, 3 stopped early with partial results saved.
    """


@app.command()
def audit(
    model: Annotated[str | None, typer.Argument(help=MODEL, metavar="MODEL")] = None,
    data: Annotated[str | None, typer.Argument(help=DATA, metavar="DATA")] = None,
    threat: Annotated[
        str | None, option("linf (the default), l2, l1, l0, a distortion such as fog, or a table's threat file.")
    ] = None,
    eps: Annotated[str | None, option("The budget, such as 8/255; for a table, the cost.", "NUMBER")] = None,
    rows: Rows = None,
    bounds: Bounds = None,
    labels: Labels = None,
    keys: Keys = None,
    size: Size = None,
    layout: Layout = None,
    levels: Annotated[int | None, option("Keep examples on a grid, such as 256 levels.")] = None,
    target_class: Annotated[str | None, option("Also aim at this class, or at next or random.")] = None,
    effort: Annotated[str | None, option("quick, standard (the default) or thorough.")] = None,
    attack: Annotated[str | None, option("Run only this attack, such as autoattack or pgd.")] = None,
    steps: Annotated[int | None, option("For a named attack.")] = None,
    step_size: Annotated[str | None, option("For --attack pgd, such as 2/255.", "NUMBER")] = None,
    restarts: Annotated[int | None, option("For a named attack.")] = None,
    queries: Annotated[int | None, option("A row, for a named attack without gradients.")] = None,
    surrogate: Annotated[str | None, option("A model to transfer examples from.", "MODEL")] = None,
    repair: Annotated[bool | None, option("Repair a hidden gradient (the default).")] = None,
    binarization: Annotated[bool | None, option("Check that the attack finds planted examples.")] = None,
    relax: Annotated[bool | None, option("For a table: also lift each constraint in turn (the default).")] = None,
    access: Annotated[str | None, option("scores or labels, to use less than the model gives.")] = None,
    served: Served = None,
    uploads: Annotated[bool | None, option("Keep examples on 256 levels, and save them as PNG files.")] = None,
    left_out: Annotated[str | None, option("Layers of the service that MODEL lacks, such as WAF,captcha.")] = None,
    ablate: Annotated[bool | None, option("Also audit the chain of defences with each stage removed.")] = None,
    reject_label: Annotated[str | None, option("The label by which the model rejects an input.")] = None,
    rejected_clean: Annotated[str | None, option("A rejected clean row is an error (the default) or correct.")] = None,
    rejected_attack: Annotated[str | None, option("A rejected example is a failure (the default) or success.")] = None,
    weights: Weights = None,
    allow_pickle: AllowPickle = None,
    classes: Classes = None,
    output: Annotated[str | None, option("logits, probabilities or labels; guessed by default.")] = None,
    output_entry: Annotated[str | None, option("The entry of a tuple or dict that holds the scores.")] = None,
    keep_mode: Annotated[bool | None, option("Do not switch modules to eval mode.")] = None,
    seed: Seed = None,
    max_queries: Annotated[int | None, option("A hard cap on the rows sent to the model.")] = None,
    pilot: Annotated[int | None, option("Audit this many random rows, and price a full audit.", "ROWS")] = None,
    daily_cap: Annotated[int | None, option("The queries that the service allows a day: stop there.")] = None,
    device: Device = None,
    batch_size: Annotated[int | None, option("Rows in one call of the model.")] = None,
    ray: Annotated[
        str | None, option("Run the shards on this Ray cluster, or on a local one.", "ADDRESS|local")
    ] = None,
    workers: Annotated[int | None, option("The most shards that run on it at once.")] = None,
    precision: Annotated[str | None, option("Of searches: auto (the default), full or bfloat16.")] = None,
    compile: Annotated[bool | None, option("Run searches through torch.compile.")] = None,
    out: Annotated[str | None, option("The folder for the report; by default a new unmask-out.", "DIR")] = None,
    overwrite: Annotated[bool | None, option("Replace a different audit in that folder.")] = None,
    config: Annotated[Path | None, option("A TOML file with these options. Those given here win.", "FILE")] = None,
) -> None:
    """Attack a model, repair its gradients, and report with evidence."""
    options = {name: value for name, value in locals().items() if name != "config"}

    from unmask.cli.config import read_config
    from unmask.cli.running import replacing, run_audit

    given = {name: value for name, value in options.items() if value is not None}
    with replacing(given):
        given = (read_config(config, AUDIT_OPTIONS) if config else {}) | given
        with replacing(given):
            finished = run_audit(given)
    raise typer.Exit(0 if finished else STOPPED_EARLY)


AUDIT_OPTIONS = ({*inspect.signature(audit).parameters} - {"config"}) | {"defenses"}


@app.command()
def verify(
    folder: Annotated[Path, typer.Argument(help="The folder that an audit wrote.", metavar="DIR")],
    model: Annotated[str | None, typer.Argument(help=MODEL, metavar="MODEL")] = None,
    data: Annotated[str | None, typer.Argument(help=DATA, metavar="DATA")] = None,
    labels: Labels = None,
    served: Served = None,
    weights: Weights = None,
    allow_pickle: AllowPickle = None,
    device: Device = None,
    config: Annotated[Path | None, option("The audit's TOML file, for its model, data and defences.", "FILE")] = None,
) -> None:
    """Replay a report's evidence, and check its figures against it."""
    options = {name: value for name, value in locals().items() if name not in ("folder", "config")}

    from unmask.cli.config import read_config
    from unmask.cli.running import run_verify

    saved = read_config(config, AUDIT_OPTIONS) if config else {}
    given = {name: saved.get(name) if value is None else value for name, value in options.items()}
    given["y"] = given.pop("labels")
    result = run_verify(folder, given | {"defenses": saved.get("defenses")})
    for problem in result.problems:
        say(f"FAILED: {problem}")
    if not result:
        raise typer.Exit(FAILED)
    print(f"Verified: {result.examples} examples replay, and the hashes, counts and curve agree with them.")


@app.command()
def lint(
    table: Annotated[Path, typer.Argument(help="Results as CSV, XLSX, Markdown or LaTeX.", metavar="TABLE")],
    dataset: Annotated[str | None, option("The data set, where the table names none.")] = None,
    norm: Annotated[str | None, option("The norm, where the table names none.")] = None,
    eps: Annotated[str | None, option("The budget, where the table states none.", "NUMBER")] = None,
    test_size: Annotated[int | None, option("The rows behind each accuracy.")] = None,
    classes: Annotated[int | None, option("The number of classes.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help='Print {"findings": [...]}.')] = False,
) -> None:
    """Check a paper's table of results for claims that cannot all hold."""
    from unmask.cli.values import number
    from unmask.render.findings import print_findings

    budget = None if eps is None else number(eps, "eps")
    findings = unmask.lint(table, dataset=dataset, norm=norm, eps=budget, test_size=test_size, classes=classes)
    print_findings(findings, as_json=as_json)
    raise typer.Exit(FAILED if any(finding.severity == "error" for finding in findings) else 0)


@app.command()
def draft(
    table: Annotated[Path, typer.Argument(help="Data as CSV, Parquet or XLSX.", metavar="TABLE")],
    label: Annotated[str | None, option("The column of labels.", "COLUMN")] = None,
    evade: Annotated[str | None, option("The class whose rows are attacked.", "CLASS")] = None,
    out: Annotated[Path | None, option("A new file to write; by default it is printed.", "FILE")] = None,
) -> None:
    """Draft the threat file for a table."""
    text = unmask.draft_threat(table, label=label, evade=evade)
    if out is None:
        print(text, end="")
    elif out.exists():
        raise InputError(f"{out} exists already: choose another name, or remove it")
    else:
        out.write_text(text, encoding="utf-8")


@app.command()
def demo(
    out: Annotated[Path | None, option("The folder to write; by default a new unmask-demo.", "DIR")] = None,
    table: Annotated[bool, typer.Option("--table", help="Evade a detector of network flows instead.")] = False,
) -> None:
    """Train a small defence that looks robust, and unmask it. Needs no download."""
    from unmask.cli.demo import run_demo, run_table_demo

    raise typer.Exit(0 if (run_table_demo if table else run_demo)(out) else STOPPED_EARLY)


for command in (pipeline.gate, pipeline.compare, pipeline.plan, studies.train, studies.uar):
    app.command()(command)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a console that lacks ∞ must not lose the summary
        sys.stdout.reconfigure(errors="replace")
    warnings.formatwarning = format_warning
    try:
        sys.exit(app(prog_name="unmask", args=sys.argv[1:] or ["--help"], standalone_mode=False) or 0)
    except (InputError, ServiceError) as error:
        _fail(str(error), STOPPED_EARLY if isinstance(error, ServiceInterrupted) else BAD_INPUT)
    except OSError as error:
        if is_full(error):
            _fail(f"{first_line(error)}: make room, and the same command goes on from here", STOPPED_EARLY)
        _fail(f"{first_line(error)}: check the folder")
    except Exception as error:
        if getattr(error, "exit_code", None) != BAD_INPUT:  # Typer's usage errors have no public base class
            sys.excepthook = print_traceback  # only now, since Typer sets its own as it starts
            raise
        _fail(f"{error.format_message()} See --help.")  # type: ignore[attr-defined]


def _fail(message: str, status: int = BAD_INPUT) -> None:
    say(f"unmask: {abridged(' '.join(message.split()))}", stderr=True)
    sys.exit(status)
