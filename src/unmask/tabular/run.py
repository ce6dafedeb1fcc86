"""The audit of one shard of a table. Whatever stops it, what was found by then is kept."""

import math
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from pydantic import Field

from unmask.attacks.siege import Journal
from unmask.data.npz import Array
from unmask.errors import ServiceError, first_line
from unmask.ledger.judge import DRAWS
from unmask.ledger.results import Outcome, Proof, Row, statuses, unevaluated
from unmask.ledger.shards import ShardResult
from unmask.tabular import schedule
from unmask.tabular.case import TableCase
from unmask.tabular.constraints import Constraints, differs, limit
from unmask.tabular.exact.agreement import Disagreement
from unmask.tabular.exact.search import solve_rows
from unmask.tabular.exact.splits import Splits
from unmask.tabular.exact.stock import NotExact
from unmask.tabular.frames import TableTarget
from unmask.tabular.hunt import Hunt
from unmask.tabular.judge import share_wrong, wrong_alone
from unmask.tabular.plans import Plan
from unmask.tabular.relaxations import FEATURE_SPACE, relaxed
from unmask.targets.state import seed_model

CHECKED_OTHERS = 200
SENT_ALONE = 16


class TableShard(ShardResult):
    examples: dict[int, list[str]] = Field(default_factory=dict)  # by row, as written; within the budget or not
    relaxed: dict[str, list[int]] = Field(default_factory=dict)  # the rows evaded under each, if it was searched
    refused: dict[str, str] = Field(default_factory=dict)  # why a relaxation or the exact search could not run
    refuted: list[int] = Field(default_factory=list)  # rows with an evasion below their proved floor
    solved: list[int] = Field(default_factory=list)  # rows whose floor rests on the solver's copy of the trees
    disagrees: bool = False  # that copy has answered otherwise than the model
    unsteady: bool = False  # a changed row got another answer when it was sent again
    missed: list[int] = Field(default_factory=list)  # left by a frozen recipe, but evaded by the default searches
    unchecked: int = 0  # rows that a cap kept from those searches
    late: int = 0

    def take_over(self, earlier: Self) -> None:
        super().take_over(earlier)
        self.examples = earlier.examples
        self.take_doubts(earlier)

    def take_doubts(self, earlier: Self) -> None:
        """What an earlier round has shown about the proofs holds in every later one."""
        self.refuted, self.solved, self.disagrees = earlier.refuted, earlier.solved, earlier.disagrees
        self.refused |= {"exact": earlier.refused["exact"]} if earlier.disagrees else {}


