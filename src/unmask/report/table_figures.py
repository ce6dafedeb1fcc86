"""The figures that only a table has. `verify` works out again those that follow from the evidence."""

import statistics
from typing import Any

import numpy as np

from unmask.report.table_evidence import Lines
from unmask.checks.statistics import share
from unmask.core.rows import Row
from unmask.record.tables import Change, FeatureSpace, FeatureUse, Proofs, Relaxation, SampleRow
from unmask.threats.tables.constraints import Constraints, differs
from unmask.threats.tables.relaxations import FEATURE_SPACE
from unmask.tabular.run import TableRun, TableShard

SAMPLES = 4


def proofs(rows: list[Row]) -> Proofs:
    safe = sum(row.status == "robust" and row.proof == "safe" for row in rows)
    return Proofs(
        evaded=sum(row.status == "broken" for row in rows),
        proved_safe=safe,
        undecided=sum(row.status == "robust" for row in rows) - safe,
        proved_cheapest=sum(row.status == "broken" and row.proof == "cheapest" for row in rows),
    )


def features_used(constraints: Constraints, examples: Lines) -> list[FeatureUse]:
    if not len(examples):
        return []
    table = constraints.table
    originals = table.values[list(examples.cells)]
    rows = np.array([table.parsed(*pair) for pair in zip(examples.cells.values(), originals, strict=True)])
    costs, changed, uses = constraints.costs(originals, rows).sum(0).tolist(), differs(rows, originals), []
    for number, cost in zip(constraints.numbers, costs, strict=False):
        moves = (rows[:, number.column] - originals[:, number.column])[changed[:, number.column]].tolist()
        uses.append((number.name, len(moves), cost, statistics.median(moves) if moves else None))
    for choice, cost in zip(constraints.choices, costs[len(constraints.numbers) :], strict=True):
        uses.append((choice.name, int(changed[:, choice.columns].any(1).sum()), cost, None))
    return [
        FeatureUse(name=name, examples=count, cost_share=cost / sum(costs) if any(costs) else None, median_change=move)
        for name, count, cost, move in sorted(uses, key=lambda use: (-use[1], -use[2]))
        if count
    ]


def samples(constraints: Constraints, rows: list[Row], examples: Lines) -> list[SampleRow]:
    """From the cheapest to the dearest."""
    table, broken = constraints.table, sorted((r for r in rows if r.status == "broken"), key=lambda r: r.size or 0)
    shown = []
    for pick in np.linspace(0, len(broken) - 1, min(SAMPLES, len(broken))).round().astype(int):
        row = broken[pick]
        cells = enumerate(zip(table.texts(table.values[row.row]), examples.cells[row.row], strict=True))
        changes = [
            Change(column=table.names[at], before=before, after=after, derived=at in constraints.derived)
            for at, (before, after) in cells
            if before != after
        ]
        changes.sort(key=lambda change: change.derived)
        shown.append(SampleRow(row=row.row, label=row.label, answer=row.answer, cost=row.size or 0, changes=changes))
    return shown


def relaxations(run: TableRun, shards: list[TableShard], rows: list[Row]) -> dict[str, Any]:
    if not run.relax:
        return {}
    attacked = [row for row in rows if row.status in ("broken", "robust")]
    evaded, at_any_cost = sum(row.status == "broken" for row in rows), sum(row.size is not None for row in attacked)
    lines, space = [Relaxation(name="cost", evaded=at_any_cost, rate=share(at_any_cost, len(attacked)))], None
    for name, constraints in run.relaxations.items():
        count, note = None, next((shard.refused[name] for shard in shards if name in shard.refused), "")
        if constraints is None:
            count, note = evaded, "the threat has no such constraint"
        elif all(name in shard.relaxed for shard in shards):
            count = sum(len(shard.relaxed[name]) for shard in shards)
        rate = None if count is None else share(count, len(attacked))
        if name != FEATURE_SPACE:
            lines.append(Relaxation(name=name, evaded=count, rate=rate, note=note))
        elif constraints is not None and count is not None:
            deviations = run.case.constraints.file.feature_space
            space = FeatureSpace(deviations=deviations, evaded=count, rate=rate, factor=share(count, evaded))
    return {"relaxations": lines, "feature_space": space}
