"""What remains of each shard's ledger: a line a row, and examples spooled to disk."""

import tempfile
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import numpy as np
import torch
from torch import Tensor

from unmask.data.npz import Array, rows_per_piece
from unmask.ledger.book import Ledger
from unmask.ledger.case import Case
from unmask.threats import Distortion

RowStatus = Literal["clean_wrong", "broken", "robust", "unevaluated"]
Outcome = Literal["correct", "wrong", "rejected", ""]
Proof = Literal["safe", "cheapest", ""]
Flags = TypeVar("Flags", Array, Tensor)

WITHIN, BEYOND = "examples", "curve examples"
BY_GRADIENTS = "by gradients"
SHOWN = 6


@dataclass(frozen=True, slots=True)
class Row:
    """One line of rows.csv."""

    row: int
    label: str
    status: RowStatus
    size: float | None = None  # of the smallest confirmed example, within the budget or not
    finder: str = ""  # of that example
    broken_by: str = ""  # the first search to get within the budget
    answer: str = ""  # the model's, to the example in examples.npz or else the smallest
    forward: int = 0
    backward: int = 0
    target: str = ""
    target_hit: bool | None = None
    clean: Outcome = ""  # these two only where the model can reject
    attacked: Outcome = ""
    proof: Proof = ""  # for a table: that no evasion is within the budget, or that none is cheaper


class Spool:
    """Examples in a nameless temporary file, so that memory does not grow with the data."""

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        self.shape, self.dtype = shape, dtype
        self.rows = np.empty(0, np.int64)
        self.hidden: Spool | None = None  # for a distortion, the code of each example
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
    """Of all shards, in order."""

    def __init__(self, case: Case) -> None:
        self.case = case
        stored = {torch.float16: np.float16, torch.float64: np.float64}.get(case.space.dtype, np.float32)
        self.rows: list[Row] = []
        self.shown: list[tuple[Row, Array, Array]] = []  # the first broken rows, with input and example
        # One for each broken row; and each smallest one that is not among those.
        self.examples, self.curve_examples = (Spool(case.space.shape, np.dtype(stored)) for _ in range(2))
        if isinstance(case.threat, Distortion):
            code = case.threat.untouched(case.space.lower[None], case.space).cpu().numpy()
            self.examples.hidden, self.curve_examples.hidden = (Spool(code.shape[1:], code.dtype) for _ in range(2))

    def add(self, rows: list[Row], arrays: dict[str, Array]) -> None:
        for name, spool in ((WITHIN, self.examples), (BEYOND, self.curve_examples)) if WITHIN in arrays else ():
            spool.append(arrays[f"{name} rows"], arrays[name])
            if spool.hidden is not None:
                spool.hidden.append(arrays[f"{name} rows"], arrays[f"{name} hidden"])
        broken = [(len(self.rows) + at, row) for at, row in enumerate(rows) if row.status == "broken"]
        for at, (position, row) in enumerate(broken[: SHOWN - len(self.shown)]):
            self.shown.append(
                (row, self.case.inputs[position : position + 1][0].cpu().numpy(), arrays[WITHIN][at].copy())
            )
        self.rows += rows


def statuses(clean_wrong: Flags, broken: Flags, robust: Flags) -> list[RowStatus]:
    """From flags that exclude one another. A row with none of them is unevaluated."""
    names: tuple[RowStatus, ...] = ("unevaluated", "clean_wrong", "broken", "robust")
    return [names[code] for code in (1 * clean_wrong + 2 * broken + 3 * robust).tolist()]


def unevaluated(numbers: Array, labels: Array, name: Callable[[int], str]) -> list[Row]:
    return [Row(number, name(label), "unevaluated") for number, label in zip(numbers.tolist(), labels, strict=True)]


