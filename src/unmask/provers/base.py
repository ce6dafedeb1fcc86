"""The base of the provers."""

from dataclasses import dataclass
from typing import Any, ClassVar

from unmask.attacks.base import Stage
from unmask.checks.places import Place
from unmask.core.case import Case
from unmask.core.effort import Preset
from unmask.threats.base import Threat


class NoProof(Exception):
    """Why a prover cannot work on this model. The report gives the reason, unless it is empty."""

    def __init__(self, reason: str, place: Place | None = None) -> None:
        super().__init__(reason)
        self.place = place or Place()  # in the model's code


class Disagreement(NoProof):
    """A prover's copy of the model has answered otherwise than the model, so no proof about the copy holds."""


@dataclass
class Prover(Stage):
    """A stage that raises `Ledger.floor`, or else `NoProof`. Each audit has its own, which may keep what it reads."""

    threats: ClassVar[type[Threat]]  # the kind that it can prove anything under
    reads_copy: ClassVar[bool] = False  # its proofs are about its own copy of the model
    on_request: ClassVar[bool] = False  # it runs only with `prove`
    cheap: ClassVar[bool] = False  # it runs before the long searches, to spare rows those

    effort: Preset

    def obstacle(self, case: Case[Any]) -> str | None:
        """Why the prover cannot run, if so. The reason is empty where nobody would expect a proof from it."""
        return None if isinstance(case.threat, self.threats) else ""
