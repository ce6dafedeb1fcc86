"""An audit from top to bottom: read, open, plan, attack, review, and save."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from unmask.collector import older_objects_skipped
from unmask.core.case import GPU_SHARD_VALUES, SHARD_VALUES, Prior
from unmask.core.stage import Facts, Plan
from unmask.data.dataset import Dataset
from unmask.data.layouts import in_any_layout
from unmask.defenses import parts
from unmask.engine import ablation, assemble, pilots
from unmask.engine.arguments import Names, taking, with_attack, with_models
from unmask.engine.attacking import attack
from unmask.engine.audit import Audit, asked_facts
from unmask.engine.cluster.workers import Cluster, connected
from unmask.engine.domain import Domain
from unmask.engine.domains import domain_of
from unmask.engine.identity import identity_of, model_settings
from unmask.engine.invocation import invocation_of, is_trainable
from unmask.engine.opening import Opener
from unmask.engine.options import Options
from unmask.engine.plan import plan
from unmask.engine.resume.migration import Spent
from unmask.engine.resume.store import Store
from unmask.engine.review import review
from unmask.engine.scene_choice import with_scene_criterion
from unmask.engine.sources import defended
from unmask.engine.steps.adaptive import check_adaptive
from unmask.engine.writing import ReportWriter
from unmask.errors import InputError, OutOfQueries, RowsRefused
from unmask.heap import keep_freed_memory
from unmask.record.invocation import Invocation
from unmask.report.claimant import Claimant
from unmask.report.folder import PROGRESS, locked
from unmask.report.integrity import checksums
from unmask.report.report import Report, claim_folder
from unmask.targets.clock import timed
from unmask.targets.settings import steady
from unmask.targets.stopwatch import with_stopwatch
from unmask.targets.traits import traits_of


@taking(Options)
def audit(options: Options) -> Report:
    """Attack a model, check that the attacks worked, and repair its gradient if they did not.

    Raises:
        InputError: for bad input. If the model raises midway, or on Ctrl-C, that exception is raised with the
            rows finished so far in its `partial_report`.
    """
    with timed(options.max_seconds), older_objects_skipped():
        return _audit(with_attack(options), invocation_of(options))


def _audit(options: Options, invocation: Invocation) -> Report:
    _refuse(plan(Facts(**asked_facts(options))))
    options, names = with_models(options)
    if isinstance(options.model, nn.Module):
        keep_freed_memory()
    invocation = invocation.model_copy(update={"trainable": is_trainable(options.model)})
    options = with_scene_criterion(options)
    domain = domain_of(options.threat.name, options.criterion)
    data, options = domain.read(options)
    data, options, pilot = pilots.narrowed(data, options)
    options = replace(options, model=defended(options.model, options.defenses, data, options))
    if options.ablate:
        options = replace(options, max_queries=ablation.share_of_cap(options))

    with _folder_and_cluster(options) as store:
        run = partial(run_once, domain=domain, names=names, pilot=pilot, invocation=invocation)
        try:
            data, (report, stopped_by) = in_any_layout(data, lambda laid: (laid, run(options, laid, store)))
        except RowsRefused as refusal:
            if refusal.rest is None:
                raise
            data, (report, stopped_by) = refusal.rest, run(options, refusal.rest, store)
        if options.ablate and stopped_by is None:
            lines, stopped_by = ablation.ablate(options, store, lambda without, aside: run(without, data, aside))
            report = report.model_copy(update={"ablation": lines})
        report = report.model_copy(update={"checksums": checksums(report, report.rows)})
        if store is not None:
            _save(report, stopped_by, store, overwrite=options.overwrite)

    if stopped_by is not None and not isinstance(stopped_by, OutOfQueries):
        stopped_by.partial_report = report  # type: ignore[attr-defined]
        raise stopped_by
    return report


def run_once(
    options: Options,
    data: Dataset,
    store: Store | None,
    domain: Domain,
    names: Names,
    pilot: pilots.Sampled | None,
    invocation: Invocation,
) -> tuple[Report, BaseException | None]:
    """One model's report, and whatever stopped its audit early."""
    began, was_training = time.perf_counter(), _in_training(options.model)
    _attach_endpoint(options, store)
    unprobed = model_settings(options)
    opener = Opener(domain, data, _for_this_process(options), _prior(options, store))
    with with_stopwatch(), opener.stack:
        opened, model, weights = opener.open()
        _refuse(opened.plan)
        check_adaptive(opened.adaptive, opened.case)

        measured = assemble.measured(opened, domain, weights)
        identity = identity_of(opened, domain, names, steady(unprobed, model_settings(options)))
        if store is not None:
            if store.is_main and not store.resumed:
                claimant = Claimant(measured, identity, names.judge, *assemble.built_with(options))
                claim_folder(store.folder.parent, claimant, overwrite=options.overwrite)
            store.begin(measured, identity, opened.case, opened.judged)

        known = measured | {"identity": identity, "layers": parts.layers(model), "invocation": invocation}
        writer = ReportWriter(domain, data, names, pilot, store, known, began)
        run = attack(opened, store, _cluster(options, opened, opener, model, store), writer.save_first)
        if isinstance(run.stopped_by, InputError):
            raise run.stopped_by
        run = run._replace(was_training=was_training)
        return writer.report(run, *review(run, domain, data)), run.stopped_by


