"""The provers' turns: the cheap ones before the long searches, which they spare some rows, and the others after."""

from unmask.core.needs import DEFAULT_SEARCHES, OWN_JUDGE
from unmask.engine.step import Step
from unmask.provers.proving import prove


class Proofs(Step):
    name = "proofs"
    needs = (OWN_JUDGE, DEFAULT_SEARCHES)  # beside a named attack, the cross-check runs them

    def begin(self) -> None:
        cheap = [prover for prover in self.audit.provers if prover.cheap]
        if cheap:
            prove(cheap, self.shard)
            self.shard.log.announce("attack")

    def settle(self) -> None:
        prove([prover for prover in self.audit.provers if not prover.cheap], self.shard)
