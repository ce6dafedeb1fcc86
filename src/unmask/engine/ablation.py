"""The same audit with each stage of a chain removed, to show which one does the work."""

from collections.abc import Callable
from dataclasses import replace

from unmask.defenses import parts
from unmask.engine.options import Options
from unmask.engine.resume.store import Store
from unmask.errors import InputError, OutOfQueries
from unmask.record import Ablated
from unmask.report.report import Report

RunOnce = Callable[[Options, Store | None], tuple[Report, BaseException | None]]


def share_of_cap(options: Options) -> int | None:
    """The cap of each audit. All get as many queries, so that their figures can be compared."""
    stages = sum(layer.runs != "training" for layer in parts.layers(options.model))
    audits = 1 + stages + 1 if stages > 1 else 1 + stages  # several stages are also removed all at once
    return options.max_queries and max(1, options.max_queries // audits)


def ablate(options: Options, store: Store | None, run_once: RunOnce) -> tuple[list[Ablated], BaseException | None]:
    """The lines that were finished, and whatever stopped the rest."""
    lines = list[Ablated]()
    # A backward pass is given for a submodule of the whole chain.
    adaptive = options.adaptive and replace(options.adaptive, backward={})
    options = replace(options, adaptive=adaptive, binarization=False, prove=False, ablate=False, evaluation=None)
    try:
        for number, (name, model) in enumerate(parts.ablated(options.model)):
            try:
                report, stopped_by = run_once(
                    replace(options, model=model), store and store.nested(f"ablation-{number}")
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
