"""The allocator: the one place that decides which search gets which rows, and when to stop.

First each arm's opening runs. Then every open row gets each arm's floor. After that the next work goes to the arm and
rows with the most expected gain for their cost (forecast.py), until the best offer is below the effort's price. An arm
of which nothing is known yet is tried on a pilot: the rows nearest to the goal, and a random sample of the others, in
case margins mislead. A cap on queries only ends the loop sooner. The rows in doubt get a last effort.
The searches without gradients go on from one try to the next, so their offers come from a race among them (race.py).

Jobs on one view run at once, at any budgets, so that they share the model's calls. One that ends is replaced.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from unmask.attacks.arms.base import Arm, QueryArm, Route
from unmask.attacks.arms.goal import Goal, Wanted
from unmask.attacks.batch import Trial
from unmask.attacks.calls import SharedCalls
from unmask.core.effort import in_proportion
from unmask.core.failures import failure_of, is_ours
from unmask.core.judge import DRAWS
from unmask.engine.forecast import Forecast, Luck, Start
from unmask.engine.jobs import Job, Outcome, Prospect
from unmask.engine.race import Race

FULL_CALL = 64  # lanes; with fewer running, a further job is started
CALL_LANES = 2  # what a call costs beside its lanes, which a job must also be worth
JOB_ROWS = 32  # above the floor, after which the forecast is brought up to date; a full call where lanes are cheap
NEAR_THE_BEST = 0.4  # of its best row's worth, that each row of a job must have under a cap
PILOT_CHANCE = 0.5  # that is granted to an arm of which nothing is known
OPENING_SHARE = 0.3  # of the queries that are left, at most
JUDGING = 4  # queries for the judge to see one example of a model that is not random


@dataclass
class Allocator:
    goals: Sequence[Goal]
    routes: Sequence[Route]
    arms: Sequence[type[Arm]]
    share: float = 1  # of the queries that are left, for the routes that fit a cap
    outcomes: list[Outcome] = field(init=False, default_factory=list)
    samples: dict[Goal, Tensor] = field(init=False, default_factory=dict)

    def __post_init__(self) -> None:
        luck = {goal: Luck() for goal in self.goals}
        self.prospects = [
            Prospect(arm, Forecast.of(arm, luck[arm.goal]), torch.zeros_like(arm.shard.ledger.labels))
            for arm in self._arms()
        ]
        racing = [each for each in self.prospects if isinstance(each.arm, QueryArm) and each.arm.races]
        entrants = {goal: [each for each in racing if each.arm.goal is goal] for goal in self.goals}
        self.races = {goal: Race(entrants[goal]) for goal in self.goals if entrants[goal]}
        self.prospects = [each for each in self.prospects if each not in racing]
        self.ceilings = {
            route: route.shard.oracle.meter.forward + self.share * route.shard.queries_left for route in self.routes
        }
        self.running: dict[Job, Start] = {}
        self.credited = {goal: torch.zeros_like(goal.shard.ledger.open) for goal in self.goals}  # to some job

    def begin(self) -> None:
        """Runs the openings that come before any proof. `run` goes on from there."""
        self._loop([prospect for prospect in self.prospects if prospect.arm.precedes_proofs], beyond_openings=False)

    def open(self) -> None:
        """Runs the openings alone."""
        self._loop(self.prospects, beyond_openings=False)

    def run(self) -> None:
        self._loop(self.prospects, beyond_openings=True)

    def insist(self, rows: Tensor, passes: float, most_rounds: int) -> tuple[float, int]:
        """Gives as many of these rows as `passes` allow further tries of each arm that insists, enough to fill a call.

        Returns the most that this can have cost, and how many tries that was.
        """
        prospects = [each for each in self.prospects if each.arm.insists and each.arm.route.has_floor]
        prospects = [each for each in prospects if not each.has_failed]
        cost = sum(each.arm.cost(each.arm.length(0)) * each.arm.shard.oracle.draws for each in prospects)
        affordable = int(passes / cost) if prospects else 0
        if not len(rows := rows[:affordable]):
            return 0, 1
        lanes = min(FULL_CALL, *(each.arm.shard.oracle.batch_size for each in prospects)) // len(prospects)
        rounds = max(1, min(most_rounds, min(affordable, lanes) // len(rows)))
        with self._calls() as calls:
            for each in prospects:
                first = int(each.tries[rows].max())
                for tries in range(first, first + rounds):
                    self._start(Job(each, rows, tries, each.arm.length(0), is_last=True), calls)
            while self.running:
                for job, trial, error in calls.until_one_ends():
                    self._take_in(job, trial, error)
        return cost * len(rows) * rounds, rounds

    @contextmanager
    def _calls(self) -> Iterator[SharedCalls[Job]]:
        """Jobs end with their calls. The audit goes on after the clock has stopped some, and must not wait for them."""
        try:
            with SharedCalls[Job]() as calls:
                yield calls
        finally:
            self.running.clear()

    def _arms(self) -> Iterator[Arm]:
        for goal in self.goals:
            for kind in self.arms:
                through = next((each for each in kind.through if any(r.through is each for r in self.routes)), None)
                if goal.wanted in kind.serves and len(goal.rows):
                    yield from (kind(route, goal) for route in self.routes if route.through is through)

    def _loop(self, prospects: list[Prospect], *, beyond_openings: bool) -> None:
        with self._calls() as calls:
            while True:
                while calls.lanes < FULL_CALL and not calls.ended:
                    job = self._next_job(prospects, beyond_openings)
                    if job is None or not self._can_share_calls(job):
                        break
                    self._start(job, calls)
                if not self.running:
                    return
                for job, trial, error in calls.until_one_ends():
                    self._take_in(job, trial, error)

    def _start(self, job: Job, calls: SharedCalls[Job]) -> None:
        job.prospect.has_opened = True
        if job.arm.goal in self.races:
            self.races[job.arm.goal].start(job)
        job.arm.shard.log.stages.add(job.arm.name)
        self.running[job] = job.prospect.forecast.start(job.rows)
        calls.start(job, job.arm.search(job.rows, job.tries, job.length))

    def _next_job(self, among: list[Prospect], beyond_openings: bool) -> Job | None:
        offers = list[Job]()
        for goal in self.goals:
            if any(job.runs_alone and job.arm.goal is goal for job in self.running):
                continue
            prospects = [prospect for prospect in among if prospect.arm.goal is goal]
            opening = self._next_opening(prospects)
            if opening is not None:
                return opening
            for prospect in prospects if beyond_openings else ():
                offers += filter(None, map(self._within_cap, self._offers(prospect)))
            if beyond_openings and goal in self.races:
                offers += filter(None, map(self._within_cap, self._stretches(self.races[goal])))
        return max(offers, key=lambda job: job.priority, default=None)

    def _next_opening(self, prospects: list[Prospect]) -> Job | None:
        for prospect in (prospect for prospect in prospects if not prospect.has_opened):
            arm = prospect.arm
            if arm.route.has_floor or arm.opens_anywhere:
                rows = arm.opening(arm.goal.open_rows())
                if len(rows) and (job := self._within_cap(Job(prospect, rows, 0, arm.length(0), is_opening=True))):
                    return job
            prospect.has_opened = True
        return None

    def _can_share_calls(self, job: Job) -> bool:
        """If not, it loses nothing by waiting, and gets more rows and a better forecast."""
        return all(other.arm.shard.oracle is job.arm.shard.oracle for other in self.running)

    def _offers(self, prospect: Prospect) -> Iterator[Job]:
        """For each number of earlier tries, the rows that are due a try or worth one."""
        arm, goal = prospect.arm, prospect.arm.goal
        own = [job.rows for job in self.running if job.prospect is prospect]
        is_cheap = self._has_cheap_lanes(arm.route)
        if prospect.has_failed or (own and not (is_cheap and prospect.has_piloted)):
            return
        free = self._free_rows(arm, own)
        free = free[prospect.tries[free] < arm.most_tries()]
        for tries in prospect.tries[free].unique().tolist():
            rows, length = free[prospect.tries[free] == tries], arm.length(tries)
            cost = arm.cost(length) * arm.route.dearness
            gains = prospect.forecast.gains(rows, tries)
            if arm.route.has_floor and tries < arm.floor():
                best_first = rows if gains is None else rows[gains.argsort(descending=True, stable=True)]
                yield Job(prospect, best_first, tries, length, is_floor=True)
            elif gains is not None:
                worth, order = (gains / cost).sort(descending=True, stable=True)
                is_capped = self.ceilings[arm.route] < math.inf  # so the best rows must not wait for poor ones
                least = max(goal.pace.price, NEAR_THE_BEST * float(worth[0]) if is_capped else 0)
                count = min(FULL_CALL if is_cheap else JOB_ROWS, int((worth >= least).sum()))
                if worth[:count].sum() >= goal.pace.price * (count + CALL_LANES):
                    yield Job(prospect, rows[order[:count]], tries, length, float(worth[0]))
            elif self._may_pilot(prospect) and PILOT_CHANCE / cost >= goal.pace.price:
                granted = goal.pace.price if arm.refines else PILOT_CHANCE / cost
                yield Job(prospect, self._pilot(arm, rows), tries, length, granted)

    def _has_cheap_lanes(self, route: Route) -> bool:
        """Whether a call costs far more than a lane in it. Work then fills the calls, and waits for no forecast."""
        target = route.shard.case.target
        is_small = not (target.large or target.is_dear) and route.dearness <= 1
        return is_small and not route.is_exclusive and self.ceilings[route] == math.inf

    def _stretches(self, race: Race) -> list[Job]:
        arm = race.entrants[0].arm
        is_running = any(job.prospect in race.entrants for job in self.running)
        return race.offers(self._free_rows(arm), self._points_left(arm.route), is_running=is_running)

    def _points_left(self, route: Route) -> float:
        return (self.ceilings[route] - route.shard.oracle.meter.forward) / (route.queries_per_point or 1)

    def _may_pilot(self, prospect: Prospect) -> bool:
        arm = prospect.arm
        if arm.goal.pace.pilot == 0 or prospect.has_piloted:
            return False
        if not arm.refines:
            return True
        has_work_to_refine = arm.route.has_floor or self._has_paid(arm.route, arm.goal)
        return has_work_to_refine and all(job.arm.refines for job in self.running if job.arm.goal is arm.goal)

    def _has_paid(self, route: Route, goal: Goal) -> bool:
        """Whether a job on this route has brought a row to the goal, other than an opening."""
        jobs = (outcome.job for outcome in self.outcomes if len(outcome.fallen))
        return any(job.arm.route is route and job.arm.goal is goal and not job.is_opening for job in jobs)

    def _free_rows(self, arm: Arm, taken: Sequence[Tensor] = ()) -> Tensor:
        rows = arm.goal.open_rows()
        busy = [*taken, *(job.rows for job in self.running if arm.route.is_exclusive or job.arm.route.is_exclusive)]
        return rows[~torch.isin(rows, torch.cat(busy))] if busy else rows

    def _pilot(self, arm: Arm, rows: Tensor) -> Tensor:
        goal, shard = arm.goal, arm.goal.shard
        nearest, drawn = (in_proportion(count, len(shard.ledger.x)) for count in (goal.pace.pilot, goal.pace.sample))
        if goal.wanted is Wanted.SIZES:  # no example is nearer to shrinking than another
            if goal not in self.samples:
                self.samples[goal] = shard.shuffled(goal.open_rows(), "pilot")
            return self.samples[goal][torch.isin(self.samples[goal], rows)][:nearest]
        rows = goal.nearest_first(arm.gauge, rows)
        if goal not in self.samples:
            self.samples[goal] = shard.shuffled(rows[nearest:], "sample")[:drawn]
        others = rows[nearest:]
        return torch.cat([rows[:nearest], others[torch.isin(others, self.samples[goal])]])

    def _within_cap(self, job: Job) -> Job | None:
        """The job, with as many of its rows as the queries allow. An opening is for all, so it is shortened first."""
        route = job.arm.route
        if route.queries_per_point is None or self.ceilings[route] == math.inf:
            return job
        promised = sum(len(other.rows) * _queries_for_a_row(other) for other in self.running)
        left = self.ceilings[route] - route.shard.oracle.meter.forward - promised
        if job.is_opening:
            fitting = OPENING_SHARE * left / len(job.rows) / _queries_for_a_row(job)
            job = replace(job, length=max(1, int(job.length * min(1, fitting))))
        count = int(left / _queries_for_a_row(job))
        return replace(job, rows=job.rows[:count]) if count > 0 else None

    def _take_in(self, job: Job, trial: Trial | None, error: Exception | None) -> None:
        prospect, arm, goal = job.prospect, job.arm, job.arm.goal
        began = self.running.pop(job)
        if error is not None:
            if not is_ours(error):
                raise error
            prospect.has_failed = True
            arm.shard.log.failures.add(failure_of(arm.name, error))
            return
        was_taken = self.credited[goal][job.rows]
        fallen = job.rows[arm.shard.ledger.broken(goal.eps)[job.rows] & ~was_taken]
        self.credited[goal][fallen] = True
        if trial is not None:
            goal.note(arm.gauge, trial)
        reached = prospect.forecast.reached(job.rows, trial)
        prospect.forecast.learn(job.tries, began, reached, len(fallen), was_taken)
        if goal in self.races and trial is not None:
            self.races[goal].learn(job, trial)
        prospect.tries[job.rows] += 1
        prospect.has_piloted |= not (job.is_opening or job.is_floor)
        won = job.rows[:0] if trial is None else trial.rows[trial.won]
        meter = arm.shard.oracle.meter
        self.outcomes.append(Outcome(job, fallen, won, meter.forward + meter.backward, began, reached))


def _queries_for_a_row(job: Job) -> float:
    """The most that a job can put on the meter, with the judge's look at its example."""
    arm, target = job.arm, job.arm.shard.case.target
    judging = (JUDGING + DRAWS if target.random else JUDGING) * target.query_cost
    return job.length * arm.points_per_step * (arm.route.queries_per_point or 0) + judging
