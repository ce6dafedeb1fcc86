"""The commands for training and for UAR."""

from pathlib import Path
from typing import Annotated, Any

import typer

import unmask
from unmask.cli.flags import FLAGS, POSITIONAL, READING, STOPPED_EARLY, option, parsed, with_flags
from unmask.cli.output import say
from unmask.errors import InputError

Epochs = Annotated[int | None, option("10 by default.")]
Config = Annotated[Path | None, option("An audit's TOML file, for its model, data, threat and defences.", "FILE")]

_SHARED = (*(name for name in READING if name != "weights"), "rows", "seed", "device", "overwrite")
_FROM_CONFIG = {*POSITIONAL, *READING, "rows", "seed", "device", "defenses", "threat", "eps"}


@with_flags(*_SHARED)
def train(
    model: Annotated[str | None, typer.Argument(help="file.py:factory or a hub model.", metavar="MODEL")] = None,
    data: Annotated[str | None, typer.Argument(help=FLAGS["data"].help, metavar="DATA")] = None,
    threat: Annotated[str | None, option("linf (the default), l2, l1, l0 or a distortion such as fog.")] = None,
    eps: Annotated[str | None, option("The budget, such as 0.3; 0 is plain training.", "NUMBER")] = None,
    out: Annotated[Path | None, option("A .safetensors file, or a folder; by default unmask-trained.", "PATH")] = None,
    method: Annotated[str | None, option("pgd (the default), fast or trades.")] = None,
    epochs: Epochs = None,
    steps: Annotated[int | None, option("Of the attack on each batch; 10 by default.")] = None,
    batch_size: Annotated[int | None, option("100 by default.")] = None,
    learning_rate: Annotated[float | None, option("The peak, for Adam; 0.003 by default.")] = None,
    warm_up: Annotated[float | None, option("The share of training over which the budget grows; 0.25.")] = None,
    beta: Annotated[float | None, option("The weight of TRADES's divergence; 6 by default.")] = None,
    random_targets: Annotated[bool | None, option("Aim each example at a random wrong class.")] = None,
    random_sizes: Annotated[bool | None, option("Scale each row's budget by a uniform draw.")] = None,
    weights: Annotated[str | None, option("A checkpoint to start from.", "FILE")] = None,
    config: Config = None,
    **shared: Any,
) -> None:
    """Train a model adversarially. The same command goes on after a break."""
    options = {name: value for name, value in (locals() | shared).items() if value is not None}
    options = {name: value for name, value in options.items() if name not in ("config", "shared")}

    from unmask.cli.progress import progress_bar
    from unmask.cli.running import threat_from
    from unmask.studies.train import weights_file

    options = parsed({"out": "unmask-trained", **(_for_training(config) if config else {}), **options})
    if missing := [name for name in ("model", "data", *["eps"] * ("defenses" not in options)) if name not in options]:
        raise InputError(f"{missing[0]} is missing: run unmask train MODEL DATA --eps 0.3, or use --config")
    if "eps" in options:
        options["threat"] = threat_from(options.get("threat", "linf"), options.pop("eps"))
    with progress_bar("batches") as progress:
        _resumable(unmask.train, options.pop("model"), options.pop("data"), **options, progress=progress)
    say(f"Weights: {weights_file(options['out'])}")
    say("Audit the model with them (--weights) on rows that it has not seen.")


def _for_training(config: Path) -> dict[str, Any]:
    """The options in an audit's config that say which model to harden, on what, and against what."""
    from unmask.cli.config import read_config
    from unmask.cli.running import criterion_from

    saved = read_config(config)
    criterion = criterion_from(parsed(saved))
    if criterion is not None and not isinstance(criterion, unmask.Threshold):
        raise InputError(f"{config} has the criterion {criterion.name}, but training needs the top score to decide")
    has_trainer = any(stage.kind == "trainer" for stage in saved.get("defenses", ()))  # which has a threat of its own
    wanted = _FROM_CONFIG - {"threat", "eps"} if has_trainer else _FROM_CONFIG
    return {name: value for name, value in saved.items() if name in wanted}


