"""Unforeseen Attack Robustness: a model's accuracy over six sizes of a distortion, beside the best that is known."""

import json
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

from unmask.checks.codes import by_severity, finding
from unmask.checks.statistics import mean_interval
from unmask.core.case import open_case
from unmask.data.dataset import Dataset, Rows
from unmask.data.files import make_folder, write_whole
from unmask.data.paths import portable
from unmask.data.reading import read_data
from unmask.defenses import checkpoints
from unmask.engine.assemble import versions
from unmask.engine.sources import model_from
from unmask.errors import InputError, whole_number
from unmask.options import Loading, Setup
from unmask.record import Finding
from unmask.record.uar import Scale, Score, ScoredModel, UarRecord
from unmask.report.pages import uar as shown
from unmask.report.pages.terminal import as_plain_text
from unmask.report.report import Folder, read_record
from unmask.report.sharing import shared_finding
from unmask.studies import protocol, transfer
from unmask.studies.ata import PUBLISHED, SIZES, AtaTable, Reference, checked
from unmask.studies.protocol import AttackedModel, Outcome, as_text, prepared
from unmask.studies.train import Progress
from unmask.text import printable
from unmask.threats import Linf


class UarReport(UarRecord):
    """The result of `uar`. Its attributes are the keys of uar.json."""

    def __str__(self) -> str:
        return as_plain_text(shown.summary(self))

    def __repr__(self) -> str:
        return printable(f"<UarReport: {', '.join(f'{model.name} {model.mean_uar:.1f}' for model in self.models)}>")

    def save(self, folder: Folder, *, overwrite: bool = False) -> None:
        """Write uar.json, uar.html and contact_sheet.png. Other scores are replaced only with `overwrite`."""
        make_folder(home := Path(folder))
        if not overwrite and (home / "uar.json").exists() and not self._extends(UarReport.load(home)):
            raise InputError(
                f"{home} holds other scores: choose another folder, or replace them with overwrite (--overwrite)"
            )
        write_whole(home / "contact_sheet.png", shown.contact_sheet(shown.sheet_of(self)))
        write_whole(home / "uar.html", shown.page(self))
        write_whole(home / "uar.json", json.dumps(self.model_dump(), indent=1) + "\n")

    @classmethod
    def load(cls, folder: Folder) -> "UarReport":
        """Read a folder that `save` wrote."""
        return read_record(cls, Path(folder), "uar.json")

    def _extends(self, earlier: "UarReport") -> bool:
        def entries(report: UarReport) -> set[Any]:
            pairs = ((model, *pair) for model in report.models for pair in model.scores.items())
            return {(model.weights, name, score.uar, *score.right) for model, name, score in pairs}

        return entries(earlier) <= entries(self)


class NamedModel(NamedTuple):
    name: str
    model: Any
    trained_against: str | None


