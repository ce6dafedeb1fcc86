"""Random changes: the baseline that every other search must beat."""

from dataclasses import dataclass

from unmask.attacks.arena import Arena
from unmask.attacks.base import Attack
from unmask.threats import THREATS


@dataclass(frozen=True, kw_only=True)
class Noise(Attack):
    """Independent random points that use the whole budget, in the threat's own norm."""

    name, rule, access = "noise", "independent draws", "labels"
    norms = tuple(THREATS)

    queries: int = 100

    def search(self, arena: Arena) -> None:
        for _ in arena.steps(self.queries):
            arena.evaluate(arena.threat.extreme(arena.region, arena.generator))
