"""The way from the settings of a table's audit to its report."""

import hashlib
import json
import time
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import nn

from unmask.api import assemble, figures, table_figures
from unmask.api.conduct import Conduct
from unmask.api.report import Report, TableEvidence
from unmask.api.table_evidence import Lines
from unmask.api.table_review import review_table
from unmask.attacks import CoreV1
from unmask.checks.codes import verdict
from unmask.data.dataset import Rows
from unmask.data.table import Table
from unmask.execution.cluster import Opener
from unmask.ledger.case import Recollection, Setup
from unmask.record import CrossCheck, Hashes, Subject, ThreatModel
from unmask.record.tables import TableFigures
from unmask.tabular.case import TableCase, open_table
from unmask.tabular.constraints import limit
from unmask.tabular.plans import RECIPE, Plan
from unmask.tabular.run import TableRun
from unmask.tabular.threat_file import TableThreat, ThreatFile
from unmask.targets.fingerprint import weights_hash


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
    default: Plan | None  # which cross-checks a frozen plan
    relax: bool
    left_out: list[str]

    def run(self, model: Any, conduct: Conduct) -> tuple[Report, BaseException | None]:
        began, known = time.perf_counter(), Recollection()
        conduct.attach(model)
        with ExitStack() as stack:
            run = replace(self, setup=replace(conduct.here(self.setup), known=known))._open(model, stack)

            def opener(device: str) -> Opener:
                return partial(
                    replace(self, setup=replace(self.setup, device=device, known=known.replayed()))._open, model
                )

            identity = self._identity(case := run.case, weights_hash(model))
            extras = {"relax": self.relax, "model": self.model_name}
            execution = conduct.execute(run, identity, extras, opener, self.setup.device)
        shards, stopped_by = run.done, execution.stopped_by
        rows = [row for shard in shards for row in shard.rows]
        findings, checks = review_table(run, self.threat._contents, execution, rows)
        kinds: dict[str, str] = {column.name: column.kind for column in case.table.columns}
        broken, found = {row.row for row in rows if row.status == "broken"}, [s.examples for s in shards]
        examples, beyond = (
            Lines(kinds, {row: line for part in found for row, line in part.items() if (row in broken) == within})
            for within in (True, False)
        )
        eps = case.eps
        budgets = figures.curve_budgets(rows, eps, 2 * eps)
        report = Report(
            **identity,
            **figures.headline(rows),
            **assemble.surroundings(case.device, case.target),
            verdict=verdict(findings),
            complete=stopped_by is None,
            findings=findings,
            checks=checks,
            curve=figures.curve(
                rows, budgets, [*map(limit, budgets)], {0} if stopped_by else {0, eps / 2, eps, 2 * eps}
            ),
            attacks=list(execution.journal.runs.values()),
            effort=assemble.effort(self.plan.name, [row for row in rows if not row.proof], sum(s.late for s in shards)),
            cost=execution.cost(time.perf_counter() - began),
            subject=self._subject(case),
            rejection=assemble.rejection(case.target, case.setup, rows),
            left_out=self.left_out,
            narrow=execution.total.narrow,
            cross_check=None
            if self.default is None
            else CrossCheck(
                broken=[row for s in shards for row in s.missed], unchecked=sum(s.unchecked for s in shards)
            ),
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

    def _open(self, model: Any, stack: ExitStack) -> TableRun:
        file, eps = self.threat._contents, self.threat.eps
        case = stack.enter_context(open_table(model, self.table, self.y, file, eps, self.rows, self.setup))
        return TableRun(case, self.plan, self.relax, self.default)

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
            "recipe": ", ".join(
                [
                    self.plan.name if self.plan.name == CoreV1.name else f"{RECIPE}/{self.plan.name}",
                    *assemble.rejection_rules(case.setup),
                ]
            ),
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
    """How the data were saved is no part of the threat."""
    entries = _entries(file.model_copy(update={"decimal": None, "sheet": None}))
    return hashlib.sha256(json.dumps(entries, sort_keys=True).encode()).hexdigest()


def _entries(file: ThreatFile) -> dict[str, Any]:
    return file.model_dump(exclude_defaults=True) | file.model_dump(include={"default_cost", "feature_space"})