def uar(
    models: Any,
    x: Any,
    y: Any = None,
    *,
    table: str | os.PathLike[str] | None = None,
    distortions: Sequence[str] | None = None,
    steps: int | None = None,
    allow_mismatch: bool = False,
    trained_against: Sequence[str | None] | None = None,
    weights: Sequence[str | os.PathLike[str]] | str | os.PathLike[str] = (),
    model_args: Mapping[str, Any] | None = None,
    mean: float | Sequence[float] | None = None,
    std: float | Sequence[float] | None = None,
    allow_pickle: bool = False,
    stub_imports: Sequence[str] = (),
    rows: Rows = None,
    keys: Sequence[str] | None = None,
    size: int | Sequence[int] | None = None,
    layout: str | None = None,
    bounds: Any = None,
    classes: Sequence[Any] | None = None,
    output: Literal["logits", "probabilities", "labels"] | None = None,
    output_entry: int | str | None = None,
    keep_mode: bool = False,
    seed: int = 0,
    device: str | torch.device | None = None,
    batch_size: int | None = None,
    out: Folder | None = None,
    overwrite: bool = False,
    progress: Progress | None = None,
) -> UarReport:
    """Score one model, a list or a dict of them by name. Shared arguments are as for `audit`.

    Args:
        table: the name of a published table, or the path of one's own. By default the published one for this shape.
        distortions: which of the table's to score; by default all.
        steps: of each attack; by default the table's.
        allow_mismatch: mark a table that does not fit the data or the steps, instead of refusing it.
        trained_against: for each model, a distortion's name or `"nothing"`. Weights from `train` say it themselves.
        weights: a checkpoint for each model, or several for one architecture.
        out: save here. Each attack's outcome is kept as it ends, so the same call goes on after a break.
    """
    data = read_data(x, y, rows, keys=keys, size=size, layout=layout)
    loading = Loading(model_args=model_args, mean=mean, std=std, allow_pickle=allow_pickle, stub_imports=stub_imports)
    named = _named_models(models, weights, trained_against, loading)
    setup = Setup(
        bounds=bounds, classes=classes, output=output, output_entry=output_entry, keep_mode=keep_mode, seed=seed,
        device=device, batch_size=batch_size,
    )  # fmt: skip
    reference = None if table is None else AtaTable.read(table)
    steps = steps if steps is None else whole_number("steps", steps, 1)
    scorer = Scorer(*prepared(named[0].model, data, setup), None if out is None else Path(out), progress)
    earlier = UarReport.load(out) if out is not None and not overwrite and Path(out, "uar.json").exists() else None
    mismatches = []
    for own in named:  # nothing is attacked until every model is known to fit
        with scorer.attacked(own.model, 1) as attacked:
            reference = reference or _published_for(tuple(attacked.shape))
            if mismatch := _mismatch(reference, attacked, steps or reference.steps):
                if not allow_mismatch:
                    raise InputError(f"{mismatch}: calibrate a table, or mark the scores with --allow-mismatch")
                mismatches = [finding("table-mismatch", f"These scores compare with no others: {mismatch}.")]
    assert reference is not None
    if earlier and (earlier.data_hash, earlier.table) != (attacked.data_hash, reference.name):
        raise InputError(f"{scorer.out} holds other scores: choose another folder, or replace them with --overwrite")
    names = checked(distortions or list(reference.distortions), list(reference.distortions))
    report = scorer.report(named, reference, names, steps or reference.steps, mismatches)
    if out is not None:
        report.save(out, overwrite=overwrite)
    return report


@dataclass
class Scorer:
    """Attacks models on the same rows, keeps the outcomes under `out`, and tells `progress` how far it is."""

    data: Dataset
    setup: Setup
    out: Path | None
    progress: Progress | None
    done: int = field(default=0, init=False)
    total: int = field(default=0, init=False)

    def start(self, total: int) -> None:
        """Begin to count progress towards `total` units of work."""
        self.done, self.total = 0, total

    def announce(self, activity: str) -> None:
        if self.progress is not None:
            self.progress(self.done, self.total, activity)

    @contextmanager
    def attacked(self, model: Any, steps: int, prefix: str = "") -> Iterator[AttackedModel]:
        with open_case(model, self.data, Linf(1), replace(self.setup, target_class="random")) as case:
            if not math.isfinite(sum(case.space.extent)):
                raise InputError("UAR needs the range from black to white: give finite bounds")
            case = replace(case, threat=Linf(0.03 * case.space.span))
            yield AttackedModel(case, steps, self.out and self.out / "trials", lambda now: self.announce(prefix + now))

    def report(
        self, models: list[NamedModel], table: AtaTable, names: list[str], steps: int, mismatches: list[Finding]
    ) -> UarReport:
        """Score each model under the distortions in `names`."""
        self.start(SIZES * len(names) * len(models))
        findings, scored, scales = [*mismatches], list[ScoredModel](), dict[str, Scale]()
        if self.out is not None:
            make_folder(self.out / "trials")
        for model in models:
            with self.attacked(model.model, steps, f"{model.name}: ") as attacked:
                attacked.diagnose()
                clean, outcomes = attacked.outcome(None), {name: list[Outcome]() for name in names}
                for name in names:
                    for threat in (threats := table.threats(name, attacked.case.space.span)):
                        outcomes[name].append(attacked.outcome(threat))
                        self.done += 1
                    pictures, ata = [outcome.picture for outcome in outcomes[name]], table.distortions[name].ata
                    sizes = [threat.eps for threat in threats]
                    scales.setdefault(name, Scale(symbol=threats[0].symbol, sizes=sizes, ata=ata, pictures=pictures))
            scored.append(_scored(model, attacked.weights, clean, outcomes, table))
            serious = [found for found in attacked.findings if found.severity != "note"]
            findings += [found.model_copy(update={"message": f"{model.name}: {found.message}"}) for found in serious]
        findings += [*transfer.negative_transfer(scored), *transfer.narrow_ranges(scales, scored)]
        return UarReport(
            table=table.name, comparable=not mismatches, recipe=protocol.VERSION, steps=steps, rows=len(self.data),
            data=self.data.name and portable(self.data.name), data_hash=attacked.data_hash, seed=self.setup.seed,
            picture=clean.picture, scales=scales, models=scored, findings=[*map(shared_finding, by_severity(findings))],
            versions=versions(),
        )  # fmt: skip


