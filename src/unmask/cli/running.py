"""Run an audit from options as typed, with progress and a summary."""

import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

import unmask
from unmask.cli import values
from unmask.errors import InputError, first_line, unknown


def free_folder(name: str) -> Path:
    names = itertools.chain([name], (f"{name}-{number}" for number in itertools.count(2)))
    return next(Path(name) for name in names if not Path(name).exists())


def run_audit(options: dict[str, Any]) -> bool:
    """Returns whether it ran to the end."""
    for name in ("model", "data", "eps"):
        if name not in options:
            raise InputError(
                f"{name} is missing: run unmask audit MODEL DATA --threat linf --eps 8/255, or use --config"
            )
    arguments = _arguments(dict(options))

    from unmask.api.audit import audit
    from unmask.render.terminal import summary

    errors = Console(stderr=True)
    columns = (
        SpinnerColumn(),
        TextColumn("{task.description:16}"),
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
    )
    with Progress(*columns, console=errors, transient=True, disable=not errors.is_terminal) as bar:
        task, reported = bar.add_task("loading", total=None), 0

        def progress(done: int, total: int, activity: str) -> None:
            nonlocal reported
            bar.update(task, completed=done, total=total, description=activity)
            if not errors.is_terminal and reported < done < total:  # a log gets a line for each shard
                errors.print(f"{(reported := done)} of {total} rows", highlight=False)

        stopped_by = None
        try:
            report = audit(**arguments, progress=progress)
        except (KeyboardInterrupt, Exception) as error:
            if not hasattr(error, "partial_report"):
                raise
            report, stopped_by = error.partial_report, error
    console = Console(highlight=False, width=None if Console().is_terminal else 120)
    console.print(summary(report))
    console.print(f"Report: {Path(arguments['out']) / 'report.html'}", markup=False, soft_wrap=True)
    if report.complete and stopped_by is not None:
        errors.print(f"The ablation was stopped by {first_line(stopped_by)}.", markup=False, highlight=False)
    return report.complete and stopped_by is None


def run_verify(folder: Path, options: dict[str, Any]) -> Any:
    for name in ("model", "data"):
        if options[name] is None:
            raise InputError(f"{name} is missing: run unmask verify DIR MODEL DATA, or use --config")

    from unmask.api.verify import verify

    return verify(folder, options.pop("model"), options.pop("data"), **options)


def _arguments(options: dict[str, Any]) -> dict[str, Any]:
    parsers: dict[str, Callable[[Any], Any]] = {
        "rows": values.row_range,
        "bounds": values.bounds,
        "classes": values.labels,
        "target_class": values.label,
        "output_entry": values.label,
        "reject_label": values.label,
        "left_out": values.names,
        "step_size": lambda text: values.number(text, "step-size"),
        "eps": lambda text: values.number(text, "eps"),
    }
    options.update({name: parse(options[name]) for name, parse in parsers.items() if name in options})

    from unmask.attacks.named import named
    from unmask.threats import THREATS

    threat, eps = options.get("threat", "linf"), options.pop("eps")
    if threat.lower() in THREATS:
        options["threat"] = THREATS[threat.lower()](eps)
    elif values.names_a_threat_file(threat):
        options["threat"] = unmask.TableThreat(threat, eps)
    else:
        raise unknown("threat", threat, THREATS)
    settings = {name: options.pop(name) for name in ("steps", "step_size", "restarts", "queries") if name in options}
    if "attack" in options:
        options["attack"] = named(options["attack"].lower(), **settings)
    elif settings:
        raise InputError(
            f"--{next(iter(settings)).replace('_', '-')} sets up a named attack: add --attack, or use --effort"
        )
    options["x"] = options.pop("data")
    return {"out": free_folder("unmask-out"), **options}