def restore(ledger: Ledger, shard: slice, rows: list[Row], arrays: dict[str, Array]) -> None:
    """Take over what an earlier round of the same audit confirmed, and the effort that it spent."""
    case, numbers = ledger.case, ledger.case.inputs.data.rows[shard]
    columns = {case.class_name(column): column for column in range(len(case.classes) + 2)}
    for name in (WITHIN, BEYOND) if WITHIN in arrays else ():  # the second has the smallest, where both have one
        at = ledger.labels.new_tensor(np.searchsorted(numbers, arrays[f"{name} rows"]))
        codes = torch.as_tensor(arrays.get(f"{name} hidden", arrays[name])).to(ledger.example)[ledger.open[at].cpu()]
        at = at[ledger.open[at]]
        ledger.example[at], ledger.size[at] = codes, case.threat.measure(codes, ledger.x[at])
    ledger.by_gradients |= ledger.open.new_tensor(arrays.get(BY_GRADIENTS, False))
    for index, row in enumerate(rows):
        ledger.forward[index], ledger.backward[index] = row.forward, row.backward
        if row.finder and ledger.open[index]:
            ledger.finder[index], ledger.breaker[index] = row.finder, row.broken_by
            ledger.answer[index] = columns[row.answer]


def lines(
    shard: slice, ledger: Ledger, *, searched: Tensor | bool, preferred: Ledger | None, hits: Ledger | None
) -> tuple[list[Row], dict[str, Array], list[int], list[int]]:
    """The rows, their examples, and the numbers of those that are unusable or were fooled too narrowly.

    A row is robust only if the search at the budget ran to its end and reached it. `preferred` has examples to store in
    place of the smallest: those that hit a target, or fool most draws.
    """
    case, eps = ledger.case, ledger.case.threat.eps
    numbers, broken = case.inputs.data.rows[shard], ledger.broken(eps)
    robust = ledger.open & ~broken & ~ledger.unusable & ((ledger.forward > 0) | (eps == 0)) & searched
    preferred = preferred or ledger
    swapped = broken & preferred.broken(eps) & (preferred.example != ledger.example).any(1)
    codes = torch.where(swapped[:, None], preferred.example, ledger.example)
    evidence, smallest = ledger.inputs_of(codes), ledger.inputs_of(ledger.example)
    beyond = (ledger.open & ledger.size.isfinite() & ~broken) | swapped
    arrays, rows = {BY_GRADIENTS: ledger.by_gradients.cpu().numpy()}, list[Row]()
    for name, kept, examples, own in ((WITHIN, broken, evidence, codes), (BEYOND, beyond, smallest, ledger.example)):
        arrays |= {f"{name} rows": numbers[kept.cpu().numpy()], name: examples[kept].cpu().numpy()}
        arrays |= {f"{name} hidden": own[kept].cpu().numpy()} if isinstance(case.threat, Distortion) else {}
    unusable = numbers[(ledger.unusable & ~broken & ~ledger.clean_wrong).cpu().numpy()].tolist()

    status = statuses(ledger.clean_wrong, broken, robust)
    answer = torch.where(swapped, preferred.answer, ledger.answer).tolist()
    sizes, forward, backward = ledger.size.tolist(), ledger.forward.tolist(), ledger.backward.tolist()
    aimed, hit = ([], []) if hits is None else (hits.open.tolist(), hits.broken(eps).tolist())
    outcomes = _outcomes(ledger, broken, answer)
    for index, position in enumerate(range(shard.start, shard.stop)):
        found = sizes[index] < np.inf
        row = Row(
            row=int(numbers[index]),
            label=case.class_name(case.labels[position]),
            status=status[index],
            size=sizes[index] if found else None,
            finder=ledger.finder[index],
            broken_by=ledger.breaker[index],
            answer=case.class_name(answer[index]) if found else "",
            forward=forward[index],
            backward=backward[index],
            target="" if case.goals is None else case.class_name(case.goals[position]),
            target_hit=hit[index] if aimed and aimed[index] and status[index] else None,
            **outcomes[index] if status[index] else {},
        )
        rows.append(row)
    return rows, arrays, unusable, numbers[(ledger.narrow & robust).cpu().numpy()].tolist()


def _outcomes(ledger: Ledger, broken: Tensor, answers: list[int]) -> list[dict[str, Any]]:
    """Under attack a row has its worst outcome: an accepted error, or else a rejection."""
    if ledger.case.target.reject_column is None:
        return [{}] * len(answers)
    names = ("correct", "wrong", "rejected")
    clean = torch.where(ledger.clean_rejected, 2, ledger.clean_wrong.long())
    by_rejection = clean.new_tensor(answers) == ledger.case.target.reject_column
    attacked = torch.where(broken, 1 + by_rejection, torch.where(ledger.rejected & (clean == 0), 2, clean))
    return [{"clean": names[one], "attacked": names[two]} for one, two in torch.stack([clean, attacked], 1).tolist()]