def _named_models(models: Any, weights: Any, trained_against: Any, loading: Loading) -> list[NamedModel]:
    named = list(models.items()) if isinstance(models, Mapping) else []
    named = named or [(None, model) for model in (models if isinstance(models, list | tuple | Mapping) else [models])]
    files = [weights] if isinstance(weights, str | os.PathLike) else list(weights)
    named = [(None, named[0][1])] * len(files) if len(named) == 1 < len(files) else named
    against = [trained_against] if isinstance(trained_against, str) else list(trained_against or ())
    if not named:
        raise InputError("there is no model to score: give at least one")
    for name, given in (("weights", files), ("trained_against", against)):
        if len(given) not in (0, len(named)):
            raise InputError(f"{name} has {len(given)} entries for {len(named)} models: give one for each")
    loaded: list[NamedModel] = []
    for at, (name, given) in enumerate(named):
        model, own_name = model_from(given, replace(loading, weights=files[at] if files else None))
        name = str(name or portable(str(files[at]) if files else own_name))
        name += f" ({at + 1})" * any(own.name == name for own in loaded)
        threat = against[at] if against else _trained_against(Path(files[at])) if files else None
        loaded.append(NamedModel(name, model, transfer.UNDEFENDED if threat == "none" else threat))
    return loaded


def _trained_against(weights: Path) -> str | None:
    training = checkpoints.notes_of(weights).get("training") if weights.suffix.lower() == ".safetensors" else None
    return training and (training["threat"] if training["eps"] else transfer.UNDEFENDED)


def _published_for(shape: tuple[int, ...]) -> AtaTable:
    for table in map(AtaTable.read, PUBLISHED):
        if tuple(table.shape) == shape:
            return table
    raise InputError(f"no published table is for images of shape {shape}: calibrate one, or give --table")


def _mismatch(table: AtaTable, attacked: AttackedModel, steps: int) -> str | None:
    pairs = {
        "images of shape {}": (tuple(table.shape), tuple(attacked.shape)),
        "{} classes": (table.classes, len(attacked.case.classes)),
        "attacks of {} steps": (table.steps, steps),
    }
    faults = [f"{what.format(theirs)}, not {ours}" for what, (theirs, ours) in pairs.items() if theirs != ours]
    return f"the table {table.name} is for {'; and '.join(faults)}" if faults else None


def _scored(
    model: NamedModel, weights: str | None, clean: Outcome, outcomes: dict[str, list[Outcome]], table: AtaTable
) -> ScoredModel:
    right = {name: np.array([outcome.right for outcome in own]) for name, own in outcomes.items()}
    scores = {name: _score(own, table.distortions[name]) for name, own in right.items()}
    return ScoredModel(
        name=model.name,
        trained_against=model.trained_against,
        weights=weights,
        clean_accuracy=100 * float(clean.right.mean()),
        scores=scores,
        mean_uar=float(np.mean([score.uar for score in scores.values()])),
        worst_case=(100 * np.all(list(right.values()), 0).mean(1)).tolist(),
    )


def _score(right: Any, reference: Reference) -> Score:
    accuracies, shares = (100 * right.mean(1)).tolist(), right.mean(0)
    low, high = mean_interval(float(shares.mean()), float(shares.std(ddof=int(len(shares) > 1))), len(shares))
    return Score(
        uar=reference.uar(accuracies),
        interval=(reference.uar([100 * low] * SIZES), reference.uar([100 * high] * SIZES)),
        accuracies=accuracies,
        right=[as_text(line) for line in right],
    )