@dataclass
class TableRun:
    case: TableCase
    plan: Plan
    relax: bool
    default: Plan | None = None  # which cross-checks a frozen plan
    head: dict[int, TableShard] = field(default_factory=dict)
    done: list[TableShard] = field(default_factory=list)
    others_flagged: tuple[int, int] = (0, 0)  # of a sample of the rows of other classes

    result, sample = TableShard, None

    @property
    def targets(self) -> tuple[TableTarget, TableTarget]:
        return self.case.target, self.case.target

    def options(self) -> dict[str, Any]:
        return {}

    def shards(self) -> list[slice]:
        return self.case.shards()

    def prepare(self, journal: Journal) -> None:
        """A detector that flags everything cannot be evaded, which the attacked rows alone would not show."""
        case = self.case
        if (count := int(min(len(case.others), CHECKED_OTHERS, (case.setup.max_queries or 1e9) // 50))) >= 10:
            rows = case.others[np.linspace(0, len(case.others) - 1, count).astype(int)]
            answers = case.target.scores(torch.from_numpy(case.table.values[rows])).argmax(1).numpy()
            self.others_flagged = int(np.isin(answers, case.labels).sum()), count

    def adopt(self, sample: None) -> None:
        """A worker needs nothing from `prepare`."""

    def cargo(self, index: int) -> None:
        """A worker has the whole table."""

    def load(self, index: int, cargo: None) -> None:
        """See `cargo`."""

    def unevaluated(self, index: int) -> list[Row]:
        rows = self.shards()[index]
        return unevaluated(self.case.rows[rows], self.case.labels[rows], self.case.class_name)

    def absorb(self, index: int, result: TableShard) -> None:
        """A proof that fails in one shard withdraws those of every shard."""
        self.done.append(result)
        refuted, disagrees = any(shard.refuted for shard in self.done), any(shard.disagrees for shard in self.done)
        refuted = refuted or any(shard.unsteady for shard in self.done)
        for shard in self.done if refuted or disagrees else ():
            solved = set(shard.solved)
            shard.rows = [replace(row, proof="") if refuted or row.row in solved else row for row in shard.rows]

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

    def attempt(self, index: int, round: int, carried: TableShard | None, journal: Journal, result: TableShard) -> None:
        case, rows = self.case, self.shards()[index]
        hunt = Hunt(case, case.constraints, rows, journal, round=round)
        seed_model(case.device, case.setup.seed, rows.start)
        hunt.ceiling, (wrong, clean) = case.target.meter.ceiling(1), self._clean(hunt)
        detected = np.flatnonzero(attacked := ~wrong & ~hunt.unusable)
        try:
            if carried is not None:
                result.take_doubts(carried)
                self._restore(hunt, carried, attacked)
            result.late, result.searched = schedule.at_budget(hunt, detected, self.plan), True
            schedule.towards_cheapest(hunt, detected, self.plan)
            self._exactly(hunt, case.rows[rows], detected, result)
            schedule.by_enumeration(hunt, detected, self.plan)
            self._relaxed(hunt, rows, detected, result)
            self._cross_check(hunt, rows, detected, result)
            result.unsteady = hunt.unsteady or not self._replays(hunt)
        finally:
            stood = np.array(False if carried is None else [row.status == "robust" for row in carried.rows])
            self._record(hunt, case.rows[rows], wrong, clean, attacked & (stood | result.searched), result)

    def _restore(self, hunt: Hunt, earlier: TableShard, attacked: Array) -> None:
        case = self.case
        columns = {case.class_name(column): column for column in range(len(case.classes) + 2)}
        for at, row in ((at, row) for at, row in enumerate(earlier.rows) if attacked[at]):
            hunt.forward[at], hunt.backward[at] = row.forward, row.backward
            hunt.unusable[at], hunt.narrow[at] = row.row in earlier.unusable, row.row in earlier.narrow
            hunt.floor[at] = {"safe": limit(case.eps), "cheapest": row.size, "": -np.inf}[row.proof]
            if row.row in earlier.examples:
                hunt.example[at] = case.table.parsed(earlier.examples[row.row], hunt.moves.originals[at])
                lanes = np.array([at])
                hunt.best[lanes] = hunt.moves.clipped(lanes, hunt.moves.towards(lanes, hunt.example[lanes]))
                hunt.cost[at], hunt.answer[at] = row.size, columns[row.answer]
                hunt.finder[at], hunt.breaker[at] = row.finder, row.broken_by

    def _clean(self, hunt: Hunt) -> tuple[Array, Array]:
        target = self.case.target
        excused = target.reject_column if self.case.setup.rejected_clean == "correct" else None
        share, answer = share_wrong(
            self.case, hunt.moves.originals, hunt.labels, DRAWS if target.random else 1, excused
        )
        wrong = (share > 0.5) | ((answer == target.reject_column) & (excused is None))
        hunt.unusable |= answer < 0
        return wrong, answer

    def _exactly(self, hunt: Hunt, numbers: Array, rows: Array, result: TableShard) -> None:
        earlier = hunt.floor.copy()
        try:
            if isinstance(self.splits, str):
                raise NotExact(self.splits)
            solve_rows(hunt, self.splits, rows, self.plan, 0.5)
        except NotExact as reason:
            result.refused |= {"exact": str(reason)} if str(reason) else {}
            result.disagrees |= isinstance(reason, Disagreement)
        result.solved = sorted({*result.solved, *numbers[hunt.floor > earlier].tolist()})

    def _cross_check(self, hunt: Hunt, shard: slice, detected: Array, result: TableShard) -> None:
        """Run the default searches on the rows that a frozen plan left undecided. Its figures stay as they are."""
        if self.default is None or not len(rows := detected[~hunt.broken[detected] & ~hunt.safe[detected]]):
            return
        other = Hunt(self.case, self.case.constraints, shard, hunt.journal, "cross-check", hunt.round)
        other.ceiling = self.case.target.meter.forward + hunt.affordable(1, 0.9)
        starved = other.affordable(len(rows), 1) < self.default.queries
        schedule.at_budget(other, rows, self.default)
        if not isinstance(self.splits, str):
            with suppress(NotExact):
                solve_rows(other, self.splits, rows, self.default, 0.5)
        schedule.by_enumeration(other, rows, self.default)
        result.missed = self.case.rows[shard][other.broken].tolist()
        result.unchecked = len(other.unsettled(rows, other.eps)) * starved

    def _replays(self, hunt: Hunt) -> bool:
        """Whether evasions still work when each is sent alone, after all the calls since."""
        target = self.case.target
        count = 0 if target.random else int(min(SENT_ALONE, hunt.affordable(target.rows_sent(1), 1)))
        rows = np.flatnonzero(hunt.broken)[: max(0, count)]
        return bool(wrong_alone(self.case, hunt.example[rows], hunt.labels[rows]).all())

    def _relaxed(self, hunt: Hunt, shard: slice, detected: Array, result: TableShard) -> None:
        case, numbers, found = self.case, self.case.rows[shard], {}
        wanted = {name: constraints for name, constraints in self.relaxations.items() if constraints is not None}
        for done, (name, constraints) in enumerate(wanted.items()):
            other = Hunt(case, constraints, shard, hunt.journal, name, hunt.round)
            other.ceiling = case.target.meter.forward + hunt.affordable(1, 0.9 / (len(wanted) - done))
            rows = detected if name == FEATURE_SPACE else detected[~hunt.broken[detected]]
            try:
                schedule.under_relaxation(other, rows, self.plan)
            except Exception as error:  # these rows are impossible, and the model may say so
                if type(error) is ServiceError or isinstance(error, OSError):
                    raise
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
        # A wrong answer within the budget refutes a proof even if it is too narrow to count as an evasion.
        case, refuted = self.case, (hunt.cost < hunt.floor * (1 - 1e-4)) | (hunt.narrow & hunt.safe)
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
        for at, status in enumerate(statuses(wrong, broken, robust)):
            found = math.isfinite(hunt.cost[at])
            proof: Proof = "safe" if safe[at] and robust[at] else "cheapest" if broken[at] and cheapest[at] else ""
            judged = status != "unevaluated"
            before, after = self._outcomes(hunt, at, bool(wrong[at]), int(clean[at])) if judged else ("", "")
            row = Row(
                row=int(numbers[at]),
                label=case.class_name(hunt.labels[at]),
                status=status,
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
        result.narrow = numbers[hunt.narrow & robust].tolist()
        result.refuted = sorted({*result.refuted, *numbers[refuted].tolist()})
        result.unusable = numbers[hunt.unusable & ~broken & ~wrong].tolist()

    def _outcomes(self, hunt: Hunt, at: int, wrong: bool, clean: int) -> tuple[Outcome, Outcome]:
        if (rejection := self.case.target.reject_column) is None:
            return "", ""
        before: Outcome = "rejected" if clean == rejection else "wrong" if wrong else "correct"
        if hunt.cost[at] <= limit(hunt.eps):
            return before, "rejected" if hunt.answer[at] == rejection else "wrong"
        return before, "rejected" if hunt.rejected[at] and before == "correct" else before
