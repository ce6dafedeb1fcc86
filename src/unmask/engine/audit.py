"""The entry point: an audit from its options to its saved report."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import ParamSpec

from unmask.attacks.base import Attack
from unmask.attacks.named import named
from unmask.data.dataset import Dataset
from unmask.data.layouts import in_any_layout
from unmask.engine import held_out, pilots
from unmask.engine.ablation import ablation, share_of_cap
from unmask.engine.arrays import Arrays
from unmask.engine.context import run_context
from unmask.engine.job import Job, Names
from unmask.engine.sources import defended, model_from
from unmask.engine.tables import Tables
from unmask.errors import InputError
from unmask.options import Loading, Options, described
from unmask.report.marker import superseding
from unmask.report.report import Report
from unmask.schedule.adaptive import Adaptive
from unmask.threats.tables.threat_file import TableThreat

Arguments = ParamSpec("Arguments")


def _taking(
    options: Callable[Arguments, Options],
) -> Callable[[Callable[[Options], Report]], Callable[Arguments, Report]]:
    """Give a function of `Options` their fields as its arguments, in its signature and in its docstring."""
    signature = inspect.signature(options).replace(return_annotation=Report)

    def decorate(function: Callable[[Options], Report]) -> Callable[Arguments, Report]:
        @functools.wraps(function)
        def called(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Report:
            given = signature.bind(*arguments, **keywords).arguments
            with superseding(given.get("out"), overwrite=given.get("overwrite", False)):
                return function(options(*arguments, **keywords))

        lines = [f"        {name}: {own.explained}\n" for name, own in described(Options).items()]
        called.__doc__ = (function.__doc__ or "").replace("    Raises:", f"    Args:\n{''.join(lines)}\n    Raises:")
        vars(called)["__signature__"] = signature
        return called

    return decorate


@_taking(Options)
def audit(options: Options) -> Report:
    """Attack a model, check that the attacks worked, and repair its gradient if they did not.

    Raises:
        InputError: for bad input. If the model raises midway, or on Ctrl-C, that exception is raised with the
            rows finished so far in its `partial_report`.
    """
    options, names = _loaded(options)
    held_out.check_options(options)
    domain = Tables() if isinstance(options.threat, TableThreat) else Arrays()
    data, options = domain.read(options)
    data, options, pilot = pilots.narrowed(data, options)
    options = replace(options, model=defended(options.model, options.defenses, data, options))
    if options.ablate:
        options = replace(options, max_queries=share_of_cap(options))
    with run_context(options) as context:

        def attempt(arranged: Dataset) -> tuple[Job, Report, BaseException | None]:
            return (job := Job(options, domain, arranged, names, pilot)), *job.run(context)

        job, report, stopped_by = in_any_layout(data, attempt)
        if options.ablate and stopped_by is None:
            lines, stopped_by = ablation(job, context)
            report = report.model_copy(update={"ablation": lines})
        return context.finish(report, stopped_by)


def _loaded(options: Options) -> tuple[Options, Names]:
    """The options with objects in place of the names of models and attacks."""
    attack = named(options.attack) if isinstance(options.attack, str) else options.attack
    if not isinstance(attack, Attack | None) or not isinstance(options.adaptive, Adaptive | None):
        raise InputError("attack must be a name or an instance from unmask.attacks, and adaptive an unmask.Adaptive")
    if options.gradient is not None and (options.mean is not None or options.std is not None):
        raise InputError("a gradient function must cover the normalisation: put that inside the model and its gradient")
    model, model_name = model_from(options.model, options, options.criterion)
    (surrogate, _), (served, service_name) = (
        (None, None)
        if given is None
        else model_from(given, Loading(allow_pickle=options.allow_pickle), options.criterion)
        for given in (options.surrogate, options.served)
    )
    names = Names(model_name, None) if service_name is None else Names(service_name, model_name)
    return replace(options, model=model, surrogate=surrogate, served=served, attack=attack), names
