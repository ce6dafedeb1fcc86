"""What one shard comes to, as plain values that can be stored or sent, and the sum of that over an audit."""

import io
import tempfile
import weakref
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self
from zipfile import BadZipFile

import numpy as np
import torch
from pydantic import BaseModel, ConfigDict, Field, PrivateAttr
from torch import Tensor

from unmask.checks.checklist import Checklist
from unmask.core.case import Case
from unmask.core.rows import BEYOND, EIGHT_BIT, WITHIN, LedgerRows, Row
from unmask.core.table_case import TableCase
from unmask.data.npz import Array, rows_per_piece
from unmask.record import AttackRun, Binarization, Claim

SHOWN = 6
DAMAGED = (BadZipFile, ValueError, KeyError, EOFError)  # what unpacking such a result raises
PER_ROW = ("shares right", "suspicions", "shares fooled")  # arrays that the report needs for all rows
_ADDED = (
    "forward",
    "backward",
    "queries",
    "unusable",
    "narrow",
    "unfinished",
    "queries_to_break",
    "unrepeatable",
    "refuted",
    "solved",
)


@dataclass
class SearchCounts:
    """What the default searches found at the audit's own budget."""

    attacked: int = 0
    broken_by: Counter[str] = field(default_factory=Counter)  # "plain", "square" or "smoothed"
    rough: bool = False
    late: int = 0  # rows broken in the last round that ran
    sampled: int = 0
    sample_fell: int = 0
    unbounded_tried: int = 0
    unbounded_failed: int = 0

    def shares(self) -> tuple[int, int, int, int]:
        """The rows attacked, and those first broken by plain gradients, by Square and by smoothed gradients."""
        return self.attacked, self.broken_by["plain"], self.broken_by["square"], self.broken_by["smoothed"]

    def add(self, **counts: Any) -> None:
        for name, value in counts.items():
            setattr(self, name, getattr(self, name) | value if name == "rough" else getattr(self, name) + value)


