"""A second diagnosis, for rows of a shard on which the first, made on a few others, does not hold."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from unmask.attacks.runner import Runner
from unmask.checks import places
from unmask.checks.checklist import Checklist
from unmask.checks.symptoms import check_symptoms
from unmask.gradients import operations as ops
from unmask.gradients.diagnosis import Diagnosis
from unmask.gradients.proxy import Guided
from unmask.gradients.sample import POINTS
from unmask.targets.base import Target

STEP = 0.1  # of the budget


def second_diagnosis(
    runner: Runner,
    target: Target,
    rows: Tensor,
    first: Diagnosis,
    first_rows: Tensor,
    diagnose: Callable[[Tensor, Tensor], Diagnosis],
) -> Diagnosis | None:
    """Diagnoses the suspect ones among `rows`. Returns that with its new errors, or None if it shows nothing new."""
    if not len(rows):
        return None
    ledger, branching = runner.ledger, _on_new_branches(target, runner.ledger.x, rows, first_rows)
    if not len(suspects := branching if len(branching) else _with_symptoms(runner, rows, first)):
        return None
    second, failed = diagnose(ledger.x[suspects], ledger.labels[suspects]), Checklist()
    assert second.before is not None and second.after is not None
    # Rows that were picked for their symptoms have them again, which says nothing new.
    if unsound := len(branching) and not second.after.trusted:
        check_symptoms(failed, second.before, second.after)
    known = {(found.file, found.line) for found in first.findings if found.severity == "error"}
    new = [found for found in second.findings if found.severity == "error" and (found.file, found.line) not in known]
    has_news = new or unsound or (second.proxies and not first.proxies)
    return replace(second, findings=[*failed.findings, *new]) if has_news else None


class _Lines(TorchFunctionMode):
    """Collects the lines that compute something. A branch for no rows computes nothing."""

    def __init__(self) -> None:
        super().__init__()
        self.seen: set[places.Place] = set()

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **kwargs or {})
        if any(tensor.numel() for tensor in ops.tensors_in(result)):
            self.seen.add(places.here())
        return result


def _lines(target: Target, x: Tensor) -> set[places.Place]:
    lines = _Lines()
    with lines:
        target.scores(x)
    return lines.seen


def _on_new_branches(target: Target, x: Tensor, rows: Tensor, diagnosed: Tensor) -> Tensor:
    """Returns some of the rows that take the model through lines which the `diagnosed` inputs do not reach."""
    found, pending = rows[:0], [rows]
    known = _lines(target, diagnosed)
    while pending and len(found) < POINTS // 3:
        if _lines(target, x[part := pending.pop()]) - known:
            if len(part) == 1:
                found = torch.cat([found, part])
            else:
                pending += part.chunk(2)
    return found


def _with_symptoms(runner: Runner, rows: Tensor, diagnosis: Diagnosis) -> Tensor:
    """Returns the rows on which a small step along the gradient gains nothing, if some repair is left to try."""
    if not diagnosis.untried:
        return rows[:0]
    if isinstance(runner.oracle, Guided):  # whose margin stands still once the proxy is fooled
        return rows[:0]
    oracle, case, labels = runner.oracle, runner.ledger.case, runner.ledger.labels[rows]
    x, margin = runner.ledger.x[rows], runner.oracle.criterion.margin
    _, before, gradient = oracle.gradient(x, lambda scores, _, part: margin(scores, labels[part]))
    moved = case.space.clip(x - STEP * case.threat.per_feature(case.space) * gradient.nan_to_num(0).sign())
    return rows[~(margin(oracle.scores(moved), labels) < before)]
