"""Where the shards' results wait until all have ended, with what earlier runs have stored about them."""

import tempfile
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np

from unmask.core.case import Case
from unmask.core.results import DAMAGED, ShardResult
from unmask.core.rows import unevaluated
from unmask.core.shard_arrays import ShardArrays
from unmask.engine.resume.store import Store
from unmask.engine.tasks import Done, ShardTask

IN_MEMORY = 1 << 25  # bytes of examples; the rest go to a nameless file, so that memory does not grow with the data


class Shelf:
    """The result of each shard, by its index. A later shard may withdraw an earlier one's proofs, so none is final."""

    def __init__(self, case: Case[Any], store: Store | None) -> None:
        self.case = case
        self.store = store
        self.shards = case.shards()
        self.distrusts_proofs = False
        self.before_diagnosis: dict[int, ShardResult] = {}
        self._results: dict[int, ShardResult] = {}  # without their arrays
        self._places: dict[int, dict[str, int]] = {}  # of those in the file
        self._file = tempfile.SpooledTemporaryFile(IN_MEMORY)  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def take_finished(self, index: int) -> ShardResult | None:
        """Shelves and returns the shard's result if this round has already finished it."""
        stored = self._stored(index)
        if stored is None or stored.ending == "stopped":
            return None
        self._shelve(index, stored)
        return stored

    def task(self, index: int, queries: int | None, *, checks: bool) -> ShardTask:
        """The shard's task, on its rows' share of the `queries`."""
        return self._task(index, self._quota(index, queries), self._earlier(index), checks)

    def task_for_spared_rows(self, index: int, queries: int | None, *, checks: bool) -> ShardTask | None:
        """A second task, if a proof that is now withdrawn has spared a row of the shard its searches."""
        first, quota = self._shelved(index), self._quota(index, queries)
        if not first.spared:
            return None
        return self._task(index, quota and max(0, quota - first.queries), first.without_proofs(), checks)

    def keep(self, done: Done) -> None:
        task, result, _ = done
        self._shelve(task.index, result)
        if self.store is not None and task.log is not None:
            self.store.save(task.index, result.packed())
            if result.ending != "stopped":
                task.log.unlink(missing_ok=True)

    def in_order(self) -> Iterator[ShardResult]:
        """Every shard's result, with whatever is known of those that were not reached."""
        for index in range(len(self.shards)):
            if index not in self._results:
                self._shelve(index, self._stored(index) or ShardResult())
        for index in range(len(self.shards)):
            result = self._shelved(index)
            yield result.without_proofs() if self.distrusts_proofs else result

    def _task(self, index: int, quota: int | None, earlier: ShardResult | None, checks: bool) -> ShardTask:
        packed = earlier.packed() if earlier else None
        if self.store is None:
            return ShardTask(index, 0, quota, packed, None, checks)
        return ShardTask(index, self.store.state.round, quota, packed, self.store.folder, checks)

    def _quota(self, index: int, queries: int | None) -> int | None:
        rows, total = self.shards[index], self.shards[-1].stop
        return None if queries is None else queries * rows.stop // total - queries * rows.start // total

    def _shelve(self, index: int, result: ShardResult) -> None:
        first = self._shelved(index).without_proofs() if index in self._results else None
        if not result.rows:  # it did not even get to the clean rows, so what was known before still holds
            known = first or self._earlier(index) or ShardResult(rows=unevaluated(self.case, self.shards[index]))
            result.record(known.lines, searched=known.searched)
            result.keep_distrust(known)
        if first is not None:
            result.continue_from(first)
        self._places[index] = {}
        for name, array in result.arrays.flat().items():
            self._places[index][name] = self._file.seek(0, 2)
            np.save(self._file, array, allow_pickle=False)
        self._results[index] = result.with_arrays(ShardArrays())
        self.distrusts_proofs |= result.distrusts_proofs

    def _shelved(self, index: int) -> ShardResult:
        arrays = {}
        for name, place in self._places[index].items():
            self._file.seek(place)
            arrays[name] = np.load(self._file, allow_pickle=False)
        return self._results[index].with_arrays(ShardArrays.from_flat(arrays))

    def _stored(self, index: int, *, earlier: bool = False) -> ShardResult | None:
        contents = self.store and self.store.load(index, earlier=earlier)
        try:
            return ShardResult.unpacked(contents) if contents else None
        except DAMAGED:
            return None  # so the shard is run again

    def _earlier(self, index: int) -> ShardResult | None:
        return self._stored(index, earlier=True) or self.before_diagnosis.get(index)
