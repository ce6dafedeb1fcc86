"""What remains of each shard's ledger: a line a row, and examples spooled to disk."""

import tempfile
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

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

    def append(self, rows: Array, examples: Tensor, codes: Tensor | None = None) -> None:
        if self.hidden is not None and codes is not None:
            self.hidden.append(rows, codes)
        self._file.seek(0, 2)
        self._file.write(examples.cpu().numpy().astype(self.dtype).tobytes())
        self.rows = np.concatenate([self.rows, rows])

    def pieces(self) -> Iterator[Array]:
        step, row_bytes = rows_per_piece((1, *self.shape), self.dtype), int(np.prod(self.shape)) * self.dtype.itemsize
        for start in range(0, len(self.rows), step):
            self._file.seek(start * row_bytes)
            yield np.frombuffer(self._file.read(step * row_bytes), self.dtype).reshape(-1, *self.shape)


class Results:
    def __init__(self, case: Case) -> None:
        self.case = case
        stored = {torch.float16: np.float16, torch.float64: np.float64}.get(case.space.dtype, np.float32)
        self.rows: list[Row] = []
        # One for each broken row; and each smallest one that is not among those.
        self.examples, self.curve_examples = (Spool(case.space.shape, np.dtype(stored)) for _ in range(2))
        if isinstance(case.threat, Distortion):
            code = case.threat.untouched(case.inputs[:1], case.space).cpu().numpy()
            self.examples.hidden, self.curve_examples.hidden = (Spool(code.shape[1:], code.dtype) for _ in range(2))
        self.shown: list[tuple[Row, Array, Array]] = []  # the first broken rows, with input and example
        self.unusable: list[int] = []
        self.narrow: list[int] = []

    def add(
        self, shard: slice, ledger: Ledger, *, searched: bool, preferred: Ledger | None, hits: Ledger | None
    ) -> None:
        """A row is robust only if the search at the budget ran to its end and reached it.

        `preferred` has examples to store in place of the smallest: those that hit a target, or fool most draws.
        """
        case, eps = self.case, self.case.threat.eps
        numbers, broken = case.inputs.data.rows[shard], ledger.broken(eps)
        robust = ledger.open & ~broken & ~ledger.unusable & ((ledger.forward > 0) | (eps == 0)) & searched
        preferred = preferred or ledger
        swapped = broken & preferred.broken(eps) & (preferred.example != ledger.example).any(1)
        codes = torch.where(swapped[:, None], preferred.example, ledger.example)
        evidence, smallest = ledger.inputs_of(codes), ledger.inputs_of(ledger.example)
        beyond = (ledger.open & ledger.size.isfinite() & ~broken) | swapped
        self.examples.append(numbers[broken.cpu().numpy()], evidence[broken], codes[broken])
        self.curve_examples.append(numbers[beyond.cpu().numpy()], smallest[beyond], ledger.example[beyond])
        self.unusable += numbers[(ledger.unusable & ~broken & ~ledger.clean_wrong).cpu().numpy()].tolist()
        self.narrow += numbers[(ledger.narrow & robust).cpu().numpy()].tolist()

        statuses: tuple[RowStatus, ...] = ("unevaluated", "clean_wrong", "broken", "robust")
        status = (1 * ledger.clean_wrong + 2 * broken + 3 * robust).tolist()
        answer = torch.where(swapped, preferred.answer, ledger.answer).tolist()
        sizes, forward, backward = ledger.size.tolist(), ledger.forward.tolist(), ledger.backward.tolist()
        aimed, hit = ([], []) if hits is None else (hits.open.tolist(), hits.broken(eps).tolist())
        outcomes = self._outcomes(ledger, broken, answer)
        for index, position in enumerate(range(shard.start, shard.stop)):
            found = sizes[index] < np.inf
            row = Row(
                row=int(numbers[index]),
                label=self._name(case.labels[position]),
                status=statuses[status[index]],
                size=sizes[index] if found else None,
                finder=ledger.finder[index],
                broken_by=ledger.breaker[index],
                answer=self._name(answer[index]) if found else "",
                forward=forward[index],
                backward=backward[index],
                target="" if case.goals is None else self._name(case.goals[position]),
                target_hit=hit[index] if aimed and aimed[index] and status[index] else None,
                **outcomes[index] if status[index] else {},
            )
            self.rows.append(row)
            if row.status == "broken" and len(self.shown) < 6:
                self.shown.append((row, ledger.x[index].cpu().numpy().copy(), evidence[index].cpu().numpy().copy()))

    def leave_rest_unevaluated(self) -> None:
        data = self.case.inputs.data
        for position in range(len(self.rows), len(data)):
            self.rows.append(Row(int(data.rows[position]), self._name(self.case.labels[position]), "unevaluated"))

    def _outcomes(self, ledger: Ledger, broken: Tensor, answers: list[int]) -> list[dict[str, Any]]:
        """Under attack a row has its worst outcome: an accepted error, or else a rejection."""
        if self.case.target.reject_column is None:
            return [{}] * len(answers)
        names = ("correct", "wrong", "rejected")
        clean = torch.where(ledger.clean_rejected, 2, ledger.clean_wrong.long())
        by_rejection = clean.new_tensor(answers) == self.case.target.reject_column
        attacked = torch.where(broken, 1 + by_rejection, torch.where(ledger.rejected & (clean == 0), 2, clean))
        return [
            {"clean": names[one], "attacked": names[two]} for one, two in torch.stack([clean, attacked], 1).tolist()
        ]

    def _name(self, column: int) -> str:
        return self.case.target.class_name(column, self.case.classes)
