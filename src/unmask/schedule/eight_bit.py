"""Examples that survive being saved as 8-bit images, for the rows that the continuous search has broken.

Rounding undoes most of a change that is smaller than a level, and the smallest example of a weak model is far smaller.
So each example is also stretched to the budget, and the rows that are left are searched again on the levels.
"""

from contextlib import suppress
from dataclasses import replace
from typing import Any

from unmask.attacks.runner import Runner
from unmask.core.case import Case
from unmask.core.ledger import Ledger
from unmask.core.results import ShardResult
from unmask.core.rows import EIGHT_BIT
from unmask.data.npz import Array
from unmask.errors import OutOfQueries
from unmask.options import Options
from unmask.schedule.adversary import Adversary
from unmask.threats import Norm

LEVELS = 256
STRETCHES = (1, 4, 1e4)
FINDER = "rounding"


def wants_eight_bits(case: Case[Any], options: Options) -> bool:
    """Whether the rows are image files on their own range, under a threat in which a rounded example can stay."""
    space = case.space
    if not case.inputs.data.from_image_files or options.uploads or case.threat.hidden_variables:
        return False
    whole_range = bool((space.lower == 0).all() and (space.upper == 255 / case.inputs.divisor).all())
    return whole_range and space.levels in (None, LEVELS)


def on_levels(case: Case) -> Case:
    return replace(case, inputs=replace(case.inputs, space=replace(case.space, levels=LEVELS)))


def find_eight_bit_examples(
    adversary: Adversary, runner: Runner, judged: Ledger, numbers: Array, result: ShardResult
) -> None:
    """`runner` is that of the model which is searched, and `judged` the ledger that the figures come from."""
    rows, eps = judged.broken().nonzero()[:, 0], judged.case.threat.eps
    found = judged.only(rows).blank(case=on_levels(judged.case))
    threat, space = found.case.threat, found.case.space
    with suppress(OutOfQueries):
        if not isinstance(threat, Norm):
            found.offer(rows, space.on_grid(judged.example[rows]), FINDER)
        for stretch in STRETCHES if isinstance(threat, Norm) else ():
            if len(left := found.standing(eps)):
                region, change = space.around(found.x[left], eps), judged.example[left] - found.x[left]
                found.offer(left, threat.render(threat.project(stretch * change, region), region), FINDER, eps)
        can_move = not isinstance(threat, Norm) or threat.limit(eps, space) >= float(space.level_step.min())
        if len(left := found.standing(eps)) and can_move and not adversary.case.target.traits.remote:
            adversary.search_for(found, left, on_levels(runner.ledger.case), runner.beside("8-bit"))
    kept = found.broken()
    result.arrays.update(
        {f"{EIGHT_BIT} rows": numbers[kept.cpu().numpy()], EIGHT_BIT: found.example[kept].cpu().numpy()}
    )