class ShardResult(BaseModel):
    """Saved progress holds these fields under these names, so none may be renamed."""

    model_config = ConfigDict(ser_json_inf_nan="constants")

    ending: Literal["finished", "capped", "stopped"] = "stopped"
    searched: bool = False  # at the budget, to the end
    starved: bool = False  # a cap on queries cut some search to a fraction
    rows: list[Row] = []
    unusable: list[int] = []
    narrow: list[int] = []
    unfinished: list[int] = []
    runs: list[AttackRun] = []
    forward: int = 0
    backward: int = 0
    queries: int = 0  # of the model that judges
    most_rows: int | None = None  # in a batch, once memory had run out
    sheet: Checklist = Field(default_factory=Checklist)
    progress: SearchCounts = Field(default_factory=SearchCounts)
    claim: Claim | None = None
    binarization: Binarization | None = None
    counts: dict[str, int] = {}  # whatever simply adds up
    queries_to_break: list[int] = []
    missed: list[int] = []  # by a named attack: positions in a shard, and row numbers in the sum
    unrepeatable: list[int] = []  # rows whose example failed when it was sent again
    relaxed: dict[str, list[int]] = {}  # the rows that fell under each relaxation of the threat, if it was searched
    refused: dict[str, str] = {}  # why a prover or a relaxation could not run
    refuted: list[int] = []  # rows with an example below their proved floor
    solved: list[int] = []  # rows whose floor rests on a prover's copy of the model
    disagrees: bool = False  # that copy has answered otherwise than the model
    withdrawn: bool = False  # proofs about such a copy were withdrawn, so no further ones are made
    examples: dict[int, list[str]] = {}  # this and `late` come only from a table's progress that unmask 0.1 saved
    late: int = 0
    _arrays: dict[str, Array] = PrivateAttr(default_factory=dict)

    @property
    def arrays(self) -> dict[str, Array]:
        return self._arrays

    @property
    def lines(self) -> LedgerRows:
        return LedgerRows(self.rows, self.arrays, self.unusable, self.narrow, self.unfinished)

    def with_arrays(self, arrays: dict[str, Array]) -> Self:
        copy = self.model_copy()
        copy._arrays = arrays
        return copy

    def record(self, lines: LedgerRows, *, searched: bool) -> None:
        self.rows, self.unusable, self.narrow, self.searched = lines.rows, lines.unusable, lines.narrow, searched
        self.unfinished = lines.unfinished
        self.arrays.update(lines.arrays)
        if self.claim is not None:
            self.claim.audited_accuracy = sum(row.status == "robust" for row in self.rows) / self.claim.rows

    def count(self, name: str, number: int | Tensor) -> None:
        self.counts[name] = self.counts.get(name, 0) + int(number)

    def keep_doubts(self, earlier: Self) -> None:
        """Keep what an earlier round has shown about the proofs, which holds in every later one."""
        self.refuted, self.solved, self.disagrees = earlier.refuted, earlier.solved, earlier.disagrees
        self.refused |= earlier.refused if earlier.disagrees else {}
        self.withdrawn = earlier.withdrawn

    @property
    def doubts_proofs(self) -> bool:
        """Whether it shows that no proof about a prover's copy of the model can stand, in any shard."""
        return bool(self.refuted or self.unrepeatable or self.disagrees)

    @property
    def spared(self) -> list[int]:
        """The rows that stand on such a proof alone, since the searches pass over a row that is safe."""
        solved = set(self.solved)
        return [row.row for row in self.rows if row.proof == "safe" and row.row in solved]

    def without_proofs(self) -> Self:
        """The result with its proofs about a copy withdrawn. The rows that they spared are unevaluated again."""
        solved, spared = set(self.solved), set(self.spared)
        rows = [replace(row, proof="") if row.row in solved else row for row in self.rows]
        rows = [replace(row, status="unevaluated") if row.row in spared else row for row in rows]
        unfinished = sorted({*self.unfinished, *spared})
        return self.model_copy(update={"rows": rows, "unfinished": unfinished, "solved": [], "withdrawn": True})

    def continue_from(self, first: Self) -> None:
        """Take over the cost of the first pass over this shard, and what that showed about the proofs."""
        for name in ("forward", "backward", "queries", "runs"):
            setattr(self, name, getattr(first, name) + getattr(self, name))
        self.unrepeatable = sorted({*first.unrepeatable, *self.unrepeatable})
        self.sheet.extend([found for found in first.sheet.findings if found.code == "no-proof"])

    def add(self, shard: Self) -> None:
        """Add a shard's counts and findings, but not its rows and examples."""
        for name in _ADDED:
            setattr(self, name, getattr(self, name) + getattr(shard, name))
        self.most_rows = min(filter(None, [self.most_rows, shard.most_rows]), default=None)
        self.starved, self.disagrees = self.starved or shard.starved, self.disagrees or shard.disagrees
        self.claim, self.binarization = self.claim or shard.claim, self.binarization or shard.binarization
        self.missed += [shard.rows[at].row for at in sorted({*shard.missed}) if shard.rows[at].status == "robust"]
        self.refused = shard.refused | self.refused
        self.sheet.add(shard.sheet)
        self.progress.add(**vars(shard.progress))
        for name, number in shard.counts.items():
            self.count(name, number)
        for name, rows in shard.relaxed.items():
            self.count(f"shards under {name}", 1)
            self.relaxed[name] = self.relaxed.get(name, []) + rows
        for name in shard.arrays.keys() & PER_ROW:
            self.arrays[name] = np.concatenate([self.arrays.get(name, shard.arrays[name][:0]), shard.arrays[name]])

    def packed(self) -> bytes:
        record = np.frombuffer(self.model_dump_json().encode(), np.uint8)
        np.savez(file := io.BytesIO(), record=record, **self._arrays)  # type: ignore[arg-type]
        return file.getvalue()

    @classmethod
    def unpacked(cls, contents: bytes, case: Case[Any]) -> Self:
        with np.load(io.BytesIO(contents), allow_pickle=False) as arrays:
            result = cls.model_validate_json(arrays["record"].tobytes())
            result.arrays.update({name: arrays[name] for name in arrays.files if name != "record"})
        if result.examples and isinstance(case, TableCase):
            broken = {row.row for row in result.rows if row.status == "broken"}
            for name in (WITHIN, BEYOND):
                lines = {row: texts for row, texts in result.examples.items() if (row in broken) == (name == WITHIN)}
                result.arrays.update({f"{name} rows": np.array([*lines], np.int64), name: case.parsed(lines)})
        result.progress.add(late=result.late)
        return result.model_copy(update={"examples": {}, "late": 0})


