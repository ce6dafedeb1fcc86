"""A running Jacobian of the scores, for an attacker with few queries.

Each round measures a few directions, and corrects what is remembered of every rival class's slope by Kaczmarz's
update. The memory is that of Bandits (Ilyas et al. 2019). It then steps towards the class that the slopes put nearest.
"""

import math
from types import SimpleNamespace

import torch
from torch import Tensor

from unmask.attacks.batch import SearchBatch
from unmask.attacks.calls import Steps
from unmask.attacks.probes import Probes
from unmask.core.shard import Shard
from unmask.targets.base import Target
from unmask.threats.solvers import TINY

RIVALS = 9
MEMORY, WAVE_MEMORY = 0.985, 0.993  # what is kept of the slopes in each round, and of having measured a wave
FIRST_STEP, SLOWING = 1.3, 20  # of the budget; and the rounds after which it has halved
# A probe's length, as a share of the longest change within the budget.
FINE, COARSE, LONGEST = 0.03, 0.4, 2.0
LENGTHENING, SMOOTHING = 12, 0.8  # rounds after which fine probes have doubled, and the length at which that ends
MOST_UNMOVED = 0.25  # of a round's answers; with more, the probes are made longer
LEAST_LEVELS = 0.7  # by which a probe moves a typical feature on a grid, or it would round away


