"""Take an audit through its shards."""

from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from typing import Protocol
from zipfile import BadZipFile

from unmask.attacks.siege import Journal
from unmask.errors import OutOfQueries
from unmask.execution.store import Store
from unmask.execution.work import Order, Work, carry_out
from unmask.ledger.shards import ShardResult
from unmask.record import Cost

Listener = Callable[[int, int, str], None]  # rows finished, rows in all, what is running
Done = tuple[Order, ShardResult, BaseException | None]

_COSTS = ("forward", "backward", "queries")


class Elsewhere(Protocol):
    def carry_out(self, work: Work, orders: Iterator[Order], announce: Callable[[str], None]) -> Iterator[Done]: ...


@dataclass
class Execution:
    """Whatever stops it is kept in `stopped_by`, and the rows finished by then are kept too."""

    work: Work
    store: Store | None = None
    listener: Listener | None = None
    elsewhere: Elsewhere | None = None
    stopped_by: BaseException | None = field(init=False, default=None)

    def __post_init__(self) -> None:
        self.shards, self.round = self.work.shards(), self.store.state.round if self.store else 0
        self.journal, self.total = Journal(self._announce), ShardResult()
        self.waiting: dict[int, ShardResult] = {}  # for their turn, since results are added in order
        self.absorbed = self.finished_rows = 0
        self.capped = False

    def run(self) -> None:
        searched, judge = (target.meter for target in self.work.targets)
        try:
            self.work.prepare(self.journal)
            left = None if judge.limit is None else judge.limit - judge.forward
            with closing(self._results(self._orders(left))) as results:  # type: ignore[type-var]
                for order, result, self.stopped_by in results:
                    self._keep(order, result)
                    if self.stopped_by is not None:
                        break
        except (OutOfQueries, KeyboardInterrupt, Exception) as error:
            self.stopped_by = self.stopped_by or error
        while self.absorbed < len(self.shards):
            self._add(self.absorbed, self._stored(self.absorbed) or self.work.result())
        self.stopped_by = self.stopped_by or (OutOfQueries() if self.capped else None)
        self.total.forward += searched.forward + judge.forward * (judge is not searched)
        self.total.backward += searched.backward
        self.total.queries += judge.forward
        self.total.most_rows = self.total.most_rows or searched.most_rows or judge.most_rows
        self._announce("report")

    def cost(self, seconds: float) -> Cost:
        earlier = self.store.state.earlier if self.store else {}
        return Cost(
            **{name: getattr(self.total, name) + earlier.get(name, 0) for name in _COSTS}, seconds=round(seconds, 3)
        )

    def _announce(self, activity: str) -> None:
        if self.listener is not None:
            self.listener(self.finished_rows, self.shards[-1].stop, activity)

    def _orders(self, left: int | None) -> Iterator[Order]:
        """For the shards that this round has not finished. Each gets its rows' share of the queries."""
        total = self.shards[-1].stop
        for index, rows in enumerate(self.shards):
            if (stored := self._stored(index)) is not None and stored.ending != "stopped":
                self._add(index, stored)
                continue
            quota = None if left is None else left * rows.stop // total - left * rows.start // total
            carried, folder = self._carried(index), self.store.folder if self.store else None
            yield Order(index, self.round, quota, carried.packed() if carried else None, folder)

    def _results(self, orders: Iterator[Order]) -> Iterator[Done]:
        if self.elsewhere is not None:
            return self.elsewhere.carry_out(self.work, orders, self._announce)
        return ((order, *carry_out(self.work, order, self._announce)) for order in orders)

    def _keep(self, order: Order, result: ShardResult) -> None:
        self._add(order.index, result)
        if self.store is not None and order.log is not None:
            self.store.save(order.index, result.packed())
            if result.ending != "stopped":
                order.log.unlink(missing_ok=True)

    def _add(self, index: int, result: ShardResult) -> None:
        if not result.rows:
            result.take_over(self._carried(index) or self.work.result(rows=self.work.unevaluated(index)))
        self.waiting[index] = result
        self.finished_rows += len(result.rows) * (result.ending != "stopped")
        while self.absorbed in self.waiting:
            result = self.waiting.pop(self.absorbed)
            index, total, self.absorbed = self.absorbed, self.total, self.absorbed + 1
            self.work.absorb(index, result)
            for run in result.runs:
                self.journal.add(run)
            for name in (*_COSTS, "unusable", "narrow"):
                setattr(total, name, getattr(total, name) + getattr(result, name))
            total.most_rows = min(filter(None, [total.most_rows, result.most_rows]), default=None)
            self.journal.starved |= result.starved
            self.capped |= result.ending == "capped"

    def _stored(self, index: int, *, earlier: bool = False) -> ShardResult | None:
        contents = self.store and self.store.load(index, earlier=earlier)
        try:
            return self.work.result.unpacked(contents) if contents else None
        except (BadZipFile, ValueError, KeyError, EOFError):
            return None  # it is damaged, so the shard is run again

    def _carried(self, index: int) -> ShardResult | None:
        head: ShardResult | None = self.work.head.get(index)
        return self._stored(index, earlier=True) or (head if head is not None and head.rows else None)
