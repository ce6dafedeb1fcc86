"""What each row's answer is judged against: the output column of its class, or its own true values."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from unmask.core.inputs import Inputs
from unmask.criteria.base import Criterion
from unmask.criteria.values import Bound, ValueCriterion
from unmask.data.array_files import read_references
from unmask.data.dataset import Dataset, Rows, as_array
from unmask.data.layouts import LAYOUTS
from unmask.data.npz import Array
from unmask.data.reading import read_data
from unmask.errors import DataMismatch, InputError
from unmask.targets.model import ModelTarget


def read_for(criterion: Criterion | None, x: Any, y: Any, rows: Rows, **reading: Any) -> Dataset:
    """The data, with labels in the form that the criterion needs, and with its references if it has any."""
    data = read_data(x, y, rows, values=isinstance(criterion, ValueCriterion), **reading)
    if (given := getattr(criterion, "references", None)) is None:
        return data
    references = read_references(Path(given)) if isinstance(given, str | os.PathLike) else as_array(given, "references")
    references = references[None] if references.ndim == 1 or references.shape == data.x.shape[1:] else references
    if references.dtype.kind not in "iuf" or not references.ndim or not np.isfinite(references).all():
        raise InputError("references must be finite numbers: give an embedding or an input for each row")
    if len(references) not in (1, len(data)) and len(references) <= data.rows[-1]:
        raise InputError(f"there are {len(references)} references: give one for each row of the data, or one for all")
    chosen = 0 * data.rows if len(references) == 1 else slice(None) if len(references) == len(data) else data.rows
    return replace(data, references=references[chosen], extras=[own for own in data.extras if own.key != "references"])


def true_values(target: ModelTarget, inputs: Inputs, criterion: ValueCriterion) -> Tensor:
    """A row of true values for each row of the data, followed by its reference's embedding where it has one."""
    criterion.check_truths(y := inputs.data.y)
    if hasattr(criterion, "references"):
        y = np.hstack([y, _embedded(target, inputs)])
    if (wanted := criterion.outputs_for(truths := torch.tensor(y))) != target.reader.width:
        raise DataMismatch(f"the model has {target.reader.width} outputs, but y has {wanted}: give a value for each")
    return truths


def judging_by(target: ModelTarget, criterion: ValueCriterion, truths: Tensor) -> Any:
    return replace(target, criterion=Bound(criterion, truths, target.reader.form == "probabilities"))


def references_of(target: ModelTarget) -> Array | None:
    """The embeddings that the rows are matched with, if they are."""
    if not isinstance(bound := target.criterion, Bound) or not hasattr(bound.criterion, "references"):
        return None
    return np.ascontiguousarray(bound.truths[:, 1:].numpy())


def _embedded(target: ModelTarget, inputs: Inputs) -> Array:
    if (references := inputs.data.references) is None:
        raise InputError("matching needs references, and rows that are arrays: give both, under a norm")
    if references.shape[1:] != (target.reader.width,):
        layout = inputs.data.reading.get("layout")
        if layout and references.shape[1:] != target.shape and references.ndim > 2:
            references = LAYOUTS[layout](references)
        if references.shape[1:] != target.shape:
            raise InputError(
                f"references have the shape {references.shape[1:]}: give embeddings of {target.reader.width} values, "
                f"or inputs of the shape {target.shape}"
            )
        if (references.dtype == np.uint8) != (inputs.data.x.dtype == np.uint8):
            raise InputError(f"the rows are {inputs.data.x.dtype} and the references are not: give both alike")
        own = replace(inputs, data=replace(inputs.data, x=references))
        parts = (own[start : start + target.batch_size] for start in range(0, len(references), target.batch_size))
        references = torch.cat([target.scores(part).cpu() for part in parts]).numpy()
    if not references.any(1).all():
        raise InputError("a reference's embedding is all zeros, which has no cosine: mend it")
    return references.astype(np.float64)
