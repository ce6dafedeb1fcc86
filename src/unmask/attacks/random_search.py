"""Random search in a distortion's variable, for a target that gives no gradient."""

from dataclasses import dataclass

import torch

from unmask.attacks.base import Search
from unmask.attacks.batch import SearchBatch
from unmask.threats import DISTORTIONS, Distortion


@dataclass(frozen=True, kw_only=True)
class RandomSearch(Search):
    """Push a shrinking share of the entries at random, and keep the result unless the margin rises."""

    name, rule, access, norms = "redraw", "random entries, fewer as it goes", "labels", tuple(DISTORTIONS)

    queries: int = 1000

    def search(self, batch: SearchBatch) -> None:
        threat, generator = batch.threat, batch.generator
        assert isinstance(threat, Distortion)
        state = batch.track(delta=threat.sample(batch.region, generator))
        state.margin, _ = batch.evaluate(state.delta)
        for step in batch.steps(self.queries - 1):
            noise = batch.region.uniform(generator)
            share = max(0.3 * 0.05 ** (step / self.queries), 2 / noise.shape[1])
            push = threat.plain_direction(noise * (noise.abs() < share), state.delta, batch.region)
            margin, _ = batch.evaluate(
                proposal := batch.project(state.delta + 2 * share ** (1 / threat.ball.order) * push)
            )
            state.delta = torch.where((margin <= state.margin)[:, None], proposal, state.delta)
            state.margin = torch.minimum(margin, state.margin)
