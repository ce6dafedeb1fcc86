"""The schedule for a named attack: it alone decides the figures, at each budget of the curve."""

from dataclasses import dataclass, replace

from torch import Tensor

from unmask.attacks import PGD, Attack
from unmask.attacks.runner import Runner
from unmask.checks import comparisons
from unmask.checks.checklist import Checklist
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
        ledger = self.runner.ledger
        if self.attack.minimal or ledger.case.threat.eps:
            self.attack.run(self.runner, ledger.standing(0), 0 if self.attack.minimal else ledger.case.threat.eps)

    def curve(self) -> None:
        if self.attack.minimal:
            return
        ledger, threat = self.runner.ledger, self.runner.ledger.case.threat
        diameter, rows = threat.diameter(ledger.case.space), ledger.standing(0)
        if threat.eps:
            self.attack.run(self.runner, ledger.broken(threat.eps).nonzero()[:, 0], threat.eps / 2)
            self.attack.run(self.runner, rows, 2 * threat.eps)
        attack = self.attack.for_large_budgets()
        eps = max(2 * threat.eps, diameter / 1024)
        while eps < diameter:
            attack.run(self.runner, rows, eps := min(2 * eps, diameter))


def check_named(runner: Runner, sheet: Checklist, attack: Attack, count: int) -> Tensor:
    """See whether a sample of the rows that the named attack left falls to more of it, or to the default searches.

    Returns the rows that fell to those.
    """
    ledger, eps = runner.ledger, runner.ledger.case.threat.eps
    if isinstance(attack, PGD) and (reach := attack.steps * attack.share(ledger.case.threat.reach)) < 1:
        sheet.report(
            "weak-attack", f"{attack.steps} steps of {attack.step_size:g} cover only {reach:.0%} of the budget."
        )
    rows = sample_rows(runner, ledger.standing(eps), count)

    def scratch(purpose: str) -> Runner:
        return runner.beside(purpose, ledger=ledger.only(rows))

    for name, setting in (("more-steps-gain-nothing", "steps"), ("more-restarts-gain-nothing", "restarts")):
        if not hasattr(attack, setting):
            sheet.mark(name, "not applicable", f"{attack.name} has no {setting} to double.")
            continue
        # Fresh restarts on the survivors, as many again, make twice as many in all.
        more = replace(attack, **{"steps": 2 * getattr(attack, setting)}) if setting == "steps" else attack
        more.run(doubled := scratch("check"), rows, eps)
        comparisons.check_more_effort(
            sheet, name, f"Twice the {setting}", len(rows), int(doubled.ledger.broken(eps).sum())
        )
    if not len(rows):
        return rows
    default, quick = scratch("check"), PRESETS["quick"]
    if (recipe := recipe_for(ledger.case.threat)).with_gradients and runner.oracle.access == "gradients":
        recipe.with_gradients(default, quick).at_budget()
    else:
        recipe.by_queries(default, quick, ledger.case.target.meter.ceiling(SHARE_OF_CAP)).at_budget()
    fell = len(fallen := default.ledger.broken(eps).nonzero()[:, 0])
    if beats(fell, 0) or fell > len(rows) / 4:
        message = f"The default searches break {fell} of {len(rows)} sampled rows that {attack.name} left."
        sheet.report("weak-attack", message)
    return fallen
