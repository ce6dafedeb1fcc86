"""HopSkipJump (Chen, Jordan and Wainwright 2020): estimate the boundary's normal from labels, step, and bisect back."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from unmask.attacks.arena import Arena
from unmask.attacks.base import Attack
from unmask.attacks.boundary import all_lanes, bisect
from unmask.threats.lp import unit

HALVINGS = 8
PROBE_VALUES = 1 << 20  # held at once


@dataclass(frozen=True, kw_only=True)
class HopSkipJump(Attack):
    """Needs labels only. Under L1 and L0 it walks in L2 and thins out each point that it reaches."""

    name, rule, access, minimal = "hopskipjump", "estimated normal, step of distance / √t, bisection", "labels", True

    queries: int = 10_000

    def search(self, arena: Arena) -> None:
        features, sparse = arena.region.space.features, arena.threat.order < 2
        bisections = min(14, max(10, math.ceil(1.5 * math.log2(features)) - 2))
        overhead = HALVINGS + bisections * (1 + sparse)
        left = self.queries - self._find_start(arena) - bisections
        arena.retire(~arena.best.won)
        if not len(arena) or left < 0:
            return
        start = arena.best.point - arena.region.x
        state = arena.track(delta=bisect(arena, start, all_lanes(arena), bisections, straight=True))
        for step in arena.steps(self.queries):
            probes = min(int(min(30, 8 * features) * math.sqrt(step + 1)), left - overhead)
            if probes < 4:
                return
            left -= probes + overhead
            ahead = self._jump(arena, state.delta, self._normal(arena, state.delta, probes), step)
            state.delta = bisect(arena, ahead, all_lanes(arena), bisections, straight=sparse)
            if sparse:
                bisect(arena, ahead, all_lanes(arena), bisections)

    def _find_start(self, arena: Arena) -> int:
        """Try the arena's start, then noise over the whole box. Returns the queries spent on a row."""
        region, tries = arena.region, max(1, self.queries // 4)
        for attempt in range(tries):
            lanes = (~arena.best.won).nonzero()[:, 0]
            if not len(lanes):
                return attempt
            if attempt == 0 and arena.start is not None:
                arena.evaluate(arena.start)
            else:
                near = region[lanes]
                arena.evaluate(near.clip(near.uniform(arena.generator) * region.space.width), lanes)
        return tries

    def _normal(self, arena: Arena, delta: Tensor, probes: int) -> Tensor:
        region, features = arena.region, arena.region.space.features
        radius = delta.norm(dim=1, keepdim=True) * min(0.1, max(0.01, 1 / math.sqrt(features)))
        if region.space.levels:  # a shorter probe would round away
            radius = radius.clamp(min=0.5 * float(region.space.level_step.max()) * math.sqrt(features))
        signed, plain, votes = torch.zeros_like(delta), torch.zeros_like(delta), torch.zeros_like(radius)
        together = max(1, PROBE_VALUES // delta.numel())
        for done in range(0, probes, together):
            lanes = all_lanes(arena).repeat(min(together, probes - done))
            near = region[lanes]
            moved = near.clip(delta[lanes] + radius[lanes] * unit(near.normal(arena.generator)))
            vote = arena.probe(moved, lanes)[:, None].to(delta.dtype) * 2 - 1
            offset = moved - delta[lanes]
            for total, values in ((signed, vote * offset), (plain, offset), (votes, vote)):
                total += values.view(-1, *total.shape).sum(0)
        mean = votes / probes
        return unit(signed - mean * (mean.abs() < 1) * plain)

    def _jump(self, arena: Arena, delta: Tensor, normal: Tensor, step: int) -> Tensor:
        linf = arena.threat.name == "linf"
        distance = arena.threat.size(delta)[:, None] if linf else delta.norm(dim=1, keepdim=True)
        move = (normal.sign() if linf else normal) * distance / math.sqrt(step + 1)
        ahead, lanes = delta.clone(), all_lanes(arena)
        for halving in range(HALVINGS):
            tried = arena.region[lanes].clip(delta[lanes] + move[lanes] / 2**halving)
            _, wins = arena.evaluate(tried, lanes)
            ahead[lanes[wins]] = tried[wins]
            if not len(lanes := lanes[~wins]):
                break
        return ahead
