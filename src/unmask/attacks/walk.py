"""A walk along the boundary, for an attacker who sees only labels.

HopSkipJump throws each estimate of the normal away, and bisects back to the boundary after every step. Here each answer
corrects both a heading and a radius, so the walk builds on all earlier ones, as GeoDA does (Rahmati et al. 2020).
Probes come in pairs, the sum and the difference of two waves. That measures as much as the two would alone, and also
shows which is the stronger.
"""

import math
from types import SimpleNamespace

import torch
from torch import Tensor

from unmask.attacks.batch import SearchBatch
from unmask.attacks.calls import Steps
from unmask.attacks.probes import Probes, along
from unmask.core.shard import Shard
from unmask.targets.base import Target
from unmask.threats.lp import unit

SWAY = 0.6  # a probe's length beside a heading of length 1
TRUST = 20  # the answers that the first heading is worth
WAVE_MEMORY = 0.96  # one answer says little, so a wave is soon asked about again
SLOWEST_TURN = 0.03
PULL = 0.2  # by which an answer changes the logarithm of the radius, as a share of the turn
DRIFT = 0.45  # an answer is expected to bring the boundary nearer by this share of the turn's square
NEAR = 1.12  # in budgets: a heading that seems to need less is tried at the budget
LOST = 2.5  # in budgets, beyond which other headings are tried
FINAL_SHARPNESS = 4.0  # times that of the probes
SHARPNESS, SHARPENING = 5.0, 1.3  # under L∞, and by how much a softer start catches up in each round
FAR, BOLDEST = 1.8, 2.0  # beyond so many budgets the turns grow, by up to so many times
STRAYED, DOUBT, CARE, LEAST_BOLDNESS = 1.35, 1.1, 0.6, 0.2
BISECTIONS = 4


class Walk:
    """Keeps each row's heading and radius from one stretch to the next."""

    name, rule = "walk", "each answer turns the heading and corrects the radius; probes along a learnt spectrum"

    def __init__(self, shard: Shard, surrogate: Target | None) -> None:
        x = shard.ledger.x
        self.probes = Probes(shard, surrogate, WAVE_MEMORY)
        self.kept = SimpleNamespace(
            heading=torch.zeros_like(x),
            radius=x.new_zeros(len(x), 1),  # 0 until the row has a start
            sharpness=x.new_full((len(x), 1), SHARPNESS),
            inward=x.new_full((len(x), 1), 0.88),  # the share of the radius that the heading alone needs
            best_heading=torch.zeros_like(x),  # at the end of the round with the smallest radius
            best_radius=x.new_full((len(x), 1), torch.inf),
            boldness=x.new_ones(len(x), 1),
            rounds=x.new_zeros(len(x), 1),
        )

    def has_started(self, rows: Tensor) -> Tensor:
        started: Tensor = self.kept.radius[rows, 0] > 0
        return started

    def search(self, batch: SearchBatch, queries: int, moved: Tensor, starts: list[Tensor]) -> Steps[None]:
        """One stretch. The lanes that another search has `moved` go on from the batch's start.

        The others begin, if they have not yet, along the best of `starts`. The first of those is known to be wrong.
        """
        assert batch.start is not None
        state = batch.track(rows=batch.rows, **{name: values[batch.rows] for name, values in vars(self.kept).items()})
        _head_for(batch, state, batch.start, moved)
        if starts:
            yield from _begin(batch, state, starts, queries)
        if starts and self.probes.surrogate is not None:  # a transfer that nearly succeeds is worth many answers
            way = (state.radius / batch.region.radius).log().clamp(LEAST_BOLDNESS, 1)
            state.boldness = torch.where(state.rounds == 0, way, state.boldness)
        for _ in batch.steps(self.probes.rounds_within(queries - _spent(batch))):
            _keep_to_best(state)
            yield from self._round(batch, state)
        for name, values in vars(self.kept).items():
            values[state.rows] = getattr(state, name)

    def _round(self, batch: SearchBatch, state: SimpleNamespace) -> Steps[None]:
        order, farthest = batch.norm.order, _farthest(batch)
        here = along(state.heading, state.radius, batch.region, order, state.sharpness)
        probes, waves = self.probes.draw(batch, here, state.rounds)
        pairs = probes.shape[1] // 2
        if pairs:
            first, second = probes[:, 0 : 2 * pairs : 2], probes[:, 1 : 2 * pairs : 2]
            probes = torch.stack([first + second, first - second], 2).flatten(1, 2)
        # At random, so that a radius which is off favours neither wave.
        signs = probes.new_empty(*probes.shape[:2], 1).bernoulli_(generator=batch.generator) * 2 - 1
        turn = (TRUST + (state.rounds + 0.5) * probes.shape[1]).rsqrt().clamp(min=SLOWEST_TURN)
        if batch.region.radius.all():  # a heading that ends far beyond the budget is worth less
            turn *= (state.radius / batch.region.radius / FAR).sqrt().clamp(1, BOLDEST)
        turn *= state.boldness
        answers = []
        for probe in probes.mul_(signs).unbind(1):
            probe = unit(probe - (probe * state.heading).sum(1, keepdim=True) * state.heading)
            tried = along(state.heading + SWAY * probe, state.radius, batch.region, order, state.sharpness)
            _, wins = yield from batch.evaluate(tried)
            answers.append(2 * wins[:, None].to(turn) - 1)
            state.heading = unit(state.heading + turn * answers[-1] * probe)
            state.radius = (state.radius * (-turn * (PULL * answers[-1] + DRIFT * turn)).exp()).clamp(max=farthest)
        yield from _try_heading(batch, state, probes[:, 0])
        state.rounds += 1
        state.sharpness = (SHARPENING * state.sharpness).clamp(max=SHARPNESS)

        duels = waves.shape[1] // 2
        if duels:
            slopes = (torch.stack(answers, 1) * signs)[:, -2 * duels :, 0]
            agree = slopes[:, 0::2] == slopes[:, 1::2]
            self.probes.spectrum.learn_duels(waves[:, 0 : 2 * duels : 2], waves[:, 1 : 2 * duels : 2], agree)


