"""What the searches and checks of one shard noted, and the sum of that over shards."""

import numpy as np
from pydantic import Field
from torch import Tensor

from unmask.checks.sheet import Sheet
from unmask.ledger.shards import ShardResult
from unmask.record import Binarization, Claim
from unmask.schedule.progress import Progress

PER_ROW = ("shares right", "suspicions")  # arrays that the report needs for all rows


class Tally(ShardResult):
    sheet: Sheet = Field(default_factory=Sheet)
    progress: Progress = Field(default_factory=Progress)
    claim: Claim | None = None
    binarization: Binarization | None = None
    counts: dict[str, int] = Field(default_factory=dict)  # whatever simply adds up
    queries_to_break: list[int] = Field(default_factory=list)
    missed: list[int] = Field(default_factory=list)  # by a named attack: positions in a shard, row numbers in the sum
    unrepeatable: list[int] = Field(default_factory=list)  # rows whose example failed when it was sent again

    def count(self, name: str, number: int | Tensor) -> None:
        self.counts[name] = self.counts.get(name, 0) + int(number)

    def add(self, other: "Tally") -> None:
        self.missed += [other.rows[at].row for at in sorted({*other.missed}) if other.rows[at].status == "robust"]
        self.unrepeatable += other.unrepeatable
        self.sheet.checks |= other.sheet.checks
        self.sheet.findings += [found for found in other.sheet.findings if found not in self.sheet.findings]
        self.progress.add(other.progress)
        self.claim, self.binarization = self.claim or other.claim, self.binarization or other.binarization
        self.queries_to_break += other.queries_to_break
        for name, number in other.counts.items():
            self.count(name, number)
        for name in other.arrays.keys() & PER_ROW:
            self.arrays[name] = np.concatenate([self.arrays.get(name, other.arrays[name][:0]), other.arrays[name]])
