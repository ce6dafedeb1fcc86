"""The expected accuracy of a random target, under the most damaging change found for each row."""

from typing import Any

import torch
from torch import Tensor

from unmask.attacks.runner import Runner
from unmask.attacks.smoothed_ascent import AscentToEnd
from unmask.core.case import Case
from unmask.core.judge import answers, clean_error, fooled_share
from unmask.core.ledger import Ledger
from unmask.core.results import ShardResult
from unmask.options import Options
from unmask.schedule.adversary import Adversary

SCORING_DRAWS = 64
SELECTING = 4  # a candidate is chosen on this many times fewer draws


def scoring_draws(case: Case[Any]) -> int:
    """The draws on which each row is scored: fewer at quick effort, and where each costs a whole batch."""
    if not case.settles_votes:
        return SCORING_DRAWS
    is_quick = isinstance(case.setup, Options) and case.setup.effort == "quick"
    return SCORING_DRAWS // (4 if case.target.batching.company_rows else 2 if is_quick else 1)


def expected_accuracy(runner: Runner, adversary: Adversary, result: ShardResult, *proposed: Tensor) -> Ledger | None:
    """Records each row's share of right draws, clean and attacked. Returns a ledger of the changes that were scored.

    The candidate is chosen on some draws and scored on others, so that a lucky draw cannot flatter the attack.
    """
    ledger, case, recipe = runner.ledger, runner.ledger.case, adversary.recipe
    if not case.target.random or recipe.random_search is None:
        return None
    eps, rows = case.threat.eps, (ledger.open | ledger.clean_wrong).nonzero()[:, 0]
    threat, untouched = case.threat, case.threat.untouched(ledger.x, case.space)
    candidates = [untouched, torch.where(ledger.broken()[:, None], ledger.example, untouched)]
    if len(rows) and eps:  # the smallest example lies on the boundary; this one uses the whole budget
        steps, with_gradients = adversary.default_preset.main.rounds[0][0], runner.oracle.access == "gradients"
        search = AscentToEnd(steps=steps) if with_gradients else recipe.random_search(queries=10 * steps)
        start = (candidates[1] - ledger.x)[rows] if recipe.in_input_space else None
        trial = search.attempt(runner, rows, eps, start=start, stop_early=False)
        candidates.append(untouched.index_copy(0, rows, threat.settle(trial.point, ledger.x[rows], eps, case.space)))
    candidates += proposed
    draws = scoring_draws(case)

    def error(x: Tensor, draws: int) -> Tensor:
        return fooled_share(case.target, answers(case.target, x, ledger.labels, draws), ledger.labels)

    best = torch.stack([error(ledger.inputs_of(codes), draws // SELECTING) for codes in candidates]).argmax(0)
    chosen = torch.stack(candidates)[best, torch.arange(len(best), device=best.device)]
    strongest = ledger.blank()
    strongest.offer(rows, chosen[rows], "strongest")
    ledger.absorb(strongest)
    clean = clean_error(case, answers(case.target, ledger.x, ledger.labels, draws), ledger.labels)
    attacked = error(ledger.inputs_of(chosen), draws)
    if case.excused != case.target.harmless_column:  # a clean rejection is an error, and no attack takes that back
        attacked = torch.maximum(clean, attacked)
    result.arrays["shares right"] = (1 - torch.stack([clean, attacked], 1))[~ledger.unusable].cpu().numpy()
    return strongest
