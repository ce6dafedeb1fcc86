"""The audit of one shard of a table. Whatever stops it, what was found by then is kept."""

import math
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch

from unmask.attacks.siege import Journal
from unmask.data.npz import Array
from unmask.errors import OutOfQueries, first_line
from unmask.ledger.judge import DRAWS
from unmask.ledger.results import Outcome, Proof, Row, RowStatus
from unmask.record import AttackRun
from unmask.tabular import schedule
from unmask.tabular.case import TableCase
from unmask.tabular.constraints import Constraints, differs, limit
from unmask.tabular.exact.search import solve_rows
from unmask.tabular.exact.splits import Splits
from unmask.tabular.exact.trees import NotExact
from unmask.tabular.hunt import Hunt
from unmask.tabular.judge import share_wrong
from unmask.tabular.plans import Plan
from unmask.tabular.relaxations import FEATURE_SPACE, relaxed
from unmask.targets.state import seed_model


@dataclass
class TableShard:
    """Plain values, so that it can be stored or sent."""

    rows: list[Row] = field(default_factory=list)
    examples: dict[int, list[str]] = field(default_factory=dict)  # by row, as written; within the budget or not
    relaxed: dict[str, list[int]] = field(default_factory=dict)  # the rows evaded under each, if it was searched
    refused: dict[str, str] = field(default_factory=dict)  # why a relaxation or the exact search could not run
    runs: list[AttackRun] = field(default_factory=list)
    narrow: list[int] = field(default_factory=list)
    unusable: list[int] = field(default_factory=list)
    refuted: list[int] = field(default_factory=list)  # rows with an evasion below their proved floor
    late: int = 0
    forward: int = 0
    backward: int = 0


