"""The allocator alone, on arms whose results are known."""

from contextlib import contextmanager
from dataclasses import replace

import pytest
import torch
from exact import Calls, X, Y, audit, line, linear_case, linear_distances, message

import unmask
from unmask.attacks.arms import ARMS, ascents, by_labels, by_scores, sizes, sparse
from unmask.attacks.arms.base import Arm, Route
from unmask.attacks.arms.goal import Goal, Wanted
from unmask.attacks.points import Points
from unmask.core.case import open_case
from unmask.core.effort import STANDARD
from unmask.core.ledger import Ledger
from unmask.core.shard import Shard
from unmask.core.stage import Through
from unmask.data.reading import read_data
from unmask.engine.allocate import Allocator
from unmask.engine.forecast import Luck
from unmask.gradients.views import Negated
from unmask.options import Setup

ROWS = 400
LADDER = 0.5 + (torch.arange(ROWS)[:, None].expand(-1, 2) + 0.5) / 2000  # row k is (k + 0.5) / 2000 from the boundary


def ladder(x):
    return torch.stack([x[:, 0] - 0.5, torch.zeros(len(x))], 1)


@contextmanager
def opened(model, x, y, threat, effort=STANDARD, **options):
    with open_case(model, read_data(x, y, None), threat, Setup(**options)) as case:
        yield Shard(Ledger.opened(case, slice(0, len(x))), case.target, effort=effort)


def allocated(shard, *arms, wanted=Wanted.BUDGET, through=Through.GRADIENT, queries=0, **route):
    goal = Goal(shard, wanted, 0 if wanted is Wanted.SIZES else shard.eps, shard.ledger.standing(0), queries)
    allocator = Allocator([goal], [Route(through, shard, **route)], arms)
    allocator.run()
    return allocator


def tried(allocator, arm):
    """The rows of each of an arm's jobs."""
    return [outcome.job.rows.tolist() for outcome in allocator.outcomes if type(outcome.job.arm) is arm]


class Still(Arm):
    """Measures each row's margin, and gains nothing."""

    name = "still"

    def moves(self, rows, tries):
        return torch.zeros(len(rows))

    def search(self, rows, tries, length):
        change = -self.moves(rows, tries)[:, None].expand(-1, 2)
        return Points().stepwise(self.shard, rows, self.goal.eps, start=change)


class Opening(Still):
    def opening(self, rows):
        return rows

    def most_tries(self):
        return 0


class Short(Still):
    """Reaches 40 rows up the ladder."""

    def moves(self, rows, tries):
        return torch.full((len(rows),), 0.02)


class FarOnly(Still):
    """Breaks any row but the 40 nearest."""

    def moves(self, rows, tries):
        return torch.where(rows < 40, 0.0, 0.2)


def test_an_arm_that_gains_nothing_costs_one_pilot():
    with opened(Calls(ladder), LADDER, [0] * ROWS, unmask.Linf(0.2)) as shard:
        (pilot,) = tried(allocated(shard, Opening, Still), Still)
    assert (pilot[:16], len(pilot)) == (list(range(16)), 16 + 6)


def test_an_arm_gets_the_rows_within_its_reach_and_the_far_ones_least():
    with opened(Calls(ladder), LADDER, [0] * ROWS, unmask.Linf(0.2)) as shard:
        jobs = tried(allocated(shard, Opening, Short), Short)
    assert shard.ledger.broken().nonzero()[:, 0].tolist() == list(range(40))
    tries = torch.tensor([row for job in jobs for row in job]).bincount(minlength=ROWS)
    assert tries[40:80].sum() > tries[100:140].sum() > tries[-40:].sum()


def test_a_margin_of_zero_that_the_judge_does_not_confirm_is_given_up():
    """A lucky draw of a random model looks like this."""

    class Lucky(Still):
        fade = 0.99

        def search(self, rows, tries, length):
            trial = yield from super().search(rows, tries, length)
            return replace(trial, margin=torch.zeros_like(trial.margin))

    with opened(Calls(ladder), LADDER[-20:], [0] * 20, unmask.Linf(0.01)) as shard:
        jobs = tried(allocated(shard, Lucky), Lucky)
    assert 1 < len(jobs) < 30  # by its fade alone, it would get over 400


