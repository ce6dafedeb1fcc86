"""The schedule for a named attack: it alone decides the figures, at each budget of the curve."""

from dataclasses import dataclass

from unmask.attacks import APGD, Attack, AutoAttack
from unmask.attacks.siege import Siege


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