@with_flags(*_SHARED)
def uar(
    models: Annotated[list[str], typer.Argument(help=FLAGS["model"].help, metavar="MODEL...")],
    data: Annotated[str, typer.Argument(help=FLAGS["data"].help, metavar="DATA")],
    table: Annotated[
        str | None, option("A published table's name, or an ATA file; by default by the images' size.")
    ] = None,
    distortions: Annotated[str | None, option("Such as linf,fog; by default all.")] = None,
    steps: Annotated[int | None, option("Of each attack; by default the table's, or 200.")] = None,
    allow_mismatch: Annotated[bool | None, option("Mark a table that does not fit, instead of refusing it.")] = None,
    trained_against: Annotated[str | None, option("For each model, such as nothing,linf,fog.")] = None,
    weights: Annotated[list[str] | None, option("A checkpoint; repeat it for several models.", "FILE")] = None,
    calibrate: Annotated[str | None, option("Train reference models on these data, and write a table.", "DATA")] = None,
    grid: Annotated[int | None, option("To calibrate: the number of doubling sizes; 8 by default.")] = None,
    smallest: Annotated[str | None, option("To calibrate: the first sizes, such as linf=2/255,fog=0.5.")] = None,
    epochs: Epochs = None,
    training_steps: Annotated[int | None, option("To calibrate: of the attack in training; 10 by default.")] = None,
    training_rows: Annotated[str | None, option("To calibrate: the rows to train on.", "START:STOP")] = None,
    dry_run: Annotated[bool | None, option("To calibrate: only state the cost, and draw the sizes.")] = None,
    out: Annotated[Path | None, option("The folder to write; by default unmask-uar.", "DIR")] = None,
    **shared: Any,
) -> None:
    """Score models against unforeseen attacks, or calibrate a table. The same command goes on after a break."""
    options = {"out": Path("unmask-uar"), **parsed(locals() | shared, **_WRITTEN)}

    from unmask.cli.progress import progress_bar
    from unmask.cli.running import print_summary
    from unmask.report.pages.uar import summary

    del options["models"], options["data"], options["shared"]
    for name in _SCORING if calibrate else _CALIBRATING:
        if options.pop(name, None):
            flag = "labels" if name == "y" else name.replace("_", "-")
            raise InputError(f"--{flag} {'does not go with' if calibrate else 'needs'} --calibrate")
    with progress_bar("steps of the plan") as progress:
        if calibrate is None:
            report = _resumable(unmask.uar, models, data, **options, progress=progress)
        elif len(models) > 1:
            raise InputError("a calibration trains one architecture: name one model")
        else:
            training = {
                key: options.pop(name)
                for key, name in (("epochs", "epochs"), ("steps", "training_steps"))
                if name in options
            }
            arguments = models[0], options.pop("calibrate"), data
            report = _resumable(
                unmask.calibrate, *arguments, **options, training=training, announce=say, progress=progress
            ).report
    if report is not None:
        print_summary(summary(report), f"Report: {options['out'] / 'uar.html'}")
        if calibrate:
            say(f"Table: {options['out'] / 'ata.toml'}")


_WRITTEN = {"distortions": "names", "trained_against": "names", "smallest": "sizes", "training_rows": "range"}
_SCORING = ("table", "allow_mismatch", "trained_against", "weights", "allow_pickle", "stub_imports", "y", "keys")
_CALIBRATING = ("grid", "smallest", "epochs", "training_steps", "training_rows", "dry_run")


def _resumable(function: Any, *arguments: Any, **options: Any) -> Any:
    try:
        return function(*arguments, **options)
    except KeyboardInterrupt:
        typer.echo("Stopped. The same command goes on from here.", err=True)
        raise typer.Exit(STOPPED_EARLY) from None