def test_an_arm_shares_the_bad_luck_of_the_others_until_it_has_a_record():
    class Teasing(Still):
        """Brings the rows nearer, and breaks none."""

        def moves(self, rows, tries):
            return torch.full((len(rows),), 0.04)

    class Later(Teasing):
        refines = True

        def moves(self, rows, tries):
            return 1.01 * super().moves(rows, tries)

    with opened(Calls(ladder), LADDER[120:], [0] * 280, unmask.Linf(0.2)) as shard:
        _, teasing, later = allocated(shard, Opening, Teasing, Later).prospects
        rows = shard.ledger.standing(0)[:1]
        shared = later.forecast.gains(rows, 0)
        alone = replace(later.forecast, luck_of_all=Luck()).gains(rows, 0)
    assert teasing.forecast.luck.broke == 0
    assert float(shared / alone) == pytest.approx(
        1 / (1 + teasing.forecast.luck.foretold + later.forecast.luck.foretold)
    )
    assert shared < alone


def test_a_row_that_another_arm_took_meanwhile_is_not_held_against_an_arm():
    class Twin(Short):
        def most_tries(self):
            return 2

    with opened(Calls(ladder), LADDER[:4], [0] * 4, unmask.Linf(0.2)) as shard:
        _, first, second = allocated(shard, Opening, Short, Twin).prospects
    assert (first.tries.tolist(), second.tries.tolist()) == ([1] * 4, [1] * 4)
    assert (first.forecast.luck.broke, second.forecast.luck) == (4, Luck(0, 0))


@pytest.mark.parametrize(("dearness", "most_at_once"), [(1, 2), (2, 1)])
def test_an_arm_has_several_jobs_at_once_where_lanes_are_cheap_but_never_two_on_a_row(dearness, most_at_once):
    running, seen = [], []

    class Watched(Short):
        fade = 1

        def most_tries(self):
            return 2

        def search(self, rows, tries, length):
            running.append(rows.tolist())
            seen.append(list(running))
            trial = yield from super().search(rows, tries, length)
            running.remove(rows.tolist())
            return trial

    with opened(ladder, LADDER[50:100], [0] * 50, unmask.Linf(0.02)) as shard:
        allocated(shard, Opening, Watched, dearness=dearness)
    assert max(map(len, seen)) == most_at_once
    assert all(len(rows := [row for job in jobs for row in job]) == len(set(rows)) for jobs in seen)


@pytest.mark.parametrize("is_same_view", [True, False])
def test_jobs_run_side_by_side_only_if_they_can_share_calls(is_same_view):
    class Slow(Still):
        def opening(self, rows):
            return rows[rows < 10]

        def search(self, rows, tries, length):
            yield from super().search(rows, tries, length)
            return (yield from super().search(rows, tries, length))

    class Other(Still):
        through = (Through.DIFFERENCES,)

        def opening(self, rows):
            return rows[rows >= 10]

    with opened(Calls(ladder), LADDER[:20], [0] * 20, unmask.Linf(0.2)) as shard:
        other = Route(Through.DIFFERENCES, shard if is_same_view else shard.beside(oracle=Negated(shard.oracle)))
        goals = [Goal(shard, Wanted.BUDGET, 0.2, rows) for rows in shard.ledger.standing(0).split(10)]
        allocator = Allocator(goals, [Route(Through.GRADIENT, shard), other], [Slow, Other])
        allocator.open()
    ended = [type(outcome.job.arm) for outcome in allocator.outcomes]
    assert ended == ([Other, Slow] if is_same_view else [Slow, Other])


@pytest.mark.parametrize(("sample", "standing"), [(0, ROWS), (6, 40)])
def test_a_fall_in_the_sample_widens_the_search(sample, standing):
    effort = replace(STANDARD, budget=STANDARD.budget._replace(sample=sample))
    with opened(Calls(ladder), LADDER, [0] * ROWS, unmask.Linf(0.2), effort) as shard:
        allocated(shard, Opening, FarOnly)
    assert len(shard.ledger.standing(0.2)) == standing


def test_every_row_gets_the_floor_at_any_price_but_only_on_a_route_that_has_one():
    class Twice(Still):
        def floor(self):
            return 2

    for has_floor, jobs in ((True, [list(range(20))] * 2), (False, [])):
        with opened(Calls(ladder), LADDER[:20], [0] * 20, unmask.Linf(0.2)) as shard:
            allocator = allocated(shard, Twice, dearness=1e9, has_floor=has_floor)
        assert [sorted(rows) for rows in tried(allocator, Twice)] == jobs


@pytest.mark.parametrize("spare", [30, 300, 3000])
def test_a_cap_only_ends_the_loop_sooner(spare):
    model, x, y = linear_case(0, rows=10)
    with opened(model, x, y, unmask.Linf(0.01), access="scores") as shard:
        meter = shard.oracle.meter
        meter.limit = meter.forward + spare
        allocated(shard, by_scores.Squares, through=Through.SCORES, queries=1000, queries_per_point=1, dearness=0.05)
    assert meter.limit - spare < meter.forward <= meter.limit


