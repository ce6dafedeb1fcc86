"""Plant examples, and see whether the searches find them. The idea is that of Zimmermann et al. (2022).

Each is a real example of the audited model: the smallest one of some row. That row is moved along its line until the
example lies just inside the budget, and is then attacked afresh. So the model stays whole, whatever it is.
"""

from typing import ClassVar

import torch
from torch import Tensor

from unmask.attacks import Noise
from unmask.checks.checklist import Checklist
from unmask.core.judge import clean_vote
from unmask.core.ledger import Ledger
from unmask.core.needs import BUDGET, DEFAULT_SEARCHES, EACH_ROW
from unmask.core.shard import Shard
from unmask.core.stage import Need, Needs
from unmask.engine.doubting import UNTESTED
from unmask.engine.step import Phase, Step, run_phase, search
from unmask.record import Binarization
from unmask.threats.searches import COUNTED_FEATURES, IN_A_BALL

QUESTION, PURPOSE = "planted-example-found", "binarization"
DEPTH = 0.95  # of the budget, at which an example is planted
PASS_MARK = 0.75
LEAST_ROWS = 3  # that can pass
NOISE_QUERIES = 100


class PlantedExamples(Step):
    name = "planted examples"
    kind = IN_A_BALL
    option: ClassVar[str | None] = "binarization"
    needs: ClassVar[Needs] = (EACH_ROW,)
    questions: ClassVar[tuple[str, ...]] = (QUESTION,)

    def count(self) -> int:
        return 20

    def settle(self) -> None:
        if self.eps and len(self.rows):
            self.test()

    def test(self) -> None:
        shard, planted = self.shard, self._planted(self._with_examples())
        rows = planted.standing(0)
        attacked, noisy = (shard.aside(planted.blank(), PURPOSE) for _ in range(2))
        search(self.audit, attacked)
        Noise(queries=NOISE_QUERIES).run(noisy.beside(oracle=shard.case.target), rows, self.eps)
        found, by_noise = (int(each.ledger.broken().sum()) for each in (attacked, noisy))
        shard.result.binarization = counts = Binarization(rows=len(rows), found=found, found_by_noise=by_noise)
        if self.audit.attack is None:  # or else the cross-check says which rows are in doubt
            self._weigh(counts)

    def _weigh(self, counts: Binarization) -> None:
        if _is_failed(counts):
            basis = "untested stand-in" if self.audit.facts.has_stand_in else self.ledger.doubt_basis()
            self.ledger.doubt.say(UNTESTED, basis, self.rows)
        elif counts.rows >= LEAST_ROWS:
            self.ledger.doubt.withdraw(UNTESTED)

    def _with_examples(self) -> Ledger:
        """A named attack's own examples would be too easy for it, so the default searches find some."""
        if self.audit.attack is None:
            return self.ledger
        rows = self.shard.sample(self.rows, self.count())
        shard: Shard = self.shard.aside(self.ledger.only(rows), PURPOSE)
        run_phase(search(self.audit.by_default(), shard), Phase.CURVE)
        return shard.ledger

    def _planted(self, source: Ledger) -> Ledger:
        """A ledger of moved rows. Those are open that the model gets right, and whose example the judge confirms."""
        case, found = source.case, source.found()
        # The less a row must move, the more its example is like those that the audit could miss.
        rows = found[(source.size[found] / self.eps).log().abs().argsort(stable=True)][: 2 * self.count()]
        x, wrong = source.x.clone(), torch.ones_like(source.open)
        if len(rows):
            x[rows] = self._moved(source, rows)
            wrong[rows] = clean_vote(case, x[rows], source.labels[rows])[0]
        planted = Ledger(case, x, source.labels, wrong)
        planted.offer(rows, source.example[rows], PURPOSE)
        return planted.only(rows[planted.broken()[rows]][: self.count()])

    def _moved(self, source: Ledger, rows: Tensor) -> Tensor:
        threat, space, examples = source.case.threat, source.case.space, source.example[rows]
        depth = self.eps if COUNTED_FEATURES in threat.searches else DEPTH * self.eps
        back = (source.x[rows] - examples) * (depth / source.size[rows, None]).to(examples)
        region = space.around(examples, depth)
        return threat.settle(threat.render(threat.project(back, region), region), examples, depth, space)


class PlantedForStandIn(PlantedExamples):
    """Until it has passed, every row that a stand-in for the gradient leaves standing is in doubt."""

    name = "planted examples for a stand-in"
    option = None
    needs = (
        *PlantedExamples.needs,
        DEFAULT_SEARCHES,
        BUDGET,
        Need("a gradient that is repaired or cannot be confirmed", lambda facts: facts.has_stand_in),
        Need(
            "to be the only such test", lambda facts: "binarization" not in facts.asked, lambda _: "one was asked for"
        ),
    )
    questions = ()

    def count(self) -> int:
        return self.shard.effort.checked_rows // 2

    def settle(self) -> None:
        if len(self.ledger.undecided()):
            with self.shard.if_affordable():
                self.test()


def _is_failed(counts: Binarization) -> bool:
    return counts.found < PASS_MARK * counts.rows


def judge_planted(counts: Binarization, checklist: Checklist, *, was_asked: bool) -> None:
    """Unasked, a failure only puts rows in doubt."""
    detail = (
        f"The attack found {counts.found} of {counts.rows} planted examples, and noise found {counts.found_by_noise}."
    )
    if not counts.rows or min(counts.found, counts.found_by_noise) == counts.rows:
        detail += " That says nothing about the attack."
        checklist.mark(QUESTION, "not applicable", detail, **counts.model_dump())
        return
    failure = "planted-example-missed" if was_asked else "stand-in-misses"
    checklist.judge(QUESTION, failure if _is_failed(counts) else None, detail, **counts.model_dump())
