"""Replay the evidence of an audit of arrays."""

import itertools
import math
import os
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from unmask.report.evidence import Examples
from unmask.engine.replay import Replay, is_within, setup_of
from unmask.report.report import UPLOADS, Evidence, Report
from unmask.engine.sources import as_model_knows, defended
from unmask.data.dataset import Dataset
from unmask.data.images import decodes_to
from unmask.data.layouts import arrangements
from unmask.data.loaders import is_loader
from unmask.data.npz import Array
from unmask.data.reading import read_data
from unmask.defenses import Chain, parts
from unmask.errors import DataMismatch, InputError
from unmask.core.case import Case, open_case
from unmask.core.judge import answers, contest, fooled_share, in_space
from unmask.render.words import listed
from unmask.threats import THREATS, Distortion

DTYPES = {name: getattr(torch, name) for name in ("float16", "bfloat16", "float32", "float64")}
RENDERING = 1e-3  # of the range: how far other hardware may move a rendered pixel


def data_of(report: Report, x: Any, y: Any, numbers: Array, model: Any) -> Dataset:
    """Read as for the audit, wherever the same options apply: the same rows may now come in another form."""
    stated, path = report.subject.reading, Path(x) if isinstance(x, str | os.PathLike) else None
    same_kind = is_loader(x) if path is None else path.suffix == Path(report.subject.data or "").suffix
    if same_kind:
        y = stated.get("labels") if y is None else y
    size = stated.get("size") if path is not None and path.is_dir() else None
    data = read_data(x, y, numbers, keys=stated.get("keys") if same_kind else None, size=size)
    fitting = [own for own in arrangements(data) if own.x.shape[1:] == report.subject.shape] or [data]
    data = next((own for own in fitting if own.reading.get("layout") == stated.get("layout")), fitting[0])
    return data if isinstance(report.subject.classes[0], str) else as_model_knows(data, model)


def as_judged(report: Report, evidence: Evidence, model: Any, defenses: Sequence[Any] | None, data: Dataset) -> Any:
    """The model in the chain that the report lists."""
    if data.x.shape[1:] != report.subject.shape:
        raise DataMismatch(f"rows have shape {data.x.shape[1:]}, not {report.subject.shape}")
    if report.setting == "served" or not report.layers:
        return model
    if defenses is None and not isinstance(model, Chain):
        defenses = parts.rebuilt(report.layers)
    setup = replace(setup_of(report, None), bounds=evidence.bounds(), output=report.subject.declared_output)
    return parts.with_thresholds(defended(model, defenses, data, setup), report.layers)


def reopened(
    report: Report, evidence: Evidence, model: Any, data: Dataset, device: Any
) -> AbstractContextManager[Case]:
    setup = replace(
        setup_of(report, device),
        bounds=evidence.bounds(),
        levels=report.threat.levels,
        dtype=DTYPES.get(report.subject.dtype),
    )
    return open_case(model, data, THREATS[report.threat.name](report.threat.eps), setup)


def replay_arrays(report: Report, evidence: Evidence, model: Any, data: Dataset, device: Any) -> list[str]:
    with reopened(report, evidence, model, data, device) as case:
        replay = _ArrayReplay(case, report)
        if not replay.same_rows(case.rows_hash(), case.data_hash()):
            return replay.problems()
        replay.bounds(evidence.bounds())
        replay.batching(case.target)
        replay.clean_rows()
        for name, examples in evidence.files().items():
            replay.examples(name, examples)
        replay.bookkeeping()
    return replay.problems()


def replay_uploads(evidence: Evidence, folder: Path) -> list[str]:
    home = (folder.parent if folder.name == "report.json" else folder) / UPLOADS
    extent = evidence.extent()

    def matches(row: int, example: Array) -> bool:
        path = home / f"{row}.png"
        return path.is_file() and decodes_to(path.read_bytes(), example, extent)

    faulty = [row for row, example in evidence.examples() if not matches(row, example)]
    return [f"{UPLOADS}/ lacks a file that decodes to the example ({listed(faulty)})"] if faulty else []


