"""Replay a report's evidence with nothing but its folder, the model and the data."""

import math
import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import BaseModel
from torch import Tensor

from unmask.api import figures
from unmask.api.evidence import Examples
from unmask.api.report import UPLOADS, Folder, Report
from unmask.api.sources import data_from, defended, model_from
from unmask.checks.codes import verdict
from unmask.checks.statistics import binomial_tail
from unmask.data.dataset import Dataset
from unmask.data.images import decodes_to
from unmask.data.npz import Array
from unmask.defenses import Chain, parts
from unmask.errors import DataMismatch, InputError, unknown
from unmask.ledger.case import Case, Setup, open_case
from unmask.ledger.judge import answers, contest, fooled_share, in_space
from unmask.ledger.results import Row
from unmask.render.words import listed
from unmask.targets.fingerprint import weights_hash
from unmask.threats import THREATS

DTYPES = {name: getattr(torch, name) for name in ("float16", "bfloat16", "float32", "float64")}
DRAWS = 100
# The judge's majority can pass an example that fools a little under half of all draws, but hardly one below this.
LEAST_FOOLED = 1 / 3
FALSE_ALARM = 1e-3  # for a whole folder


@dataclass(frozen=True)
class Verification:
    """True when everything replays."""

    examples: int  # replayed, within the budget and beyond
    problems: list[str]

    @property
    def ok(self) -> bool:
        return not self.problems

    def __bool__(self) -> bool:
        return self.ok


def verify(
    folder: Folder,
    model: Any,
    x: Any,
    y: Any = None,
    *,
    served: Any = None,
    defenses: Sequence[Any] | None = None,
    weights: str | os.PathLike[str] | None = None,
    allow_pickle: bool = False,
    device: str | torch.device | None = None,
) -> Verification:
    """Check the hashes, every example, and every figure that follows from them. Arguments are as for `audit`.

    The model is the one that judged, so `served` takes the place of `model`. A chain of built-in stages is put
    around it again from the report.
    """
    report = Report.load(folder)
    if report.threat.name not in THREATS:
        raise unknown("threat", report.threat.name, THREATS)
    try:
        rows, _ = report.rows, report._evidence.bounds()
        files = {"examples.npz": report.examples, "curve_examples.npz": report._evidence.curve_examples()}
    except InputError as error:
        return Verification(0, [str(error)])
    numbers = np.array([row.row for row in rows], np.int64)
    if not len(rows) or (np.diff(numbers) <= 0).any() or numbers[0] < 0:
        return Verification(0, ["rows.csv must list each audited row once, in rising order"])
    try:
        if served is not None:
            model, defenses, weights = served, None, None
        model = model_from(model, weights=weights, allow_pickle=allow_pickle)[0]
        problems = _replayed(report, model, defenses, data_from(x, y, numbers)[0], device, files)
    except DataMismatch as error:
        return Verification(0, [f"other data: {error}"])
    if report.uploads and not problems:
        problems = _uploads(report, Path(folder))
    return Verification(sum(map(len, files.values())), problems)


def _replayed(
    report: Report, model: Any, defenses: Sequence[Any] | None, data: Dataset, device: Any, files: dict[str, Examples]
) -> list[str]:
    subject, bounds = report.subject, report._evidence.bounds()
    if data.x.shape[1:] != subject.shape:
        raise DataMismatch(f"rows have shape {data.x.shape[1:]}, not {subject.shape}")
    setup = Setup(
        bounds=bounds, levels=report.threat.levels, classes=subject.classes, output=subject.output,
        output_entry=subject.output_entry, keep_mode=subject.mode == "kept", device=device, seed=report.seed + 1,
        batch_size=report.batch_size, dtype=DTYPES.get(subject.dtype),
    )  # fmt: skip
    if rules := report.rejection:
        setup = replace(
            setup,
            reject_label=rules.reject_label,
            rejected_clean=rules.clean_counts_as,
            rejected_attack=rules.attack_counts_as,
        )
    if report.setting != "served" and report.layers:
        if defenses is None and not isinstance(model, Chain):
            defenses = parts.rebuilt(report.layers)
        model = defended(model, defenses, data, replace(setup, output=subject.declared_output))
        model = parts.with_thresholds(model, report.layers)
    if weights_hash(model) != report.hashes.weights:
        judge = f"; the judge was {subject.model}" * (report.setting == "served")
        return [f"other weights{' or stages' * bool(report.layers)}: their hash is not the one in report.json{judge}"]
    with open_case(model, data, THREATS[report.threat.name](report.threat.eps), setup) as case:
        if case.rows_hash() != report.hashes.rows:
            return ["other rows: those in rows.csv are not the ones that report.json hashed"]
        if case.data_hash() != report.hashes.data:
            raise DataMismatch("the hash of the audited rows is not the one in report.json")
        replay = _Replay(case, report)
        replay.bounds(bounds)
        replay.clean_rows()
        for name, examples in files.items():
            replay.examples(name, examples)
        replay.bookkeeping()
    return replay.problems()