class RunningJacobian:
    """Keeps each row's slopes and its point from one stretch to the next."""

    name, rule = "jacobian", "running Jacobian from probes along a learnt spectrum"

    def __init__(self, shard: Shard, surrogate: Target | None) -> None:
        x, rows, target = shard.ledger.x, shard.ledger.every_row(), shard.case.target
        self.probes = Probes(shard, surrogate, WAVE_MEMORY)
        is_one_number = shard.ledger.goals is not None or target.reader.top_k == 1
        self.rivals = shard.rivals_by_score[:, : 0 if is_one_number else RIVALS]
        is_blunt = target.coarse or target.random or target.precision > torch.finfo(torch.float32).eps
        self.kept = SimpleNamespace(
            slopes=x.new_zeros(len(x), 1 + self.rivals.shape[1], x.shape[1]),
            length=x.new_full((len(x), 1), COARSE if is_blunt else FINE),
            rounds=x.new_zeros(len(x), 1),
            delta=torch.zeros_like(x),
            leads=self._leads(shard.oracle, shard.clean_scores, rows, *shard.ledger.aim(rows)).to(x),
        )

    def search(self, batch: SearchBatch, queries: int, moved: Tensor) -> Steps[None]:
        """One stretch. The lanes that another search has `moved` go on from the batch's start."""
        assert batch.start is not None
        state = batch.track(rows=batch.rows, **{name: values[batch.rows] for name, values in vars(self.kept).items()})
        lanes = moved.nonzero()[:, 0]
        if len(lanes):
            state.delta[lanes], state.leads[lanes] = yield from self._ask(batch, batch.start[lanes], lanes, True)
        for _ in batch.steps(self.probes.rounds_within(queries - bool(len(lanes)))):
            yield from self._measure(batch, state)
            yield from self._step(batch, state)
        for name, values in vars(self.kept).items():
            values[state.rows] = getattr(state, name)

    def _measure(self, batch: SearchBatch, state: SimpleNamespace) -> Steps[None]:
        probes, waves = self.probes.draw(batch, state.delta, state.rounds)
        count = probes.shape[1]
        # A row that lasts may be caught in a ripple of the loss, which longer probes see past.
        state.length = state.length.maximum((FINE * (1 + (state.rounds / LENGTHENING).square())).clamp(max=SMOOTHING))
        # Either way and never the same, so that curvature cancels and no query repeats an earlier one.
        draws = probes.new_empty(len(batch), count, 1).uniform_(-1, 1, generator=batch.generator)
        lengths = _probe_length(batch, state.length)[..., None] * (1 + draws.abs() / 4).copysign(draws)
        tried = state.delta[:, None] + probes.mul_(lengths)
        reached, leads = yield from self._ask(batch, tried.flatten(0, 1), batch.all_lanes().repeat_interleave(count))
        moves = reached.view_as(tried) - state.delta[:, None]
        rises = (leads.view(len(batch), count, -1) - state.leads[:, None]).nan_to_num(0, 0, 0)
        _correct(state.slopes.mul_(MEMORY), moves, rises)
        self.probes.spectrum.learn_powers(waves, rises[:, count - waves.shape[1] :].square().mean(2))
        unmoved = (rises == 0).all(2).to(rises).mean(1, keepdim=True)
        state.length = torch.where(unmoved > MOST_UNMOVED, 2 * state.length, state.length).clamp(max=LONGEST)

    def _step(self, batch: SearchBatch, state: SimpleNamespace) -> Steps[None]:
        region, is_linf = batch.region, batch.norm.order == math.inf
        reach = region.radius * state.slopes.norm(1 if is_linf else 2, dim=2)
        hoped_for = state.leads + reach - (state.slopes @ state.delta[..., None])[..., 0]
        slope = state.slopes[batch.all_lanes(), hoped_for.nan_to_num(-torch.inf).argmax(1)]
        if is_linf:  # a sign would trust the features of which little is known as much as the others
            move = region.radius * slope / slope.abs().mean(1, keepdim=True).clamp(min=TINY)
        else:
            move = batch.threat.direction(slope, state.delta, region)
        state.rounds += 1
        ahead = batch.project(state.delta + FIRST_STEP / (1 + state.rounds / SLOWING) * move)
        reached, leads = yield from self._ask(batch, ahead, batch.all_lanes(), True)
        _correct(state.slopes, (reached - state.delta)[:, None], (leads - state.leads).nan_to_num(0, 0, 0)[:, None])
        state.delta, state.leads = reached, leads

    def _ask(
        self, batch: SearchBatch, delta: Tensor, lanes: Tensor, is_candidate: bool = False
    ) -> Steps[tuple[Tensor, Tensor]]:
        """Returns the changes as they were sent, and the leads there."""
        sent, scores = yield from batch.scores_at(delta, lanes, is_candidate=is_candidate)
        goals = None if batch.goals is None else batch.goals[lanes]
        return sent, self._leads(batch.oracle, scores, batch.rows[lanes], batch.labels[lanes], goals).to(sent)

    def _leads(self, oracle: Target, scores: Tensor, rows: Tensor, labels: Tensor, goals: Tensor | None) -> Tensor:
        """What the attacker wants above 0: the margin turned round, and each rival's lead over the label."""
        scores = oracle.attacker_scores(scores, labels)
        margins = oracle.criterion.margin(scores, labels, goals)
        scores, labels = oracle.criterion.as_classes(scores, labels)
        leads = scores.gather(1, self.rivals[rows]) - scores.gather(1, labels[:, None])
        return torch.cat([-margins[:, None], leads], 1)


def _probe_length(batch: SearchBatch, share: Tensor) -> Tensor:
    space = batch.region.space
    root = math.sqrt(space.features)
    length = share * batch.region.radius * (root if batch.norm.order == math.inf else 1)
    return length.clamp(min=LEAST_LEVELS * root * float(space.level_step.max())) if space.levels else length


def _correct(slopes: Tensor, moves: Tensor, rises: Tensor) -> None:
    """Changes the slopes by the least that explains these rises."""
    scale = moves.norm(dim=2).amax(1).clamp(min=TINY)[:, None, None]
    moves, rises = moves / scale, rises / scale
    overlaps = moves @ moves.mT + 0.01 * torch.eye(moves.shape[1]).to(moves)
    slopes.baddbmm_(torch.linalg.solve(overlaps, rises - moves @ slopes.mT).mT, moves).nan_to_num_(0, 0, 0)
