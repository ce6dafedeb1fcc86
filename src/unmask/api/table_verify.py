"""Replay the evidence of a table's audit."""

from typing import Any

import numpy as np

from unmask.api import table_figures
from unmask.api.replay import Replay, same, setup_of
from unmask.api.report import Report, TableEvidence
from unmask.api.table_evidence import Lines
from unmask.api.table_job import threat_hash
from unmask.data.npz import Array
from unmask.errors import DataMismatch, InputError
from unmask.tabular.case import TableCase, open_table, table_from
from unmask.tabular.constraints import limit
from unmask.tabular.judge import ask, share_wrong
from unmask.tabular.threat_file import ThreatFile


def replay_table(report: Report, model: Any, x: Any, y: Any, numbers: Array, device: Any) -> list[str]:
    assert report.table is not None and isinstance(report._evidence, TableEvidence)
    file = ThreatFile.checked(report.table.threat, "report.json")
    if threat_hash(file) != report.threat.digest:
        return ["the threat in report.json is not the one that it hashed"]
    table = table_from(x, file)
    if [table.find(name) for name in report.table.columns] != list(range(len(table.columns))):
        raise DataMismatch("the table's columns are not those in report.json")
    with open_table(model, table, y, file, report.threat.eps, numbers, setup_of(report, device)) as case:
        replay = _TableReplay(case, report)
        if not replay.same_rows(case.rows_hash(), case.data_hash()):
            return replay.problems()
        replay.batching(case.target)
        replay.clean_rows()
        for name, lines in report._evidence.files().items():
            replay.examples(name, lines)
        replay.bookkeeping()
    stated: dict[str, Any] = {"proofs": table_figures.proofs(report.rows)}
    if not replay.problems():
        examples = report._evidence.lines()
        stated |= {
            "features_used": table_figures.features_used(case.constraints, examples),
            "samples": table_figures.samples(case.constraints, report.rows, examples),
        }
    for key, value in stated.items():
        if not same(getattr(report.table, key), value):
            replay.flag(f"table.{key} in report.json disagrees with the evidence")
    return replay.problems()


class _TableReplay(Replay):
    def __init__(self, case: TableCase, report: Report) -> None:
        super().__init__(report, limit, random=case.target.random)
        self.case = case

    def clean_rows(self) -> None:
        case, originals = self.case, self.case.table.values[self.case.rows]
        wrong, answer = share_wrong(case, originals, case.labels, self.draws, None)
        rejected = answer == case.target.reject_column
        wrong = np.where(rejected, case.setup.rejected_clean == "error", wrong)
        clear = np.ones(len(wrong), bool)
        if not case.target.random:
            answers = ask(case, originals, case.labels)
            clear = answers.clear | ~answers.wrong
        self.clean_outcomes(slice(None), wrong, clear)

    def examples(self, name: str, lines: Lines) -> None:
        case, table, numbers = self.case, self.case.table, np.array(list(lines.cells), np.int64)
        if not self.listed_rightly(name, numbers) or not len(numbers):
            return
        originals = table.values[numbers]
        try:
            rows = np.array([table.parsed(*pair) for pair in zip(lines.cells.values(), originals, strict=True)])
        except ValueError as error:
            self.flag(f"{name} has a value that its column cannot hold ({error})")
            return
        legal = np.ones(len(rows), bool)
        for fault, faulty in case.constraints.faults(originals, rows).items():
            self.flag(f"{name} has examples that {fault}", numbers[faulty])
            legal &= ~faulty
        self.sizes(name, numbers, case.constraints.costs(originals, rows).sum(1))
        if legal.any():
            labels = case.labels[np.searchsorted(self.numbers, numbers[legal])]
            try:
                wrong = share_wrong(case, rows[legal], labels, self.draws, case.target.shield)[0]
            except InputError as error:
                self.flag(str(error))
            else:
                self.flag(f"{name} has examples that are harmless", numbers[legal][self.rare(wrong)])
