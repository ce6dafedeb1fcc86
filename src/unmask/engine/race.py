"""The race of the searches without gradients: which rows get the next stretch, and from which search.

Each row gets the search that seems to need the fewest queries for it (paces.py), and a few rows get one of which too
little is known. Once all have had their floor, only those go on that are worth the effort's price. Under a cap they
must also be among the cheapest, as far as the queries reach.
"""

import math

import torch
from torch import Tensor

from unmask.attacks.arms.base import QueryArm
from unmask.attacks.batch import Trial
from unmask.attacks.probes import ROUND
from unmask.engine.jobs import Job, Prospect
from unmask.engine.paces import FARTHEST, FIRST_STRETCH, Pace, Track

GROWTH = 0.4  # a stretch, as a share of the row's queries so far
FEW_ROWS, HOPED_SHARE = 3, 1 / 8  # that get a search on hope alone
PLANNED = 0.7  # the share of the queries left that the chosen rows may seem to need
LEAST_ROWS, LEAST_SHARE = 2, 0.1  # that go on in any case, to fill the model's calls
FADE = 0.4  # of a row's worth, each time that it has had the effort's queries
LABELS_FROM = 400  # queries by fine scores, unless those have got nowhere with the row
LEAD_MAKING_UP, MOST_MAKING_UP = 1.5, 3  # times the floor
OWN_FLOORS_FROM = 0.3  # of a row's floor


class Race:
    """Among the arms of one goal. Their stretches go in waves, each with at most one job for an arm."""

    def __init__(self, entrants: list[Prospect]) -> None:
        self.goal = entrants[0].arm.goal
        self.arms = {each: each.arm for each in entrants if isinstance(each.arm, QueryArm)}
        self.entrants = sorted(self.arms, key=lambda each: self.arms[each].gives_way)  # the first leads
        tracks = {arm.gauge: Track(arm) for arm in self.arms.values()}
        self.paces = {each: Pace(tracks[arm.gauge]) for each, arm in self.arms.items()}
        self.wave: dict[Prospect, Job] = {}

    def offers(self, free: Tensor, left: float, *, is_running: bool) -> list[Job]:
        """The jobs of this wave that have not begun, or if none is running, those of a new one."""
        if not is_running:
            self.wave = {job.prospect: job for job in self._next_wave(free, left)}
        return [job for job in self.wave.values() if torch.isin(job.rows, free).all()]

    def start(self, job: Job) -> None:
        self.wave.pop(job.prospect, None)

    def learn(self, job: Job, trial: Trial) -> None:
        if job.prospect in self.paces:
            # A search that has run out of things to try is charged in full, so that the race ends.
            fell = self.goal.shard.ledger.broken(self.goal.eps)[job.rows]
            self.paces[job.prospect].learn(job.rows, torch.where(fell, trial.forward.clamp(min=1), job.length))

    def _next_wave(self, rows: Tensor, left: float) -> list[Job]:
        entrants = [each for each in self.entrants if not each.has_failed and each.arm.most_tries()]
        if not entrants or not len(rows) or left < 1:
            return []
        tracks = dict.fromkeys(self.paces[each].track for each in entrants)
        for track in tracks:
            track.look(rows)
        spent = torch.stack([track.spent[rows] for track in tracks]).sum(0)
        if (spent == 0).any():
            return [self._first_job(entrants, rows[spent == 0], left)]

        needed, choice = self._choose(entrants, rows, spent)
        owed = self._owed(entrants, rows, spent, choice, is_capped=left < math.inf)
        is_due = owed >= 0
        choice = torch.where(is_due, owed, choice)
        is_floor = bool(is_due.any())
        worth = FADE ** (spent / self.goal.shard.effort.queries) / needed / entrants[0].arm.route.dearness
        chosen = is_due if is_floor else (worth >= self.goal.pace.price) & _affordable(needed, left)

        jobs, best_first = [], needed.argsort(stable=True)
        for number, each in enumerate(entrants):
            at = best_first[(chosen & (choice == number))[best_first]]
            if len(at):
                tries, length = int(each.tries[rows[at]].median()), self._length(each, rows[at])
                jobs.append(Job(each, rows[at], tries, length, float(worth[at[0]]), is_floor=is_floor))
        return jobs

    def _first_job(self, entrants: list[Prospect], rows: Tensor, left: float) -> Job:
        """Every row gets it, so it is as short as the cap demands, and from the first search that can use that."""
        most = max(1, left / 2 / len(rows))
        first = next((each for each in entrants if self.arms[each].shortest <= most), entrants[0])
        return Job(first, rows, 0, int(min(most, self._length(first, rows))), is_floor=True)

    def _choose(self, entrants: list[Prospect], rows: Tensor, spent: Tensor) -> tuple[Tensor, Tensor]:
        """For each row, the queries that it seems to need, and the number of the search to go on with."""
        lead = self.paces[entrants[0]].track

        def needs(each: Prospect, *, hopeful: bool) -> Tensor:
            needed = self.paces[each].needed(rows, lead, hopeful=hopeful, cliffs=False)
            is_early = spent < self.arms[each].waits_for()
            if self.paces[each].track is not lead and each.arm.route.beside_scores:
                is_early |= (spent < LABELS_FROM) & (lead.distances[rows] < FARTHEST)
            return needed.masked_fill(is_early, torch.inf)

        choice = torch.stack([needs(each, hopeful=each is entrants[0]) for each in entrants]).argmin(0)
        hoped_for, daring = torch.stack([needs(each, hopeful=True) for each in entrants]).min(0)
        differing = (daring != choice).nonzero()[:, 0]
        tried = differing[hoped_for[differing].argsort(stable=True)][: max(FEW_ROWS, int(HOPED_SHARE * len(rows)))]
        choice[tried] = daring[tried]
        forecasts = torch.stack([self.paces[each].needed(rows, lead, hopeful=True) for each in entrants])
        return forecasts.gather(0, choice[None])[0], choice

    def _owed(
        self, entrants: list[Prospect], rows: Tensor, spent: Tensor, choice: Tensor, *, is_capped: bool
    ) -> Tensor:
        """For each row, the number of the search that still owes it a part of its floor, or else -1."""
        least, shard = self.goal.least, self.goal.shard
        owed = choice.masked_fill(spent >= least, -1)
        if is_capped:  # repeated queries and a search that ends early are no effort behind a verdict
            is_short = (owed < 0) & (shard.ledger.forward[rows] < least) & (spent < MOST_MAKING_UP * least)
            owed[is_short] = 0
            owed[is_short & (spent >= LEAD_MAKING_UP * least)] = min(1, len(entrants) - 1)  # the lead has run dry
        if least >= shard.effort.queries:
            for number, each in enumerate(entrants):
                lacks = self.paces[each].spent[rows] < self.arms[each].share_of_floor() * least
                owed[lacks & (spent >= OWN_FLOORS_FROM * least)] = number
        return owed

    def _length(self, prospect: Prospect, rows: Tensor) -> int:
        """Whole rounds of the searches that have any, and a query for their start."""
        spent = float(self.paces[prospect].track.spent[rows].median())
        length = ROUND * max(1, round(GROWTH * spent / ROUND)) + 1 if spent else FIRST_STRETCH
        return max(self.arms[prospect].shortest, length)


def _affordable(needed: Tensor, left: float) -> Tensor:
    ascending, order = needed.sort(stable=True)
    count = max(int((ascending.cumsum(0) <= PLANNED * left).sum()), LEAST_ROWS, int(LEAST_SHARE * len(needed)))
    return torch.zeros_like(needed, dtype=torch.bool).index_fill_(0, order[:count], True)
