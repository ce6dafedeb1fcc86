"""The searches once more, aimed at each row's target class."""

import torch

from unmask.core.needs import CLASSES
from unmask.engine.step import Step, search


class TargetClasses(Step):
    name = "searches for the target class"
    option = "target_class"
    needs = (CLASSES,)

    def __post_init__(self) -> None:
        case = self.shard.case
        assert case.goals is not None
        goals = torch.as_tensor(case.goals[self.shard.positions], device=case.device)
        self.hits = self.ledger.blank(goals)
        self.hits.open &= case.target.criterion.is_wrong_on_top(goals, self.ledger.labels, len(case.classes))
        self.shard.notes.hits = self.hits

    def follow_up(self) -> None:
        search(self.audit, self.shard.aside(self.hits, "targeted"))
        self.ledger.absorb(self.hits)
