"""Replay one report's examples on the model of another report of the same rows."""

from typing import Any

import numpy as np
import torch

from unmask.api.array_verify import as_judged, data_of, reopened
from unmask.api.replay import setup_of
from unmask.api.report import Evidence, Report, TableEvidence
from unmask.api.sources import model_from
from unmask.errors import InputError
from unmask.ledger.judge import DRAWS, answers, fooled_share
from unmask.tabular.case import open_table, table_from
from unmask.tabular.judge import share_wrong
from unmask.tabular.threat_file import ThreatFile
from unmask.targets.fingerprint import weights_hash


def fooled_rows(source: Report, target: Report, model: Any, x: Any, y: Any, **loading: Any) -> dict[int, bool]:
    """For each row that `source` broke."""
    model, name = model_from(model, **loading)
    numbers, evidence, fooled = np.array([row.row for row in target.rows]), target._evidence, dict[int, bool]()

    def check(model: Any, data_hash: str) -> None:
        if weights_hash(model) != target.hashes.weights or data_hash != target.hashes.data:
            raise InputError(
                f"{name} and the data are not what {target.subject.model} was audited with: check their order"
            )

    if isinstance(evidence, Evidence):
        model = as_judged(target, evidence, model, None, data := data_of(target, x, y, numbers, model))
        with reopened(target, evidence, model, data, None) as case:
            check(model, case.data_hash())
            for rows, piece in source.examples.pieces():
                examples = torch.as_tensor(piece).flatten(1).to(case.space.lower)
                labels = torch.as_tensor(case.labels[np.searchsorted(numbers, rows)], device=case.device)
                answered = answers(case.target, examples, DRAWS if case.target.random else 1)
                wrong = fooled_share(answered, labels, None, case.target.shield) > 0.5
                fooled.update(zip(rows.tolist(), wrong.tolist(), strict=True))
        return fooled
    assert target.table is not None and isinstance(source._evidence, TableEvidence)
    file, cells = ThreatFile.checked(target.table.threat, "report.json"), source._evidence.lines().cells
    with open_table(model, table_from(x, file), y, file, target.threat.eps, numbers, setup_of(target, None)) as own:
        check(model, own.data_hash())
        if cells:
            changed = np.array([own.table.parsed(texts, own.table.values[row]) for row, texts in cells.items()])
            classes, draws = own.labels[np.searchsorted(numbers, list(cells))], DRAWS if own.target.random else 1
            shares = share_wrong(own, changed, classes, draws, own.target.shield)[0]
            fooled.update(zip(cells, (shares > 0.5).tolist(), strict=True))
    return fooled
