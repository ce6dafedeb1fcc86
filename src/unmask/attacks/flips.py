"""Sign flips under L∞, for an attacker who sees only labels.

As in RayS (Chen and Gu 2020), a row keeps a pattern of signs and the radius at which the model errs along it, and takes
any flip that brings the boundary nearer. Three things save queries. The flips are tiles and not runs of the flat row.
A flip must gain about as much as the row's last ones did, so few are spent on bisection. And the signs of a wave may
replace the whole pattern, since some networks are far more sensitive to fine stripes than to any patchwork.
"""

from types import SimpleNamespace

import torch
from torch import Tensor

from unmask.attacks.batch import SearchBatch
from unmask.attacks.calls import Steps
from unmask.attacks.tiles import Tiles
from unmask.core.shard import Shard

# The gain that is asked of a flip, as a share of the radius.
MOST_ASKED, LEAST_ASKED = 0.04, 1e-4
USUAL_GAIN, LEARNING = 0.9, 0.3  # it moves so far towards this share of each gain
EASING = 0.96  # and falls with each flip that fails
FIRST_REACH, LONGER_REACH = 2, 3  # of the bisection: in asked gains, and from each probe to the next
WAVES_FROM = 14  # tiles; before that, a wave would beat a patchwork that has not shown what it can do
FEWEST_WAVES, MOST_WAVES = 4, 40  # that a row tries, as none or all of the rows have taken one
FIRST_WAVE_GAIN, WAVE_GAIN = 0.35, 0.05  # that a wave must make on a patchwork, and on another wave
SPREAD = 0.2  # of the features' changes, as a share of the way that is left to the budget


