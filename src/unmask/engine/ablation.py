"""The same audit with each stage of a chain removed, to show which one does the work."""

from dataclasses import replace

from unmask.defenses import parts
from unmask.engine.context import RunContext
from unmask.engine.job import Job
from unmask.errors import InputError, OutOfQueries
from unmask.options import Options
from unmask.record import Ablated


def share_of_cap(options: Options) -> int | None:
    """The cap of each audit. All get as many queries, so that their figures can be compared."""
    if not (stages := sum(layer.runs != "training" for layer in parts.layers(options.model))):
        raise InputError("ablate needs a chain with a stage that runs in inference: give defenses")
    if options.served is not None:
        raise InputError("a stage cannot be removed from the real service: ablate the wrapper without --served")
    return options.max_queries and max(1, options.max_queries // (1 + stages + (stages > 1)))


def ablation(job: Job, context: RunContext) -> tuple[list[Ablated], BaseException | None]:
    """The lines that were finished, and whatever stopped the rest."""
    lines, adaptive = list[Ablated](), job.options.adaptive
    # A backward pass is given for a submodule of the whole chain.
    options = replace(
        job.options, adaptive=adaptive and replace(adaptive, backward={}), binarization=False, prove=False
    )
    try:
        for number, (name, model) in enumerate(parts.ablated(options.model)):
            try:
                report, stopped_by = replace(job, options=replace(options, model=model)).run(
                    context.aside(f"ablation-{number}")
                )
            except InputError as error:  # such as a resize to the only size that the model takes
                lines.append(Ablated(without=name, refused=str(error)))
                continue
            lines.append(Ablated(without=name, **report.model_dump(include=set(Ablated.model_fields))))
            if stopped_by is not None and not isinstance(stopped_by, OutOfQueries):
                return lines, stopped_by
    except (KeyboardInterrupt, Exception) as error:
        return lines, error
    return lines, None
