"""From a model to the view that attacks should use, and the findings that explain it."""

import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from unmask.checks.codes import finding
from unmask.checks.symptoms import Symptoms
from unmask.gradients import places
from unmask.gradients.bench import Bench
from unmask.gradients.experiment import MATERIAL, Experiment, Repairs
from unmask.gradients.nominate import Graph, module_hooks, random_places
from unmask.gradients.places import Place
from unmask.gradients.suspects import STORIES, Suspect
from unmask.gradients.symptoms import examine, repeatability
from unmask.gradients.trace import trace
from unmask.gradients.views import Averaged, Negated, Repaired
from unmask.core.case import Case
from unmask.core.judge import margin
from unmask.record import Finding, Profile
from unmask.targets.acceleration import LARGE_INPUT
from unmask.targets.base import Target

LANES = 24
EXPERIMENT_DRAWS = 4
UNDERFLOW = 100  # past this margin, the float32 gradient of cross-entropy is zero


@dataclass
class Diagnosis:
    oracle: Target
    before: Symptoms | None = None  # None where the target gives no gradients
    after: Symptoms | None = None
    repairs: Repairs = frozenset()
    applied: list[str] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    profiles: list[Profile] = field(default_factory=list)
    share: float = 0.0  # of the input's range, at which the model was seen to respond

    @property
    def masked(self) -> bool:
        return any(found.code == "masked-gradient" for found in self.findings)


def supplied_repairs(case: Case, backward: Mapping[str, Callable[..., Tensor]]) -> list[Suspect]:
    modules = {name: case.target.model.get_submodule(name) for name in backward}
    return [
        Suspect("supplied", replace(places.definition(modules[name].forward), node=name), name, (modules[name], given))
        for name, given in backward.items()
    ]