class Flips:
    """Keeps each row's signs and radius from one stretch to the next. Every lane asks one question at each step."""

    name, rule = "rays", "sign flips in ever smaller tiles, on the best of a few waves"

    def __init__(self, shard: Shard, *, is_exact: bool) -> None:
        x, space = shard.ledger.x, shard.case.space
        self.spectrum, self.tiles = shard.spectrum, Tiles(shard.spectrum)
        self.tried_waves = torch.zeros_like(x)
        self.kept = SimpleNamespace(
            signs=torch.ones_like(x),
            radius=x.new_full((len(x),), space.span),
            is_found=torch.zeros_like(shard.ledger.labels, dtype=torch.bool),  # the model errs at that radius
            asked=x.new_full((len(x),), MOST_ASKED),
            place=shard.notes.tiles_tried,
            idle=torch.zeros_like(shard.ledger.labels),  # flips since the last that paid
            wave=torch.zeros_like(shard.ledger.labels),  # on which the tiles lie; the first is constant
            waves_tried=torch.zeros_like(shard.ledger.labels),
            # While a flip that paid is being bisected:
            before=x.new_zeros(len(x)),
            low=x.new_zeros(len(x)),
            reach=x.new_zeros(len(x)),  # how far below the radius the next probe may lie; 0 once it is over
        )
        self.offsets = torch.empty_like(x[0]).uniform_(-1, 1, generator=shard.generator("dither"))
        self.half_level = 0.49 * space.level_step.to(x) if space.levels else x.new_zeros(1)
        self.spread = 0 if is_exact else SPREAD

    def begin_at(self, shard: Shard) -> None:
        """Goes on from the examples that the ledger has."""
        ledger, kept = shard.ledger, self.kept
        rows = (ledger.size.isfinite() & (ledger.size > 0)).nonzero()[:, 0]
        change = ledger.example[rows] - ledger.x[rows]
        # A feature that has not moved was pushed against its bound.
        is_down = (change < 0) | ((change == 0) & (ledger.x[rows] <= shard.case.space.lower.to(change)))
        kept.signs[rows] = 1 - 2 * is_down.to(change)
        kept.radius[rows], kept.is_found[rows] = ledger.size[rows].to(change), True

    def search(self, batch: SearchBatch, queries: int) -> Steps[None]:
        kept = self.kept
        for _ in batch.steps(queries):
            every_flip_failed = kept.idle[batch.rows] > 4 * batch.region.space.features
            batch.retire(every_flip_failed & (kept.asked[batch.rows] <= LEAST_ASKED))
            if not len(batch):
                return
            state = SimpleNamespace(**{name: values[batch.rows] for name, values in vars(kept).items()})
            yield from self._step(batch, state)
            for name, values in vars(kept).items():
                values[batch.rows] = getattr(state, name)

    def _step(self, batch: SearchBatch, state: SimpleNamespace) -> Steps[None]:
        bisects = state.reach > 0
        waves_now = ~bisects & self._is_due_a_wave(state)
        flips = ~bisects & ~waves_now
        covered, has_twin = self.tiles.at(state.place)
        signs, waves = torch.where(covered & flips[:, None], -state.signs, state.signs), state.wave.clone()
        if waves_now.any():
            waves[waves_now] = self._next_waves(batch, batch.rows[waves_now])
            signs[waves_now] = torch.ones_like(signs[0]).copysign(self.spectrum.probes(waves[waves_now]))

        asked = (
            torch.where(waves_now, torch.where(state.wave > 0, WAVE_GAIN, FIRST_WAVE_GAIN), state.asked)
            * state.is_found
        )
        middle = torch.maximum((state.low + state.radius) / 2, state.radius * (1 - state.reach))
        radius = _not_past_budget(batch, state, torch.where(bisects, middle, state.radius * (1 - asked)))
        _, wins = yield from batch.evaluate(signs * self._dithered(batch, radius[:, None]))

        duels = waves_now & (state.wave > 0)
        if duels.any():
            self.spectrum.learn_duels(waves[duels, None], state.wave[duels, None], wins[duels, None])
        # Had both halves of a box paid, so would the box have, which was tried before them.
        state.place = (state.place + flips + (flips & wins & has_twin)).masked_fill(waves_now & wins, 1)
        state.waves_tried += waves_now
        state.idle = (state.idle + flips).masked_fill(wins, 0)
        easing = min(EASING, 1 - 1 / (1 + signs.shape[1] / 2))
        state.asked = torch.where(flips & ~wins & state.is_found, easing * state.asked, state.asked)
        _bisect(state, radius, wins, bisects)
        state.signs = torch.where(wins[:, None], signs, state.signs)
        state.wave = torch.where(wins, waves, state.wave)
        state.is_found |= wins

    def _dithered(self, batch: SearchBatch, radius: Tensor) -> Tensor:
        """Inputs are often rounded. If all features stepped down at once, no gain below a whole level would show."""
        spread = self.spread * (radius - batch.region.radius)
        radii: Tensor = radius + self.offsets * spread.maximum(self.half_level)
        return radii

    def _is_due_a_wave(self, state: SimpleNamespace) -> Tensor:
        begun = self.kept.waves_tried > 0
        taken = (self.kept.wave > 0).sum() / begun.sum().clamp(min=1)
        allowed = FEWEST_WAVES + (MOST_WAVES - FEWEST_WAVES) * taken
        is_due: Tensor = ((state.place >= WAVES_FROM) | (state.waves_tried > 0)) & (state.waves_tried < allowed)
        is_due &= state.waves_tried < state.signs.shape[1] - 1
        return is_due

    def _next_waves(self, batch: SearchBatch, rows: Tensor) -> Tensor:
        """In turn, a wave that the spectrum expects much of, and one that another row has taken."""
        tried = self.tried_waves[rows]
        tried[:, 0] = 1
        waves = self.spectrum.strongest(tried.clone(), 1, batch.generator)[:, 0]
        taken = self.kept.wave[self.kept.wave > 0]
        if len(taken):
            others = taken[torch.empty_like(rows).random_(len(taken), generator=batch.generator)]
            copies = (self.kept.waves_tried[rows] % 2 == 1) & (tried.gather(1, others[:, None])[:, 0] == 0)
            waves = torch.where(copies, others, waves)
        self.tried_waves[rows, waves] = 1
        return waves


def _not_past_budget(batch: SearchBatch, state: SimpleNamespace, radius: Tensor) -> Tensor:
    """A smaller example than the budget needs would be harder to find."""
    budget = batch.region.radius[:, 0] * (1 - 1e-4)
    return torch.where(state.radius > batch.region.radius[:, 0], radius.maximum(budget), radius)


def _bisect(state: SimpleNamespace, radius: Tensor, wins: Tensor, bisects: Tensor) -> None:
    """Takes in the answers at these radii. Most flips gain little, so the first probes lie just below the radius."""
    begins = wins & ~bisects
    state.before = torch.where(begins, state.radius, state.before)
    state.low = torch.where(bisects & ~wins, radius, state.low).masked_fill(begins, 0)
    state.radius = torch.where(wins, radius, state.radius)
    state.reach = torch.where(begins, FIRST_REACH * state.asked, LONGER_REACH * state.reach).clamp(max=1)

    gain = state.before - state.radius
    close_enough = torch.maximum(2 * state.asked * state.radius, 0.7 * gain).minimum(2 * MOST_ASKED * state.radius)
    ends = bisects & (state.radius - state.low <= 1.001 * close_enough)
    usual = (USUAL_GAIN * gain / state.before).clamp(min=LEAST_ASKED)
    state.asked = torch.where(ends, state.asked ** (1 - LEARNING) * usual**LEARNING, state.asked)
    state.asked.clamp_(LEAST_ASKED, MOST_ASKED)
    state.reach.masked_fill_(ends, 0)
