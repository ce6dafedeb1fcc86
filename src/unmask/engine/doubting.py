"""What an allocator's work at the budget says about the rows that still stand. core/doubt.py has the estimate."""

from collections.abc import Sequence

import torch
from torch import Tensor

from unmask.attacks.arms.goal import Gauge, Goal
from unmask.core.doubt import shortfalls
from unmask.core.stage import Through
from unmask.engine.allocate import Allocator
from unmask.engine.audit import Audit
from unmask.engine.jobs import Outcome
from unmask.threats.searches import FEW_FEATURES

HIGH = 0.9  # the quantile, over rows, by which the searches are judged
UNTRIED, DISAGREEMENT = 2.0, 0.7  # the weights of what further tries gained, and of the spread among restarts
SPARSE_DISAGREEMENT = 10  # times the least reach
UNTESTED = "the test of the searches"  # the source of the doubt that planted examples can lift
STAND_IN_REACH = 1.0  # it may find only half of what there is

# Without gradients:
LATE_SHARE, LONG_SHARE = 0.6, 0.5  # of a row's own queries, and of those that it could count on
SETTLED_GAIN = 0.02  # of all that was achieved, at most, in that late share
QUERIES_TO_COVER = 30  # for each feature
COVERED_REACH, QUERY_REACH = 0.25, 3.0


def note_margins(allocator: Allocator, audit: Audit) -> None:
    """For searches along gradients. Their reach is the effort's least, and more where restarts disagree."""
    (goal,) = allocator.goals
    ledger, rows, disagreement = goal.shard.ledger, goal.open_rows(), 0.0
    least = torch.full_like(ledger.size[rows], torch.nan)
    for gauge in {outcome.job.arm.gauge for outcome in allocator.outcomes} - {Gauge.SIZE}:
        outcomes = [outcome for outcome in allocator.outcomes if outcome.job.arm.gauge is gauge]
        clean, left = goal.clean_margins(gauge), goal.gaps(gauge, ledger.every_row())
        opened = _lowest([each for each in outcomes if each.job.is_opening], clean)
        retried = _lowest([each for each in outcomes if not each.job.is_opening], clean).isfinite()
        # A row that had no further try might have gained as much from one as others did.
        chosen = _lowest([each for each in outcomes if not (each.job.is_opening or each.job.is_last)], clean)
        gain = _high(((opened - chosen).clamp(min=0) / (clean - opened))[chosen.isfinite() & (opened > 0)])
        shortfall = shortfalls(clean[rows], left[rows]) - UNTRIED * gain * ~retried[rows]
        least = least.fmin(shortfall.clamp(min=0))
        disagreement = max(disagreement, _high(_spread(outcomes, clean, left)[rows]))
    least_reach, weight = goal.shard.effort.least_reach, DISAGREEMENT
    if FEW_FEATURES in goal.shard.case.threat.searches:  # where maxima lie far apart, and short searches visit few
        weight = max(weight, SPARSE_DISAGREEMENT * least_reach)
    reach = least_reach + weight * disagreement
    if audit.gradient_is_exact:
        ledger.doubt.say("gradients", "gradient", rows, least, reach)
    else:
        ledger.doubt.say("gradients", "stand-in", rows, least, reach + STAND_IN_REACH)


def _lowest(outcomes: Sequence[Outcome], like: Tensor) -> Tensor:
    lowest = torch.full_like(like, torch.inf)
    for outcome in outcomes:
        lowest[outcome.job.rows] = lowest[outcome.job.rows].minimum(outcome.reached)
    return lowest


def _spread(outcomes: Sequence[Outcome], clean: Tensor, left: Tensor) -> Tensor:
    """How far each row's usual restart ended above its best, as a share of the drop. It is NaN without two."""
    restarts = [outcome for outcome in outcomes if not outcome.job.arm.refines]
    margins = clean.new_full((len(clean), len(restarts) + 1), torch.nan)
    for column, outcome in enumerate(restarts):
        margins[outcome.job.rows, column] = outcome.reached
    margins = margins.masked_fill(margins.isinf(), torch.nan)
    lowest = margins.nan_to_num(torch.inf).amin(1)
    spread = (margins.nanquantile(0.5, dim=1) - lowest) / (clean - left)
    return spread.masked_fill((~margins.isnan()).sum(1) < 2, torch.nan)


def _high(shares: Tensor) -> float:
    shares = shares[shares.isfinite() & (shares >= 0)]
    return float(shares.quantile(HIGH)) if len(shares) else 0


def note_convergence(allocator: Allocator) -> None:
    """For searches without gradients. A row is in doubt unless they once got somewhere, and then no further."""
    (goal,) = allocator.goals
    ledger, rows = goal.shard.ledger, goal.open_rows()
    is_covered = goal.queries >= QUERIES_TO_COVER * goal.shard.case.space.features
    has_slopes = any(outcome.job.arm.route.through is Through.DIFFERENCES for outcome in allocator.outcomes)
    is_settled, is_moving = torch.full_like(ledger.open, has_slopes), torch.zeros_like(ledger.open)
    shortfall = ledger.size / goal.eps - 1
    for gauge in {outcome.job.arm.gauge for outcome in allocator.outcomes}:
        gain, had_long_try = _gain_of_long_tries(goal, gauge, allocator.outcomes)
        achieved = torch.ones_like(gain)  # sizes are logarithms, so their gain is a share already
        if gauge is not Gauge.SIZE:
            clean, left = goal.clean_margins(gauge), goal.gaps(gauge, ledger.every_row())
            achieved = clean - left
            moved = rows[achieved[rows] > 0]
            shortfall[moved] = shortfall[moved].minimum(shortfalls(clean[moved], left[moved]))
        is_settled |= had_long_try & (achieved > 0)
        is_moving |= gain > SETTLED_GAIN * achieved.clamp(min=0)
    has_converged = is_settled & ~is_moving & (shortfall.isfinite() | is_covered)
    reach = COVERED_REACH if is_covered or has_slopes else QUERY_REACH
    ledger.doubt.say("queries", "queries", rows, shortfall.masked_fill(~has_converged, 0)[rows], reach)


def _gain_of_long_tries(goal: Goal, gauge: Gauge, outcomes: Sequence[Outcome]) -> tuple[Tensor, Tensor]:
    """What the later half or so of each row's queries gained, and whether that was enough to tell by."""
    outcomes = [outcome for outcome in outcomes if outcome.job.arm.gauge is gauge]
    gain, later, total = (torch.zeros_like(goal.shard.ledger.size) for _ in range(3))
    for outcome in outcomes:
        total[outcome.job.rows] += outcome.job.length
    for outcome in reversed(outcomes):
        rows = outcome.job.rows
        is_late = later[rows] < LATE_SHARE * total[rows]
        gain[rows] += is_late * (outcome.began.state - outcome.reached).nan_to_num(0, 0, 0).clamp(min=0)
        later[rows] += outcome.job.length
    return gain, total >= LONG_SHARE * max(goal.queries, goal.shard.effort.queries / 2)
