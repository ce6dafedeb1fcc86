"""Searches without gradients that back up a fitted one, which may mislead away from where it was fitted."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from unmask.checks.codes import finding
from unmask.checks.comparisons import far_more
from unmask.gradients.experiment import DRAWS
from unmask.gradients.views import Averaged
from unmask.record import Finding
from unmask.schedule.base import Schedule


@dataclass(kw_only=True)
class Backup(Schedule):
    """Searches the standing rows briefly, and in full if that breaks more than the odd one."""

    by_queries: Callable[..., Schedule]

    def at_budget(self) -> None:
        target, self.standing = self.case.target, self.ledger.standing(self.eps, self.rows)
        runner = self.runner.beside(self.runner.purpose, Averaged(target, DRAWS) if target.random else target)
        for queries in (self.preset.queries // 10, self.preset.queries):
            rows = self.ledger.standing(self.eps, self.rows)
            self.by_queries(runner, replace(self.preset, queries=queries), self.ceiling, among=rows).at_budget()
            if self._fallen() <= max(1, len(rows) // 20):
                return

    def curve(self) -> None:
        """The other budgets are left to the gradient."""

    def findings(self) -> list[Finding]:
        message = (
            f"Searches without gradients broke {self._fallen()} of the {len(self.standing)} rows that the fitted "
            "gradient left standing."
        )
        outdone = far_more(self._fallen(), len(self.rows)) and self._fallen() >= len(self.standing) / 4
        return [finding("gradients-outdone", message)] * outdone

    def _fallen(self) -> int:
        return len(self.standing) - len(self.ledger.standing(self.eps, self.standing))
