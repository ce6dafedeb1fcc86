"""The default schedule for a threat, with gradients or without."""

import math

from torch import Tensor

from unmask.attacks import Attack, Square
from unmask.attacks.redraw import Redraw
from unmask.attacks.siege import Siege
from unmask.schedule.coarse import CoarseSchedule
from unmask.schedule.distorted import DistortionSchedule
from unmask.schedule.effort import Preset
from unmask.schedule.progress import Progress
from unmask.schedule.with_gradients import GradientSchedule
from unmask.schedule.without_gradients import QuerySchedule
from unmask.threats import Distortion, Threat


def by_gradients(siege: Siege, preset: Preset, progress: Progress) -> GradientSchedule | DistortionSchedule:
    if isinstance(siege.ledger.case.threat, Distortion):
        return DistortionSchedule(siege, preset, gradients=True, progress=progress)
    return GradientSchedule(siege, preset, progress)


def by_queries(
    siege: Siege, preset: Preset, ceiling: float = math.inf, among: Tensor | None = None
) -> QuerySchedule | DistortionSchedule:
    if isinstance(siege.ledger.case.threat, Distortion):
        return DistortionSchedule(siege, preset, gradients=False, ceiling=ceiling, among=among)
    return (CoarseSchedule if siege.ledger.case.target.coarse else QuerySchedule)(siege, preset, ceiling, among)


def random_search(threat: Threat, queries: int) -> Attack:
    return Redraw(queries=queries) if isinstance(threat, Distortion) else Square(queries=queries)
