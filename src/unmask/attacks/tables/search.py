"""What the searches on a table share: each row's best change, shares of the queries, and the way to the judge."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, cast

import numpy as np
import torch

from unmask.core.judge import DRAWS, Reading, read
from unmask.core.ledger import CLOSE
from unmask.core.shard import ATTACK, Shard
from unmask.core.table_case import TableCase
from unmask.data.npz import Array
from unmask.threats.tables.constraints import limit
from unmask.threats.tables.moves import Moves, Proposals

MOST_CELLS = 1 << 22  # of the changed rows that are held at a time


class _Spent(Exception):
    """The running search has used its share of the queries."""


class TableSearch:
    """A shard's ledger as the searches on a table see it."""

    def __init__(self, shard: Shard) -> None:
        self.shard, self.ledger, self.rng, self.target = shard, shard.ledger, shard.rng, shard.case.target
        self.case = cast(TableCase, self.ledger.case)
        self.moves, self.eps = Moves(self.case.constraints, self.ledger.x.numpy()), self.case.threat.eps
        self.labels, self.example = self.ledger.labels.numpy(), self.ledger.example.numpy()
        self.floor = self.ledger.floor.numpy()  # a view, through which the provers write
        self.stops_early = shard.purpose != ATTACK  # at any evasion within the budget, however dear
        self.ceiling = min(shard.ceiling, self.target.meter.ceiling())
        self._best, self._best_cost = np.zeros((len(self.labels), self.moves.width)), np.full(len(self.labels), np.inf)
        self._name, self._search_ceiling = "", math.inf
        self.lowest_margin = np.full(len(self.labels), np.inf)  # of any change within the budget

    @property
    def cost(self) -> Array:
        """The cost of each row's cheapest evasion."""
        return np.where(self.ledger.open.numpy(), self.ledger.size.numpy(), np.inf)

    @property
    def broken(self) -> Array:
        return self.ledger.broken().numpy()

    @property
    def best(self) -> Array:
        """The change behind each row's cheapest evasion, also where that came from elsewhere."""
        if len(rows := np.flatnonzero((cost := self.cost) < self._best_cost)):
            self._best[rows] = self.moves.clipped(rows, self.moves.towards(rows, self.example[rows]))
            self._best_cost = cost
        return self._best

    def unsettled(self, rows: Array, budget: float) -> Array:
        """Returns the rows that a search within `budget` could still improve."""
        done = self.ledger.smallest().numpy() | (self.floor >= limit(budget)) | (self.broken & self.stops_early)
        return np.asarray(rows[~done[rows]])

    def radius(self, rows: Array, budget: float) -> Array:
        return np.asarray(np.minimum(budget, self.cost[rows] * (1 - CLOSE)))

    def affordable(self, rows: int, share: float) -> float:
        """The queries for each of this many rows, out of a share of those that are left."""
        return share * (self.ceiling - self.target.meter.forward) / max(1, rows)

    @contextmanager
    def running(
        self, name: str, access: str, rows: Array, budget: float, share: float, **settings: Any
    ) -> Iterator[None]:
        """Logs one search, and ends it early once it has had its `share` of the queries that are left."""
        self.shard.log.announce(name if self.shard.purpose == ATTACK else self.shard.purpose)
        self._name, self._search_ceiling = name, self.target.meter.forward + self.affordable(1, share)
        with (
            self.shard.logged(name, access, settings, budget if budget < math.inf else None, len(rows)),
            suppress(_Spent),
        ):
            yield

    def reserve(self, queries: int) -> None:
        """End the running search unless it can afford these queries."""
        if self.target.meter.forward + self.target.rows_sent(queries) > self._search_ceiling:
            raise _Spent

    def ask(self, examples: Array, rows: Array) -> Reading:
        """The target's answer to an example for each of `rows`."""
        return read(self.target, torch.from_numpy(examples), *self.ledger.aim(rows))

    def attempt(self, rows: Array, changes: Array, radius: Array) -> tuple[Array, Array, Array]:
        """Try several changes to each row, (rows, tries, features). Returns them proposals legal, costs and margins."""
        tries, parts = changes.shape[1], []
        radius = np.broadcast_to(radius.reshape(len(rows), -1), changes.shape[:2])
        pieces = math.ceil(len(rows) * tries * self.example.shape[1] / MOST_CELLS)
        for at in np.array_split(np.arange(len(rows)), min(len(rows), pieces)):
            flat = changes[at].reshape(-1, self.moves.width)
            proposals = self.moves.legalised(rows[at].repeat(tries), flat, radius[at].ravel(), self.rng)
            parts.append((proposals.changes, proposals.costs, self.offer(proposals)))
        legal, costs, margins = (np.concatenate(column) for column in zip(*parts, strict=True))
        return legal.reshape(changes.shape), costs.reshape(-1, tries), margins.reshape(-1, tries)

    def margins_of_faults(self, rows: Array, changes: Array) -> list[Array]:
        """For each way of being wrong, the margins of several changes to each row. The judge sees none of them."""
        owners, flat = rows.repeat(changes.shape[1]), changes.reshape(-1, self.moves.width)
        proposals = self.moves.legalised(owners, flat, np.full(len(owners), np.inf), self.rng)
        margins = np.full((len(owners), len(self.case.answer_names) - 1), np.inf)
        if len(legal := np.flatnonzero(np.isfinite(proposals.costs))):
            self.reserve(len(legal))
            scores = self.target.scores(torch.from_numpy(proposals.examples[legal]))
            self.ledger.charge(torch.from_numpy(owners[legal]), 1)
            margins[legal] = -self.target.criterion.as_classes(scores, self.ledger.labels[owners[legal]])[0][:, 1:]
        return [each.reshape(changes.shape[:2]) for each in margins.T]

    def offer(self, proposals: Proposals) -> Array:
        """Ask the model about each distinct, legal proposal, and have the judge see the best. Returns margins."""
        margins = np.full(len(proposals.rows), np.inf)
        if not len(legal := np.flatnonzero(np.isfinite(proposals.costs))):
            return margins
        keys = np.column_stack([proposals.rows[legal], proposals.changes[legal] + 0.0])
        _, first, inverse = np.unique(keys.view(f"V{keys[0].nbytes}")[:, 0], return_index=True, return_inverse=True)
        asked, owners = legal[first], proposals.rows[legal[first]]
        self.reserve(len(asked) + (2 + DRAWS * self.target.random) * min(len(asked), 4))
        seen = self.ask(proposals.examples[asked], owners)
        rows, costs = torch.from_numpy(owners), proposals.costs[asked]
        self.ledger.charge(rows, 1)
        margins[legal] = np.nan_to_num(seen.margin.numpy(), nan=np.inf)[inverse]

        within = torch.from_numpy(costs <= limit(self.eps))
        np.fmin.at(self.lowest_margin, owners[within.numpy()], seen.margin[within].numpy())
        self.ledger.note("unusable", rows[within & seen.margin.isnan()])
        self.ledger.note("rejected", rows[within & (seen.answer == self.target.reject_column)])
        self.ledger.note("narrow", rows[within & seen.wrong])  # it matters only for a row that is never broken
        waiting = np.flatnonzero(seen.clear.numpy())
        waiting = waiting[costs[waiting].argsort(kind="stable")]
        for _ in range(3):
            if not len(waiting := waiting[costs[waiting] < self.cost[owners[waiting]]]):
                break
            cheapest = np.unique(owners[waiting], return_index=True)[1]
            self._submit(proposals, asked[waiting[cheapest]], seen.at(waiting[cheapest]))
            waiting = np.delete(waiting, cheapest)
        return margins

    def _submit(self, proposals: Proposals, at: Array, seen: Reading) -> None:
        each = self.target.query_cost * (DRAWS if self.target.random else 2)
        if not len(at := at[: int(min(len(at), max(0, self.ceiling - self.target.meter.forward) / each))]):
            raise _Spent
        rows, examples = torch.from_numpy(proposals.rows[at]), torch.from_numpy(proposals.examples[at])
        kept = at[self.ledger.submit(rows, examples, self._name, seen).numpy()]
        won = proposals.rows[kept]
        self._best[won], self._best_cost[won] = proposals.changes[kept], self.cost[won]
