"""The way from the settings of a table's audit to its report."""

import hashlib
import json
import math
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from unmask.api import assemble, figures, table_figures
from unmask.api.report import Report, TableEvidence, claim_folder
from unmask.api.table_evidence import Lines
from unmask.api.table_review import review_table
from unmask.attacks.siege import Journal
from unmask.checks.codes import by_severity, finding, verdict
from unmask.data.dataset import Rows
from unmask.data.table import Table
from unmask.errors import InputError
from unmask.ledger.case import Setup
from unmask.ledger.results import Row
from unmask.record import Cost, Finding, Hashes, Subject, ThreatModel
from unmask.record.tables import TableFigures
from unmask.schedule.run import Listener
from unmask.tabular.case import TableCase, open_table
from unmask.tabular.constraints import limit
from unmask.tabular.plans import RECIPE, Plan
from unmask.tabular.run import TableRun, TableShard
from unmask.tabular.threat_file import TableThreat, ThreatFile
from unmask.targets.fingerprint import weights_hash

CHECKED_OTHERS = 200


@dataclass(frozen=True, kw_only=True)
class TableJob:
    table: Table
    y: Any
    rows: Rows
    data_name: str | None
    model_name: str
    threat: TableThreat
    setup: Setup
    plan: Plan
    relax: bool
    left_out: list[str]
    progress: Listener | None

    def run(self, model: Any, out: Path | None, *, overwrite: bool) -> tuple[Report, BaseException | None]:
        began, stated = time.perf_counter(), self.threat._contents
        with open_table(model, self.table, self.y, stated, self.threat.eps, self.rows, self.setup) as case:
            identity = self._identity(case, weights_hash(model))
            if out is not None:
                claim_folder(out, identity, overwrite=overwrite)
            run, doubts = TableRun(case, self.plan, self.relax), _other_rows(case)
            shards, stopped_by = self._shards(run)
        if isinstance(stopped_by, InputError):
            raise stopped_by
        rows = [row for shard in shards for row in shard.rows]
        rows += [
            Row(int(row), case.class_name(label), "unevaluated")
            for row, label in zip(case.rows[len(rows) :], case.labels[len(rows) :], strict=True)
        ]
        findings, checks = review_table(case, stated, shards, rows, stopped_by)
        kinds: dict[str, str] = {column.name: column.kind for column in case.table.columns}
        broken, found = {row.row for row in rows if row.status == "broken"}, [s.examples for s in shards]
        examples, beyond = (
            Lines(kinds, {row: line for part in found for row, line in part.items() if (row in broken) == within})
            for within in (True, False)
        )
        eps, meter, journal = case.eps, case.target.meter, Journal()
        for search in (search for shard in shards for search in shard.runs):
            journal.add(search)
        budgets = figures.curve_budgets(rows, eps, 2 * eps)
        report = Report(
            **identity,
            **figures.headline(rows),
            **assemble.surroundings(str(case.target.like.device), case.target.batch_size),
            verdict=verdict(findings),
            complete=stopped_by is None,
            findings=by_severity(findings + doubts),
            checks=checks,
            curve=figures.curve(
                rows, budgets, [*map(limit, budgets)], {0} if stopped_by else {0, eps / 2, eps, 2 * eps}
            ),
            attacks=list(journal.runs.values()),
            effort=assemble.effort(self.plan.name, [row for row in rows if not row.proof], sum(s.late for s in shards)),
            cost=Cost(
                forward=meter.forward,
                backward=meter.backward,
                queries=meter.forward,
                seconds=round(time.perf_counter() - began, 3),
            ),
            subject=self._subject(case),
            rejection=assemble.rejection(case.target, case.setup, rows),
            left_out=self.left_out,
            table=TableFigures(
                threat=_entries(case.constraints.file),
                columns=kinds,
                other_rows=len(case.others),
                proofs=table_figures.proofs(rows),
                breaches=case.constraints.breaches(case.table.values[case.rows]),
                features_used=table_figures.features_used(case.constraints, examples),
                samples=table_figures.samples(case.constraints, rows, examples),
                **({} if stopped_by else table_figures.relaxations(run, shards, rows)),
            ),
        )
        report._evidence = TableEvidence(lambda: examples, lambda: beyond, lambda: rows)
        return report, stopped_by

    def _shards(self, run: TableRun) -> tuple[list[TableShard], BaseException | None]:
        case, shards = run.case, list[TableShard]()
        for rows in case.shards():

            def announce(activity: str, done: int = rows.start) -> None:
                if self.progress is not None:
                    self.progress(done, len(case.rows), activity)

            ceiling = case.target.meter.ceiling((rows.stop - rows.start) / (len(case.rows) - rows.start))
            shard, stopped_by = run.shard(rows, Journal(announce), ceiling)
            shards.append(shard)
            if stopped_by is not None:
                return shards, stopped_by
        return shards, None

    def _identity(self, case: TableCase, weights: str | None) -> dict[str, Any]:
        threat = ThreatModel(
            name=TableThreat.name,
            eps=case.eps,
            bounds=(None, None),
            per_feature_bounds=False,
            levels=None,
            targeted=False,
            unit="the threat file's costs",
            digest=threat_hash(case.constraints.file),
        )
        return {
            "threat": threat,
            "access": case.target.access,
            "setting": "endpoint" if case.target.traits.remote else "lab",
            "recipe": ", ".join([f"{RECIPE}/{self.plan.name}", *assemble.rejection_rules(case.setup)]),
            "hashes": Hashes(weights=weights, data=case.data_hash(), rows=case.rows_hash()),
            "seed": case.setup.seed,
            "adaptive": [],
        }

    def _subject(self, case: TableCase) -> Subject:
        reader, is_module = case.target.reader, isinstance(case.target.model, nn.Module)
        return Subject(
            model=self.model_name,
            data=self.data_name,
            shape=(len(case.target.given),),
            dtype=case.target.form,
            classes=case.classes.tolist(),
            output=reader.form,
            output_entry=reader.entry,
            declared_output=case.setup.output,
            mode=("kept" if case.setup.keep_mode else "eval") if is_module else None,
            scaled_from_uint8=False,
        )


def threat_hash(file: ThreatFile) -> str:
    return hashlib.sha256(json.dumps(_entries(file), sort_keys=True).encode()).hexdigest()


def _entries(file: ThreatFile) -> dict[str, Any]:
    return file.model_dump(exclude_defaults=True) | file.model_dump(include={"default_cost", "feature_space"})


def _other_rows(case: TableCase) -> list[Finding]:
    """A detector that flags everything cannot be evaded, which the attacked rows alone would not show."""
    count = min(len(case.others), CHECKED_OTHERS, (case.setup.max_queries or math.inf) // 50)
    if count < 10:
        return []
    rows = case.others[np.linspace(0, len(case.others) - 1, int(count)).astype(int)]
    answers = case.target.scores(torch.from_numpy(case.table.values[rows])).argmax(1).numpy()
    if (flagged := int(np.isin(answers, case.labels).sum())) <= len(rows) / 2:
        return []
    return [
        finding("near-chance", f"The model gives an attacked class to {flagged} of {len(rows)} rows of other classes.")
    ]
