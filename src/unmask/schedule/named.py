"""The schedule for a named attack: it alone decides the figures, at each budget of the curve."""

from dataclasses import dataclass, replace

from torch import Tensor

from unmask.attacks import PGD, Attack
from unmask.attacks.runner import Runner
from unmask.checks.checklist import Checklist
from unmask.checks.comparisons import check_more_effort
from unmask.checks.statistics import beats
from unmask.core.effort import PRESETS
from unmask.schedule.base import Schedule
from unmask.schedule.recipes import recipe_for
from unmask.schedule.trials import sample_rows

SHARE_OF_CAP = 0.2  # of the queries that are left, since the curve comes after the check


@dataclass(kw_only=True)
class NamedSchedule(Schedule):
    attack: Attack

    def at_budget(self) -> None:
        if self.attack.minimal or self.eps:
            self.attack.run(self.runner, self.rows, 0 if self.attack.minimal else self.eps)

    def curve(self) -> None:
        if self.attack.minimal:
            return
        if self.eps:
            self.attack.run(self.runner, self.ledger.broken().nonzero()[:, 0], self.eps / 2)
            self.attack.run(self.runner, self.rows, 2 * self.eps)
        attack, diameter = self.attack.for_large_budgets(), self.threat.diameter(self.case.space)
        eps = max(2 * self.eps, diameter / 1024)
        while eps < diameter:
            attack.run(self.runner, self.rows, eps := min(2 * eps, diameter))


def check_named(runner: Runner, checklist: Checklist, attack: Attack, count: int) -> Tensor:
    """See whether a sample of the rows that the named attack left falls to more of it, or to the default searches.

    Returns the rows that fell to those.
    """
    ledger, eps = runner.ledger, runner.ledger.case.threat.eps
    if isinstance(attack, PGD) and (reach := attack.steps * attack.share(ledger.case.threat.reach)) < 1:
        message = f"{attack.steps} steps of {attack.step_size:g} cover only {reach:.0%} of the budget."
        checklist.report("weak-attack", message)
    rows = sample_rows(runner, ledger.standing(eps), count)
    for name, setting in (("more-steps-gain-nothing", "steps"), ("more-restarts-gain-nothing", "restarts")):
        if not hasattr(attack, setting):
            checklist.mark(name, "not applicable", f"{attack.name} has no {setting} to double.")
            continue
        # Fresh restarts on the survivors, as many again, make twice as many in all.
        more = replace(attack, **{"steps": 2 * getattr(attack, setting)}) if setting == "steps" else attack
        more.run(doubled := runner.beside("check", ledger=ledger.only(rows)), rows, eps)
        check_more_effort(checklist, name, f"Twice the {setting}", len(rows), int(doubled.ledger.broken().sum()))
    if not len(rows):
        return rows
    default, quick = runner.beside("check", ledger=ledger.only(rows)), PRESETS["quick"]
    if (recipe := recipe_for(ledger.case.threat)).with_gradients and runner.oracle.access == "gradients":
        recipe.with_gradients(default, quick).at_budget()
    else:
        recipe.by_queries(default, quick, ledger.case.target.meter.ceiling(SHARE_OF_CAP)).at_budget()
    fell = len(fallen := default.ledger.broken().nonzero()[:, 0])
    if beats(fell, 0) or fell > len(rows) / 4:
        message = f"The default searches break {fell} of {len(rows)} sampled rows that {attack.name} left."
        checklist.report("weak-attack", message)
    return fallen
