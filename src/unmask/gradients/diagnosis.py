"""Choose the view of a model that attacks should use, and write the findings that explain it."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from torch import Tensor

from unmask.checks.symptoms import Symptoms
from unmask.core.case import Case
from unmask.gradients import places
from unmask.gradients.base import Readout, Repair
from unmask.gradients.experiment import MATERIAL, Experiment, Repairs, Solution
from unmask.gradients.graph import Graph, nominated_in, traced_graph
from unmask.gradients.repairs import REPAIRS
from unmask.gradients.repairs.autograd import SuppliedBackward, TensorHook
from unmask.gradients.sample import Sample
from unmask.gradients.views import Averaged, Repaired
from unmask.record import Finding, Profile
from unmask.targets.base import Target


@dataclass
class Diagnosis:
    oracle: Target  # the view that searches query
    before: Symptoms | None = None  # None where the target gives no gradients
    after: Symptoms | None = None
    repairs: Repairs = frozenset()
    applied: list[str] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    profiles: list[Profile] = field(default_factory=list)

    @property
    def masked(self) -> bool:
        return any(found.code == "masked-gradient" for found in self.findings)


def supplied_repairs(case: Case, backward: Mapping[str, Callable[..., Tensor]]) -> list[Repair]:
    """A candidate for each submodule for which the user gave a backward pass."""
    modules = {name: case.target.model.get_submodule(name) for name in backward}
    return [
        SuppliedBackward(replace(places.definition(own.forward), node=name), name, module=own, given=backward[name])
        for name, own in modules.items()
    ]


def diagnose(case: Case, x: Tensor, labels: Tensor, supplied: list[Repair], most_draws: int, repair: bool) -> Diagnosis:
    """Measures the gradient at rows `x` that the model gets right, and repairs it if asked to."""
    target = case.target
    if target.access != "gradients":
        return Diagnosis(Averaged(target, min(8, most_draws)) if target.random else target)
    sample = Sample.of(case, x, labels)
    graph = traced_graph(sample, REPAIRS)
    nominated = [] if graph is None else _nominated(graph)
    experiment = Experiment(sample, graph, [own for own in nominated if isinstance(own, Readout)], most_draws)
    if not repair:
        return Diagnosis(target, experiment.before, experiment.before)
    return _repaired(experiment, [*_worth_trying(nominated, experiment), *supplied])


def _nominated(graph: Graph) -> list[Repair]:
    """Every candidate, in the order in which they are dropped. Early operations go first, so a NaN's source stays."""
    found = [repair for node in graph.body for repair in node.candidates]
    found += [repair for kind in REPAIRS for repair in kind.nominate(graph)]
    return sorted(dict.fromkeys(found), key=lambda repair: repair.rank)


def _worth_trying(nominated: list[Repair], experiment: Experiment) -> list[Repair]:
    """Returns the candidates to try. NaNs and hooks may only show once other repairs let the gradient reach them."""
    sample, graph, not_finite = experiment.sample, experiment.graph, experiment.before.not_finite > 0
    usual, hooks = [repair for repair in nominated if not repair.only_if_not_finite], []
    if graph is not None and (graph.hooks or nominated_in(graph.body)):
        view = Repaired(experiment.target, [*experiment.readouts, *(own for own in usual if not own.approximate)])
        with suppress(Exception):
            not_finite |= not sample.gradient(view, sample.start).isfinite().all()
        hooks = [TensorHook(place) for place in view.mode.hooks]
    return list(dict.fromkeys([*(nominated if not_finite else usual), *hooks]))


def _repaired(experiment: Experiment, candidates: Sequence[Repair]) -> Diagnosis:
    sample, before, target = experiment.sample, experiment.before, experiment.target
    kept = experiment.smallest_set(candidates)
    # Once anything is wrong, unsaturated scores are the better guide even where they were not needed.
    used = kept.union(experiment.readouts[:1]) if kept else kept
    used = kept if experiment.outcome(kept).gain_over(experiment.outcome(used)) else used
    gains = {repair: experiment.gain(repair, kept) for repair in candidates if repair in kept}
    outcome = experiment.outcome(used) if used or target.random else experiment.stock
    solution = Solution(experiment.view(used), outcome, gains)
    for kind in REPAIRS:
        solution = kind.wrap(solution, experiment)
    after, outcome = (before, solution.outcome) if solution.view is target else sample.symptoms(solution.view)

    # A small gain still counts when it brings the gradient back into line with the model's own outputs.
    restored = before.mismatched and not after.mismatched
    # Smoothing helps on any rough loss, so a gradient that passes every test takes more to be called hidden.
    exact = before.trusted and (before.agreement or 0) > 0.95 and not target.random
    findings = []
    for repair, gain in sorted(solution.gains.items(), key=lambda item: repr(item[0].place)):
        masking = gain >= (3 * MATERIAL if exact else MATERIAL) or (restored and gain > 0)
        findings += repair.findings(gain, masking, kept, experiment)
    if experiment.graph is not None and (after.missing or after.flat):
        message = "Everything that the output knows leaves autograd here, and no bridge across it was found."
        bridged, detours = {repair.place for repair in kept}, experiment.graph.detours()
        findings += [place.finding("unrepaired-line", message) for place in detours if place not in bridged]
    applied = list(dict.fromkeys(found.repair for found in findings if found.repair))
    after = replace(after, agreement=None) if kept and after.mismatched else after  # smoothed on purpose
    diagnosis = Diagnosis(solution.view, before, after, used, applied, _one_per_line(findings))
    if diagnosis.masked:
        diagnosis.profiles = [sample.profile("stock", experiment.stock), sample.profile("repaired", outcome)]
    return diagnosis


def _one_per_line(findings: list[Finding]) -> list[Finding]:
    first: dict[tuple[object, ...], Finding] = {}
    for found in sorted(findings, key=lambda found: found.severity != "error"):
        first.setdefault((found.file, found.line, found.node, found.line is None and found.repair), found)
    return list(first.values())
