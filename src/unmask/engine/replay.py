"""What `verify` checks whatever the threat: that the rows, the examples' sizes and the figures agree."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from pydantic import BaseModel

from unmask.api import figures
from unmask.report.report import Report
from unmask.checks.statistics import binomial_tail
from unmask.data.npz import Array
from unmask.core.case import Setup
from unmask.render.words import listed
from unmask.targets.model import ModelTarget

DRAWS = 100
# The judge's majority can pass an example that fools a little under half of all draws, but hardly one below this.
LEAST_FOOLED = 1 / 3
FALSE_ALARM = 1e-3  # for a whole folder


def setup_of(report: Report, device: Any) -> Setup:
    subject = report.subject
    setup = Setup(
        classes=subject.classes, output=subject.output, output_entry=subject.output_entry, device=device,
        keep_mode=subject.mode == "kept", seed=report.seed + 1, batch_size=report.batch_size,
        batches=report.batches,
    )  # fmt: skip
    if not (rules := report.rejection):
        return setup
    return replace(
        setup,
        reject_label=rules.reject_label,
        rejected_clean=rules.clean_counts_as,
        rejected_attack=rules.attack_counts_as,
    )


class Replay:
    def __init__(self, report: Report, limit: Callable[[float], float], *, random: bool) -> None:
        self.report, self.rows, self.limit, self.draws = report, report.rows, limit, DRAWS if random else 1
        self.numbers, self.status = (np.array([getattr(row, key) for row in self.rows]) for key in ("row", "status"))
        self.smallest = np.full(len(self.rows), np.inf)
        self.faults: defaultdict[str, list[int]] = defaultdict(list)

    def problems(self) -> list[str]:
        return [f"{fault} ({listed(rows)})" if rows else fault for fault, rows in self.faults.items()]

    def flag(self, fault: str, rows: Array | None = None) -> None:
        if rows is None or len(rows):
            self.faults[fault] += [] if rows is None else rows.tolist()

    def batching(self, target: ModelTarget) -> None:
        if target.batching.company is not None and (self.report.batches is None or self.report.batches.company is None):
            self.flag("a row's answer depends on its batch, and report.json records no batch: audit the model again")

    def same_rows(self, rows_hash: str, data_hash: str) -> bool:
        if rows_hash != self.report.hashes.rows:
            self.flag("other rows: those in rows.csv are not the ones that report.json hashed")
        elif data_hash != self.report.hashes.data:
            self.flag("other data: the hash of the audited rows is not the one in report.json")
        return not self.faults

    def rare(self, share: Any) -> Array:
        """Where something that should happen on most draws happens too seldom for that."""
        counts = [round(part * self.draws) for part in share.tolist()]
        if self.draws == 1:
            return np.array([count == 0 for count in counts])
        chance = {count: binomial_tail(self.draws - count, self.draws, 1 - LEAST_FOOLED) for count in set(counts)}
        return np.array([chance[count] < FALSE_ALARM / (3 * len(self.rows)) for count in counts])

    def clean_outcomes(self, shard: slice, wrong: Any, clear: Array) -> None:
        """A row that is not `clear` is a near tie, which may fall either way here."""
        numbers, status = self.numbers[shard], self.status[shard]
        said_wrong, said_right = status == "clean_wrong", np.isin(status, ("broken", "robust"))
        self.flag("rows said to be wrong before any attack are right", numbers[said_wrong & clear & self.rare(wrong)])
        self.flag(
            "rows said to be right before any attack are wrong", numbers[said_right & clear & self.rare(1 - wrong)]
        )

    def listed_rightly(self, name: str, numbers: Array) -> bool:
        """Whether a file's examples can be replayed at all."""
        known = np.isin(numbers, self.numbers)
        self.flag(f"{name} has examples for rows that were not audited", numbers[~known])
        if is_within(name) and sorted(numbers.tolist()) != self.numbers[self.status == "broken"].tolist():
            self.flag(f"{name} does not hold exactly one example for each row that rows.csv calls broken")
        return bool(known.all())

    def sizes(self, name: str, numbers: Array, sizes: Array) -> None:
        if is_within(name):
            self.flag(f"{name} has examples that are over budget", numbers[sizes > self.limit(self.report.threat.eps)])
        np.fmin.at(self.smallest, np.searchsorted(self.numbers, numbers), sizes)

    def bookkeeping(self) -> None:
        report, rows, status, eps = self.report, self.rows, self.status, self.report.threat.eps
        stated = np.array([math.inf if row.size is None else row.size for row in rows])
        actual = np.where(status == "clean_wrong", 0, self.smallest)
        self.flag("sizes in rows.csv are not those of the examples", self.numbers[~np.isclose(stated, actual, 1e-6, 0)])
        self.flag(
            "rows said to be robust have an example within the budget",
            self.numbers[(status == "robust") & (actual <= self.limit(eps))],
        )
        hits = np.array([bool(row.target_hit) for row in rows])
        self.flag("target hits in rows.csv have no example", self.numbers[hits & (status != "broken")])
        for key, value in figures.headline(rows).items():
            if not same(getattr(report, key), value):
                self.flag(f"{key} in report.json disagrees with the evidence, which gives {value}")
        for key, value in figures.rejections(rows).items() if report.rejection else ():
            if not same(getattr(report.rejection, key), value):
                self.flag(f"rejection.{key} in report.json disagrees with the evidence, which gives {value}")
        budgets = [point.eps for point in report.curve]
        if report.counts.evaluated and not {0, eps} <= set(budgets):
            self.flag("the curve in report.json lacks the point at 0 or at the budget")
        elif (status != "unevaluated").any():
            accuracies = figures.accuracy_at(rows, [*map(self.limit, budgets)])
            if not same([point.robust_accuracy for point in report.curve], accuracies):
                self.flag("the curve in report.json disagrees with the evidence")


def is_within(name: str) -> bool:
    """Whether this file's examples must be within the budget."""
    return not name.startswith("curve_")


def same(stated: Any, actual: Any) -> bool:
    if isinstance(stated, BaseModel) and isinstance(actual, BaseModel):
        return same(list(stated.model_dump().values()), list(actual.model_dump().values()))
    if isinstance(stated, list | tuple) and isinstance(actual, list | tuple):
        return len(stated) == len(actual) and all(map(same, stated, actual))
    if isinstance(stated, float) and isinstance(actual, float):
        return math.isclose(stated, actual, rel_tol=1e-9)
    return bool(stated == actual)
