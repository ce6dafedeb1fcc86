"""The expected accuracy of a random model, under the most damaging change found for each row."""

import torch
from torch import Tensor

from unmask.attacks.by_chance import random_search_for
from unmask.attacks.smoothed_ascent import AscentToEnd
from unmask.core.judge import answers, clean_error, fooled_share
from unmask.core.stage import Need
from unmask.engine.audit import Audit
from unmask.engine.step import Step
from unmask.threats.searches import ASCENT, IN_A_BALL, RANDOM_POINTS

SCORING_DRAWS = 64
SENDS = 10  # of one example, that an attacker is also granted; no more than the fewest scoring draws
SELECTING = 4  # a candidate is chosen on this many times fewer draws
QUERIES_PER_STEP = 10


def scoring_draws(audit: Audit) -> int:
    """The draws on which each row is scored. The default searches take fewer if quick, and where each costs a batch."""
    if audit.options.attack is not None:
        return SCORING_DRAWS
    if audit.judged.target.batching.company_rows:
        return SCORING_DRAWS // 4
    return SCORING_DRAWS // 2 if audit.options.effort == "quick" else SCORING_DRAWS


class ExpectedAccuracy(Step):
    """Records each row's share of right draws, clean and attacked.

    The change is chosen on some draws and scored on others, so that a lucky draw cannot flatter the attack.
    """

    name = "expected accuracy"
    kind = RANDOM_POINTS
    needs = (Need("a random model", lambda facts: facts.judge_is_random),)

    def close(self) -> None:
        shard, ledger, case = self.judged, self.judged.ledger, self.judged.case
        rows = (ledger.open | ledger.clean_wrong).nonzero()[:, 0]
        draws = scoring_draws(self.audit)
        candidates = self._candidates(rows)
        best = torch.stack([self._error(codes, draws // SELECTING) for codes in candidates]).argmax(0)
        chosen = torch.stack(candidates)[best, ledger.every_row()]

        strongest = ledger.blank()
        strongest.offer(rows, chosen[rows], "strongest")
        ledger.absorb(strongest)
        shard.notes.preferred = shard.notes.preferred or shard.notes.hits or strongest

        clean = clean_error(case, answers(case.target, ledger.x, ledger.labels, draws), ledger.labels)
        attacked = self._error(chosen, draws)
        if case.excused != case.target.harmless_column:  # a clean rejection is an error, and no attack takes that back
            attacked = torch.maximum(clean, attacked)
        shard.result.arrays.shares_right = (1 - torch.stack([clean, attacked], 1))[~ledger.unusable].cpu().numpy()

    def _candidates(self, rows: Tensor) -> list[Tensor]:
        shard, ledger = self.judged, self.judged.ledger
        threat, space, facts = shard.case.threat, shard.case.space, self.audit.facts
        untouched = threat.untouched(ledger.x, space)
        smallest = torch.where(ledger.broken()[:, None], ledger.example, untouched)
        candidates = [untouched, smallest]
        if len(rows) and self.eps:  # the smallest example lies on the boundary, and this one uses the whole budget
            steps = shard.effort.budget.steps[0]
            has_gradients = shard.oracle.access == "gradients" and facts.suits(ASCENT)
            search = AscentToEnd(steps=steps) if has_gradients else random_search_for(threat, QUERIES_PER_STEP * steps)
            start = (smallest - ledger.x)[rows] if facts.suits(IN_A_BALL) else None
            trial = search.attempt(shard, rows, self.eps, start=start, stop_early=False)
            candidates.append(
                untouched.index_copy(0, rows, threat.settle(trial.point, ledger.x[rows], self.eps, space))
            )
        if shard.notes.strongest is not None:
            candidates.append(shard.notes.strongest)
        return candidates

    def _error(self, codes: Tensor, draws: int) -> Tensor:
        ledger, target = self.judged.ledger, self.judged.case.target
        return fooled_share(target, answers(target, ledger.inputs_of(codes), ledger.labels, draws), ledger.labels)
