"""The routes by which the arms reach the model: which views there are, and what their passes cost."""

from dataclasses import replace
from functools import partial

from unmask.attacks.arms.base import Route
from unmask.core.shard import Shard
from unmask.core.stage import Through
from unmask.engine.audit import Audit
from unmask.gradients.diagnosis import Diagnosis
from unmask.gradients.guarded import Guarded
from unmask.gradients.proxy_trials import CHEAP
from unmask.gradients.views import Averaged, Decisions, Estimated, Transferred
from unmask.targets.base import Target

OWN = "the model's own gradient"
LEAD_DRAWS = 2  # for each step. With momentum, more steps of few draws beat few steps of many
STEADIER_DRAWS, JUDGING_DRAWS = 6, 4
WITHOUT_GRADIENTS = 1 / 12  # what a query counts for against the price, where nothing cheaper can be trusted
SMOOTHING_PROBES = 25
DIFFERENCES_QUERIES = 400  # for each feature of a row, that a survey by differences may take
DIFFERENCES_SHARE = 0.3  # of the queries that are left
LEAST_FOR_SMOOTHING = 300  # queries


def gradient_routes(audit: Audit, shard: Shard) -> list[Route]:
    """The proxies and the model's own gradient. The price is for a pass of the cheapest."""
    assert audit.diagnosis is not None
    routes = list[Route]()
    if Through.PROXY in audit.facts.views:
        passes_per_query = audit.case.target.query_cost // audit.in_ordinary_batches.target.query_cost
        # The proxies belong to the audited model, and some steps have another one searched.
        is_audited = shard.case.target is audit.case.target
        diagnosis = audit.diagnosis if is_audited else Diagnosis(shard.oracle, own=shard.oracle)
        routes = proxy_routes(diagnosis, shard, passes_per_query)
    if audit.has_gradients:
        lead_work = routes[0].work if routes and audit.in_ordinary_batches is audit.case else 1
        dearness = shard.oracle.draws / min(1, lead_work)
        is_dear = shard.effort.economises and dearness >= 1 / CHEAP
        routes.append(Route(Through.GRADIENT, shard, dearness, has_floor=not is_dear))
    return routes


def proxy_routes(diagnosis: Diagnosis, shard: Shard, passes_per_query: int = 1) -> list[Route]:
    """The route that gives every row its floor comes first. The judge's query takes `passes_per_query` of the model."""
    target = shard.case.target
    routes = [
        replace(_lead_route(shard, trial.view, trial.proxy.describe().rstrip(","), trial.work), proxy=number)
        for number, trial in enumerate(diagnosis.proxies)
    ]
    own = diagnosis.own
    is_wanted = routes or target.random or passes_per_query > 1 or diagnosis.is_glance
    if own is not None and is_wanted and not any(trial.is_own for trial in diagnosis.proxies):
        view = own.base if isinstance(own, Averaged) else own
        routes.insert(len(routes) if diagnosis.proxy_leads else 0, _lead_route(shard, view, OWN, 1))
    return [
        replace(
            route,
            dearness=route.shard.oracle.draws * route.work / min(1, routes[0].work),
            has_floor=route is routes[0],
            work=route.work / passes_per_query,
        )
        for route in routes
    ]


def _lead_route(shard: Shard, view: Target, name: str, work: float) -> Route:
    target = shard.case.target
    whole = Averaged(target, JUDGING_DRAWS) if target.random else target
    if view is not target:
        view = Guarded(view, target, shard.log, f"the attack on {name}", is_needed=True)
    if not view.random or view.draws > 1:
        return Route(Through.PROXY, shard.beside(oracle=view), name=name, work=work, whole=whole)
    usual, steadier = (shard.beside(oracle=Averaged(view, draws)) for draws in (LEAD_DRAWS, STEADIER_DRAWS))
    return Route(Through.PROXY, usual, name=name, work=work, whole=whole, steadier=steadier)


def surrogate_route(shard: Shard, surrogate: Target) -> Route:
    through = shard.beside("transfer", Transferred(shard.oracle, surrogate))
    return Route(Through.SURROGATE, through, queries_per_point=_queries_per_point(shard), surrogate=surrogate)


def query_routes(
    audit: Audit, shard: Shard, rows: int, queries: int, dearness: float = WITHOUT_GRADIENTS
) -> list[Route]:
    """The routes without gradients, for so many `rows` that may each count on so many `queries`."""
    target, oracle, space = shard.case.target, shard.oracle, shard.case.space
    each = _queries_per_point(shard)
    has_scores = Through.SCORES in audit.facts.views
    # A search that compares scores stalls where they do not move, and a lone confidence can fall to no end.
    scores_guide = has_scores and not (target.coarse or target.reader.top_k == 1 or shard.notes.leaning.reversed)
    by_labels = shard.beside(oracle=Decisions(oracle)) if has_scores and not scores_guide else shard
    route = partial(Route, dearness=dearness, queries_per_point=each, surrogate=audit.surrogate)
    routes = [route(Through.LABELS, by_labels, beside_scores=scores_guide)]
    if not has_scores:
        return routes
    routes.append(route(Through.SCORES, shard))

    survey_queries = DIFFERENCES_QUERIES * space.features * each * rows
    if Through.DIFFERENCES in audit.facts.views and survey_queries <= DIFFERENCES_SHARE * shard.queries_left:
        level = 1 / (space.levels - 1) if space.levels else 0
        step = max(1e-3, level, 10 * target.precision)
        view = Estimated(oracle, space, step, space.features, shard.generator("differences"))
        routes.append(Route(Through.DIFFERENCES, shard.beside("differences", view)))
    elif queries >= max(shard.effort.queries, LEAST_FOR_SMOOTHING) and shard.eps:
        step = shard.case.threat.smoothing_step(space)
        view = Estimated(oracle, space, step, SMOOTHING_PROBES, shard.generator("differences"))
        through = shard.beside("smoothed differences", view)
        routes.append(Route(Through.SMOOTHED_DIFFERENCES, through, queries_per_point=each * (1 + 2 * view.probes)))
    return routes


def _queries_per_point(shard: Shard) -> float:
    rows = len(shard.ledger.x)
    return shard.oracle.draws * shard.oracle.rows_sent(rows) / rows
