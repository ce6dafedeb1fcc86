"""The only place that decides whether an example counts. It asks the unmodified target."""

from typing import NamedTuple

import torch
from torch import Tensor

from unmask.ledger.case import Case
from unmask.targets.base import Target, unusable
from unmask.threats import Space

DRAWS = 51  # a random target is fooled when most of this many fresh draws are
SCREEN_DRAWS = 9
PULL_BACK = 1e-4  # without a margin to go by, an example must still work this much closer to its row


def contest(scores: Tensor, labels: Tensor, goals: Tensor | None) -> tuple[Tensor, Tensor]:
    """The score that the attacker must push down, and the one that must pass it."""
    column = (labels if goals is None else goals)[:, None]
    own = scores.gather(1, column)[:, 0]
    best_other = scores.scatter(1, column, -torch.inf).max(1).values  # max, not amax: ties must not split gradients
    return (own, best_other) if goals is None else (best_other, own)


def margin(scores: Tensor, labels: Tensor, goals: Tensor | None = None) -> Tensor:
    """Below 0 where the attacker has won."""
    ahead, behind = contest(scores, labels, goals)
    return ahead - behind


def fooled(scores: Tensor, labels: Tensor, goals: Tensor | None = None) -> Tensor:
    predicted = scores.argmax(1)
    return (predicted != labels if goals is None else predicted == goals) & ~unusable(scores)


def answers(target: Target, x: Tensor, draws: int) -> Tensor:
    """The predicted column on each of several fresh draws, (draws, rows); -1 where the scores are not finite."""
    calls = (target.scores(x) for _ in range(draws))
    return torch.stack([scores.argmax(1).masked_fill_(unusable(scores), -1) for scores in calls])


def fooled_share(answered: Tensor, labels: Tensor, goals: Tensor | None = None, harmless: int | None = None) -> Tensor:
    """`harmless` is a column that is no error, such as that of rejection."""
    wrong = (answered != labels) & (answered >= 0) & (answered != (-1 if harmless is None else harmless))
    return (wrong if goals is None else answered == goals).double().mean(0)


def in_space(examples: Tensor, space: Space) -> Tensor:
    """Finite, within the bounds, storable in the model's format, and on the grid if there is one."""
    legal = space.storable(space.on_grid(space.clip(examples)))
    return ((examples == legal) & examples.isfinite()).all(1)


class Ruling(NamedTuple):
    counts: Tensor
    narrow: Tensor  # fooled the target, but not by enough to replay elsewhere
    answer: Tensor


def confirm(case: Case, examples: Tensor, x: Tensor, labels: Tensor, goals: Tensor | None) -> Ruling:
    target, space = case.target, case.space

    def aim(rows: Tensor) -> tuple[Tensor, Tensor | None]:
        return labels[rows], None if goals is None else goals[rows]

    counts = in_space(examples, space)
    if target.random:
        answer = labels.clone()
        for draws, needed in ((SCREEN_DRAWS, 0.4), (DRAWS, 0.5)):
            if len(rows := counts.nonzero()[:, 0]):
                answered = answers(target, examples[rows], draws)
                counts[rows] = fooled_share(answered, *aim(rows), target.shield) > needed
                answer[rows] = answered.mode(0).values
        return Ruling(counts, torch.zeros_like(counts), answer)

    answered = target.scores(examples)
    scores = target.facing(answered, labels)
    wrong = counts & fooled(scores, labels, goals)
    ahead, behind = contest(scores, labels, goals)
    counts = wrong & (ahead - behind < -target.tolerance(behind))
    no_margin = wrong & ((ahead == behind) | target.reader.labels_only)
    if space.levels:
        counts |= no_margin
    # No margin shows how near a detector is to rejecting.
    elif len(rows := (no_margin | (counts & (target.reject_column is not None))).nonzero()[:, 0]):
        closer = target.scores(examples[rows].lerp(x[rows], PULL_BACK))
        counts[rows] = fooled(target.facing(closer, labels[rows]), *aim(rows))
    return Ruling(counts, wrong & ~counts, answered.argmax(1))
