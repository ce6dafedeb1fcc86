"""Stages that say how a model is trained. They run in `unmask.train`, and never in an audit."""

from dataclasses import KW_ONLY, dataclass

from unmask.defenses.stage import Stage
from unmask.errors import LARGEST_SIZE, InputError, unknown
from unmask.record import Phase
from unmask.threats import THREATS, ArrayThreat

METHODS = ("pgd", "fast", "trades")


@dataclass(frozen=True)
class AdversarialTraining(Stage):
    """Train on examples that are made for each batch.

    Args:
        threat: one such as `unmask.Linf(0.3)`, or its name with `eps`. A budget of 0 is plain training.
        method: `"pgd"` (Madry et al. 2018); `"fast"`, one step from a random start (Wong, Rice and Kolter 2020), which
            goes back and continues as PGD if it overfits to that step; or `"trades"` (Zhang et al. 2019).
        steps: of the attack on each batch.
        learning_rate: the peak of one cycle, for Adam.
        warm_up: the share of the training over which the budget grows from 0.
        beta: the weight of TRADES's divergence.
        random_targets, random_sizes: aim at a random wrong class, and scale each row's budget by a uniform draw.
    """

    name, kind = "adversarial-training", "trainer"

    threat: ArrayThreat | str = "linf"
    eps: float | None = None
    _: KW_ONLY
    method: str = "pgd"
    epochs: int = 10
    steps: int = 10
    batch_size: int = 100
    learning_rate: float = 3e-3
    warm_up: float = 0.25
    beta: float = 6.0
    random_targets: bool = False
    random_sizes: bool = False
    runs: Phase = "training"

    def check(self) -> None:
        if isinstance(threat := self.threat, ArrayThreat) and self.eps is None:
            object.__setattr__(self, "threat", threat.name)
            object.__setattr__(self, "eps", threat.eps)
        if not isinstance(self.threat, str) or self.eps is None:
            raise InputError("training needs a threat such as unmask.Linf(0.3), or else a threat's name and eps")
        if self.threat not in THREATS:
            raise unknown("threat", self.threat, THREATS)
        if self.method not in METHODS:
            raise unknown("method", self.method, METHODS)
        if self.runs != "training":
            raise InputError(f"{self.name} runs in training alone: leave runs out")
        for name in ("epochs", "steps", "batch_size"):
            self.require(name, 1, whole=True)
        for name in ("eps", "learning_rate", "beta"):
            self.require(name, 0, LARGEST_SIZE)
        self.require("warm_up", 0, 1)

    @property
    def against(self) -> ArrayThreat:
        return THREATS[str(self.threat)](self.eps or 0)
