"""What stands between an attacker and the model that is searched, and what came of each shard's handover."""

import copy
from dataclasses import dataclass

import torch
from torch import Tensor

from unmask.attacks.siege import Siege
from unmask.gradients.diagnosis import diagnose
from unmask.gradients.views import Averaged, Estimated
from unmask.ledger.book import Ledger
from unmask.ledger.case import Case
from unmask.record import Finding, Served, Threshold
from unmask.schedule.handover import Handover, Terms
from unmask.schedule.tally import Tally
from unmask.targets.base import Target, View

FALSE_POSITIVE_RATES = (0, 0.01, 0.02, 0.05, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5)
DETECTOR_PROBES = 16


@dataclass
class Frontage:
    service: Case  # the judge
    detector: Case | None = None  # the local detectors, as a model with the classes accept and reject
    served: Served | None = None  # None where the service is a local chain
    foreign: bool = True  # it may decide by logic that neither the lab nor a detector has

    def __post_init__(self) -> None:
        self.findings: list[Finding] = []
        self._oracle: Target | None = None

    def examine_detector(self, x: Tensor, draws: int, repair: bool) -> None:
        """A detector can hide its gradient too, so it gets a diagnosis of its own."""
        if self.detector is not None and self._oracle is None:
            case = self.detector
            diagnosis = diagnose(case, x, x.new_zeros(len(x), dtype=torch.long), [], draws, repair)
            self._oracle, self.findings = diagnosis.oracle, diagnosis.findings
            if diagnosis.after is None or not diagnosis.after.descends:
                step = case.threat.smoothing_step(case.space)
                self._oracle = Estimated(case.target, case.space, step, DETECTOR_PROBES, case.generator("detector"))

    def handover(self, siege: Siege, lab: Ledger, ledger: Ledger, terms: Terms) -> Handover:
        """`siege` is the lab's, and `ledger` the service's."""
        target = self.service.target
        answers = _answers_only(Averaged(target, min(8, terms.preset.draws)) if target.random else target, self.service)
        service = Siege(ledger, answers, (*siege.key, "service"), siege.journal)
        oracle = siege.oracle if terms.gradients else _answers_only(siege.oracle, lab.case)
        return Handover(siege.beside("attack", oracle, lab), service, terms, self._oracle, self.foreign)

    def note(self, handover: Handover, tally: Tally) -> None:
        lab, ledger = handover.lab.ledger, handover.ledger
        broken = ledger.broken(handover.eps)
        tally.count("broken ignoring detector", handover.broken_ignoring_detector)
        if handover.detector is not None:  # to reject a point that the classifier gets right is to catch nothing
            ledger.rejected &= lab.broken(handover.eps)
        if self.served is not None:
            # What the wrapper's own detector rejects has not broken the wrapper.
            fell = ledger.open & (lab.broken(handover.eps) if handover.detector is None else handover.calmest <= 0)
            tally.count("broken_on_wrapper", fell.sum())
            tally.count("broken_on_both", (fell & broken).sum())
            tally.count("searched_on_wrapper_only", (ledger.open & ~broken & ~handover.queried).sum())
            tally.count("broken_on_service_only", (broken & ~fell & ~lab.clean_wrong).sum())
        elif handover.detector is not None:
            # At the audited threshold the judge has the last word.
            calmest = torch.where(broken, handover.calmest.clamp(max=0), handover.calmest)
            calmest = torch.where(ledger.open & ~broken, calmest.clamp(min=1e-300), calmest)
            # For each row: its clean suspicion, that of the calmest wrong point, and whether the classifier is right.
            tally.arrays["suspicions"] = (
                torch.stack([handover.clean_suspicion, calmest, ~lab.clean_wrong], 1).cpu().numpy()
            )

    def thresholds(self, tally: Tally, threshold: float, sign: int) -> list[Threshold]:
        """From lax to strict. `threshold` and `sign` turn suspicion into the detector's own units."""
        if "suspicions" not in tally.arrays or self.service.target.shield is None:
            return []
        clean, calmest, right = torch.as_tensor(tally.arrays["suspicions"]).unbind(1)
        falling = clean[clean.isfinite()].sort(descending=True).values.tolist()
        levels = {0.0, *(falling[int(rate * len(falling))] for rate in FALSE_POSITIVE_RATES if falling)}
        points = []
        for level in sorted(levels, reverse=True):
            accepted, evaded = clean <= level, calmest <= level
            attacked = accepted & (right > 0) & calmest.isfinite()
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
    view = copy.copy(oracle) if isinstance(oracle, View) else View(oracle)
    view.access = "labels" if case.target.reader.labels_only else "scores"
    return view
