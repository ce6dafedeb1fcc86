"""An audit of a few random rows, to price an attack and a full audit before a day's queries go on either."""

import statistics
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from unmask.data.dataset import Dataset
from unmask.errors import whole_number
from unmask.core.case import Setup
from unmask.record import Pilot
from unmask.schedule.run import Run
from unmask.targets.state import keyed_seed


class Trial(NamedTuple):
    of_rows: int
    daily_cap: int | None


def narrowed(
    data: Dataset, setup: Setup, rows: int | None, daily_cap: int | None
) -> tuple[Dataset, Setup, Trial | None]:
    """The pilot's rows. It spends at most one day's queries."""
    if rows is None:
        return data, setup, None
    count = min(whole_number("pilot", rows, 1), len(data))
    chosen = np.sort(np.random.default_rng(keyed_seed(setup.seed, "pilot")).choice(len(data), count, replace=False))
    if daily_cap is not None:
        daily_cap = whole_number("daily_cap", daily_cap, 1)
        setup = replace(setup, max_queries=min(daily_cap, setup.max_queries or daily_cap))
    if np.ndim(setup.target_class) and len(setup.target_class) == len(data):
        setup = replace(setup, target_class=np.asarray(setup.target_class)[chosen])
    return data.only(chosen), setup, Trial(len(data), daily_cap)


def priced(trial: Trial, run: Run, queries: int) -> Pilot:
    rows, cap, at_budget = run.results.rows, trial.daily_cap, run.tally.counts.get("queries at budget", 0)
    successes = sum(row.status == "broken" for row in rows)
    price = max(1, at_budget / successes) if successes else None
    audit_queries = round(queries * trial.of_rows / len(rows))
    return Pilot(
        of_rows=trial.of_rows,
        queries=at_budget,
        queries_per_success=price,
        median_queries_to_break=statistics.median(run.tally.queries_to_break) if run.tally.queries_to_break else None,
        audit_queries=audit_queries,
        daily_cap=cap,
        successes_per_day=cap / price if cap and price else None,
        audit_days=audit_queries / cap if cap else None,
    )
