"""Where the shards' results wait until all have ended."""

import tempfile
import weakref

import numpy as np

from unmask.core.results import ShardResult

IN_MEMORY = 1 << 25  # bytes of examples; the rest go to a nameless file, so that memory does not grow with the data


class Shelf:
    """The result of each shard, by its index."""

    def __init__(self) -> None:
        self.doubts_proofs = False
        self._results: dict[int, ShardResult] = {}  # without their arrays
        self._places: dict[int, dict[str, int]] = {}  # of those in the file
        self._file = tempfile.SpooledTemporaryFile(IN_MEMORY)  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def __contains__(self, index: int) -> bool:
        return index in self._results

    def __setitem__(self, index: int, result: ShardResult) -> None:
        places = {}
        for name, array in result.arrays.items():
            places[name] = self._file.seek(0, 2)
            np.save(self._file, array, allow_pickle=False)
        self._results[index], self._places[index] = result.with_arrays({}), places
        self.doubts_proofs |= result.doubts_proofs

    def __getitem__(self, index: int) -> ShardResult:
        arrays = {}
        for name, place in self._places[index].items():
            self._file.seek(place)
            arrays[name] = np.load(self._file, allow_pickle=False)
        return self._results[index].with_arrays(arrays)
