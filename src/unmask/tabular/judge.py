"""The only place that decides whether a changed row counts. It reads the row itself, and asks the unmodified model."""

from typing import NamedTuple

import numpy as np
import torch

from unmask.data.npz import Array
from unmask.ledger.judge import DRAWS, PULL_BACK, answers, contest, fooled, fooled_share
from unmask.tabular.case import TableCase
from unmask.tabular.constraints import Constraints, differs
from unmask.targets.base import unusable

LAST_DIGITS = 1e-13  # readers of CSV differ by this share of a number


class Answers(NamedTuple):
    margin: Array  # below 0 where the attacker has won; NaN where the scores are not finite
    wrong: Array
    clear: Array  # wrong, and by enough to replay elsewhere
    column: Array


def ask(case: TableCase, rows: Array, labels: Array) -> Answers:
    target, own = case.target, torch.from_numpy(labels)
    answered = target.scores(torch.from_numpy(rows))
    scores, goals = target.facing(answered, own), goals_of(case, own)
    (ahead, behind), wrong = contest(scores, own, goals), fooled(scores, own, goals)
    margin = (ahead - behind).double().masked_fill_(unusable(scores), torch.nan)
    clear = wrong & ((margin < -target.tolerance(behind)) | (margin == 0))
    return Answers(margin.numpy(), wrong.numpy(), clear.numpy(), answered.argmax(1).numpy())


def wrong_alone(case: TableCase, rows: Array, labels: Array) -> Array:
    """With a call for each row, as a service gets them."""
    return np.array([ask(case, rows[[at]], labels[[at]]).wrong[0] for at in range(len(rows))], bool)


def goals_of(case: TableCase, labels: torch.Tensor) -> torch.Tensor | None:
    return None if case.goal is None else torch.full_like(labels, case.goal)


def share_wrong(case: TableCase, rows: Array, labels: Array, draws: int, harmless: int | None) -> tuple[Array, Array]:
    """Over fresh draws, with the most common answer."""
    answered, own = answers(case.target, torch.from_numpy(rows), draws), torch.from_numpy(labels)
    return fooled_share(answered, own, goals_of(case, own), harmless).numpy(), answered.mode(0).values.numpy()


def confirm(
    case: TableCase, constraints: Constraints, originals: Array, rows: Array, labels: Array, tied: Array
) -> Array:
    """Of rows that the model has just got wrong, clearly or by a tie."""
    counts = ~np.any(list(constraints.faults(originals, rows).values()), 0)
    if case.target.random:
        return np.asarray(counts & (share_wrong(case, rows, labels, DRAWS, case.target.shield)[0] > 0.5))
    real = np.zeros(rows.shape[1], bool)
    real[[number.column for number in constraints.numbers if number.feature.type == "real"]] = True
    inexact = differs(rows, originals) & ((rows != rows.round()) | (real & tied[:, None]))
    if len(at := np.flatnonzero(counts & inexact.any(1))):
        no_margin = tied[at, None] | case.target.reader.labels_only | (case.target.reject_column is not None)
        with np.errstate(invalid="ignore"):
            change = np.where(inexact[at], np.nan_to_num(rows[at] - originals[at], posinf=0, neginf=0), 0)
        nudge = LAST_DIGITS * np.where(inexact[at], np.abs(rows[at]), 0) * np.sign(change)
        nearby = np.concatenate([rows[at] + nudge, rows[at] - nudge - PULL_BACK * no_margin * real * change])
        counts[at] = ask(case, nearby, np.tile(labels[at], 2)).wrong.reshape(2, -1).all(0)
    return np.asarray(counts)
