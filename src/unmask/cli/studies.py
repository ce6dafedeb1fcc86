"""The commands for training and for UAR."""

from pathlib import Path
from typing import Annotated, Any

import typer

import unmask
from unmask.cli import values
from unmask.cli.options import (
    DATA,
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
    Size,
    option,
)
from unmask.cli.output import say
from unmask.errors import InputError

Epochs = Annotated[int | None, option("10 by default.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace a different result.")]


def train(
    model: Annotated[str | None, typer.Argument(help="file.py:factory or a hub model.", metavar="MODEL")] = None,
    data: Annotated[str | None, typer.Argument(help=DATA, metavar="DATA")] = None,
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
    weights: Annotated[str | None, option("A safetensors file to start from.", "FILE")] = None,
    rows: Rows = None,
    labels: Labels = None,
    keys: Keys = None,
    size: Size = None,
    layout: Layout = None,
    bounds: Bounds = None,
    classes: Classes = None,
    seed: Seed = None,
    device: Device = None,
    overwrite: Overwrite = False,
    config: Annotated[Path | None, option("An audit's TOML file, for its model, data and defences.", "FILE")] = None,
) -> None:
    """Train a model adversarially. The same command goes on after a break."""
    options = {name: value for name, value in locals().items() if value is not None and name != "config"}

    from unmask.studies.train import weights_file
    from unmask.cli.config import read_config
    from unmask.cli.main import AUDIT_OPTIONS
    from unmask.cli.running import progress_bar, threat_from

    saved = read_config(config, AUDIT_OPTIONS) if config else {}
    options = values.parsed({"out": "unmask-trained", **{key: saved[key] for key in _SHARED & saved.keys()}, **options})
    if missing := [name for name in ("model", "data", *["eps"] * ("defenses" not in options)) if name not in options]:
        raise InputError(f"{missing[0]} is missing: run unmask train MODEL DATA --eps 0.3, or use --config")
    if "eps" in options:
        options["threat"] = threat_from(options.get("threat", "linf"), options.pop("eps"))
    with progress_bar("batches") as progress:
        _resumable(unmask.train, options.pop("model"), options.pop("data"), **options, progress=progress)
    say(f"Weights: {weights_file(options['out'])}")
    say("Audit the model with them (--weights) on rows that it has not seen.")


def uar(
    models: Annotated[list[str], typer.Argument(help=MODEL, metavar="MODEL...")],
    data: Annotated[str, typer.Argument(help=DATA, metavar="DATA")],
    table: Annotated[
        str | None, option("A published table's name, or an ATA file; by default by the images' size.")
    ] = None,
    distortions: Annotated[str | None, option("Such as linf,fog; by default all.")] = None,
    steps: Annotated[int | None, option("Of each attack; by default the table's, or 200.")] = None,
    allow_mismatch: Annotated[bool | None, option("Mark a table that does not fit, instead of refusing it.")] = None,
    trained_against: Annotated[str | None, option("For each model, such as nothing,linf,fog.")] = None,
    weights: Annotated[list[str] | None, option("A safetensors file; repeat it for several models.", "FILE")] = None,
    allow_pickle: AllowPickle = None,
    calibrate: Annotated[str | None, option("Train reference models on these data, and write a table.", "DATA")] = None,
    grid: Annotated[int | None, option("To calibrate: the number of doubling sizes; 8 by default.")] = None,
    smallest: Annotated[str | None, option("To calibrate: the first sizes, such as linf=2/255,fog=0.5.")] = None,
    epochs: Epochs = None,
    training_steps: Annotated[int | None, option("To calibrate: of the attack in training; 10 by default.")] = None,
    training_rows: Rows = None,
    dry_run: Annotated[bool | None, option("To calibrate: only state the cost, and draw the sizes.")] = None,
    rows: Rows = None,
    labels: Labels = None,
    keys: Keys = None,
    size: Size = None,
    layout: Layout = None,
    bounds: Bounds = None,
    classes: Classes = None,
    seed: Seed = None,
    device: Device = None,
    out: Annotated[Path | None, option("The folder to write; by default unmask-uar.", "DIR")] = None,
    overwrite: Overwrite = False,
) -> None:
    """Score models against unforeseen attacks, or calibrate a table. The same command goes on after a break."""
    options = {"out": Path("unmask-uar"), **values.parsed(locals())}

    from unmask.cli.running import print_summary, progress_bar
    from unmask.render.uar import summary

    del options["models"], options["data"]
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


_SHARED = {"model", "data", "labels", "keys", "size", "layout", "rows"}
_SHARED |= {"bounds", "classes", "weights", "seed", "device", "defenses"}
_SCORING = ("table", "allow_mismatch", "trained_against", "weights", "allow_pickle", "y", "keys")
_CALIBRATING = ("grid", "smallest", "epochs", "training_steps", "training_rows", "dry_run")


def _resumable(function: Any, *arguments: Any, **options: Any) -> Any:
    try:
        return function(*arguments, **options)
    except KeyboardInterrupt:
        typer.echo("Stopped. The same command goes on from here.", err=True)
        raise typer.Exit(STOPPED_EARLY) from None
