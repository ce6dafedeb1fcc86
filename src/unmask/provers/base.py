"""The base of the provers."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor

from unmask.attacks.runner import Runner
from unmask.core.case import Case
from unmask.core.effort import Preset
from unmask.threats.base import Threat


class NoProof(Exception):
    """Why a prover cannot work on this model. The report gives the reason, unless it is empty."""


class Disagreement(NoProof):
    """A prover's copy of the model has answered otherwise than the model, so no proof about the copy holds."""


@dataclass
class Prover(ABC):
    """A `Stage` that raises `Ledger.floor`. One is made for each audit, so it may keep what it has read."""

    name: ClassVar[str]
    threats: ClassVar[type[Threat]]  # the kind that it can prove anything under
    reads_copy: ClassVar[bool] = False  # its proofs are about its own copy of the model

    effort: Preset

    def obstacle(self, case: Case[Any]) -> str | None:
        """Why the prover cannot run, if so. The reason is empty where nobody would expect a proof from it."""
        return None if isinstance(case.threat, self.threats) else ""

    @abstractmethod
    def run(self, runner: Runner, rows: Tensor, eps: float) -> None:
        """Raise the floors of these rows, or raise `NoProof`."""
