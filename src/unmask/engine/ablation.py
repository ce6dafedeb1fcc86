"""The same audit with each stage of a chain removed, to show which one does the work."""

from dataclasses import replace
from typing import Any

from unmask.engine.context import RunContext
from unmask.engine.job import Job
from unmask.defenses import Chain, parts
from unmask.errors import InputError, OutOfQueries
from unmask.record import Ablated


def share_of_cap(model: Any, service: Any, max_queries: int | None) -> int | None:
    """Every audit gets as many queries, so that their figures can be compared."""
    stages = sum(layer.runs != "training" for layer in parts.layers(model))
    if not stages:
        raise InputError("ablate needs a chain with a stage that runs in inference: give defenses")
    if service is not None:
        raise InputError("a stage cannot be removed from the real service: ablate the wrapper without --served")
    return max_queries and max(1, max_queries // (1 + stages + (stages > 1)))


def ablation(job: Job, chain: Chain, context: RunContext) -> tuple[list[Ablated], BaseException | None]:
    """The lines that were finished, and whatever stopped the rest."""
    lines: list[Ablated] = []
    # A backward pass is given for a submodule of the whole chain.
    job = replace(job, adaptive=replace(job.adaptive, backward={}), binarization=False)
    try:
        for number, (name, model) in enumerate(parts.ablated(chain)):
            try:
                report, stopped_by = job.run(model, context.aside(f"ablation-{number}"))
            except InputError as error:  # such as a resize to the only size that the model takes
                lines.append(Ablated(without=name, refused=str(error)))
                continue
            lines.append(Ablated(without=name, **report.model_dump(include=set(Ablated.model_fields))))
            if stopped_by is not None and not isinstance(stopped_by, OutOfQueries):
                return lines, stopped_by
    except (KeyboardInterrupt, Exception) as error:
        return lines, error
    return lines, None
