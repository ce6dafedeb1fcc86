"""The base of the provers."""

from dataclasses import dataclass
from typing import Any, ClassVar

from unmask.attacks.base import Stage
from unmask.core.case import Case
from unmask.core.effort import Preset
from unmask.threats.base import Threat


class NoProof(Exception):
    """Why a prover cannot work on this model. The report gives the reason, unless it is empty."""


class Disagreement(NoProof):
    """A prover's copy of the model has answered otherwise than the model, so no proof about the copy holds."""


@dataclass
class Prover(Stage):
    """A stage that raises `Ledger.floor`, or else `NoProof`. Each audit has its own, which may keep what it reads."""

    threats: ClassVar[type[Threat]]  # the kind that it can prove anything under
    reads_copy: ClassVar[bool] = False  # its proofs are about its own copy of the model

    effort: Preset

    def obstacle(self, case: Case[Any]) -> str | None:
        """Why the prover cannot run, if so. The reason is empty where nobody would expect a proof from it."""
        return None if isinstance(case.threat, self.threats) else ""