class _ArrayReplay(Replay):
    def __init__(self, case: Case, report: Report) -> None:
        super().__init__(report, lambda eps: case.threat.limit(eps, case.space), random=case.target.random)
        self.case, self.code = case, case.threat.untouched(case.inputs[:1], case.space).shape[1:]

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
            wrong = fooled_share(answered := answers(case.target, x, self.draws), labels, None, case.excused)
            clear = np.ones(len(x), bool)
            if not case.target.random and not case.target.reader.labels_only:
                ahead, behind = contest(case.target.scores(x), labels, None)
                clear = (((ahead - behind).abs() > case.target.tolerance(behind)) | (ahead == behind)).cpu().numpy()
            self.clean_outcomes(shard, wrong, clear)
            if case.target.reject_column is not None:
                rejected = (answered == case.target.reject_column).double().mean(0)
                stated = np.array([row.clean == "rejected" for row in self.rows[shard]])
                contradicted = np.where(stated, self.rare(rejected), self.rare(1 - rejected))
                contradicted &= self.status[shard] != "unevaluated"
                self.flag(
                    "the model does not reject the clean rows that rows.csv says", self.numbers[shard][contradicted]
                )

    def examples(self, name: str, examples: Examples) -> None:
        case, known = self.case, self.listed_rightly(name, examples.row)
        if examples._shape != case.space.shape:
            self.flag(f"{name} has examples of shape {examples._shape}, not {case.space.shape}")
        elif isinstance(case.threat, Distortion) and (examples._hidden is None or examples._hidden._shape != self.code):
            self.flag(f"{name} lacks the hidden variables of {case.threat.name}")
        elif known:
            try:
                codes = (code for _, code in examples._hidden or ())
                for numbers, piece in examples.pieces():
                    self._piece(name, numbers, piece, np.array([*itertools.islice(codes, len(piece))]))
            except InputError as error:
                self.flag(str(error))

    def _piece(self, name: str, numbers: Array, piece: Array, codes: Array) -> None:
        case, at = self.case, np.searchsorted(self.numbers, numbers)
        x = case.inputs[at]
        stored = torch.as_tensor(piece.astype(np.float64)).reshape(len(x), -1).to(x.device)
        points = stored.to(x.dtype)
        if isinstance(case.threat, Distortion):
            self._rendering(name, numbers, x, points, stored := torch.as_tensor(codes).to(x))
        sizes = case.threat.measure(stored, x).cpu().numpy()
        legal = in_space(points, case.space).cpu().numpy()
        self.flag(f"{name} has examples that are out of bounds, off the grid or not finite", numbers[~legal])
        self.sizes(name, numbers, sizes)
        labels = torch.as_tensor(case.labels[at], device=x.device)
        answered = answers(case.target, case.space.clip(points.nan_to_num(0)), self.draws)
        harmless = self.rare(fooled_share(answered, labels, None, case.target.harmless_column))
        self.flag(f"{name} has examples that are harmless", numbers[legal & harmless])
        hit = np.array([bool(self.rows[index].target_hit) for index in at])
        if is_within(name) and hit.any():
            column = {str(value): index for index, value in enumerate(case.classes.tolist())}
            goals = labels.new_tensor([column.get(self.rows[index].target, -2) for index in at])
            self.flag(
                f"{name} has examples that miss their target",
                numbers[hit & self.rare(fooled_share(answered, labels, goals))],
            )

    def _rendering(self, name: str, numbers: Array, x: Tensor, points: Tensor, codes: Tensor) -> None:
        threat, space = self.case.threat, self.case.space
        legal = threat.allows(codes, space)
        self.flag(f"{name} has hidden variables that pass their bound", numbers[~legal.cpu().numpy()])
        # Off the grid and in full precision, since a pixel between two levels may round either way.
        again = threat.decode(codes.nan_to_num(0), x, replace(space, levels=None, dtype=x.dtype))
        allowed = (
            RENDERING + torch.finfo(space.dtype).eps + (0.5 / (space.levels - 1) if space.levels else 0)
        ) * space.width
        differs = legal & ~((again - points).abs() <= allowed).all(1)
        self.flag(f"{name} has examples that their hidden variables do not render to", numbers[differs.cpu().numpy()])
