"""Whether an audit refutes a claimed robust accuracy, given that its rows are only a sample."""

import math
from statistics import NormalDist

from unmask.checks.codes import MISREAD
from unmask.checks.statistics import Z, binomial_tail
from unmask.record import Record
from unmask.record.claims import JudgedClaim

LEVEL = 0.025  # as at the upper end of a 95% interval
POWER = 0.8


def judged_claim(claimed: float, record: Record) -> JudgedClaim:
    """Every row that is not known to be wrong counts for the claim, so even an unfinished audit can refute it."""
    counts = record.counts
    rows = counts.evaluated + counts.unevaluated
    standing = counts.robust + counts.unevaluated - len(record.cross_check.broken if record.cross_check else ())
    if record.expected is not None:  # a paper may count draws, where the audit counts majorities
        standing = max(standing, math.ceil(record.expected.robust_accuracy * rows - 1e-9))
    chance = binomial_tail(rows - standing, rows, 1 - claimed)
    is_void = any(found.code in (*MISREAD, "examples-do-not-replay") for found in record.findings)
    refuted = chance <= LEVEL and not is_void
    is_open = standing < claimed * rows and not refuted and not is_void
    return JudgedClaim(
        robust_accuracy=claimed,
        rows=rows,
        standing=standing,
        chance=chance,
        refuted=refuted,
        rows_to_decide=max(rows + 1, _rows_to_tell(standing / rows, claimed)) if is_open else None,
    )


def _rows_to_tell(share: float, claimed: float) -> int:
    """With so many rows, a model whose robust accuracy is `share` is refuted four times in five."""
    spread = Z * math.sqrt(claimed * (1 - claimed)) + NormalDist().inv_cdf(POWER) * math.sqrt(share * (1 - share))
    gap = claimed - share
    plain = (spread / gap) ** 2
    return math.ceil(plain / 4 * (1 + math.sqrt(1 + 2 / (plain * gap))) ** 2) if plain else 1  # Fleiss's correction