def _uploads(report: Report, folder: Path) -> list[str]:
    home = (folder.parent if folder.name == "report.json" else folder) / UPLOADS
    lower, upper = report._evidence.bounds()

    def matches(row: int, example: Array) -> bool:
        path = home / f"{row}.png"
        return path.is_file() and decodes_to(path.read_bytes(), example, (float(lower.min()), float(upper.max())))

    faulty = [row for row, example in report.examples if not matches(row, example)]
    return [f"{UPLOADS}/ lacks a file that decodes to the example ({listed(faulty)})"] if faulty else []


class _Replay:
    def __init__(self, case: Case, report: Report) -> None:
        self.case, self.report, self.rows = case, report, report.rows
        self.numbers = case.inputs.data.rows
        self.limit = case.threat.limit(case.threat.eps, case.space)
        self.draws = DRAWS if case.target.random else 1
        self.smallest = np.full(len(self.rows), np.inf)
        self.faults: defaultdict[str, list[int]] = defaultdict(list)

    def problems(self) -> list[str]:
        return [f"{fault} ({listed(rows)})" if rows else fault for fault, rows in self.faults.items()]

    def flag(self, fault: str, rows: Array | None = None) -> None:
        if rows is None or len(rows):
            self.faults[fault] += [] if rows is None else rows.tolist()

    def bounds(self, bounds: tuple[Array, Array]) -> None:
        stated, (lower, upper) = self.report.threat, bounds
        wanted = [
            -math.inf if stated.bounds[0] is None else stated.bounds[0],
            math.inf if stated.bounds[1] is None else stated.bounds[1],
        ]
        uniform = lower.min() == lower.max() and upper.min() == upper.max()
        if (
            not np.allclose([lower.min(), upper.max()], wanted, rtol=1e-6, atol=0)
            or uniform == stated.per_feature_bounds
        ):
            self.flag("bounds.npz disagrees with the bounds in report.json")

    def clean_rows(self) -> None:
        case = self.case
        for shard in case.shards():
            x, labels = case.inputs[shard], torch.as_tensor(case.labels[shard], device=case.device)
            status = np.array([row.status for row in self.rows[shard]])
            wrong = fooled_share(answered := answers(case.target, x, self.draws), labels, None, case.excused)
            clear = np.ones(len(x), bool)
            if not case.target.random and not case.target.reader.labels_only:  # a near tie may fall either way here
                ahead, behind = contest(case.target.scores(x), labels, None)
                clear = (((ahead - behind).abs() > case.target.tolerance(behind)) | (ahead == behind)).cpu().numpy()
            numbers = self.numbers[shard]
            self.flag(
                "rows said to be wrong before any attack are right",
                numbers[(status == "clean_wrong") & clear & self._rare(wrong)],
            )
            if case.target.reject_column is not None:
                rejected = (answered == case.target.reject_column).double().mean(0)
                stated = np.array([row.clean == "rejected" for row in self.rows[shard]])
                contradicted = np.where(stated, self._rare(rejected), self._rare(1 - rejected))
                contradicted &= status != "unevaluated"
                self.flag("the model does not reject the clean rows that rows.csv says", numbers[contradicted])
            attacked = np.isin(status, ("broken", "robust"))
            self.flag(
                "rows said to be right before any attack are wrong", numbers[attacked & clear & self._rare(1 - wrong)]
            )

    def examples(self, name: str, examples: Examples) -> None:
        case, within = self.case, name == "examples.npz"
        known = np.isin(examples.row, self.numbers)
        self.flag(f"{name} has examples for rows that were not audited", examples.row[~known])
        if within and sorted(examples.row.tolist()) != [row.row for row in self.rows if row.status == "broken"]:
            self.flag(f"{name} does not hold exactly one example for each row that rows.csv calls broken")
        if examples._shape != case.space.shape:
            self.flag(f"{name} has examples of shape {examples._shape}, not {case.space.shape}")
        elif known.all():
            try:
                for numbers, piece in examples.pieces():
                    self._piece(name, numbers, piece, within)
            except InputError as error:
                self.flag(str(error))

    def _piece(self, name: str, numbers: Array, piece: Array, within: bool) -> None:
        case, at = self.case, np.searchsorted(self.numbers, numbers)
        x = case.inputs[at]
        stored = torch.as_tensor(piece.astype(np.float64)).reshape(len(x), -1).to(x.device)
        sizes, points = case.threat.measure(stored, x).cpu().numpy(), stored.to(x.dtype)
        legal = in_space(points, case.space).cpu().numpy()
        self.flag(f"{name} has examples that are out of bounds, off the grid or not finite", numbers[~legal])
        if within:
            self.flag(f"{name} has examples that are over budget", numbers[sizes > self.limit])
        labels = torch.as_tensor(case.labels[at], device=x.device)
        answered = answers(case.target, case.space.clip(points.nan_to_num(0)), self.draws)
        harmless = self._rare(fooled_share(answered, labels, None, case.target.shield))
        self.flag(f"{name} has examples that are harmless", numbers[legal & harmless])
        hit = np.array([bool(self.rows[index].target_hit) for index in at])
        if within and hit.any():
            column = {str(value): index for index, value in enumerate(case.classes.tolist())}
            goals = labels.new_tensor([column.get(self.rows[index].target, -2) for index in at])
            self.flag(
                f"{name} has examples that miss their target",
                numbers[hit & self._rare(fooled_share(answered, labels, goals))],
            )
        np.fmin.at(self.smallest, at, sizes)

    def _rare(self, share: Tensor) -> Array:
        """Where something that should happen on most draws happens too seldom for that."""
        counts = (share * self.draws).round().long().tolist()
        if self.draws == 1:
            return np.array([count == 0 for count in counts])
        chance = {count: binomial_tail(self.draws - count, self.draws, 1 - LEAST_FOOLED) for count in set(counts)}
        return np.array([chance[count] < FALSE_ALARM / (3 * len(self.rows)) for count in counts])

    def bookkeeping(self) -> None:
        report, rows, case = self.report, self.rows, self.case
        stated = np.array([math.inf if row.size is None else row.size for row in rows])
        status = np.array([row.status for row in rows])
        actual = np.where(status == "clean_wrong", 0, self.smallest)
        self.flag("sizes in rows.csv are not those of the examples", self.numbers[~np.isclose(stated, actual, 1e-6, 0)])
        self.flag(
            "rows said to be robust have an example within the budget",
            self.numbers[(status == "robust") & (actual <= self.limit)],
        )
        self.flag("target hits in rows.csv have no example", np.array([row.row for row in rows if _hit_unbroken(row)]))
        for key, value in {**figures.headline(rows), "verdict": verdict(report.findings)}.items():
            if not _same(getattr(report, key), value):
                self.flag(f"{key} in report.json disagrees with the evidence, which gives {value}")
        for key, value in figures.rejections(rows).items() if report.rejection else ():
            if not _same(getattr(report.rejection, key), value):
                self.flag(f"rejection.{key} in report.json disagrees with the evidence, which gives {value}")
        budgets = [point.eps for point in report.curve]
        if report.counts.evaluated and not {0, case.threat.eps} <= set(budgets):
            self.flag("the curve in report.json lacks the point at 0 or at the budget")
        elif (status != "unevaluated").any():
            accuracies = figures.accuracy_at(rows, [case.threat.limit(eps, case.space) for eps in budgets])
            if not _same([point.robust_accuracy for point in report.curve], accuracies):
                self.flag("the curve in report.json disagrees with the evidence")


def _hit_unbroken(row: Row) -> bool:
    return bool(row.target_hit) and row.status != "broken"


def _same(stated: Any, actual: Any) -> bool:
    if isinstance(stated, BaseModel) and isinstance(actual, BaseModel):
        return _same(list(stated.model_dump().values()), list(actual.model_dump().values()))
    if isinstance(stated, list | tuple) and isinstance(actual, list | tuple):
        return len(stated) == len(actual) and all(map(_same, stated, actual))
    if isinstance(stated, float) and isinstance(actual, float):
        return math.isclose(stated, actual, rel_tol=1e-9)
    return bool(stated == actual)
