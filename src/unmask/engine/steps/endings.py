"""Small steps at the end of a shard, which make the curve whole and the evidence safe."""

from contextlib import suppress

from torch import Tensor

from unmask.attacks.arms.by_labels import WrongPoints
from unmask.attacks.hopskipjump import Bisect
from unmask.core.judge import read
from unmask.core.needs import DEFAULT_SEARCHES
from unmask.core.shard import Shard
from unmask.engine.step import Step
from unmask.errors import OutOfQueries
from unmask.threats.distortions.base import LEAST_SIZE, REDRAWS
from unmask.threats.searches import IN_A_BALL
from unmask.threats.tables.threat import TABLE

BESIDE_HALVINGS = 5  # queries of a row, for its start and the judge
SENT_ALONE = 16  # of a table's examples, each in a call of its own


class FromOtherRows(Step):
    """Gives an example to each row that has none yet, so that the curve ends where it must."""

    name = "line to a row of another class"
    kind = IN_A_BALL
    needs = (DEFAULT_SEARCHES,)
    questions = ("curve-reaches-zero",)

    def curve(self) -> None:
        _start_from_other_rows(self.shard)

    def close(self) -> None:
        if self.judged is not self.shard:
            with self.judged.sparingly():
                _start_from_other_rows(self.judged)


def bisect_lines(shard: Shard, rows: Tensor, moves: Tensor, share: float = 1) -> bool:
    """Shrinks these changes as finely as that share of the queries allows. Returns whether it allows anything."""
    if not len(rows):
        return True
    halvings = int(min(Bisect.steps, share * shard.queries_left / shard.oracle.rows_sent(len(rows)) - BESIDE_HALVINGS))
    shard.log.note_starved(halvings < 1)
    if halvings >= 1:
        Bisect(steps=halvings).attempt(shard, rows, 0, start=moves)
    return halvings >= 1


def _start_from_other_rows(shard: Shard) -> None:
    ledger = shard.ledger
    rows = (ledger.open & ledger.size.isinf()).nonzero()[:, 0]
    if not len(rows):
        return
    with suppress(OutOfQueries):  # the curve then shows that it has not reached zero
        (moves,) = WrongPoints(shard).moves(rows)
        if not bisect_lines(shard, rows, moves) or shard.oracle.random:  # whose vote at the boundary is a toss-up
            lacking = ledger.size[rows].isinf()
            ledger.offer(rows[lacking], shard.case.space.nearest((ledger.x[rows] + moves)[lacking]), Bisect.name)


class WrongAtRest(Step):
    """Counts the right rows that the distortion turns at a size of next to 0, if it changes them at all."""

    name = "distortion at size 0"
    kind = REDRAWS

    def close(self) -> None:
        ledger, case = self.judged.ledger, self.judged.case
        rows = ledger.standing(0)
        if not len(rows):
            return
        x, generator = ledger.x[rows], case.generator("at rest")
        region = case.threat.opening(case.space, x, LEAST_SIZE, generator)[0]
        images = case.threat.render(case.threat.origin(region, generator), region)
        if (images - x).abs().max() < 1e-4 * case.space.span:
            return
        counts = self.judged.result.counts
        with suppress(OutOfQueries):
            counts.wrong_at_rest += int(read(case.target, images, ledger.labels[rows], None).wrong.sum())
            counts.tried_at_rest += len(rows)


class SendAgain(Step):
    """Sends the examples once more after all the calls since, which shows a model that has drifted."""

    name = "replay of the examples"

    def close(self) -> None:
        with suppress(OutOfQueries), self.judged.sparingly():
            alone = self.audit.facts.suits(TABLE)
            most = min(SENT_ALONE if alone else len(self.judged.ledger.x), self.judged.queries_left)
            self.judged.ledger.send_again(int(most), alone=alone)
