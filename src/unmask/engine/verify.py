"""Replay a report's evidence with nothing but its folder, the model and the data."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from unmask.engine.arrays import as_judged, data_of, replay_arrays, replay_uploads
from unmask.report.integrity import signs_of_editing
from unmask.report.report import Evidence, Folder, Report
from unmask.engine.sources import model_from
from unmask.errors import DataMismatch, InputError, unknown
from unmask.report.marker import STALE
from unmask.targets.fingerprint import weights_hash
from unmask.threats import THREATS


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
    if report.table is None and report.threat.name not in THREATS:
        raise unknown("threat", report.threat.name, THREATS)
    evidence = report._evidence
    try:
        rows, count = report.rows, sum(map(len, evidence.files().values()))
        if isinstance(evidence, Evidence):
            evidence.bounds()
    except InputError as error:
        return Verification(0, [str(error)])
    numbers = np.array([row.row for row in rows], np.int64)
    if not len(rows) or (np.diff(numbers) <= 0).any() or numbers[0] < 0:
        return Verification(0, ["rows.csv must list each audited row once, in rising order"])
    if served is not None:
        model, defenses, weights = served, None, None
    model = model_from(model, weights=weights, allow_pickle=allow_pickle)[0]
    try:
        if isinstance(evidence, Evidence):
            model = as_judged(report, evidence, model, defenses, data := data_of(report, x, y, numbers, model))
            problems = _other_weights(report, model) or replay_arrays(report, evidence, model, data, device)
            problems = problems or (replay_uploads(evidence, Path(folder)) if report.uploads else [])
        else:
            from unmask.api.table_verify import replay_table

            problems = _other_weights(report, model) or replay_table(report, model, x, y, numbers, device)
    except DataMismatch as error:
        return Verification(0, [f"other data: {error}"])
    return Verification(count, [*problems, *signs_of_editing(report, rows), *[STALE] * report._stale])


def _other_weights(report: Report, model: Any) -> list[str]:
    if weights_hash(model) == report.hashes.weights:
        return []
    judge = f"; the judge was {report.subject.model}" * (report.setting == "served")
    return [f"other weights{' or stages' * bool(report.layers)}: their hash is not the one in report.json{judge}"]
