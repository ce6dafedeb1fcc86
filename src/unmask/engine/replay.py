"""What `verify` checks: that the clean rows, the examples, their sizes and the figures agree with the report."""

import math
from collections import defaultdict
from typing import Any

import numpy as np
import torch
from torch import Tensor

from unmask.checks.statistics import binomial_tail
from unmask.core.case import Case
from unmask.core.judge import answers, clean_error, fooled_share
from unmask.data.npz import Array
from unmask.engine.domain import Domain
from unmask.engine.steps.eight_bit import on_levels
from unmask.errors import InputError
from unmask.report import figures
from unmask.report.evidence import Examples
from unmask.report.figures import same
from unmask.report.pages.words import listed
from unmask.report.report import EIGHT_BIT, Evidence, Report
from unmask.report.table_evidence import Lines

DRAWS = 100
# The judge's majority can pass an example that fools a little under half of all draws, but hardly one below this.
LEAST_FOOLED = 1 / 3
FALSE_ALARM = 1e-3  # for a whole folder


class Replay:
    """Puts a report's rows and examples to the model again, and collects what does not agree."""

    def __init__(self, case: Case[Any], report: Report, domain: Domain) -> None:
        self.case, self.report, self.domain, self.rows = case, report, domain, report.rows
        self.draws = DRAWS if case.target.random else 1
        self.numbers, self.status = (np.array([getattr(row, key) for row in self.rows]) for key in ("row", "status"))
        self.smallest = np.full(len(self.rows), np.inf)
        self.faults: defaultdict[str, list[int]] = defaultdict(list)

    def problems(self) -> list[str]:
        case, report = self.case, self.report
        if case.rows_hash() != report.hashes.rows:
            return ["other rows: those in rows.csv are not the ones that report.json hashed"]
        if case.data_hash() != report.hashes.data:
            return ["other data: the hash of the audited rows is not the one in report.json"]
        if case.target.batching.company is not None and (report.batches is None or report.batches.company is None):
            self.flag("a row's answer depends on its batch, and report.json records no batch: audit the model again")
        for shard in case.shards():
            self.clean_rows(shard)
        for name, examples in report._evidence.files().items():
            self.examples(name, examples)
        if isinstance(report._evidence, Evidence) and report.eight_bit is not None:
            self.image_files(report._evidence.eight_bit())
        self.bookkeeping()
        found = [f"{fault} ({listed(rows)})" if rows else fault for fault, rows in self.faults.items()]
        return [*found, *self.domain.contradictions(case, report, sound=not found)]

    def flag(self, fault: str, rows: Array | None = None) -> None:
        """Note a fault of the whole report, or of these rows if there are any."""
        if rows is None or len(rows):
            self.faults[fault] += [] if rows is None else rows.tolist()

    def rare(self, share: Any) -> Array:
        """The rows on which something that should happen on most draws happens too seldom for that."""
        counts = [round(part * self.draws) for part in share.tolist()]
        if self.draws == 1:
            return np.array([count == 0 for count in counts])
        chance = {count: binomial_tail(self.draws - count, self.draws, 1 - LEAST_FOOLED) for count in set(counts)}
        return np.array([chance[count] < FALSE_ALARM / (3 * len(self.rows)) for count in counts])

    def clean_rows(self, shard: slice) -> None:
        case, target, numbers, status = self.case, self.case.target, self.numbers[shard], self.status[shard]
        x, labels = case.inputs[shard], torch.as_tensor(case.labels[shard], device=case.device)
        wrong, clear = (
            clean_error(case, answered := answers(target, x, labels, self.draws), labels),
            np.ones(len(x), bool),
        )
        if not target.random and not target.reader.labels_only:  # a near tie may fall either way here
            ahead, behind = target.criterion.competing_scores(target.scores(x), labels, case.required_goals(labels))
            clear = (((ahead - behind).abs() > target.tolerance(behind)) | (ahead == behind)).cpu().numpy()
        said_wrong, said_right = clear & (status == "clean_wrong"), clear & np.isin(status, ("broken", "robust"))
        self.flag("rows said to be wrong before any attack are right", numbers[said_wrong & self.rare(wrong)])
        self.flag("rows said to be right before any attack are wrong", numbers[said_right & self.rare(1 - wrong)])
        if target.reject_column is not None:
            rejected = (answered == target.reject_column).double().mean(0)
            stated = np.array([row.clean == "rejected" for row in self.rows[shard]])
            contradicted = np.where(stated, self.rare(rejected), self.rare(1 - rejected)) & (status != "unevaluated")
            self.flag("the model does not reject the clean rows that rows.csv says", numbers[contradicted])

    def examples(self, name: str, examples: Examples | Lines) -> None:
        known = np.isin(examples.row, self.numbers)
        self.flag(f"{name} has examples for rows that were not audited", examples.row[~known])
        if _is_within(name) and sorted(examples.row.tolist()) != self.numbers[self.status == "broken"].tolist():
            self.flag(f"{name} does not hold exactly one example for each row that rows.csv calls broken")
        try:
            for piece in self.domain.pieces(self.case, name, examples) if known.all() else ():
                self.piece(name, *piece)
        except InputError as error:
            self.flag(str(error))

    def piece(self, name: str, numbers: Array, examples: Tensor, codes: Tensor) -> None:
        case, at, legal = self.case, np.searchsorted(self.numbers, numbers), np.ones(len(numbers), bool)
        for fault, faulty in case.threat.evidence_faults(codes, examples, x := case.inputs[at], case.space).items():
            self.flag(f"{name} has {fault}", numbers[faulty.cpu().numpy()])
            legal &= ~faulty.cpu().numpy()
        np.fmin.at(self.smallest, at, sizes := case.threat.measure(codes, x, case.space).cpu().numpy())
        if _is_within(name):
            self.flag(f"{name} has examples that are over budget", numbers[sizes > case.limit(case.threat.eps)])
        if not len(at := at[legal]):
            return
        labels = torch.as_tensor(case.labels[at], device=case.device)
        answered = answers(case.target, examples[legal], labels, self.draws)
        harmless = self.rare(fooled_share(case.target, answered, labels, case.required_goals(labels)))
        self.flag(f"{name} has examples that are harmless", numbers[legal][harmless])
        if _is_within(name) and (hit := np.array([bool(self.rows[index].target_hit) for index in at])).any():
            column = {str(value): index for index, value in enumerate(case.classes.tolist())}
            goals = labels.new_tensor([column.get(self.rows[index].target, -2) for index in at])
            missed = hit & self.rare(fooled_share(case.target, answered, labels, goals))
            self.flag(f"{name} has examples that miss their target", numbers[legal][missed])

    def image_files(self, examples: Examples) -> None:
        case, name, broken = on_levels(self.case), f"{EIGHT_BIT}/", self.numbers[self.status == "broken"]
        if not same(self.report.eight_bit, figures.eight_bit(self.rows, np.intersect1d(examples.row, broken).tolist())):
            self.flag("eight_bit in report.json disagrees with rows.csv")
            return
        try:
            for numbers, piece in examples.pieces():
                x = case.inputs[at := np.searchsorted(self.numbers, numbers)]
                points, labels = (
                    case.space.nearest(x.new_tensor(piece).flatten(1)),
                    x.new_tensor(case.labels[at]).long(),
                )
                over = case.threat.measure(points, x, case.space) > case.limit(case.threat.eps)
                self.flag(f"{name} has examples that are over budget", numbers[over.cpu().numpy()])
                harmless = self.rare(
                    fooled_share(case.target, answers(case.target, points, labels, self.draws), labels)
                )
                self.flag(f"{name} has examples that are harmless", numbers[harmless])
        except InputError as error:
            self.flag(str(error))

    def bookkeeping(self) -> None:
        report, rows, status, eps = self.report, self.rows, self.status, self.report.threat.eps
        stated = np.array([math.inf if row.size is None else row.size for row in rows])
        actual = np.where(status == "clean_wrong", 0, self.smallest)
        self.flag("sizes in rows.csv are not those of the examples", self.numbers[~np.isclose(stated, actual, 1e-6, 0)])
        self.flag(
            "rows said to be robust have an example within the budget",
            self.numbers[(status == "robust") & (actual <= self.case.limit(eps))],
        )
        safe = np.array([row.proof == "safe" for row in rows])
        self.flag("rows that rows.csv calls safe are not robust", self.numbers[safe & (status != "robust")])
        doubtful = np.array([bool(row.doubtful) for row in rows])
        self.flag(
            "rows that rows.csv calls doubtful are not open", self.numbers[doubtful & (safe | (status != "robust"))]
        )
        hits = np.array([bool(row.target_hit) for row in rows])
        self.flag("target hits in rows.csv have no example", self.numbers[hits & (status != "broken")])
        proving = report.counts.proved is not None
        for key, value in figures.headline(rows, proving=proving, unfinished=report.unfinished).items():
            if not same(getattr(report, key), value):
                self.flag(f"{key} in report.json disagrees with the evidence, which gives {value}")
        for key, value in figures.rejections(rows).items() if report.rejection else ():
            if not same(getattr(report.rejection, key), value):
                self.flag(f"rejection.{key} in report.json disagrees with the evidence, which gives {value}")
        budgets = [point.eps for point in report.curve]
        if report.counts.evaluated and not {0, eps} <= set(budgets):
            self.flag("the curve in report.json lacks the point at 0 or at the budget")
        elif (status != "unevaluated").any():
            accuracies = figures.accuracy_at(rows, [*map(self.case.limit, budgets)])
            if not same([point.robust_accuracy for point in report.curve], accuracies):
                self.flag("the curve in report.json disagrees with the evidence")


def _is_within(name: str) -> bool:
    """Whether this file's examples must be within the budget."""
    return not name.startswith("curve_")
