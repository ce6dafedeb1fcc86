"""The schedule for a named attack: it alone decides the figures, at each budget of the curve."""

from dataclasses import dataclass, replace

import torch

from unmask.attacks import APGD, PGD, Attack, AutoAttack
from unmask.attacks.siege import Siege
from unmask.checks import comparisons
from unmask.checks.sheet import Sheet
from unmask.checks.statistics import beats
from unmask.schedule.choice import by_gradients, by_queries
from unmask.schedule.effort import PRESETS
from unmask.schedule.progress import Progress
from unmask.schedule.sample import sample_rows

SHARE_OF_CAP = 0.2  # of the queries that are left, since the curve comes after the check


@dataclass
class PinnedSchedule:
    siege: Siege
    attack: Attack

    def at_budget(self) -> None:
        ledger = self.siege.ledger
        if self.attack.minimal or ledger.case.threat.eps:
            self.attack.run(self.siege, ledger.standing(0), 0 if self.attack.minimal else ledger.case.threat.eps)

    def curve(self) -> None:
        if self.attack.minimal:
            return
        ledger, threat = self.siege.ledger, self.siege.ledger.case.threat
        diameter, rows = threat.diameter(ledger.case.space), ledger.standing(0)
        if threat.eps:
            self.attack.run(self.siege, ledger.broken(threat.eps).nonzero()[:, 0], threat.eps / 2)
            self.attack.run(self.siege, rows, 2 * threat.eps)
        # The rest of the curve only has to show that the attack works at all.
        attack = APGD() if isinstance(self.attack, AutoAttack) else self.attack
        eps = max(2 * threat.eps, diameter / 1024)
        while eps < diameter:
            attack.run(self.siege, rows, eps := min(2 * eps, diameter))


def check_pinned(siege: Siege, sheet: Sheet, attack: Attack, count: int) -> None:
    """See whether rows that the named attack left standing fall to more of it, or to the default searches."""
    ledger, eps = siege.ledger, siege.ledger.case.threat.eps
    if isinstance(attack, PGD) and (reach := attack.steps * attack.share(ledger.case.threat.reach)) < 1:
        sheet.report(
            "weak-attack", f"{attack.steps} steps of {attack.step_size:g} cover only {reach:.0%} of the budget."
        )
    rows = sample_rows(siege, ledger.standing(eps), count)

    def scratch(purpose: str) -> Siege:
        fresh = ledger.blank()
        fresh.open = torch.zeros_like(fresh.open).index_fill_(0, rows, True)
        return siege.beside(purpose, ledger=fresh)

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
    if len(rows):
        default, quick = scratch("check"), PRESETS["quick"]
        if siege.oracle.access == "gradients":
            by_gradients(default, quick, Progress()).at_budget()
        else:
            by_queries(default, quick, ledger.case.target.meter.ceiling(SHARE_OF_CAP)).at_budget()
        if fell := int(default.ledger.broken(eps).sum()):
            code = "weak-attack" if beats(fell, 0) or fell > len(rows) / 4 else "rows-missed"
            sheet.report(
                code, f"The default searches break {fell} of {len(rows)} sampled rows that {attack.name} left."
            )
