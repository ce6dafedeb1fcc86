"""Fit a plan to a cap on queries: a tenth for its pilots, and a cap of its own for each audit."""

from unmask.errors import InputError, whole_number
from unmask.record.plan import Phase
from unmask.report.report import Report

PILOT_SHARE, SCREEN_SHARE = 0.1, 0.3
LEAST_FOR_A_PILOT = 5  # queries a row
FOR_A_VERDICT = 1000  # queries a row, without gradients
LEAST_ROWS = 10


def lowest_cap(max_queries: int | None, daily_cap: int | None) -> int | None:
    given = {"max_queries": max_queries, "daily_cap": daily_cap}
    return min((whole_number(name, cap, 1) for name, cap in given.items() if cap is not None), default=None)


def cap_of_a_pilot(cap: int, audits: int, rows: int) -> int:
    least = round(LEAST_FOR_A_PILOT * max(2, rows) * audits / PILOT_SHARE)
    if cap < least:
        raise InputError(f"a cap of {cap} queries does not cover this plan's {audits} pilots: allow at least {least}")
    return int(PILOT_SHARE * cap / audits)


def within_cap(
    phases: list[Phase], cap: int, pilots: list[Report], threats: int, rows: int, seconds: float
) -> list[Phase]:
    """The phases with as many queries as the cap and the time allow, and as many rows as those can settle."""
    *training, screen, deep = phases
    spent = sum(report.cost.queries for report in pilots)
    pace = sum(report.cost.seconds for report in pilots) / spent
    in_time = (seconds - sum(phase.seconds for phase in training)) / max(pace, 1e-9)
    left = max(0, min((1 - PILOT_SHARE) * cap, in_time))

    def capped(phase: Phase, share: float) -> Phase:
        audits = phase.candidates * threats
        each = max(1, int(share * left / audits))
        count = min(phase.rows, rows, max(LEAST_ROWS, each // FOR_A_VERDICT))
        return phase.model_copy(update={"max_queries": each, "rows": count, "seconds": audits * each * pace})

    return [*training, capped(screen, SCREEN_SHARE), capped(deep, 1 - SCREEN_SHARE)]
