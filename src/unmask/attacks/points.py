"""Try given points, one for each lane. A schedule that chooses its own points has them judged through this."""

from dataclasses import dataclass

from unmask.attacks.base import Search
from unmask.attacks.batch import SearchBatch


@dataclass(frozen=True, kw_only=True)
class Points(Search):
    name, rule, access = "grid", "given points", "labels"

    def search(self, batch: SearchBatch) -> None:
        assert batch.start is not None
        batch.evaluate(batch.start)
