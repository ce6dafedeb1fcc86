"""What is known about each row of one shard under one threat: its cheapest evasion, and a floor under that."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from unmask.attacks.siege import Journal
from unmask.data.npz import Array
from unmask.ledger.judge import DRAWS
from unmask.record import AttackRun
from unmask.tabular import judge
from unmask.tabular.case import TableCase
from unmask.tabular.constraints import Constraints, limit
from unmask.tabular.moves import Moves, Proposals

CLOSE = 1e-5  # a cost within this share of its floor is the cheapest
LANE_CELLS = 1 << 22


class _Spent(Exception):
    """The stage has used its share of the queries."""


class Hunt:
    def __init__(
        self,
        case: TableCase,
        constraints: Constraints,
        shard: slice,
        journal: Journal,
        purpose: str = "attack",
        round: int = 0,
    ) -> None:
        self.case, self.journal, self.purpose, self.eps = case, journal, purpose, case.eps
        self.moves = Moves(constraints, case.table.values[case.rows[shard]])
        self.labels, self.rng = case.labels[shard], case.rng(shard.start, purpose, *[round] * bool(round))
        self.round = round
        rows = len(self.labels)
        self.best, self.example = np.zeros((rows, self.moves.width)), self.moves.originals.copy()
        self.cost = np.full(rows, np.inf)
        self.floor = np.full(rows, -np.inf)  # proved: no evasion costs less, nor as much if `cost` is higher
        self.answer, self.forward, self.backward = (np.zeros(rows, np.int64) for _ in range(3))
        self.finder, self.breaker = np.full(rows, "", object), np.full(rows, "", object)
        self.narrow, self.unusable, self.rejected = (np.zeros(rows, bool) for _ in range(3))
        self.content = purpose != "attack"  # with any evasion within the budget, however dear
        self.unsteady = False  # a changed row got another answer when it was sent again
        self.ceiling = math.inf  # the meter reading at which this shard's queries are spent
        self._search, self._stage_ceiling = "", math.inf

    @property
    def broken(self) -> Array:
        return np.asarray(self.cost <= limit(self.eps))

    @property
    def safe(self) -> Array:
        return np.asarray(~self.broken & (self.floor >= limit(self.eps)))

    @property
    def cheapest(self) -> Array:
        return np.asarray(np.maximum(self.floor, 0) >= self.cost * (1 - CLOSE))

    def unsettled(self, rows: Array, budget: float) -> Array:
        """Those that a search within `budget` could still improve."""
        done = self.cheapest | (self.floor >= limit(budget)) | (self.broken & self.content)
        return np.asarray(rows[~done[rows]])

    def radius(self, rows: Array, budget: float) -> Array:
        return np.asarray(np.minimum(budget, self.cost[rows] * (1 - CLOSE)))

    def affordable(self, rows: int, share: float) -> float:
        """Queries a row."""
        return share * (self.ceiling - self.case.target.meter.forward) / max(1, rows)

    @contextmanager
    def stage(
        self, name: str, access: str, rows: Array, budget: float, share: float, **settings: Any
    ) -> Iterator[None]:
        """One search, which ends early once it has had its `share` of the queries that are left."""
        meter, eps = self.case.target.meter, budget if budget < math.inf else None
        run = self.journal.add(AttackRun(name=name, access=access, settings=settings, eps=eps, purpose=self.purpose))
        self.journal.announce(name if self.purpose == "attack" else self.purpose)
        forward, backward, broken = meter.forward, meter.backward, int(self.broken.sum())
        self._search, self._stage_ceiling = name, forward + self.affordable(1, share)
        try:
            with suppress(_Spent):
                yield
        finally:
            run.rows, run.broke = run.rows + len(rows), run.broke + int(self.broken.sum()) - broken
            run.forward += meter.forward - forward
            run.backward += meter.backward - backward

    def reserve(self, queries: int) -> None:
        if self.case.target.meter.forward + self.case.target.rows_sent(queries) > self._stage_ceiling:
            raise _Spent

    def attempt(self, rows: Array, changes: Array, radius: Array) -> tuple[Array, Array, Array]:
        """Try several changes to each row, (rows, tries, features). Returns them made legal, costs and margins."""
        tries, parts = changes.shape[1], []
        radius = np.broadcast_to(radius.reshape(len(rows), -1), changes.shape[:2])
        pieces = math.ceil(len(rows) * tries * self.example.shape[1] / LANE_CELLS)
        for at in np.array_split(np.arange(len(rows)), min(len(rows), pieces)):
            flat = changes[at].reshape(-1, self.moves.width)
            made = self.moves.legalised(rows[at].repeat(tries), flat, radius[at].ravel(), self.rng)
            parts.append((made.changes, made.costs, self.offer(made)))
        legal, costs, margins = (np.concatenate(column) for column in zip(*parts, strict=True))
        return legal.reshape(changes.shape), costs.reshape(-1, tries), margins.reshape(-1, tries)

    def offer(self, made: Proposals) -> Array:
        """Ask the model about each distinct, legal proposal, and have the judge see the best. Returns margins."""
        margins = np.full(len(made.lanes), np.inf)
        if not len(legal := np.flatnonzero(np.isfinite(made.costs))):
            return margins
        keys = np.column_stack([made.lanes[legal], made.changes[legal] + 0.0])
        _, first, twin = np.unique(keys.view(f"V{keys[0].nbytes}")[:, 0], return_index=True, return_inverse=True)
        asked, lanes = legal[first], made.lanes[legal[first]]
        self.reserve(len(asked) + (2 + DRAWS * self.case.target.random) * min(len(asked), 4))
        answers = judge.ask(self.case, made.rows[asked], self.labels[lanes])
        np.add.at(self.forward, lanes, 1)
        margins[legal] = np.nan_to_num(answers.margin, nan=np.inf)[twin]

        costs = made.costs[asked]
        within = costs <= limit(self.eps)
        self.unusable[lanes[within & np.isnan(answers.margin)]] = True
        self.rejected[lanes[within & (answers.column == self.case.target.reject_column)]] = True
        self.narrow[lanes[within & answers.wrong]] = True  # it matters only for a row that is never broken
        waiting = np.flatnonzero(answers.clear)
        waiting = waiting[costs[waiting].argsort(kind="stable")]
        for _ in range(3):
            if not len(waiting := waiting[costs[waiting] < self.cost[lanes[waiting]]]):
                break
            cheapest = np.unique(lanes[waiting], return_index=True)[1]
            self._judge(made, asked[at := waiting[cheapest]], answers.column[at], answers.margin[at] == 0)
            waiting = np.delete(waiting, cheapest)
        return margins

    def _judge(self, made: Proposals, at: Array, columns: Array, tied: Array) -> None:
        meter, each = self.case.target.meter, self.case.target.query_cost * (DRAWS if self.case.target.random else 2)
        at = at[: int(min(len(at), max(0, self.ceiling - meter.forward) / each))]
        if not len(at):
            raise _Spent
        rows, constraints = made.lanes[at], self.moves.constraints
        originals, examples, was_broken = self.moves.originals[rows], made.rows[at], self.broken
        costs = constraints.costs(originals, examples).sum(1)
        counts = (costs < self.cost[rows]) & judge.confirm(
            self.case, constraints, originals, examples, self.labels[rows], tied[: len(at)]
        )
        won = rows[counts]
        self.best[won], self.example[won], self.cost[won] = made.changes[at[counts]], examples[counts], costs[counts]
        self.answer[won], self.finder[won] = columns[: len(at)][counts], self._search
        self.breaker[self.broken & ~was_broken] = self._search
