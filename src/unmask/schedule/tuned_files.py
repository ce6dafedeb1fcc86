"""The rows that an attacker may break by tuning each JPEG file, which the searches at the budget leave no room for."""

from contextlib import suppress
from dataclasses import replace

from unmask.attacks.runner import Runner
from unmask.core.case import Case
from unmask.core.rows import Row
from unmask.errors import OutOfQueries
from unmask.schedule.adversary import Adversary
from unmask.threats.jpeg_files import InJpegFile


def search_whole_room(adversary: Adversary, runner: Runner) -> None:
    """Search the standing rows with all of the budget in their pixels. Most of what falls is then just beyond it."""
    case, ledger = runner.ledger.case, runner.ledger
    if isinstance(case.threat, InJpegFile) and case.threat.eps:
        wider = replace(case, threat=case.threat.with_whole_room())
        with suppress(OutOfQueries):
            adversary.search_for(ledger, ledger.standing(case.threat.eps), wider, runner.beside("whole budget"))


def untuned_rows(case: Case, rows: list[Row]) -> list[int]:
    """The rows that count as robust, but have an example that a better file may bring within the budget."""
    if not isinstance(case.threat, InJpegFile) or not case.threat.eps:
        return []
    limit = case.limit(case.threat.with_whole_room().eps)
    return [row.row for row in rows if row.status == "robust" and row.size is not None and row.size <= limit]
