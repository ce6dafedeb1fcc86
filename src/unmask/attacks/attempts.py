"""One attempt of a search on a shard: build its batch, count its passes, and hand what it finds to the judge."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from unmask.attacks.batch import SearchBatch, Trial
from unmask.attacks.calls import Steps
from unmask.core.shard import ATTACK, Shard
from unmask.record import AttackRun
from unmask.targets.base import Meter

JUDGING = 3  # queries that are kept back for each lane


class Label(NamedTuple):
    """What the report says of a search."""

    name: str
    access: str
    settings: dict[str, Any]


@dataclass
class Passes:
    """Those of one search, while others use the same meter."""

    meter: Meter
    forward: int = 0
    backward: int = 0

    @contextmanager
    def counting(self) -> Iterator[None]:
        forward, backward = self.meter.forward, self.meter.backward
        try:
            yield
        finally:
            self.forward += self.meter.forward - forward
            self.backward += self.meter.backward - backward

    def of(self, steps: Steps[None]) -> Steps[None]:
        """The same steps. It counts their share of each call, and whatever they ask the model themselves."""
        with closing(steps):
            try:
                with self.counting():
                    question = next(steps)
                while True:
                    answer = yield question
                    self.forward += answer.forward
                    self.backward += answer.backward
                    with self.counting():
                        question = steps.send(answer)
            except StopIteration:
                return


def attempt(
    shard: Shard,
    label: Label,
    loop: Callable[[SearchBatch], Steps[None]],
    rows: Tensor,
    eps: float,
    *,
    start: Tensor | None = None,
    rivals: Tensor | None = None,
    minimal: bool = False,
    stop_early: bool = True,
    fallen: Tensor | None = None,
    judges_beyond: bool = True,
) -> Steps[Trial]:
    """Runs `loop` with a lane for each of `rows`. A search for the smallest example stops once it is within `eps`.

    A loop that goes to the judge itself marks the rows that it breaks in `fallen`, and its last points are not judged.
    Without `judges_beyond`, neither are the examples beyond `eps`, which the caller may hand over later.
    """
    ledger, case, oracle = shard.ledger, shard.case, shard.oracle
    shard.log.announce(label.name)
    generator = shard.generator(label.name)
    region, start = case.threat.opening(case.space, ledger.x[rows], eps, generator, start)
    labels, goals = ledger.aim(rows)
    batch = SearchBatch(
        oracle,
        case.threat,
        region,
        rows,
        labels,
        generator,
        goals=goals,
        rivals=rivals,
        start=start,
        minimal=minimal,
        stop_early=stop_early,
        within_audit=eps <= case.threat.eps,
        widths=shard.widths,
        reserve=oracle.meter.spare(JUDGING * oracle.rows_sent(len(rows))),
    )
    budget = None if minimal and not eps else eps
    run = AttackRun(**label._asdict(), eps=budget, purpose=shard.purpose, rows=len(rows.unique()))
    passes = Passes(oracle.meter)
    try:
        yield from passes.of(loop(batch))
    finally:  # what was found before the queries ran out is still judged
        trial = batch.finish()
        _charge(shard, trial, passes)
        broken = ledger.broken()
        try:
            if fallen is None:
                with passes.counting():
                    wanted = trial if judges_beyond or not minimal else trial[trial.size <= case.limit(eps)]
                    _note_faults(shard, trial)
                    _hand_over(shard, label.name, wanted, None if minimal else eps)
        finally:
            shard.note_run(
                run, ledger.broken() & ~broken if fallen is None else fallen, passes.forward, passes.backward
            )
    return trial


def _charge(shard: Shard, trial: Trial, passes: Passes) -> None:
    """A point costs many passes when gradients are averaged or estimated. Padding rows are no effort."""
    lanes = len(trial.rows)
    sent_for_each = max(1, shard.oracle.rows_sent(lanes) // lanes)

    def shares(points: Tensor, spent: int) -> Tensor:
        return torch.floor_divide(points * (spent // sent_for_each), points.sum().clamp(min=1))

    shard.ledger.charge(trial.rows, shares(trial.forward, passes.forward), shares(trial.backward, passes.backward))


def _note_faults(shard: Shard, trial: Trial) -> None:
    shard.ledger.note("unusable", trial.rows[trial.unusable])
    shard.ledger.note("rejected", trial.rows[trial.rejected])


def _hand_over(shard: Shard, name: str, trial: Trial, eps: float | None) -> None:
    """Offers the trial's examples to the judge. `eps` is None after a search for the smallest."""
    ledger, target = shard.ledger, shard.case.target
    finder = name if shard.purpose == ATTACK else f"{name} ({shard.purpose})"
    found = trial[trial.margin <= 0]
    if eps is not None:
        ledger.offer(found.rows, found.point, finder, eps)
        return
    if target.hides_boundary or shard.oracle.typical_gap != target.typical_gap:
        # The search kept its distance from the boundary by scores that the judge does not see.
        ledger.offer_boundary(found.rows, found.point, finder)
    else:
        ledger.offer(found.rows, found.point, finder)
    ledger.note_tightened(trial.rows)