def diagnose(
    case: Case, x: Tensor, labels: Tensor, supplied: list[Suspect], most_draws: int, repair: bool
) -> Diagnosis:
    """`x` are rows that the model gets right."""
    if case.target.access != "gradients":
        return Diagnosis(Averaged(case.target, min(8, most_draws)) if case.target.random else case.target)
    doctor = _Doctor(
        case, Bench(case, x, labels, LANES // 2 if case.space.features >= LARGE_INPUT else LANES), most_draws
    )
    return doctor.treat(supplied) if repair else doctor.examine_only()


class _Doctor:
    def __init__(self, case: Case, bench: Bench, most_draws: int) -> None:
        self.case, self.target, self.bench, self.most_draws = case, case.target, bench, most_draws
        self.experiment = Experiment(bench, lambda repairs: self._averaged(self._view(repairs), EXPERIMENT_DRAWS))
        self.graph: Graph | None = None
        self.readouts: list[Suspect] = []
        self.random: list[Place] = []
        if self.target.takes_tensors and self.target.supplied_gradient is None:
            self._trace()
        bench.yardstick = self._averaged(self._view(frozenset(self.readouts[:1])), 4 * EXPERIMENT_DRAWS)
        bench.widen_until_felt()
        self.before, self.stock = examine(bench, self.target)

    def examine_only(self) -> Diagnosis:
        return Diagnosis(self.target, self.before, self.before, share=self.bench.share)

    def treat(self, supplied: list[Suspect]) -> Diagnosis:
        bench, experiment = self.bench, self.experiment
        kept = experiment.smallest_set([*self._suspects(), *supplied])
        # Once anything is wrong, unsaturated scores are the better guide even where they were not needed.
        used = kept | frozenset(self.readouts[:1]) if kept else kept
        used = used if not experiment.outcome(kept).gain_over(experiment.outcome(used)) else kept
        needs = {repair: experiment.need(repair, kept) for repair in kept}
        view, outcome = self._view(used), experiment.outcome(used) if used or self.target.random else self.stock

        if self.before.missing is None and not outcome.descends:
            backwards = bench.attack(self._averaged(Negated(view), EXPERIMENT_DRAWS))
            if backwards.descends:
                source = self.target.supplied_gradient
                needs[Suspect("reversed", places.definition(source) if source else Place())] = 1.0
                view, outcome = Negated(view), backwards
        if self.target.random:
            view = self._over_draws(view, needs)
        if not any(repair.family in ("readout", "squash") for repair in kept):
            self._check_scale(needs)

        changed = view is not self.target
        after, outcome = examine(bench, view) if changed else (self.before, outcome)
        # A small gain still convicts when it brings the gradient back into line with the model's own outputs.
        restored = self.before.mismatched and not after.mismatched
        # Smoothing helps on any rough loss, so a gradient that passes every test takes more to convict.
        exact = self.before.trusted and (self.before.agreement or 0) > 0.95 and not self.target.random
        findings = [
            self._finding(
                culprit, need, convicted=need >= (3 * MATERIAL if exact else MATERIAL) or (restored and need > 0)
            )
            for repair, need in sorted(needs.items(), key=lambda item: repr(item[0].place))
            for culprit in self._culprits(repair, kept)
        ]
        if self.graph is not None and (after.missing or after.flat):
            message = "Everything that the output knows leaves autograd here, and no bridge across it was found."
            bridged = {repair.place for repair in kept}
            findings += [
                _at(place, "unrepaired-line", message) for place in self.graph.detours() if place not in bridged
            ]
        applied = list(dict.fromkeys(found.repair for found in findings if found.repair))
        after = replace(after, agreement=None) if kept and after.mismatched else after  # smoothed on purpose
        diagnosis = Diagnosis(view, self.before, after, used, applied, _one_per_line(findings), share=bench.share)
        if diagnosis.masked:
            diagnosis.profiles = [bench.profile("stock", self.stock), bench.profile("repaired", outcome)]
        return diagnosis

    def _trace(self) -> None:
        """Trace real rows and noisy ones, so that the decisions vary and a chance agreement is unlikely."""
        bench, space = self.bench, self.case.space
        rows = min(self.target.batch_size, max(4, min(64, 65_536 // space.features)))
        x = self.target.batching.sized(bench.start[torch.arange(rows, device=bench.x.device) % len(bench.x)])
        strength = torch.linspace(-0.5, 0.8, len(x)).clamp(min=0).to(x)[:, None]
        noise = space.around(x, 0).uniform(self.case.generator("trace"))
        traces = []
        for seed, side in ((0, 1), (0, -1), (1, 1))[: 2 + self.target.random]:
            bench.reseed("trace", seed)
            inputs = space.clip(x + side * (strength + 0.05) * space.width * noise)
            try:
                traces.append(trace(self.target, inputs))
            except Exception:  # the symptoms still speak for a model that cannot be traced
                return
        self.graph = Graph(traces[0], traces[1])
        self.readouts = self.graph.readouts(self.target, int(self.case.labels.max()) + 1)
        self.random = random_places(traces[0], traces[2]) if self.target.random else []

    def _suspects(self) -> list[Suspect]:
        if self.graph is None:
            return []
        operations = self.graph.operations(singular=False)
        stages, hooks = self.graph.stages(), module_hooks(self.target.model)
        not_finite = self.before.not_finite > 0
        if operations:  # NaNs and hooks may only show once other repairs let the gradient reach them
            detours = [stage for stage in stages if stage.family == "outside"]
            view = Repaired(self.target, [*detours, *self.readouts, *operations, *hooks])
            with suppress(Exception):
                not_finite |= not self.bench.gradient(view, self.bench.start).isfinite().all()
            hooks += view.mode.hooks
        if not_finite:
            operations = self.graph.operations(singular=True)  # earliest first, so the last to stay is the NaN's source
        squashes = [suspect for suspect in operations if suspect.family == "squash"]  # exact scores beat a wider slope
        return list(dict.fromkeys([*stages, *squashes, *self.readouts, *operations, *hooks]))

    def _view(self, repairs: Repairs) -> Target:
        return Repaired(self.target, repairs) if repairs else self.target

    def _averaged(self, view: Target, draws: int) -> Target:
        return Averaged(view, draws) if self.target.random else view

    def _over_draws(self, view: Target, needs: dict[Suspect, float]) -> Target:
        try:
            single, signal = self.bench.attack(view), max(0.01, repeatability(self.bench, view))
        except Exception:
            return Averaged(view, EXPERIMENT_DRAWS)
        averaged = Averaged(view, min(self.most_draws, max(EXPERIMENT_DRAWS, math.ceil(8 * (1 - signal) / signal))))
        gain = self.bench.attack(averaged).gain_over(single)
        needs.update({Suspect("random", place): gain for place in self.random or [Place()]})
        return averaged

    def _check_scale(self, needs: dict[Suspect, float]) -> None:
        """Large scores leave the margin's gradient intact, but not that of the loss in a stock attack."""
        margins = margin(self.target.scores(self.bench.x), self.bench.labels)
        if (margins > UNDERFLOW).float().mean() >= 0.25:
            tame = [readout for readout in self.readouts if readout.detail.gap < UNDERFLOW / 2]
            needs[Suspect("scale", tame[-1].place if tame else Place())] = 1.0

    def _culprits(self, repair: Suspect, kept: Repairs) -> list[Suspect]:
        """Within a stage that had to be bypassed, the operations whose own repair does some of its work."""
        if repair.family != "stage":
            return [repair]
        others, inside = kept - {repair}, frozenset(repair.detail.inside)
        guilty = [suspect for suspect in repair.detail.inside if self.experiment.need(suspect, others | inside)]
        cuts = [suspect for suspect in repair.detail.inside if suspect.family in ("cut", "no_grad")]
        return [replace(repair, place=suspect.place) for suspect in guilty or cuts[-1:]] or [repair]

    def _finding(self, suspect: Suspect, need: float, *, convicted: bool) -> Finding:
        kind, fault, repair = STORIES[suspect.family]
        if suspect.family == "stage":
            flat = self.before.missing or self.before.zero > self.before.rows / 2
            kind = "exploding" if self.before.exploding else "vanishing" if flat else kind
        evidence = f"without the repair a short attack loses {need:.0%} of its drop in margin"
        if suspect.family == "scale":
            evidence = f"at least a quarter of the sampled rows have a margin above {UNDERFLOW}"
        if convicted:
            code, message = "masked-gradient", f"The gradient is hidden by {fault}: {evidence}."
        elif suspect.family == "random":
            code, message = "random-operation", "This draws at random. Attacks average over it, to little gain."
        else:
            code, message = "gradient-improved", f"Attacks gain a little by repairing {fault}: {evidence}."
        return _at(suspect.place, code, message, kind=kind, repair=repair)


def _at(place: Place, code: str, message: str, **story: str) -> Finding:
    return finding(code, message, file=place.file, line=place.line, source=place.source, node=place.node, **story)


def _one_per_line(findings: list[Finding]) -> list[Finding]:
    by_severity = sorted(findings, key=lambda found: found.severity != "error")
    first: dict[tuple[object, ...], Finding] = {}
    for found in by_severity:
        first.setdefault((found.file, found.line, found.node, found.line is None and found.repair), found)
    return list(first.values())
