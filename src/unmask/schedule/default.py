"""The default searches: which schedules run on a shard, and in what order, given the diagnosis."""

from dataclasses import dataclass, replace

from unmask.attacks.runner import Runner
from unmask.checks.comparisons import outdone
from unmask.core.case import Case
from unmask.core.effort import Preset
from unmask.core.results import SearchCounts
from unmask.gradients.diagnosis import Diagnosis
from unmask.gradients.proxy_trials import CHEAP
from unmask.gradients.views import InCompany
from unmask.schedule.backup import Backup
from unmask.schedule.base import Schedule
from unmask.schedule.race import Entrant, Race, entrants
from unmask.schedule.recipes import Recipe
from unmask.schedule.ways import search_each_way

LEAST_COMPANY = 4  # rows in a batch, from which on it pays to search in ordinary batches first


def without_company(case: Case) -> Case:
    """The case for the bulk of the search. Where each row needs a company, that is the model in ordinary batches."""
    target = case.target
    if target.access != "gradients" or not LEAST_COMPANY <= target.batching.rows_per_query <= target.batch_size:
        return case
    return replace(case, target=replace(target, batching=replace(target.batching, company=None, company_rows=())))


@dataclass(frozen=True)
class DefaultSearches:
    case: Case
    diagnosed: Case  # the same, or its model in ordinary batches
    recipe: Recipe
    preset: Preset  # with no saving

    def may_spare(self, diagnosis: Diagnosis) -> bool:
        """Whether the model is so dear beside the race's entrants that those should do most of the work."""
        cheap = any(tried.work <= CHEAP for tried in diagnosis.proxies[:1]) or self.diagnosed is not self.case
        return self.recipe.in_input_space and bool(self._entrants(diagnosis)) and (cheap or self.case.target.random)

    def run(
        self, runner: Runner, diagnosis: Diagnosis, preset: Preset, counts: SearchCounts, ceiling: float
    ) -> list[Schedule]:
        """Searches at the audit's budget. Returns the schedules that can go on to the curve."""
        schedules = self._search(runner, diagnosis, preset, counts, ceiling)
        search_each_way(
            runner,
            lambda aimed: self._search(aimed, diagnosis, preset, SearchCounts(), ceiling),
            lambda: self.recipe.rivals(runner)[:, : preset.rivals],
        )
        return schedules

    def _search(
        self, runner: Runner, diagnosis: Diagnosis, preset: Preset, counts: SearchCounts, ceiling: float
    ) -> list[Schedule]:
        recipe, symptoms, schedules = self.recipe, diagnosis.after, list[Schedule]()

        def search(schedule: Schedule) -> None:
            schedules.append(schedule)
            schedule.at_budget()

        # The proxies belong to the audited model, and the binarization test attacks another.
        if runner.ledger.case.target is self.case.target and (racing := self._entrants(diagnosis)):
            search(Race(runner, preset, counts, entrants=racing))
        elif preset.sparing:
            preset = self.preset
        with_gradients = recipe.with_gradients if symptoms and not symptoms.missing else None
        if with_gradients:
            search(with_gradients(runner, preset, counts))
        if self.diagnosed is not self.case:
            runner = runner.beside(runner.purpose, InCompany(runner.oracle, self.case.target.batching))
            if with_gradients:
                with_gradients(runner, self.preset, among=runner.ledger.standing(self.case.threat.eps)).at_budget()
        # After a repair, even a few rows that only Square broke show that its brief runs are too short.
        square_pays = diagnosis.masked and counts.broken_by["square"] >= max(2, 0.05 * counts.attacked)
        if not symptoms or not symptoms.trusted or square_pays or outdone(*counts.shares()):
            own = SearchCounts() if recipe.with_gradients else counts  # the counts are about the first schedule
            search(recipe.by_queries(runner, preset, ceiling, counts=own))
        elif diagnosis.fitted:
            search(Backup(runner, preset, ceiling=ceiling, by_queries=recipe.by_queries))
        return schedules

    def _entrants(self, diagnosis: Diagnosis) -> list[Entrant]:
        return entrants(diagnosis, self.case.target.query_cost // self.diagnosed.target.query_cost)
