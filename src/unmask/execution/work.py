"""What can be run in shards, and one attempt at one of them."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from unmask.attacks.siege import Journal
from unmask.errors import OutOfQueries
from unmask.ledger.results import Row
from unmask.ledger.shards import ShardResult
from unmask.models.answers import AnswerBook
from unmask.targets.model import ModelTarget
from unmask.targets.replay import CallLog
from unmask.targets.state import seed_model


class Work(Protocol):
    @property
    def result(self) -> type[ShardResult]: ...
    @property
    def case(self) -> Any: ...
    @property
    def targets(self) -> tuple[ModelTarget, ModelTarget]:
        """The one that is searched, and the one that judges. They may be the same."""

    @property
    def sample(self) -> Any:
        """What `prepare` learnt, for `adopt` elsewhere."""

    @property
    def head(self) -> dict[int, Any]:
        """Results that `prepare` has for some shards to start from."""

    def options(self) -> dict[str, Any]:
        """What a shard's result depends on, beyond the report's identity."""

    def shards(self) -> list[slice]: ...
    def prepare(self, journal: Journal) -> None: ...
    def adopt(self, sample: Any) -> None: ...
    def cargo(self, index: int) -> Any:
        """The shard's rows, for `load` elsewhere."""

    def load(self, index: int, cargo: Any) -> None: ...
    def attempt(self, index: int, round: int, carried: Any, journal: Journal, result: Any) -> None:
        """Fills `result` in, also if it raises."""

    def unevaluated(self, index: int) -> list[Row]: ...
    def absorb(self, index: int, result: Any) -> None: ...


@dataclass(frozen=True)
class Order:
    index: int
    round: int  # a capped audit that is run again goes on in a further round, with a new cap
    quota: int | None
    carried: bytes | None
    folder: Path | None  # for answers and the call log

    @property
    def log(self) -> Path | None:
        return self.folder and self.folder / f"calls-{self.index}-{self.round}.bin"


def carry_out(work: Work, order: Order, announce: Callable[[str], None]) -> tuple[ShardResult, BaseException | None]:
    """The result has no rows if not even the clean ones were answered."""
    result, journal, stopped_by = work.result(), Journal(announce), None
    carried = None if order.carried is None else work.result.unpacked(order.carried)
    searched, judge = (target.meter for target in work.targets)
    try:
        with _metered(work, order):
            try:
                work.attempt(order.index, order.round, carried, journal, result)
            finally:
                result.forward = searched.forward + judge.forward * (judge is not searched)
                result.backward, result.queries = searched.backward, judge.forward
        result.ending = "finished"
    except OutOfQueries:
        result.ending = "capped"
    except (KeyboardInterrupt, Exception) as error:
        stopped_by = error
    result.runs, result.starved = list(journal.runs.values()), journal.starved
    result.most_rows = searched.most_rows or judge.most_rows
    return result, stopped_by


@contextmanager
def _metered(work: Work, order: Order) -> Iterator[None]:
    (searched, judge), setup = work.targets, work.case.setup

    def reseed(call: int) -> None:
        seed_model(work.case.device, setup.seed, order.index, order.round, call)

    with ExitStack() as stack:
        log = stack.enter_context(closing(CallLog(order.log, reseed)))
        if searched.meter is not judge.meter:
            stack.enter_context(searched.meter.from_zero(None, log))
        stack.enter_context(judge.meter.from_zero(order.quota, None if judge.traits.remote else log))
        if judge.traits.remote and order.folder is not None:
            judge.model.book = AnswerBook(order.folder / f"answers-{order.index}.jsonl", order.round)
        yield
