"""Random changes: the baseline that every other search must beat."""

from dataclasses import dataclass

from unmask.attacks.base import Search
from unmask.attacks.batch import SearchBatch
from unmask.threats import THREATS


@dataclass(frozen=True, kw_only=True)
class Noise(Search):
    """Independent random points that use the whole budget, in the threat's own norm."""

    name, rule, access = "noise", "independent draws", "labels"
    norms = tuple(THREATS)

    queries: int = 100

    def search(self, batch: SearchBatch) -> None:
        for _ in batch.steps(self.queries):
            batch.evaluate(batch.threat.extreme(batch.region, batch.generator))