def _refuse(planned: Plan) -> None:
    if planned.refusal is not None:
        raise InputError(planned.refusal)


@contextmanager
def _folder_and_cluster(options: Options) -> Iterator[Store | None]:
    """Locks the output folder and connects to the cluster, if there is either."""
    store = None
    with ExitStack() as stack:
        if options.out is not None:
            stack.enter_context(locked(Path(options.out)))
            store = Store(Path(options.out).resolve() / PROGRESS, options.max_queries, overwrite=options.overwrite)
            stack.enter_context(store.tidied())
        if options.ray is not None:
            stack.enter_context(connected(options.ray))
        yield store


def _attach_endpoint(options: Options, store: Store | None) -> None:
    """Gives an endpoint its daily cap and its saved answers, before the first query."""
    judge = options.model if options.served is None else options.served
    if traits_of(judge).remote:
        daily_cap = options.daily_cap if options.pilot is None else None
        judge.begin(daily_cap, store and store.opening_answers(judge.digest))


def _wants_cuda(options: Options) -> bool:
    return str(options.device).startswith("cuda")


def _for_this_process(options: Options) -> Options:
    """The workers may have GPUs that this machine lacks."""
    lacks_device = options.ray is not None and _wants_cuda(options) and not torch.cuda.is_available()
    return replace(options, device="cpu") if lacks_device else options


def _prior(options: Options, store: Store | None) -> Prior:
    """What is settled before the model is opened: the shards of an unfinished audit, or those for workers' GPUs."""
    is_black_box = store is not None and store.began_without_gradients  # so it goes on as one
    prior = Prior(probe_queries=pilots.probe_queries(options), follows_arrays=not is_black_box)
    if store is not None and store.resumed:
        return replace(prior, shard_values=store.state.shard_values or SHARD_VALUES)
    return replace(prior, shard_values=GPU_SHARD_VALUES if _wants_cuda(options) else None)


def _cluster(options: Options, opened: Audit, opener: Opener, model: Any, store: Store | None) -> Cluster | None:
    if options.ray is None:
        return None
    on_gpus = opened.case.device.type == "cuda" or _wants_cuda(options)
    for_worker = opener.for_worker(model, "cuda" if on_gpus else "cpu")
    return Cluster(for_worker, on_gpus, options.workers, store.state.token if store else None)


def _in_training(model: Any) -> bool:
    """Whether the model is in training mode and has a layer to which that makes a difference."""
    sensitive = (nn.modules.dropout._DropoutNd, nn.modules.batchnorm._NormBase)
    layers = model.modules() if isinstance(model, nn.Module) else ()
    return any(isinstance(layer, sensitive) and layer.training for layer in layers)


def _save(report: Report, stopped_by: BaseException | None, store: Store, *, overwrite: bool) -> None:
    """The progress stays in the folder if a later run could add to it."""
    is_starved = report.setting != "lab" and any(found.code == "low-effort" for found in report.findings)
    is_capped = isinstance(stopped_by, OutOfQueries) or (stopped_by is None and is_starved and bool(store.state.cap))
    try:
        is_further = store.state.round > 0 and store.state.has_report  # so the report here is an earlier round's
        report._save(store.folder.parent, overwrite=overwrite, own=store.resumed, further=is_further)
        if stopped_by is None and not is_capped:
            store.clear()
        else:
            store.note(capped=is_capped, spent=Spent(**report.cost.model_dump()), has_report=True)
    except OSError as error:
        error.unsaved_report = report  # type: ignore[attr-defined]
        raise
