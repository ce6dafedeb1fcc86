"""The stage: one step of an audit that settles what it can of the rows that are still open."""

from typing import Any, Protocol

from torch import Tensor

from unmask.attacks.runner import Runner
from unmask.core.case import Case


class Stage(Protocol):
    """An attack offers examples to the runner's ledger, and a prover raises the floors in it."""

    @property
    def name(self) -> str: ...

    def obstacle(self, case: Case[Any]) -> str | None:
        """Why the stage cannot run on this case, such as a gradient or a norm that it needs. None if it can."""

    def run(self, runner: Runner, rows: Tensor, eps: float) -> None:
        """Work on these rows of the ledger, at this budget."""
