"""Make a view of each proposed proxy that works. Which of them are worth following, the allocator finds out.

A short attack on the sample shows that a proxy lowers the model's margin, and whether its own gradient is hidden.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from unmask.criteria.lowest_score import LowestScore
from unmask.errors import InputError
from unmask.gradients.base import Repair, Watch
from unmask.gradients.experiment import MATERIAL, Experiment, Solution
from unmask.gradients.graph import Graph
from unmask.gradients.proxy import Guided, Proxy, ThroughProxy
from unmask.gradients.sample import Outcome, Sample
from unmask.targets.base import Target
from unmask.targets.devices import tensors_of
from unmask.targets.work import Work

CHEAP = 0.4  # a proxy with at most this share of the model's work takes over most of the search
SAME_GRADIENT = 0.995  # the cosine above which two views are one
CLEARLY = 3 * MATERIAL  # the share of the drop in margin by which one view is much better than another


@dataclass(frozen=True)
class Tried:
    """A proxy that lowers the whole model's margin."""

    proxy: Proxy
    view: ThroughProxy
    outcome: Outcome
    work: float  # of one forward pass, as a share of the whole model's
    is_own: bool  # its gradient is the model's own, at a fraction of the work


@dataclass(frozen=True)
class Trials:
    working: list[Tried]  # the first is the one that every row gets
    applies: bool  # some proxy works, even if it is no better than the repaired gradient
    leads: bool  # the first is about as good as any view, so that it may go before the model's own gradient


@contextmanager
def may_fail(model: Any) -> Iterator[None]:
    """Gives up on a move under which the model breaks. Weights that it was adapting at that moment are put back."""
    saved = [(tensor, tensor.detach().clone()) for tensor in tensors_of(model)]
    try:
        yield
    except InputError:
        raise
    except Exception:
        for tensor, values in saved:
            tensor.data.copy_(values)


def tried(proxies: Iterable[Proxy], experiment: Experiment, solution: Solution) -> Trials:
    sample, target, found, applies = experiment.sample, experiment.target, list[Tried](), False
    gradients: list[Tensor] = []
    for proxy in proxies:
        if not gradients:  # only now, so that a model without proxies pays nothing
            gradients.append(torch.zeros_like(sample.x))
            with may_fail(target.model):
                gradients[0] = sample.gradient(solution.view, sample.start)
        with may_fail(target.model):
            proxy = _oriented(proxy, experiment)
            view = _view(proxy, experiment)
            gradient = sample.gradient(view, sample.start).nan_to_num(0, 0, 0)
            same = [F.cosine_similarity(gradient, other, eps=1e-30).mean() > SAME_GRADIENT for other in gradients]
            applies |= any(same)
            if any(same[1:]):
                continue
            work = _work(view, sample.x) / _work(target, sample.x)
            if same[0] and work > CHEAP:
                continue
            if (outcome := solution.outcome if same[0] else _attack(view, experiment)).descends:
                applies = True
                gradients.append(gradient)
                found.append(Tried(proxy, view, outcome, work, bool(same[0])))
    found.sort(key=lambda own: -own.outcome.mean)
    best = max([solution.outcome, *(own.outcome for own in found)], key=lambda outcome: outcome.mean)

    def precedence(trial: Tried) -> tuple[bool, bool]:
        """A cheap one goes first, unless it is clearly worse, so that the others get only the rows which it leaves."""
        return best.gain_over(trial.outcome) >= CLEARLY, trial.work > CHEAP

    return Trials(sorted(found, key=precedence), applies, leads=bool(found) and not precedence(found[0])[0])


def untried(proxy: Proxy, graph: Graph, sample: Sample) -> Tried:
    """The proxy as it is proposed, at no pass of the whole model."""
    view = _through(proxy, graph, sample.x)
    work = _work(view, sample.x[:1]) / max(1, graph.case.target.work)
    return Tried(proxy, view, sample.no_progress(), min(1, work), is_own=False)


def guided(solution: Solution, trials: Trials, experiment: Experiment) -> Solution:
    """Puts the best proxy in the place of the repaired gradient for every search, if it is much better."""
    best = max(trials.working, key=lambda own: own.outcome.mean, default=None)
    if best is None or (gain := best.outcome.gain_over(solution.outcome)) < CLEARLY:
        return solution
    gains: dict[Repair, float] = {best.proxy: gain}
    for repair in (own for own in experiment.nominated if own in best.proxy.repairs and not isinstance(own, Watch)):
        with may_fail(experiment.target.model):
            without = _view(replace(best.proxy, repairs=best.proxy.repairs - {repair}), experiment)
            if (gain := best.outcome.gain_over(_attack(without, experiment))) >= MATERIAL:
                gains[repair] = gain
    gap = best.view.criterion.typical_gap(best.view.scores(experiment.sample.x))
    view = Guided(experiment.averaged(experiment.target), experiment.averaged(best.view), gap)
    return Solution(view, best.outcome, solution.gains | gains)


def _oriented(proxy: Proxy, experiment: Experiment) -> Proxy:
    """A model may turn scores into costs at its very end, so a proxy is read in the way that agrees with it."""
    sample, criterion = experiment.sample, experiment.target.criterion
    if not isinstance(criterion, LowestScore):
        return proxy

    def agreeing(reading: Proxy) -> int:
        return int((criterion.answer(_view(reading, experiment).scores(sample.x)) == sample.labels).sum())

    return max(proxy, replace(proxy, opposite=True), key=agreeing)


def _view(proxy: Proxy, experiment: Experiment) -> ThroughProxy:
    assert experiment.graph is not None
    return _through(proxy, experiment.graph, experiment.sample.x)


def _through(proxy: Proxy, graph: Graph, x: Tensor) -> ThroughProxy:
    view = ThroughProxy(graph.case.target, proxy, graph.trace.scores.shape[1])
    if view.random and all(torch.equal(view.scores(x[:4]), view.scores(x[:4])) for _ in range(2)):
        view.noise = 0.0
    return view


def _attack(view: Target, experiment: Experiment) -> Outcome:
    return experiment.sample.attack(experiment.averaged(view))


def _work(view: Target, x: Tensor) -> int:
    work = Work()
    with work:
        view.scores(x[:4])
    return work.total
