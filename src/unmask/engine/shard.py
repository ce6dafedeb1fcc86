"""The audit of one shard, from top to bottom. It depends on no other, and whatever stops it, its finds are kept."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from unmask.core.ledger import Ledger
from unmask.core.log import Log
from unmask.core.results import ShardResult
from unmask.core.rows import lines, restore
from unmask.core.shard import Shard
from unmask.engine.audit import Audit
from unmask.engine.deployment import answers_only
from unmask.engine.step import Phase, Scope, Step, run_phase, steps_of
from unmask.errors import OutOfTime
from unmask.gradients.views import Averaged
from unmask.targets.state import seed_model

RESERVED = 4  # queries for each row that a capped local model must leave, so that its examples can still be judged
SERVICE_DRAWS = 8
# Each is a share of what is left of `max_seconds` by then.
SEARCH_TIME, SEARCH_TIME_BEFORE_OTHERS = 0.9, 0.6
HAND_OVER_TIME, FOLLOW_UP_TIME, CURVE_TIME = 0.8, 0.9, 0.5


def audit_shard(
    audit: Audit, key: tuple[int, ...], earlier: ShardResult | None, log: Log, result: ShardResult, *, checks: bool
) -> None:
    """Fills `result` in, also if it raises. `key` is the shard's index and any later round."""
    case = audit.case
    seed_model(case.device, case.setup.seed, *key)
    judged = open_judged(audit, key, log, result)
    steps, finished = list[Step](), False
    try:
        if earlier is not None:
            restore(judged.ledger, judged.positions, earlier.lines)
            judged.notes.searched_before = True
            result.keep_distrust(earlier)
            result.counts.queries_at_budget = earlier.counts.queries_at_budget
        shard = judged
        if audit.deployment is not None:
            shard = Shard(Ledger.opened(case, judged.positions), audit.oracle(log), key, audit.effort, log, result)
        scopes = list(Scope) if checks else [Scope.EVERY_SEARCH, Scope.EVERY_SHARD]
        steps += steps_of(audit, shard, judged, shard.ledger.standing(0), scopes)

        log.announce("attack")
        if shard.ledger.open.any() or judged.ledger.open.any():
            seed_model(case.device, case.setup.seed, *key, "attack")
            with _priced(judged):
                with _leaving_queries_for(judged, shard), _in_time(judged, _search_time(audit), in_doubt=True):
                    for phase in (Phase.BEGIN, Phase.SEARCH, Phase.EXTEND):
                        run_phase(steps, phase)
                with _in_time(judged, HAND_OVER_TIME, in_doubt=True):
                    run_phase(steps, Phase.HAND_OVER)
            finished = True
            if audit.deployment is None:
                result.queries_to_break += judged.ledger.forward[judged.ledger.broken()].tolist()

            if checks:
                log.announce("checks")
            with _in_time(judged, FOLLOW_UP_TIME):
                run_phase(steps, Phase.FOLLOW_UP)
            with _in_time(judged, CURVE_TIME):
                _curve(audit, judged, steps)
            run_phase(steps, Phase.SETTLE)
        run_phase(steps, Phase.CLOSE)
    finally:
        for step in steps:
            step.record()
        record(judged, earlier, finished=finished)


def _curve(audit: Audit, judged: Shard, steps: list[Step]) -> None:
    target = judged.case.target
    if audit.options.pilot is not None and target.access != "gradients":  # it only prices the attack
        judged.log.note_starved()
        return
    judged.log.announce("curve")
    with judged.sparingly(kept=target.rows_sent(int(judged.ledger.broken().sum()))):  # to send those again
        run_phase(steps, Phase.CURVE)


def open_judged(audit: Audit, key: tuple[int, ...], log: Log, result: ShardResult) -> Shard:
    """The shard that the figures come from, with the answers to its clean rows."""
    case = audit.judged
    ledger = Ledger.opened(case, case.shards()[key[0]])
    if audit.deployment is None:
        return Shard(ledger, audit.oracle(log), key, audit.effort, log, result)
    target = case.target
    view = Averaged(target, min(SERVICE_DRAWS, audit.effort.draws)) if target.random else target
    return Shard(ledger, answers_only(view, case), (*key, "service"), audit.effort, log, result)


def record(shard: Shard, earlier: ShardResult | None, *, finished: bool) -> None:
    """Writes the ledger into the result. A row is robust only if its searches have `finished`, now or before."""
    ledger, result, notes = shard.ledger, shard.result, shard.notes
    stood = ledger.open.new_tensor(False if earlier is None else [row.status == "robust" for row in earlier.rows])
    reached = (ledger.forward > 0) | (shard.eps == 0 or notes.nothing_to_query)
    refuted = shard.numbers[ledger.refuted().cpu().numpy()]
    result.refuted = sorted({*result.refuted, *refuted.tolist()})
    result.unrepeatable = shard.numbers[ledger.unsteady.cpu().numpy()].tolist()
    found = lines(shard.positions, ledger, reached & (stood | finished), notes.preferred or notes.hits, notes.hits)
    result.record(found, searched=finished)
    result.broken_after = _broken_after(ledger, earlier)
    if doubtful := sum(bool(row.doubtful) for row in found.rows):
        result.doubt_bases = {ledger.doubt_basis(): doubtful}


def _broken_after(ledger: Ledger, earlier: ShardResult | None) -> list[float]:
    rows, broken = len(ledger.x), ledger.broken()
    readings = ledger.broken_at[broken].sort().values.tolist()
    if earlier is None:
        return [reading / rows for reading in readings]
    spent, known = earlier.counts.queries_at_budget, sum(row.status == "broken" for row in earlier.rows)
    before = [*earlier.broken_after, *[spent / rows] * known][: min(known, len(readings))]  # release 0.2 kept none
    return before + [(spent + reading) / rows for reading in readings[len(before) :]]


def _search_time(audit: Audit) -> float:
    others_follow = audit.deployment is not None or audit.plan.uses("evaluation")
    return SEARCH_TIME_BEFORE_OTHERS if others_follow else SEARCH_TIME


@contextmanager
def _in_time(judged: Shard, share: float, *, in_doubt: bool = False) -> Iterator[None]:
    """Ends some phases after their share of the time. That may leave every standing row `in_doubt`."""
    clock = judged.case.target.meter.clock
    cuts = clock.cuts
    with suppress(OutOfTime), clock.share(share):
        yield
    if in_doubt and clock.cuts > cuts:
        judged.ledger.doubt.say("the clock", "none", judged.ledger.every_row())


@contextmanager
def _priced(judged: Shard) -> Iterator[None]:
    """Counts the judged model's queries as those that an attacker would have to pay for."""
    meter = judged.case.target.meter
    before = meter.forward
    try:
        yield
    finally:
        judged.result.counts.queries_at_budget += meter.forward - before


@contextmanager
def _leaving_queries_for(judged: Shard, shard: Shard) -> Iterator[None]:
    meter = shard.case.target.meter
    wanted = 0 if judged is shard else RESERVED * judged.case.target.rows_sent(len(shard.ledger.x))
    with meter.reserving(meter.spare(wanted)):
        yield
