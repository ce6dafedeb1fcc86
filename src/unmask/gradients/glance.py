"""What a trace of a few rows offers to attack, before any experiment has shown which of it works."""

from collections import Counter
from dataclasses import replace

from torch import Tensor

from unmask.checks.places import Place
from unmask.core.case import Case
from unmask.gradients.diagnosis import Diagnosis, Unfinished
from unmask.gradients.graph import nominated_in, traced_graph
from unmask.gradients.proxy_trials import Tried, may_fail, untried
from unmask.gradients.repairs import REPAIRS
from unmask.gradients.repairs.networks import InnerNetwork
from unmask.gradients.sample import Sample
from unmask.gradients.structure import Feature, Structure
from unmask.gradients.views import Repaired


def glance(case: Case, x: Tensor, labels: Tensor, *, repair: bool, so_far: Unfinished | None = None) -> Diagnosis:
    """The networks inside as proxies, and the model's own gradient with every exact repair that the trace suggests."""
    target, sample = case.target, Sample.of(case, x, labels, few=True)
    graph = traced_graph(sample, REPAIRS, few=True) if repair else None
    if graph is None:
        return Diagnosis(target, own=target, is_glance=True)
    exact = frozenset(own for own in nominated_in(graph.body) if not own.approximate)
    if graph.trace.differentiations:  # what an optimising loop detaches in each round, it must detach to run at all
        uses = Counter(own for node in graph.nodes for own in node.candidates)
        exact = frozenset(own for own in exact if uses[own] == 1)
    repairs, findings = (so_far.repairs, so_far.findings) if so_far and so_far.repairs else (exact, [])
    own = Repaired(target, repairs) if repairs else target
    applied = list(dict.fromkeys(found.repair for found in findings if found.repair))
    known = Diagnosis(target, applied=applied, findings=findings, own=own, is_glance=True)
    if not target.criterion.has_classes:
        return known

    structure, proxies = Structure.of(graph), list[Tried]()
    cause = next(iter(structure.features), Feature("a defence", Place()))
    for proxy in InnerNetwork.called_in(graph, structure, cause):
        with may_fail(target.model):
            proxies.append(untried(proxy, graph, sample))
    return replace(known, features=structure.features, proxies=proxies, proxy_leads=bool(proxies))
