"""The default schedule for a label that comes with its own confidence and no other score."""

from unmask.schedule.coarse import Decisions
from unmask.schedule.without_gradients import QuerySchedule


class ConfidenceSchedule(QuerySchedule):
    """A confidence can fall while no other class comes nearer, so every row first gets the searches by labels."""

    def at_budget(self) -> None:
        spent = self.case.target.meter.forward
        runner = self.runner.beside(self.runner.purpose, Decisions(self.runner.oracle))
        QuerySchedule(runner, self.preset, ceiling=spent + 0.6 * (self.ceiling - spent), among=self.rows).at_budget()
        super().at_budget()
