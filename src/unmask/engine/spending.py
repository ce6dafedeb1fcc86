"""What the queries of an audit without gradients have bought."""

import numpy as np

from unmask.engine.finished import Finished
from unmask.record import Spending

MOST_POINTS = 100


def spending(run: Finished, earlier: int) -> Spending | None:
    """`earlier` are the queries of the rounds before this one."""
    if run.judged.target.access == "gradients":
        return None
    cap, total = run.options.max_queries, run.total
    # The shards take turns, where an attacker would go through all rows at once. So each shard's pace stands for all.
    readings = np.sort(np.round(np.array(total.broken_after) * len(run.results.rows)))
    readings = readings.clip(max=earlier + run.work().queries)
    kept = np.unique(np.linspace(0, len(readings) - 1, min(len(readings), MOST_POINTS)).round().astype(int))
    return Spending(
        allowed=cap and earlier + cap,
        on_attack=total.counts.queries_at_budget,
        broken_by=[(int(readings[at]), int(at) + 1) for at in kept],
    )
