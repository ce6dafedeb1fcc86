"""The default searches for each kind of threat. This is the only place that chooses by the kind."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import Any

from torch import Tensor

from unmask.attacks import Noise, Square
from unmask.attacks.base import Search
from unmask.attacks.random_search import RandomSearch
from unmask.attacks.runner import Runner
from unmask.attacks.smoothed_ascent import SmoothedAscent
from unmask.attacks.sparse_rs import SparseRS
from unmask.checks.checklist import Checklist
from unmask.core.effort import FROZEN_TABLE_EFFORT, Preset, TableEffort
from unmask.core.ledger import Ledger
from unmask.core.results import ShardResult
from unmask.options import Options
from unmask.schedule import patches
from unmask.schedule.base import Schedule
from unmask.schedule.coarse import CoarseSchedule
from unmask.schedule.confidence import ConfidenceSchedule
from unmask.schedule.distortions import DistortionQuerySchedule, DistortionSchedule, count_wrong_at_rest
from unmask.schedule.misleading import ScoreSchedule
from unmask.schedule.spatial import SpatialSchedule
from unmask.schedule.tables import TableSchedule, check_other_classes, follow_surrogate, search_relaxations
from unmask.schedule.trials import check_against_random, run_checklist
from unmask.schedule.with_gradients import GradientSchedule
from unmask.schedule.without_gradients import start_from_other_rows
from unmask.threats import Distortion, Norm, Patch, Spatial, Threat
from unmask.threats.tables.threat import ConstrainedChanges
from unmask.threats.universal import Universal


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The schedules and further steps for one kind of threat. A step that is None does not apply to it."""

    name: str  # a change that can alter the figures needs a new one
    with_gradients: type[Schedule] | None  # None where no gradient is diagnosed and repaired
    without_gradients: type[Schedule]
    with_coarse_scores: type[Schedule] | None = None
    with_confidence: type[Schedule] | None = None
    follow_surrogate: Callable[[Runner, Tensor, float], None] = lambda runner, rows, eps: None
    random_search: Callable[..., Search] | None = None  # takes the number of `queries`
    checklist: Callable[[Runner, Checklist, int], Ledger] | None = None
    # The result is None unless the ledger judges.
    finish: Callable[[Runner, Preset, Options, ShardResult | None], None] = lambda runner, preset, options, result: None
    stock_pgd: bool = False  # papers evaluate with PGD, so the report says what that would claim
    prepare: Callable[[Any, Checklist], None] | None = None  # a check on the case, before any shard
    frozen: TableEffort | None = None  # `core-v1` is then these schedules at this effort
    sent_alone: int | None = None  # the examples that are replayed at the end with a call each; else all, in a batch
    # Examples can be given, planted and moved along their line, and a large enough budget reaches every input.
    in_input_space: bool = False
    rivals: Callable[[Runner], Tensor] = attrgetter("rivals")  # each row's wrong answers, nearest first

    def by_queries(self, runner: Runner, preset: Preset, ceiling: float, **settings: Any) -> Schedule:
        coarse = self.with_coarse_scores if runner.ledger.case.target.coarse else None
        lone = self.with_confidence if runner.ledger.case.target.reader.top_k == 1 else None
        return (coarse or lone or self.without_gradients)(runner, preset, ceiling=ceiling, **settings)


def _ascend_surrogate(runner: Runner, rows: Tensor, eps: float) -> None:
    for search in (SmoothedAscent(steps=20), SmoothedAscent(steps=20, jitter=1.5, random_start=True)):
        search.run(runner, rows, eps)


RECIPES: dict[type, Recipe] = {
    Norm: Recipe(
        name="default-v2",
        with_gradients=GradientSchedule,
        without_gradients=ScoreSchedule,
        with_coarse_scores=CoarseSchedule,
        with_confidence=ConfidenceSchedule,
        follow_surrogate=_ascend_surrogate,
        random_search=Square,
        checklist=run_checklist,
        finish=start_from_other_rows,
        stock_pgd=True,
        in_input_space=True,
    ),
    Patch: Recipe(
        name="patch-v1",
        with_gradients=patches.PatchSchedule,
        without_gradients=patches.PatchQuerySchedule,
        follow_surrogate=patches.follow_surrogate,
        random_search=SparseRS,
        checklist=partial(check_against_random, SparseRS),
    ),
    Spatial: Recipe(name="spatial-v2", with_gradients=None, without_gradients=SpatialSchedule, random_search=Noise),
    # It has an adversary of its own, which needs no schedule from here.
    Universal: Recipe(name="universal-v2", with_gradients=GradientSchedule, without_gradients=ScoreSchedule),
    Distortion: Recipe(
        name="default-v2",
        with_gradients=DistortionSchedule,
        without_gradients=DistortionQuerySchedule,
        follow_surrogate=_ascend_surrogate,
        random_search=RandomSearch,
        checklist=partial(check_against_random, RandomSearch),
        finish=count_wrong_at_rest,
        stock_pgd=True,
    ),
    ConstrainedChanges: Recipe(
        name="table-v1",
        with_gradients=None,
        without_gradients=TableSchedule,
        follow_surrogate=follow_surrogate,
        finish=search_relaxations,
        prepare=check_other_classes,
        frozen=FROZEN_TABLE_EFFORT,
        sent_alone=16,
        rivals=attrgetter("rivals_by_score"),  # noise would make rows that cannot exist
    ),
}


def recipe_for(threat: Threat) -> Recipe:
    return next(recipe for kind, recipe in RECIPES.items() if isinstance(threat, kind))
