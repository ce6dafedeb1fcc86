"""One audit of one model: a diagnosis, and then shards that can run in any order and anywhere."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from unmask.attacks.runner import AttackLog, Runner
from unmask.core.ledger import Ledger
from unmask.core.results import Results, ShardResult
from unmask.data.npz import Array
from unmask.gradients.sound import Sound
from unmask.record import Served
from unmask.schedule import adaptive
from unmask.schedule.adversary import Adversary
from unmask.schedule.deployment import Deployment
from unmask.schedule.shard_run import Attempt, ShardRun
from unmask.schedule.transfer import pass_on
from unmask.schedule.trials import sample_rows
from unmask.targets.state import seed_model

DIAGNOSED_ROWS = 64


class Sample(NamedTuple):
    """The rows that the diagnosis is made on."""

    shard: int  # the first with a row to attack, which also gets the checklist
    x: Array
    labels: Array
    for_detector: Array
    sound: Sound | None = None  # the diagnosis, once it has found nothing to repair


@dataclass
class Run:
    """The model that is searched, the one that judges if that is another, and the results so far."""

    adversary: Adversary
    deployment: Deployment | None = None

    def __post_init__(self) -> None:
        self.case = self.adversary.case
        self.judged = self.case if self.deployment is None else self.deployment.service
        if self.deployment is not None:  # a proof about the local model says nothing about what stands in front of it
            self.adversary.provers.clear()
        self.given_examples = adaptive.own_examples(self.adversary.adaptive, self.case)
        self.sample: Sample | None = None
        self.before_diagnosis: dict[int, ShardResult] = {}  # by shard
        self.results = Results(self.judged)
        self.total = self.results.total

    def prepare(self, log: AttackLog, sound: Sound | None = None) -> None:
        """Diagnose the gradient on the first shard that has a row to attack, or take it over as `sound`."""
        if self.adversary.recipe.prepare is not None:
            self.adversary.recipe.prepare(self.judged, self.total.sheet)
        if self.adversary.diagnosis is not None:
            return
        if self.case.target.access != "gradients":
            nothing = self.case.labels[:0]
            self.diagnose(Sample(0, nothing, nothing, nothing))
            return
        for index, rows in enumerate(self.case.shards()):
            log.announce("probes")
            seed_model(self.case.device, self.case.setup.seed, index)
            if (ledger := Ledger.opened(self.case, rows)).open.any():
                self._record_early(index, ledger, log)
                log.announce("gradients")
                chosen = sample_rows(Runner(ledger, self.case.target, (index,)), ledger.standing(0), DIAGNOSED_ROWS)
                parts = ledger.x[chosen], ledger.labels[chosen], ledger.x[:DIAGNOSED_ROWS]
                x, labels, for_detector = (part.cpu().numpy() for part in parts)
                self.diagnose(Sample(index, x, labels, for_detector, sound))
                return

    def diagnose(self, sample: Sample | None) -> None:
        """Diagnoses the gradient. A worker repeats this on the same rows, unless it was found to be sound."""
        self.sample, adversary = sample, self.adversary
        if sample is None:
            return
        x, labels, for_detector = (torch.as_tensor(part, device=self.case.device) for part in sample[1:4])
        seed_model(self.case.device, self.case.setup.seed, "diagnosis")
        self.sample = sample._replace(sound=adversary.diagnose(x, labels, sample.sound))
        if self.deployment is not None and adversary.has_gradients:
            target, draws = self.case.target, adversary.preset.draws
            network = getattr(target.model, "model", None)  # a chain's
            self.deployment.examine_detector(target, network, for_detector, draws, adversary.options.repair)

    def attack_shard(
        self, index: int, round: int, earlier: ShardResult | None, log: AttackLog, result: ShardResult
    ) -> None:
        """Audits one shard and fills `result` in, also if it raises."""
        key, checks = (index, round) if round else (index,), self.sample is not None and self.sample.shard == index
        ShardRun(self.adversary, self.deployment, key, checks, log, result).run(self.given_examples, earlier)

    def served(self) -> Served | None:
        """Returns how the wrapper and the service compare so far, if a service judges."""
        served = None if self.deployment is None else self.deployment.served
        counts = {name: count for name, count in self.total.counts.items() if name in Served.model_fields}
        return served and served.model_copy(update=counts)

    def _record_early(self, index: int, ledger: Ledger, log: AttackLog) -> None:
        """Keeps a result for a run that ends in the diagnosis. Under a tight cap, plain steps attack the rows first."""
        if not (tight := self.adversary.cap_is_tight(len(ledger.x))) and self.judged is not self.case:
            return
        result = self.before_diagnosis[index] = ShardResult()
        shard = ShardRun(self.adversary, self.deployment, (index,), False, log, result)
        if tight:
            self.adversary.plain_steps(Runner(ledger, self.case.target, (index,), log))
        if self.judged is not self.case:
            local, ledger = ledger, Ledger.opened(self.judged, shard.rows)
            pass_on(local, ledger, local.broken(), self.case.threat.eps)
        shard.record(Attempt(ledger))
