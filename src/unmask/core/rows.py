"""A line of rows.csv, and how a shard's ledger is turned into such lines and restored from them."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, get_args

import numpy as np
import torch
from torch import Tensor

from unmask.core.case import Case
from unmask.core.ledger import Ledger
from unmask.data.npz import Array

RowStatus = Literal["clean_wrong", "broken", "robust", "unevaluated"]
Outcome = Literal["correct", "wrong", "rejected", ""]
Proof = Literal["safe", "cheapest", ""]

# The names of a shard's arrays, which saved progress holds.
WITHIN, BEYOND, EIGHT_BIT, BY_GRADIENTS = "examples", "curve examples", "8-bit examples", "by gradients"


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
    proof: Proof = ""  # that no example is within the budget, or that none is smaller


class LedgerRows(NamedTuple):
    """What remains of a ledger."""

    rows: list[Row]
    arrays: dict[str, Array]  # the examples within the budget and beyond it, each with its rows' numbers
    unusable: list[int]
    narrow: list[int]
    unfinished: list[int]  # right before any attack, and yet unevaluated


def unevaluated(case: Case[Any], shard: slice) -> list[Row]:
    pairs = zip(case.numbers[shard].tolist(), case.labels[shard], strict=True)
    return [Row(number, case.label_name(label), "unevaluated") for number, label in pairs]


def restore(ledger: Ledger, shard: slice, earlier: LedgerRows) -> None:
    """Take over what an earlier round of the same audit confirmed and proved, and the effort that it spent."""
    case, numbers, arrays = ledger.case, ledger.case.numbers[shard], earlier.arrays
    columns = {case.class_name(column): column for column in range(len(case.answer_names) + 2)}
    for name in (WITHIN, BEYOND) if WITHIN in arrays else ():  # the second has the smallest, where both have one
        at = ledger.labels.new_tensor(np.searchsorted(numbers, arrays[f"{name} rows"]))
        codes = torch.as_tensor(arrays.get(f"{name} hidden", arrays[name])).to(ledger.example)[ledger.open[at].cpu()]
        at = at[ledger.open[at]]
        ledger.example[at], ledger.size[at] = codes, case.threat.measure(codes, ledger.x[at], case.space)
    ledger.note("by_gradients", ledger.open.new_tensor(arrays.get(BY_GRADIENTS, [False] * len(numbers))))
    ledger.note("unusable", ledger.open.new_tensor(np.isin(numbers, earlier.unusable)))
    ledger.note("narrow", ledger.open.new_tensor(np.isin(numbers, earlier.narrow)))
    for index, row in enumerate(earlier.rows):
        ledger.forward[index], ledger.backward[index] = row.forward, row.backward
        ledger.floor[index] = {"safe": case.limit(case.threat.eps), "cheapest": row.size or 0, "": -np.inf}[row.proof]
        if row.finder and ledger.open[index]:
            ledger.finder[index], ledger.breaker[index] = row.finder, row.broken_by
            ledger.answer[index] = columns[row.answer]


def lines(shard: slice, ledger: Ledger, searched: Tensor, preferred: Ledger | None, hits: Ledger | None) -> LedgerRows:
    """The ledger's rows and examples. A row is robust only if it was `searched` at the budget, or has a proof.

    `preferred` has examples to store in place of the smallest: those that hit a target, or fool most draws.
    """
    case, numbers, preferred = ledger.case, ledger.case.numbers[shard], preferred or ledger
    if len(found := ledger.found()):
        lost = found[case.unwritable(ledger.example[found], ledger.x[found])]
        ledger.size[lost], ledger.unusable[lost] = torch.inf, True
    broken, safe = ledger.broken(), ledger.safe()
    robust = ledger.open & ~broken & ~ledger.unusable & (searched | safe)
    swapped = broken & preferred.broken() & ~preferred.example.isclose(ledger.example, 0, 0, equal_nan=True).all(1)
    codes = torch.where(swapped[:, None], preferred.example, ledger.example)
    beyond = (ledger.open & ledger.size.isfinite() & ~broken) | swapped
    arrays = {BY_GRADIENTS: ledger.by_gradients.cpu().numpy()}
    for name, kept, own in ((WITHIN, broken, codes), (BEYOND, beyond, ledger.example)):
        arrays |= {f"{name} rows": numbers[kept.cpu().numpy()], name: ledger.inputs_of(own)[kept].cpu().numpy()}
        arrays |= {f"{name} hidden": own[kept].cpu().numpy()} if case.threat.hidden_variables else {}

    status = _named(get_args(RowStatus), 3 - 3 * ledger.clean_wrong - 2 * broken - 1 * robust)
    proof = _named(get_args(Proof), 2 - 2 * (safe & robust) - 1 * (broken & ledger.smallest()))
    answer = torch.where(swapped, preferred.answer, ledger.answer)
    clean, attacked = _outcomes(ledger, answer, evaluated=ledger.clean_wrong | broken | robust)
    sizes, answers, forward, backward = (own.tolist() for own in (ledger.size, answer, ledger.forward, ledger.backward))
    aimed, hit = ([], []) if hits is None else (hits.open.tolist(), hits.broken().tolist())
    rows = [
        Row(
            row=int(numbers[index]),
            label=case.label_name(case.labels[position]),
            status=status[index],
            size=sizes[index] if sizes[index] < np.inf else None,
            finder=ledger.finder[index],
            broken_by=ledger.breaker[index],
            answer=case.class_name(answers[index]) if sizes[index] < np.inf else "",
            forward=forward[index],
            backward=backward[index],
            target="" if case.goals is None else case.class_name(case.goals[position]),
            target_hit=hit[index] if aimed and aimed[index] and status[index] != "unevaluated" else None,
            clean=clean[index],
            attacked=attacked[index],
            proof=proof[index],
        )
        for index, position in enumerate(range(shard.start, shard.stop))
    ]
    unusable, narrow = ledger.unusable & ~broken & ~ledger.clean_wrong, ledger.narrow & robust
    unfinished = ledger.open & ~broken & ~robust
    return LedgerRows(
        rows, arrays, *(numbers[flags.cpu().numpy()].tolist() for flags in (unusable, narrow, unfinished))
    )


def _outcomes(ledger: Ledger, answer: Tensor, evaluated: Tensor) -> tuple[list[Outcome], list[Outcome]]:
    """Each row's clean outcome, and its worst under attack: an accepted error, or else a rejection."""
    rejection, clean = (
        ledger.case.target.reject_column,
        torch.where(ledger.clean_rejected, 2, ledger.clean_wrong.long()),
    )
    unbroken = torch.where(ledger.rejected & (clean == 0), 2, clean)
    attacked = torch.where(
        ledger.broken(), torch.where(answer == (-1 if rejection is None else rejection), 2, 1), unbroken
    )
    shown = evaluated & (rejection is not None)
    return _named(get_args(Outcome), clean.where(shown, 3)), _named(get_args(Outcome), attacked.where(shown, 3))


def _named(names: tuple[Any, ...], codes: Tensor) -> list[Any]:
    return [names[code] for code in codes.tolist()]
