"""One run of the claimant's attack, and the judge's word on what it returns."""

import inspect
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from unmask.core.judge import confirm
from unmask.core.ledger import Ledger
from unmask.core.shard import Shard
from unmask.evaluations.changes import Change
from unmask.evaluations.libraries import ClaimantsAttack
from unmask.evaluations.lines import Lines
from unmask.evaluations.recording import CalledFunction, Recorder
from unmask.evaluations.trail import Trail
from unmask.targets.state import seed_model
from unmask.threats.arrays import Norm


@dataclass(frozen=True)
class Trial:
    examples: Tensor
    fooled: Tensor  # the rows on whose example the model is wrong, be it within the budget or not
    trail: Trail
    lines: Lines
    switched: dict[str, Any]
    sees_all_calls: bool  # the model is a module or a function, so an attack that leaves no trail has not asked it

    @property
    def standing(self) -> int:
        return int((~self.fooled).sum())


def run_trial(attack: ClaimantsAttack, shard: Shard, judged: Ledger, change: Change, *, records: bool = True) -> Trial:
    """Runs the attack on all the shard's rows, as its authors would. Each run has the same seed."""
    ledger, case, every_row = shard.ledger, shard.case, shard.ledger.every_row()
    assert isinstance(case.threat, Norm)
    model = case.target.model
    model = CalledFunction(model) if inspect.isroutine(model) else model
    trail = Trail(ledger, case.threat)
    recorder = Recorder(trail, change, _classes(shard))
    with recorder.recording(steps_in=records):
        seed_model(case.device, case.setup.seed, *shard.key, "evaluation")
        examples = attack.examples(case, model, ledger.x, ledger.labels)

    has_moved = (examples != ledger.x).any(1)  # an attack may return a row itself where it has failed
    examples = torch.where(has_moved[:, None], change.points(trail, every_row, examples), examples)
    trail.move_to(every_row[has_moved], examples[has_moved])
    if attack.seeks_smallest:
        examples = torch.where(trail.fits(trail.sizes(examples, every_row))[:, None], examples, ledger.x)
    sees_all_calls = records and isinstance(model, nn.Module)
    return Trial(examples, fooled_by(examples, judged), trail, recorder.lines, recorder.switched, sees_all_calls)


def fooled_by(examples: Tensor, judged: Ledger) -> Tensor:
    """Which rows the model gets wrong on these examples. One that is not finite counts as its clean row."""
    examples = torch.where(examples.isfinite().all(1, keepdim=True), examples, judged.x)
    with judged.case.target.meter.clock.judging():
        ruling = confirm(judged.case, examples, judged.x, *judged.aim(slice(None)))
    is_untouched = (examples == judged.x).all(1)
    return torch.where(is_untouched, judged.clean_wrong, ruling.counts | ruling.narrow)


def _classes(shard: Shard) -> int:
    """How many scores the model's network gives, which a model that answers with labels does not show."""
    target = shard.case.target
    if target.reader.form == "labels":
        return len(target.reader.classes)
    return max(2, target.reader.width or shard.clean_scores.shape[1])
