"""A line of rows.csv, and how a shard's ledger is turned into such lines and restored from them."""

from dataclasses import dataclass, fields
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from unmask.core.case import Case
from unmask.core.ledger import Ledger
from unmask.core.shard_arrays import Found
from unmask.data.npz import Array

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
    proof: Proof = ""  # that no example is within the budget, or that none is smaller
    doubtful: bool | None = None  # robust, but a stronger search may well break it; None before unmask 0.3

    @property
    def cells(self) -> tuple[object, ...]:
        """As `astuple` gives them, without its copy of each."""
        return tuple(getattr(self, column.name) for column in fields(self))


class LedgerRows(NamedTuple):
    """What remains of a ledger."""

    rows: list[Row]
    within: Found | None  # the examples within the budget
    beyond: Found | None
    by_gradients: Array | None
    unusable: list[int]
    narrow: list[int]
    unfinished: list[int]  # right before any attack, and yet unevaluated


def unevaluated(case: Case[Any], shard: slice) -> list[Row]:
    pairs = zip(case.numbers[shard].tolist(), case.labels[shard], strict=True)
    return [Row(number, case.label_name(label), "unevaluated", doubtful=False) for number, label in pairs]


def restore(ledger: Ledger, shard: slice, earlier: LedgerRows) -> None:
    """Take over what an earlier round of the same audit confirmed and proved, and the effort that it spent."""
    case = ledger.case
    numbers = case.numbers[shard]
    columns = {case.class_name(column): column for column in range(len(case.answer_names) + 2)}
    for found in filter(None, (earlier.within, earlier.beyond)):  # the second has the smallest, where both have one
        at = ledger.labels.new_tensor(np.searchsorted(numbers, found.rows))
        codes = torch.as_tensor(found.inputs if found.codes is None else found.codes).to(ledger.example)
        codes, at = codes[ledger.open[at]], at[ledger.open[at]]
        ledger.example[at] = codes
        ledger.size[at] = case.threat.measure(codes, ledger.x[at], case.space)
    if earlier.by_gradients is not None:
        ledger.note("by_gradients", ledger.open.new_tensor(earlier.by_gradients))
    ledger.note("unusable", ledger.open.new_tensor(np.isin(numbers, earlier.unusable)))
    ledger.note("narrow", ledger.open.new_tensor(np.isin(numbers, earlier.narrow)))
    cleared = ledger.open.new_tensor([row.status == "robust" and not row.doubtful for row in earlier.rows])
    ledger.doubt.say("an earlier round", "none", cleared.nonzero()[:, 0], torch.inf)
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

    status = _named({"clean_wrong": ledger.clean_wrong, "broken": broken, "robust": robust}, otherwise="unevaluated")
    proof = _named({"safe": safe & robust, "cheapest": broken & ledger.smallest()}, otherwise="")
    answer = torch.where(swapped, preferred.answer, ledger.answer)
    clean, attacked = _outcomes(ledger, answer, evaluated=ledger.clean_wrong | broken | robust)
    doubtful = (robust & ledger.doubtful()).tolist()
    sizes, answers = ledger.size.tolist(), answer.tolist()
    forward, backward = ledger.forward.tolist(), ledger.backward.tolist()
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
            doubtful=doubtful[index],
        )
        for index, position in enumerate(range(shard.start, shard.stop))
    ]

    def numbered(flags: Tensor) -> list[int]:
        return list(numbers[flags.cpu().numpy()].tolist())

    return LedgerRows(
        rows,
        within=_found(ledger, numbers, broken, codes),
        beyond=_found(ledger, numbers, beyond, ledger.example),
        by_gradients=ledger.by_gradients.cpu().numpy(),
        unusable=numbered(ledger.unusable & ~broken & ~ledger.clean_wrong),
        narrow=numbered(ledger.narrow & robust),
        unfinished=numbered(ledger.open & ~broken & ~robust),
    )


def _found(ledger: Ledger, numbers: Array, kept: Tensor, codes: Tensor) -> Found:
    hidden = codes[kept].cpu().numpy() if ledger.case.threat.hidden_variables else None
    return Found(numbers[kept.cpu().numpy()], ledger.inputs_of(codes)[kept].cpu().numpy(), hidden)


def _outcomes(ledger: Ledger, answer: Tensor, evaluated: Tensor) -> tuple[list[Outcome], list[Outcome]]:
    """Each row's clean outcome, and its worst under attack: an accepted error, or else a rejection."""
    rejection = ledger.case.target.reject_column
    if rejection is None:
        return [""] * len(answer), [""] * len(answer)
    broken = ledger.broken()
    clean = {"": ~evaluated, "rejected": ledger.clean_rejected, "wrong": ledger.clean_wrong}
    rejected_unbroken = ledger.clean_rejected | (ledger.rejected & ~ledger.clean_wrong)
    attacked = {
        "": ~evaluated,
        "rejected": torch.where(broken, answer == rejection, rejected_unbroken),
        "wrong": broken | ledger.clean_wrong,
    }
    return _named(clean, otherwise="correct"), _named(attacked, otherwise="correct")


def _named(flags: dict[str, Tensor], otherwise: str) -> list[Any]:
    """For each row, the first name whose flag is set."""
    return list(np.select([flag.cpu().numpy() for flag in flags.values()], [*flags], otherwise).tolist())
