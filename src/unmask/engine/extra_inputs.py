"""What the data hold beside the rows and their labels. The model is given none of it, which must never go unsaid."""

import inspect
from typing import Any

from torch import nn

from unmask.checks.checklist import Checklist
from unmask.data.dataset import Dataset, Extra
from unmask.engine.sources import unwrapped
from unmask.errors import InputError


def refuse_needed_inputs(data: Dataset, model: Any) -> None:
    """Without such an input, the audit would be of another model than the one that is served."""
    if needed := [extra for extra in data.extras if _takes(unwrapped(model), extra)]:
        raise InputError(
            f"the data hold {needed[0].description}, which the model takes, but an audit passes one array alone: wrap "
            "the model so that it works that input out from the rows, or remove it from the data"
        )


def report_unused_inputs(checklist: Checklist, data: Dataset) -> None:
    """A single value for each row is most likely an id or a weight."""
    for code, is_array in (("unused-input", True), ("assumption", False)):
        if names := [extra.description for extra in data.extras if extra.is_array == is_array]:
            checklist.report(code, f"The data also hold {', '.join(names[:10])}, which the model was not given.")


def _takes(model: Any, extra: Extra) -> bool:
    try:
        others = list(inspect.signature(model.forward if isinstance(model, nn.Module) else model).parameters.values())
    except (TypeError, ValueError):  # an estimator, or compiled code that shows no signature
        return False
    for own in others[1:]:
        # A parameter for a mask or for lengths may have another name than the data give it.
        takes_data = own.default is None or own.default is own.empty
        if own.name == extra.key or (takes_data and (extra.is_array or "len" in own.name)):
            return True
    return False