def _keep_to_best(state: SimpleNamespace) -> None:
    """A lane that has lost ground turns too far for what its heading is worth. It goes back, and on with more care."""
    is_best, has_strayed = state.radius < state.best_radius, state.radius > STRAYED * state.best_radius
    state.best_heading = torch.where(is_best, state.heading, state.best_heading)
    state.heading = torch.where(has_strayed, state.best_heading, state.heading)
    # A radius can be small by chance, so the best one is believed less each time.
    state.best_radius = torch.where(has_strayed, DOUBT * state.best_radius, state.radius.minimum(state.best_radius))
    state.radius = torch.where(has_strayed, state.best_radius, state.radius)
    state.boldness = torch.where(has_strayed, CARE * state.boldness, state.boldness).clamp(min=LEAST_BOLDNESS)


def _spent(batch: SearchBatch) -> float:
    return float(batch.best.forward.double().mean())


def _farthest(batch: SearchBatch) -> float:
    return batch.norm.diameter(batch.region.space) / (1 if batch.norm.order == math.inf else 2)


def _head_for(batch: SearchBatch, state: SimpleNamespace, change: Tensor, chosen: Tensor) -> None:
    """Gives the chosen lanes the heading, radius and sharpness that make exactly this change."""
    size = batch.threat.size(change)[:, None]
    chosen = chosen & (size[:, 0] > 0)
    state.heading[chosen], state.radius[chosen] = unit(change)[chosen], size[chosen]
    typical = change.norm(dim=1, keepdim=True) / math.sqrt(change.shape[1])
    state.sharpness[chosen] = (typical / size)[chosen]


def _begin(batch: SearchBatch, state: SimpleNamespace, starts: list[Tensor], queries: int) -> Steps[None]:
    """Gives each lane that has not walked yet the start along which the model errs soonest."""
    new, blank = state.rounds[:, 0] == 0, state.radius[:, 0] == 0
    state.heading[blank], state.radius[blank] = unit(batch.region.normal(batch.generator))[blank], _farthest(batch)
    for start in starts:
        if _spent(batch) + 1 + BISECTIONS > queries:
            break
        lanes = (new & start.any(1) & (batch.best.size > batch.region.radius[:, 0])).nonzero()[:, 0]
        lanes = lanes[(yield from _is_wrong(batch, state, start[lanes], state.radius[lanes], lanes))]
        state.heading[lanes] = unit(start[lanes])
        yield from _bisect(batch, state, lanes)
    # A target class may hold only at the very row that has it.
    lost = blank & ~batch.best.won & starts[0].any(1)
    _head_for(batch, state, starts[0], lost)
    if _spent(batch) + BISECTIONS <= queries:
        yield from _bisect(batch, state, lost.nonzero()[:, 0])


def _bisect(batch: SearchBatch, state: SimpleNamespace, lanes: Tensor) -> Steps[None]:
    low = torch.maximum(0.7 * batch.region.radius[lanes], state.radius[lanes] / 100)
    for _ in range(BISECTIONS):
        middle = (low * state.radius[lanes]).sqrt()
        wrong = yield from _is_wrong(batch, state, state.heading[lanes], middle, lanes)
        state.radius[lanes[wrong]] = middle[wrong]
        low = torch.where(wrong[:, None], low, middle)


def _is_wrong(
    batch: SearchBatch, state: SimpleNamespace, heading: Tensor, radius: Tensor, lanes: Tensor
) -> Steps[Tensor]:
    if not len(lanes):
        return lanes.bool()
    change = along(heading, radius, batch.region[lanes], batch.norm.order, state.sharpness[lanes])
    _, wins = yield from batch.evaluate(change, lanes)
    return wins


def _try_heading(batch: SearchBatch, state: SimpleNamespace, probe: Tensor) -> Steps[None]:
    """Without a probe's sway the model errs sooner. By how much is learnt from these very answers.

    A lane that is far away may be heading for the wrong class, so it tries the `probe` alone in its place.
    """
    radius, budget = state.inward * state.radius, batch.region.radius * (1 - 1e-6)
    is_lost = (radius > LOST * budget) & (budget > 0)
    ball = batch.region.with_radius(torch.where(radius < NEAR * budget, budget, radius))
    heading = torch.where(is_lost, unit(probe), state.heading)
    change = along(heading, ball.radius, ball, batch.norm.order, FINAL_SHARPNESS * state.sharpness)
    _, wins = yield from batch.evaluate(batch.threat.project(change, ball), within=ball)
    is_found = is_lost & wins[:, None]
    state.heading = torch.where(is_found, heading, state.heading)
    state.radius = torch.where(is_found, 0.8 * radius, state.radius)
    state.inward = (state.inward * torch.where(wins[:, None], 0.96, 1.02).masked_fill(is_lost, 1)).clamp(max=1)
