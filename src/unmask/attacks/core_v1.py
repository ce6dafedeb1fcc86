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
from unmask.threats import DISTORTIONS, THREATS


@dataclass(frozen=True, kw_only=True)
class CoreV1(Attack):
    """Gradient searches towards any class and then the three nearest, and a random search that needs no gradient."""

    name, rule, access, norms = "core-v1", "frozen recipe", "labels", tuple(THREATS)

    def run(self, runner: Runner, rows: Tensor, eps: float) -> None:
        for stage in _stages(
            runner.ledger.case.threat.name, runner.oracle.access, runner.ledger.case.target.reader.labels_only
        ):
            stage.run(runner, rows, eps)

    def recipe_name(self) -> str:
        return self.name


def _stages(threat: str, access: str, labels_only: bool) -> list[Attack]:
    queries = 500 if access == "gradients" else 2000
    blind: list[Attack] = [RandomSearch(queries=queries) if threat in DISTORTIONS else Square(queries=queries)]
    if labels_only and threat not in DISTORTIONS:
        blind = [RayS(queries=queries) if threat == "linf" else HopSkipJump(queries=queries)]
    if access != "gradients":
        return blind
    kind = APGD if threat in APGD.norms else FrankWolfe if threat in FrankWolfe.norms else PGD
    return [kind(steps=30, loss="margin"), kind(steps=20, loss="targeted", targets=3), *blind]
