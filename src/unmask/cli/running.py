"""Run an audit from options as typed, with progress and a summary."""

import hashlib
import itertools
import shutil
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

from rich.console import Console, RenderableType

import unmask
from unmask.cli import values
from unmask.cli.flags import parsed
from unmask.cli.output import say
from unmask.cli.progress import progress_bar
from unmask.criteria import CRITERIA
from unmask.errors import InputError, first_line, unknown


def free_folder(name: str) -> Path:
    names = itertools.chain([name], (f"{name}-{number}" for number in itertools.count(2)))
    return next(Path(name) for name in names if not Path(name).exists())


def print_summary(summary: RenderableType, *lines: str) -> None:
    console = Console(highlight=False, width=None if Console().is_terminal else 120)
    console.print(summary)
    for line in lines:
        say(line)


def threat_from(name: str, eps: float) -> Any:
    from unmask.threats import THREATS

    if name.lower() in THREATS:
        return THREATS[name.lower()](eps)
    if values.names_a_threat_file(name):
        return unmask.TableThreat(name, eps)
    raise unknown("threat", name, THREATS)


def replacing(options: dict[str, Any]) -> AbstractContextManager[None]:
    """Marks the report that `--overwrite` is to replace as stale, before any option can be refused."""
    if not options.get("overwrite") or "out" not in options:
        return nullcontext()
    from unmask.report.marker import superseding

    return superseding(options["out"], overwrite=True)


def run_audit(options: dict[str, Any]) -> bool:
    """Run an audit and print its summary. Returns whether it ran to the end."""
    for name in ("model", "data", "eps"):
        if name not in options:
            raise InputError(
                f"{name} is missing: run unmask audit MODEL DATA --threat linf --eps 8/255, or use --config"
            )
    arguments = _arguments(parsed(options))

    from unmask.engine.audit import audit
    from unmask.render.terminal import summary

    stopped_by = None
    with progress_bar("rows") as progress:
        try:
            report = audit(**arguments, progress=progress)
        except (KeyboardInterrupt, Exception) as error:
            if not hasattr(error, "partial_report"):
                if "out" not in options and isinstance(error, InputError):
                    _remove_if_unused(arguments["out"])
                raise
            report, stopped_by = error.partial_report, error
    print_summary(summary(report), f"Report: {Path(arguments['out']) / 'report.html'}")
    if report.complete and stopped_by is not None:
        say(f"The ablation was stopped by {first_line(stopped_by)}.", stderr=True)
    return report.complete and stopped_by is None


def _remove_if_unused(folder: Path) -> None:
    if all(path.name == "progress" or path.name.startswith("command-") for path in folder.rglob("*")):
        shutil.rmtree(folder)


def _arguments(options: dict[str, Any]) -> dict[str, Any]:
    from unmask.attacks.named import named

    typed = repr(sorted(options.items()))
    options["threat"] = threat_from(options.get("threat", "linf"), options.pop("eps"))
    settings = {name: options.pop(name) for name in ("steps", "step_size", "restarts", "queries") if name in options}
    if "attack" in options:
        options["attack"] = named(options["attack"].lower(), **settings)
    elif settings:
        raise InputError(
            f"--{next(iter(settings)).replace('_', '-')} sets up a named attack: add --attack, or use --effort"
        )
    for name, criterion in CRITERIA.items():
        if (setting := options.pop(name.replace("-", "_"), False)) is not False:
            if "criterion" in options:
                raise InputError(f"--{name} and --{options['criterion'].name} each say what is wrong: give one")
            options["criterion"] = criterion(*[setting] * (setting is not True))
    options["x"] = options.pop("data")
    return {"out": options.get("out") or _default_folder(typed), **options}


def _default_folder(typed: str) -> Path:
    """The folder where the same command was left unfinished, or else a new one."""
    mark = Path("progress", f"command-{hashlib.sha256(typed.encode()).hexdigest()[:16]}")
    folder = next(
        (path for path in sorted(Path().glob("unmask-out*")) if (path / mark).exists()), free_folder("unmask-out")
    )
    (folder / mark).parent.mkdir(parents=True, exist_ok=True)
    (folder / mark).touch()
    return folder