def holds_proofs(packed: bytes) -> bool:
    """Whether a packed result has a row with a proof. One that is damaged is taken to."""
    try:
        with np.load(io.BytesIO(packed), allow_pickle=False) as arrays:
            return any(row.proof for row in ShardResult.model_validate_json(arrays["record"].tobytes()).rows)
    except DAMAGED:
        return True


class Spool:
    """Examples in a nameless temporary file, so that memory does not grow with the data."""

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype[Any], hidden: "Spool | None" = None) -> None:
        self.shape, self.dtype, self.hidden = shape, dtype, hidden  # `hidden` has the code of each example
        self.rows = np.empty(0, np.int64)
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def append(self, rows: Array, examples: Array) -> None:
        self._file.seek(0, 2)
        self._file.write(examples.astype(self.dtype).tobytes())
        self.rows = np.concatenate([self.rows, rows])

    def pieces(self) -> Iterator[Array]:
        step, row_bytes = rows_per_piece((1, *self.shape), self.dtype), int(np.prod(self.shape)) * self.dtype.itemsize
        for start in range(0, len(self.rows), step):
            self._file.seek(start * row_bytes)
            yield np.frombuffer(self._file.read(step * row_bytes), self.dtype).reshape(-1, *self.shape)


class Results:
    """The rows and examples of all shards in order, and the `total` of everything else."""

    def __init__(self, case: Case[Any]) -> None:
        self.case, self.total = case, ShardResult()
        stored = {torch.float16: np.float16, torch.float64: np.float64}.get(case.space.dtype, np.float32)
        self.rows: list[Row] = []
        self.shown: list[tuple[Row, Array, Array]] = []  # the first broken rows, with input and example
        code = case.threat.untouched(case.space.lower[None], case.space).cpu().numpy()
        # One example for each broken row; and each smallest one that is not among those.
        self.examples, self.curve_examples = (
            Spool(case.space.shape, np.dtype(stored), Spool(code.shape[1:], code.dtype) if hidden else None)
            for hidden in [case.threat.hidden_variables] * 2
        )
        self.eight_bit_examples = Spool(case.space.shape, np.dtype(stored))

    def undecided(self) -> list[Row]:
        """The rows that were neither broken nor proved safe."""
        return [row for row in self.rows if row.status == "robust" and not row.proof]

    def add(self, shard: ShardResult) -> None:
        self.total.add(shard)
        spools = {WITHIN: self.examples, BEYOND: self.curve_examples, EIGHT_BIT: self.eight_bit_examples}
        for name, spool in ((name, spool) for name, spool in spools.items() if name in shard.arrays):
            spool.append(shard.arrays[f"{name} rows"], shard.arrays[name])
            if spool.hidden is not None:
                spool.hidden.append(shard.arrays[f"{name} rows"], shard.arrays[f"{name} hidden"])
        broken = [(len(self.rows) + at, row) for at, row in enumerate(shard.rows) if row.status == "broken"]
        for at, (position, row) in enumerate(broken[: SHOWN - len(self.shown)]):
            x = self.case.inputs[position : position + 1][0].cpu().numpy()
            self.shown.append((row, x, shard.arrays[WITHIN][at].copy()))
        self.rows += shard.rows
        if self.total.refuted or self.total.unrepeatable:  # then even an enumeration is in doubt, in every shard
            self.rows = [replace(row, proof="") for row in self.rows]
