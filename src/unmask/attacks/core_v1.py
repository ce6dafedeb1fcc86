"""A small recipe that is frozen, so that its figures can be compared from release to release.

Nothing that it runs may change its results: a test pins them. A better recipe gets a new name.
"""

from dataclasses import dataclass

from torch import Tensor

from unmask.attacks.base import Attack
from unmask.attacks.frank_wolfe import FrankWolfe
from unmask.attacks.hopskipjump import HopSkipJump
from unmask.attacks.pgd import APGD, PGD
from unmask.attacks.random_search import RandomSearch
from unmask.attacks.rays import RayS
from unmask.attacks.runner import Runner
from unmask.attacks.square import Square
from unmask.threats import SMOOTH_THREATS


@dataclass(frozen=True, kw_only=True)
class CoreV1(Attack):
    """Gradient searches towards any class and then the three nearest, and a random search that needs no gradient."""

    name, rule, access, norms = "core-v1", "frozen recipe", "labels", tuple(SMOOTH_THREATS)

    def run(self, runner: Runner, rows: Tensor, eps: float) -> None:
        case, has_gradients = runner.ledger.case, runner.oracle.access == "gradients"
        threat, queries = case.threat.name, 500 if has_gradients else 2000
        if has_gradients:
            kind = APGD if threat in APGD.norms else FrankWolfe if threat in FrankWolfe.norms else PGD
            kind(steps=30, loss="margin").run(runner, rows, eps)
            kind(steps=20, loss="targeted", targets=3).run(runner, rows, eps)
        by_queries = (RayS, HopSkipJump, RandomSearch) if case.target.reader.labels_only else (Square, RandomSearch)
        first_that_applies = next(search for search in by_queries if threat in search.norms)
        first_that_applies(queries=queries).run(runner, rows, eps)

    def recipe_name(self) -> str:
        return self.name