@pytest.mark.parametrize("norm", ["linf", "l2", "l1"])
@pytest.mark.parametrize("seed", range(3))
def test_the_survey_alone_is_exact_on_a_linear_model(norm, seed):
    model, x, y = linear_case(seed)
    with opened(model, x, y, getattr(unmask, norm.capitalize())(0.5)) as shard:
        allocated(shard, sizes.Survey, wanted=Wanted.SIZES)
    assert shard.ledger.size.numpy() == pytest.approx(linear_distances(model, x, y, norm), rel=2e-3)


@pytest.mark.parametrize(
    ("arm", "norm", "through"),
    [
        (ascents.JitteredRestart, "linf", Through.GRADIENT),
        (ascents.SofterRestart, "l2", Through.GRADIENT),
        (ascents.BlurredRestart, "l1", Through.GRADIENT),
        (sparse.SparseAscent, "l1", Through.GRADIENT),
        (sparse.Corners, "l0", Through.GRADIENT),
        (ascents.FromClosest, "l2", Through.GRADIENT),
        (ascents.TowardsRivals, "linf", Through.GRADIENT),
        (by_scores.SquareFromClosest, "linf", Through.GRADIENT),
        (by_scores.Squares, "l2", Through.SCORES),
        (by_labels.Rays, "linf", Through.LABELS),
        (by_labels.Hops, "l1", Through.LABELS),
        (by_labels.Walks, "l2", Through.LABELS),
        (by_scores.Jacobians, "linf", Through.SCORES),
    ],
)
def test_each_arm_alone_breaks_what_is_well_within_the_budget_and_nothing_beyond(arm, norm, through):
    model, x, y = linear_case(1, classes=2)
    distances = torch.tensor(linear_distances(model, x, y, norm))
    eps = (2 if norm == "l0" else 1.3) * float(distances.median())  # a count of features is coarse
    with opened(model, x, y, getattr(unmask, norm.capitalize())(eps)) as shard:
        allocated(shard, arm, through=through, queries=1000)
    broken = shard.ledger.broken()
    assert broken[distances <= distances.median()].all()
    assert not broken[distances > eps].any()


def test_an_example_just_beyond_a_budget_of_the_curve_is_brought_within_it():
    """The rows are 0.09025 from the boundary, and their examples 1% and 5% beyond the budget of 0.1."""
    with opened(Calls(ladder), LADDER[[180, 180]], [0, 0], unmask.Linf(0.05)) as shard:
        ledger, rows = shard.ledger, torch.arange(2)
        ledger.offer(rows, ledger.x - torch.tensor([[0.101], [0.105]]), "given")
        Allocator([Goal(shard, Wanted.NEAR, 0.1, rows)], [Route(Through.GRADIENT, shard)], ARMS).open()
    assert ledger.broken(0.1).tolist() == [True, False]


def test_differences_in_random_directions_see_past_steps():
    """Rounding makes the scores flat around each row, and there are too many features to try each."""
    model, x, y = linear_case(0, shape=(100,), classes=2, rows=4)
    eps = 3 * float(linear_distances(model, x, y, "linf").max())
    report = audit(Calls(lambda x: model((x * 64).round() / 64)), eps, x, y, access="scores", effort="standard")
    assert sum(run.broke for run in report.attacks if run.purpose == "smoothed differences") == 4


def test_every_arm_has_a_name_of_its_own():
    assert len({arm.name for arm in ARMS}) == len(ARMS)


@pytest.mark.drops_a_stage
@pytest.mark.parametrize("setting", ["attacks.arms.ascents.SOFT", "engine.steps.checklist.STEPS"])
def test_a_stage_that_fails_by_our_fault_is_dropped_and_gives_no_comfort(setting, monkeypatch):
    monkeypatch.setattr(f"unmask.{setting}", "no number")
    report = audit(Calls(lambda x: line(0)(x.relu())), 0.05, X, Y)
    assert (report.complete, report.verdict, report.counts.broken) == (True, "inconclusive", 5)
    assert "with TypeError" in message(report, "search-failed")


def test_an_error_in_the_users_own_loss_ends_the_audit():
    with pytest.raises(ZeroDivisionError):
        audit(line(0), 0.05, X, Y, adaptive=unmask.Adaptive(loss=lambda scores, labels: 1 / 0))
