"""One audit of arrays: a diagnosis, and then shards that can run in any order and anywhere."""

import hashlib
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from unmask.attacks.siege import Journal, Siege
from unmask.data.npz import Array
from unmask.data.stored import Window
from unmask.ledger.book import Ledger
from unmask.ledger.results import Results, Row, unevaluated
from unmask.schedule import adaptive
from unmask.schedule.campaign import Campaign
from unmask.schedule.frontage import Frontage
from unmask.schedule.handover import pass_on
from unmask.schedule.sample import sample_rows
from unmask.schedule.shard_run import ShardRun, Standing
from unmask.schedule.tally import Tally
from unmask.targets.fingerprint import weights_hash
from unmask.targets.model import ModelTarget
from unmask.targets.state import seed_model

DIAGNOSED_ROWS = 64


class Sample(NamedTuple):
    """What the diagnosis is made on."""

    shard: int  # the first with a row to attack, which also gets the checklist
    x: Array
    labels: Array
    for_detector: Array


@dataclass
class Run:
    campaign: Campaign
    frontage: Frontage | None = None

    result = Tally

    def __post_init__(self) -> None:
        self.case = self.campaign.case
        self.judged = self.case if self.frontage is None else self.frontage.service
        self.given_examples = adaptive.own_examples(self.campaign.adaptive, self.case)
        self.sample: Sample | None = None
        self.head: dict[int, Tally] = {}  # what was found before the diagnosis
        self.tally, self.results = Tally(), Results(self.judged)

    @property
    def targets(self) -> tuple[ModelTarget, ModelTarget]:
        return self.case.target, self.judged.target

    def options(self) -> dict[str, Any]:
        case, surrogate = self.case, self.campaign.surrogate
        served, model = self.frontage is not None and self.frontage.served is not None, case.target.model
        return {
            "bounds": _digest(case.space.lower.cpu().double().numpy(), case.space.upper.cpu().double().numpy()),
            "given examples": _digest(*self.given_examples),
            "modules": [type(part).__name__ for part in model.modules()] if isinstance(model, torch.nn.Module) else [],
            "precision": self.campaign.precision,
            "surrogate": weights_hash(surrogate.model) if isinstance(surrogate, ModelTarget) else None,
            "wrapper": weights_hash(model) if served else None,
        }

    def shards(self) -> list[slice]:
        return self.case.shards()

    def prepare(self, journal: Journal) -> None:
        if self.case.target.access != "gradients":
            nothing = self.case.labels[:0]
            self.adopt(Sample(0, nothing, nothing, nothing))
            return
        for index, rows in enumerate(self.shards()):
            seed_model(self.case.device, self.case.setup.seed, index)
            if not (ledger := Ledger.opened(self.case, rows)).open.any():
                continue
            self._head_start(index, ledger, journal)
            journal.announce("gradients")
            chosen = sample_rows(Siege(ledger, self.case.target, (index,)), ledger.standing(0), DIAGNOSED_ROWS)
            parts = ledger.x[chosen], ledger.labels[chosen], ledger.x[:DIAGNOSED_ROWS]
            self.adopt(Sample(index, *(part.cpu().numpy() for part in parts)))
            return

    def adopt(self, sample: Sample | None) -> None:
        """Diagnose. A worker does so again from the same rows, since repairs are tied to its own copy of the model."""
        self.sample, campaign = sample, self.campaign
        if sample is None:
            return
        x, labels, for_detector = (torch.as_tensor(part, device=self.case.device) for part in sample[1:])
        seed_model(self.case.device, self.case.setup.seed, "diagnosis")
        campaign.diagnose(x, labels)
        if self.frontage is not None and campaign.has_gradients:
            self.frontage.examine_detector(for_detector, campaign.preset.draws, campaign.repair)

    def cargo(self, index: int) -> Array:
        return self.case.inputs.data.x[self.shards()[index]]  # type: ignore[no-any-return]

    def load(self, index: int, cargo: Any) -> None:
        window: Window = self.case.inputs.data.x
        window.rows, window.values = self.shards()[index], cargo

    def attempt(self, index: int, round: int, carried: Tally | None, journal: Journal, result: Tally) -> None:
        key, checks = (index, round) if round else (index,), self.sample is not None and self.sample.shard == index
        shard = ShardRun(self.campaign, self.frontage, self.shards()[index], key, checks, journal, result)
        shard.run(self.given_examples, carried)

    def unevaluated(self, index: int) -> list[Row]:
        rows, case = self.shards()[index], self.judged
        return unevaluated(case.inputs.data.rows[rows], case.labels[rows], case.class_name)

    def absorb(self, index: int, result: Tally) -> None:
        self.tally.add(result)
        self.results.add(result.rows, result.arrays)

    def _head_start(self, index: int, ledger: Ledger, journal: Journal) -> None:
        """For a run that ends in the diagnosis. Under a tight cap, plain steps first take the rows that fall easily."""
        if not (tight := self.campaign.cap_is_tight(len(ledger.x))) and self.judged is not self.case:
            return
        own = self.head[index] = Tally()
        shard = ShardRun(self.campaign, self.frontage, self.shards()[index], (index,), False, journal, own)
        if tight:
            self.campaign.plain_steps(Siege(ledger, self.case.target, (index,), journal))
        if self.judged is not self.case:
            lab, ledger = ledger, Ledger.opened(self.judged, shard.rows)
            pass_on(lab, ledger, lab.broken(self.case.threat.eps), self.case.threat.eps)
        shard.record(Standing(ledger))


def _digest(*arrays: Array) -> str:
    return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()
