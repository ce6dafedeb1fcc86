"""The default searches for each kind of threat. This is the only place that chooses by the kind."""


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The schedules and further steps for one kind of threat. A step that is None does not apply to it."""

    name: str  # a change that can alter the figures needs a new one
    threats: type[Threat]
    with_gradients: type[Schedule] | None  # None where no gradient is diagnosed and repaired
    without_gradients: type[Schedule]
    with_coarse_scores: type[Schedule] | None = None
    follow_surrogate: Callable[[Runner, Tensor, float], None]
    random_search: Callable[..., Search] | None = None  # takes the number of `queries`
    checklist: Callable[[Runner, Checklist, int], Ledger] | None = None
    finish: Callable[[Runner, Preset, Options, ShardResult | None], None]  # the result is None unless the ledger judges
    # Examples can be given, planted and moved along their line, and a large enough budget reaches every input.
    in_input_space: bool = False

    def by_queries(self, runner: Runner, preset: Preset, ceiling: float, **settings: Any) -> Schedule:
        coarse = self.with_coarse_scores if runner.ledger.case.target.coarse else None
        return (coarse or self.without_gradients)(runner, preset, ceiling=ceiling, **settings)


def _ascend_surrogate(runner: Runner, rows: Tensor, eps: float) -> None:
    for search in (SmoothedAscent(steps=20), SmoothedAscent(steps=20, jitter=1.5, random_start=True)):
        search.run(runner, rows, eps)


RECIPES = (
    Recipe(
        name="default-v1",
        threats=Norm,
        with_gradients=GradientSchedule,
        without_gradients=QuerySchedule,
        with_coarse_scores=CoarseSchedule,
        follow_surrogate=_ascend_surrogate,
        random_search=Square,
        checklist=run_checklist,
        finish=start_from_other_rows,
        in_input_space=True,
    ),
    Recipe(
        name="default-v1",
        threats=Distortion,
        with_gradients=DistortionSchedule,
        without_gradients=DistortionQuerySchedule,
        follow_surrogate=_ascend_surrogate,
        random_search=RandomSearch,
        checklist=check_distortion,
        finish=count_wrong_at_rest,
    ),
    Recipe(
        name="table-v1",
        threats=ConstrainedChanges,
        with_gradients=None,
        without_gradients=TableSchedule,
        follow_surrogate=follow_surrogate,
        finish=search_relaxations,
    ),
)


def recipe_for(threat: Threat) -> Recipe:
    return next(recipe for recipe in RECIPES if isinstance(threat, recipe.threats))
