"""The deployment: postprocessors, detectors or a real service that stand in front of the model that is searched."""

from dataclasses import dataclass

import torch
from torch import Tensor

from unmask.attacks.runner import Runner
from unmask.core.case import Case
from unmask.core.ledger import Ledger
from unmask.core.results import ShardResult
from unmask.gradients.diagnosis import diagnose
from unmask.gradients.views import Averaged, Estimated
from unmask.record import Finding, Served, Threshold
from unmask.schedule.adversary import Adversary
from unmask.schedule.transfer import Transfer
from unmask.targets.base import Target, View

FALSE_POSITIVE_RATES = (0, 0.01, 0.02, 0.05, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5)
DETECTOR_PROBES = 16


@dataclass
class Deployment:
    service: Case  # the judge
    detector: Case | None = None  # the local detectors, as a model with the classes accept and reject
    served: Served | None = None  # None where the service is a local chain
    has_own_logic: bool = True  # it may decide by logic that neither the local model nor a detector has

    def __post_init__(self) -> None:
        self.findings: list[Finding] = []
        self._oracle: Target | None = None

    def examine_detector(self, x: Tensor, draws: int, repair: bool) -> None:
        """Diagnose the detector, which can hide its gradient too."""
        if self.detector is not None and self._oracle is None:
            case = self.detector
            diagnosis = diagnose(case, x, x.new_zeros(len(x), dtype=torch.long), [], draws, repair)
            self._oracle, self.findings = diagnosis.oracle, diagnosis.findings
            if diagnosis.after is None or not diagnosis.after.descends:
                step = case.threat.smoothing_step(case.space)
                self._oracle = Estimated(case.target, case.space, step, DETECTOR_PROBES, case.generator("detector"))

    def transfer(self, runner: Runner, local: Ledger, ledger: Ledger, adversary: Adversary, ceiling: float) -> Transfer:
        """`runner` is that of the local model, and `ledger` that of the service."""
        target = self.service.target
        oracle: Target = Averaged(target, min(8, adversary.preset.draws)) if target.random else target
        service = Runner(ledger, _answers_only(oracle, self.service), (*runner.key, "service"), runner.log)
        oracle = runner.oracle if adversary.has_gradients else _answers_only(runner.oracle, local.case)
        local_runner = runner.beside("attack", oracle, local)
        return Transfer(local_runner, service, adversary, ceiling, self._oracle, self.has_own_logic)

    def note(self, transfer: Transfer, result: ShardResult) -> None:
        local, ledger = transfer.local.ledger, transfer.ledger
        broken = ledger.broken(transfer.eps)
        result.count("broken ignoring detector", transfer.broken_ignoring_detector)
        if transfer.detector is not None:  # to reject a point that the classifier gets right is to catch nothing
            ledger.rejected.logical_and_(local.broken())
        if self.served is not None:
            # What the wrapper's own detector rejects has not broken the wrapper.
            fell = ledger.open & (
                local.broken(transfer.eps) if transfer.detector is None else transfer.lowest_suspicion <= 0
            )
            result.count("broken_on_wrapper", fell.sum())
            result.count("broken_on_both", (fell & broken).sum())
            result.count("searched_on_wrapper_only", (ledger.open & ~broken & ~transfer.queried).sum())
            result.count("broken_on_service_only", (broken & ~fell & ~local.clean_wrong).sum())
        elif transfer.detector is not None:
            # At the audited threshold the judge has the last word.
            lowest_suspicion = torch.where(broken, transfer.lowest_suspicion.clamp(max=0), transfer.lowest_suspicion)
            lowest_suspicion = torch.where(ledger.open & ~broken, lowest_suspicion.clamp(min=1e-300), lowest_suspicion)
            # For each row: its clean suspicion, that of the lowest_suspicion wrong point, and whether the classifier is right.
            result.arrays["suspicions"] = (
                torch.stack([transfer.clean_suspicion, lowest_suspicion, ~local.clean_wrong], 1).cpu().numpy()
            )

    def thresholds(self, result: ShardResult, threshold: float, sign: int) -> list[Threshold]:
        """What other thresholds would give, from lax to strict. `threshold` and `sign` turn suspicion into the detector's own units."""
        if "suspicions" not in result.arrays or self.service.target.harmless_column is None:
            return []
        clean, lowest_suspicion, right = torch.as_tensor(result.arrays["suspicions"]).unbind(1)
        falling = clean[clean.isfinite()].sort(descending=True).values.tolist()
        levels = {0.0, *(falling[int(rate * len(falling))] for rate in FALSE_POSITIVE_RATES if falling)}
        points = []
        for level in sorted(levels, reverse=True):
            accepted, evaded = clean <= level, lowest_suspicion <= level
            attacked = accepted & (right > 0) & lowest_suspicion.isfinite()
            stands = (accepted & (right > 0)) | (~accepted & (self.service.excused is not None))
            point = Threshold(
                threshold=threshold + sign * level,
                audited=level == 0,
                false_positive_rate=float((~accepted).double().mean()),
                detection_rate=float((~evaded)[attacked].double().mean()) if attacked.any() else None,
                robust_accuracy=float((stands & ~evaded).double().mean()),
            )
            points.append(point)
        return points


def _answers_only(oracle: Target, case: Case) -> Target:
    return View(oracle, access="labels" if case.target.reader.labels_only else "scores")