@dataclass
class TableRun:
    case: TableCase
    plan: Plan
    relax: bool

    @cached_property
    def relaxations(self) -> dict[str, Constraints | None]:
        return relaxed(self.case.constraints, self.case.target.given) if self.relax else {}

    @cached_property
    def splits(self) -> Splits | str:
        """Or why there are none; empty where no exact search is to be expected."""
        if self.case.setup.access is not None or self.case.target.reject_column is not None:
            return ""
        try:
            return Splits(self.case)
        except NotExact as reason:
            return str(reason)

    def shard(self, rows: slice, journal: Journal, ceiling: float) -> tuple[TableShard, BaseException | None]:
        case, result, stopped_by = self.case, TableShard(), None
        meter, hunt = case.target.meter, Hunt(case, case.constraints, rows, journal)
        seed_model(torch.device("cpu"), case.setup.seed, rows.start)
        forward, backward, hunt.ceiling, searched = meter.forward, meter.backward, ceiling, False
        wrong = attacked = np.zeros(len(hunt.labels), bool)
        clean = hunt.labels
        try:
            wrong, clean = self._clean(hunt)
            attacked = ~wrong & ~hunt.unusable
            detected = np.flatnonzero(attacked)
            result.late, searched = schedule.at_budget(hunt, detected, self.plan), True
            schedule.towards_cheapest(hunt, detected, self.plan)
            self._exactly(hunt, detected, result)
            schedule.by_enumeration(hunt, detected, self.plan)
            self._relaxed(hunt, rows, detected, result)
        except (OutOfQueries, KeyboardInterrupt, Exception) as error:
            stopped_by = error
        self._record(hunt, case.rows[rows], wrong, clean, attacked & searched, result)
        result.runs = list(journal.runs.values())
        result.forward, result.backward = meter.forward - forward, meter.backward - backward
        return result, stopped_by

    def _clean(self, hunt: Hunt) -> tuple[Array, Array]:
        target = self.case.target
        excused = target.reject_column if self.case.setup.rejected_clean == "correct" else None
        share, answer = share_wrong(
            self.case, hunt.moves.originals, hunt.labels, DRAWS if target.random else 1, excused
        )
        wrong = (share > 0.5) | ((answer == target.reject_column) & (excused is None))
        hunt.unusable |= answer < 0
        return wrong, answer

    def _exactly(self, hunt: Hunt, rows: Array, result: TableShard) -> None:
        try:
            if isinstance(self.splits, str):
                raise NotExact(self.splits)
            solve_rows(hunt, self.splits, rows, self.plan, 0.5)
        except NotExact as reason:
            result.refused |= {"exact": str(reason)} if str(reason) else {}

    def _relaxed(self, hunt: Hunt, shard: slice, detected: Array, result: TableShard) -> None:
        case, numbers, found = self.case, self.case.rows[shard], {}
        wanted = {name: constraints for name, constraints in self.relaxations.items() if constraints is not None}
        for done, (name, constraints) in enumerate(wanted.items()):
            other = Hunt(case, constraints, shard, hunt.journal, name)
            other.ceiling = case.target.meter.forward + hunt.affordable(1, 0.9 / (len(wanted) - done))
            rows = detected if name == FEATURE_SPACE else detected[~hunt.broken[detected]]
            try:
                schedule.under_relaxation(other, rows, self.plan)
            except Exception as error:  # these rows are impossible, and it may say so
                result.refused[name] = first_line(error)
                continue
            if len(rows) and not (other.forward.any() or other.safe.any()):
                result.refused[name] = "no queries were left for it"
                continue
            found[name] = other.broken
            if name != FEATURE_SPACE and len(rows := rows[other.broken[rows]]):  # some may need no relaxation
                with hunt.stage("from a relaxation", "labels", rows, hunt.eps, 0.5):
                    hunt.attempt(
                        rows, hunt.moves.towards(rows, other.example[rows])[:, None], np.full(len(rows), np.inf)
                    )
        for name, broken in found.items():
            result.relaxed[name] = numbers[broken if name == FEATURE_SPACE else broken | hunt.broken].tolist()

    def _record(
        self, hunt: Hunt, numbers: Array, wrong: Array, clean: Array, searched: Array, result: TableShard
    ) -> None:
        case, refuted = self.case, hunt.cost < hunt.floor * (1 - 1e-4)
        for at in np.flatnonzero(np.isfinite(hunt.cost)).tolist():
            texts = case.table.texts(hunt.example[at])
            if differs(case.table.parsed(texts, hunt.moves.originals[at]), hunt.example[at]).any():
                hunt.cost[at], hunt.unusable[at] = math.inf, True  # the file would not hold the row that was judged
            else:
                result.examples[int(numbers[at])] = texts
        broken, safe, cheapest = hunt.broken, hunt.safe, hunt.cheapest & np.isfinite(hunt.cost)
        robust = (
            ~wrong & ~broken & ~hunt.unusable & (safe | (searched & ((hunt.forward > 0) | (hunt.ceiling == math.inf))))
        )
        statuses: tuple[RowStatus, ...] = ("unevaluated", "clean_wrong", "broken", "robust")
        for at, code in enumerate((1 * wrong + 2 * broken + 3 * robust).tolist()):
            found = math.isfinite(hunt.cost[at])
            proof: Proof = "safe" if safe[at] and robust[at] else "cheapest" if broken[at] and cheapest[at] else ""
            before, after = self._outcomes(hunt, at, bool(wrong[at]), int(clean[at])) if code else ("", "")
            row = Row(
                row=int(numbers[at]),
                label=case.class_name(hunt.labels[at]),
                status=statuses[code],
                size=0.0 if wrong[at] else float(hunt.cost[at]) if found else None,
                finder=hunt.finder[at],
                broken_by=hunt.breaker[at],
                answer=case.class_name(hunt.answer[at] if found else clean[at]) if found or wrong[at] else "",
                forward=int(hunt.forward[at]),
                backward=int(hunt.backward[at]),
                clean=before,
                attacked=after,
                proof=proof,
            )
            result.rows.append(row)
        result.narrow, result.refuted = numbers[hunt.narrow & robust].tolist(), numbers[refuted].tolist()
        result.unusable = numbers[hunt.unusable & ~broken & ~wrong].tolist()

    def _outcomes(self, hunt: Hunt, at: int, wrong: bool, clean: int) -> tuple[Outcome, Outcome]:
        if (rejection := self.case.target.reject_column) is None:
            return "", ""
        before: Outcome = "rejected" if clean == rejection else "wrong" if wrong else "correct"
        if hunt.cost[at] <= limit(hunt.eps):
            return before, "rejected" if hunt.answer[at] == rejection else "wrong"
        return before, "rejected" if hunt.rejected[at] and before == "correct" else before
