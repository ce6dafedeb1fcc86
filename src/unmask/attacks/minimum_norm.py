"""Published gradient attacks that look for the smallest example."""

from dataclasses import dataclass
from types import SimpleNamespace

import torch
from torch import Tensor

from unmask.attacks.ascent import cosine
from unmask.attacks.base import Search
from unmask.attacks.batch import SearchBatch
from unmask.attacks.losses import margin_loss
from unmask.threats.lp import unit
from unmask.threats.solvers import TINY, rescaled


@dataclass(frozen=True, kw_only=True)
class FAB(Search):
    """Fast Adaptive Boundary, targeted form (Croce and Hein 2020): project on the linearised boundary."""

    name, rule, minimal = "fab", "projection on the linearised boundary, biased towards the row", True
    norms = ("linf", "l2", "l1")

    steps: int = 100
    targets: int = 9

    def search(self, batch: SearchBatch) -> None:
        threat, clearance = batch.threat, batch.clearance()
        state = batch.track(delta=torch.zeros_like(batch.region.x))
        for _ in batch.steps(self.steps):
            delta, region = state.delta, batch.region
            lead, gradient = batch.gradient(delta, margin_loss)
            gap_here = clearance - lead[:, None]
            gap_at_row = gap_here + (gradient * delta).sum(1, keepdim=True)
            from_here, from_row = (
                batch.norm.shortest_move(gradient * gap.sign(), gap.abs(), origin)
                for gap, origin in ((gap_here, region.moved(delta)), (gap_at_row, region))
            )
            near, far = threat.size(from_here)[:, None], threat.size(from_row)[:, None]
            bias = (near / (near + far).clamp(min=TINY)).clamp(max=0.1)
            delta = region.clip((delta + 1.05 * from_here).lerp(1.05 * from_row, bias))
            _, wins = batch.evaluate(delta)
            state.delta = torch.where(wins[:, None], 0.9 * delta, delta)


@dataclass(frozen=True, kw_only=True)
class FMN(Search):
    """Fast Minimum-Norm (Pintor et al. 2021): ascend inside a ball that shrinks on success and grows on failure."""

    name, rule, minimal = "fmn", "cosine-annealed step and radius change", True

    steps: int = 1000

    def search(self, batch: SearchBatch) -> None:
        threat, span = batch.norm, batch.region.space.span
        first_step = span * (10 if threat.order == torch.inf else 1)
        state = batch.track(delta=torch.zeros_like(batch.region.x), radius=torch.zeros_like(batch.best.size))
        for step in batch.steps(self.steps):
            delta, radius = state.delta, state.radius
            lead, gradient = batch.gradient(delta, margin_loss, batch.region.with_radius(radius))
            change = cosine(0.05, 0.001, step, self.steps) * radius
            if threat.order == 0:
                change = change.ceil().clamp(min=1)
            move = threat.shortest_move(gradient, batch.clearance() - lead[:, None], batch.region.moved(delta))
            grown = torch.where(batch.best.won, radius + change, threat.size(delta) + threat.size(move))
            shrunk = torch.minimum(radius - change, batch.best.size)
            state.radius = torch.where(lead > batch.clearance(), shrunk, grown).clamp(min=0)
            delta = delta + cosine(first_step, 0.01 * span, step, self.steps) * unit(gradient)
            state.delta = threat.project(delta, batch.region.with_radius(state.radius))


@dataclass(frozen=True, kw_only=True)
class CarliniWagner(Search):
    """Carlini and Wagner's L2 attack (2017), in its projected form, which also serves unbounded inputs."""

    name, rule, minimal = "cw", "Adam, with bisection on the weight of the margin", True
    norms = ("l2",)

    steps: int = 200
    searches: int = 6

    def search(self, batch: SearchBatch) -> None:
        zero = torch.zeros_like(batch.region.x)
        lead, gradient = batch.gradient(zero, margin_loss)
        # For a linear model this weight is exactly enough; start from twice that.
        weight = 4 * lead.abs() / gradient.square().sum(1).clamp(min=TINY)
        search = batch.track(weight=weight, low=torch.zeros_like(weight), high=torch.full_like(weight, torch.inf))
        rate, clearance = 0.05 * batch.region.space.span, batch.clearance()
        for _ in batch.steps(self.searches):
            state = _adam_state(batch)
            state.won = torch.zeros_like(batch.best.won)
            for step in batch.steps(self.steps):
                lead, gradient = batch.gradient(state.delta, margin_loss)
                state.won |= lead > clearance
                descent = 2 * state.delta - (search.weight * (lead <= clearance))[:, None] * gradient
                move = cosine(rate, rate / 500, step, self.steps) * _adam(state, descent, step)
                state.delta = batch.region.clip(state.delta - move)
            search.high = torch.where(state.won, search.weight, search.high)
            search.low = torch.where(state.won, search.low, search.weight)
            search.weight = torch.where(search.high.isfinite(), (search.low + search.high) / 2, 10 * search.weight)


@dataclass(frozen=True, kw_only=True)
class SigmaZero(Search):
    """σ-zero (Cinà et al. 2025): descend a smooth count of changed features, zeroing small changes."""

    name, rule, minimal = "sigma-zero", "cosine-annealed Adam with an adaptive threshold", True
    norms = ("l0",)

    steps: int = 1000

    def search(self, batch: SearchBatch) -> None:
        space, sigma, clearance = batch.region.space, 1e-3, batch.clearance()
        width = space.width.clamp(min=TINY)
        drift = 0.01 * max(1, 500 / self.steps)  # a short run must still be able to move the threshold across [0, 1]
        state = _adam_state(batch)
        state.threshold = torch.full_like(batch.region.radius, 0.3)
        for step in batch.steps(self.steps):
            rate = cosine(1, 0.1, step, self.steps)
            lead, gradient = batch.gradient(state.delta, margin_loss)
            wins, share = (lead > clearance)[:, None], state.delta / width
            count_slope = 2 * sigma * share / (share.square() + sigma).square() / space.features
            descent = rescaled(count_slope - gradient * width * ~wins)
            delta = batch.region.clip(state.delta - rate * width * _adam(state, descent, step))
            state.delta = delta * (delta.abs() >= state.threshold * width)
            state.threshold = (state.threshold + torch.where(wins, drift, -drift) * rate).clamp(0, 1)


def _adam_state(batch: SearchBatch) -> SimpleNamespace:
    return batch.track(**{name: torch.zeros_like(batch.region.x) for name in ("delta", "mean", "square")})


def _adam(state: SimpleNamespace, gradient: Tensor, step: int) -> Tensor:
    """Returns Adam's direction. torch.optim cannot drop the state of lanes that retire."""
    mean: Tensor = state.mean.lerp_(gradient, 0.1) / (1 - 0.9 ** (step + 1))
    square: Tensor = state.square.lerp_(gradient.square(), 0.001) / (1 - 0.999 ** (step + 1))
    return mean / (square.sqrt() + 1e-8)
