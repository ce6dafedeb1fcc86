"""The directions along which a search with few queries asks: a surrogate's gradients at first, and then waves."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from unmask.attacks.batch import SearchBatch
from unmask.attacks.surrogate_views import Varied
from unmask.core.shard import Shard
from unmask.targets.base import Target
from unmask.threats import Region
from unmask.threats.lp import unit
from unmask.threats.solvers import TINY

PROBES = 12  # for each row in a round
ROUND = PROBES + 1  # queries, with the step that follows them
MIXED_RIVALS = 9
# The rounds in which a surrogate's share of the probes halves. Among more features, waves take longer to catch up.
LEAST_FADE, FADE_PER_ROOT = 2, 0.05


class Drawn(NamedTuple):
    probes: Tensor  # (lanes, probes, features), each of length 1; those of the waves come last
    waves: Tensor  # (lanes, waves)


class Probes:
    """Remembers which waves each row of a shard has measured lately."""

    def __init__(self, shard: Shard, surrogate: Target | None, memory: float) -> None:
        self.memory = memory  # what a measured wave still counts for, one round later
        self.spectrum = shard.spectrum
        self.surrogate = surrogate
        self.known = torch.zeros_like(shard.ledger.x)
        self.count = min(PROBES, shard.case.space.features)

    def rounds_within(self, queries: float) -> int:
        return int(queries) // (self.count + 1)

    def draw(self, batch: SearchBatch, delta: Tensor, rounds: Tensor) -> Drawn:
        """Returns the probes of one round around these changes. `rounds` counts each lane's earlier ones."""
        features = batch.region.space.features
        fade = max(LEAST_FADE, FADE_PER_ROOT * math.sqrt(features))
        share = 0 if self.surrogate is None else 0.5 ** (float(rounds.median()) / fade)
        guided = 2 * int(share * self.count / 2)
        known = self.memory * self.known[batch.rows]
        waves = self.spectrum.strongest(known, self.count - guided, batch.generator)
        self.known[batch.rows] = known
        gradients = [self._gradient(batch, delta)[:, None] for _ in range(guided)]
        return Drawn(torch.cat([*gradients, self.spectrum.probes(waves)], 1), waves)

    def _gradient(self, batch: SearchBatch, delta: Tensor) -> Tensor:
        """That of a random mix of the surrogate's likeliest wrong classes, after ODS (Tashiro et al. 2020)."""
        assert self.surrogate is not None
        criterion = self.surrogate.criterion

        def mix(scores: Tensor, _: Tensor, part: slice) -> Tensor:
            scores, labels = criterion.as_classes(scores, batch.labels[part])
            leads = scores - scores.gather(1, labels[:, None])
            likeliest = leads.scatter(1, labels[:, None], -torch.inf).topk(min(MIXED_RIVALS, leads.shape[1] - 1)).values
            weights = torch.empty_like(likeliest).normal_(generator=batch.generator)
            mixed = (weights * likeliest.nan_to_num(0, 0, 0)).sum(1) / math.sqrt(weights.shape[1])
            return mixed if batch.goals is None else mixed + leads.gather(1, batch.goals[part, None])[:, 0]

        varied = Varied(self.surrogate, batch.region.space, batch.generator)
        return unit(varied.gradient(batch.region.x + delta, mix)[2].nan_to_num(0, 0, 0))


def along(heading: Tensor, radius: Tensor, region: Region, order: float, sharpness: Tensor | float) -> Tensor:
    """Returns a change of about that size. Under L∞ it is a softened sign of the heading."""
    heading = unit(heading)
    if order == math.inf:
        return region.clip(heading.mul_(sharpness * math.sqrt(heading.shape[1])).clamp_(-1, 1).mul_(radius))
    kept = region.clip(heading * radius).norm(dim=1, keepdim=True).clamp(min=TINY)  # the bounds take the rest
    return region.clip(heading * (radius * (radius / kept).clamp(max=10)))
