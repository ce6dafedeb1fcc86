"""Ask a model of a table about the same rows in two forms, before its output is understood."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from unmask.data.dataset import as_array
from unmask.data.npz import Array
from unmask.data.table import Table
from unmask.errors import InputError, OutOfQueries, ServiceInterrupted, imported
from unmask.models.frames import TableTarget
from unmask.models.recoding import MEND
from unmask.targets.outputs import Screened

Answers = list[Array]  # every part of a model's output, for each batch

ROWS_AT_ONCE = 32


def answers_with(target: TableTarget, table: Table, rows: Array) -> Answers | None:
    """The answers to the rows as this table gives them, or None if the model fails on those."""
    size, x = min(ROWS_AT_ONCE, target.batch_size), torch.from_numpy(rows)
    target = replace(target, table=table, names=[*target.names])
    try:
        if not target.traits.remote:
            target = target.in_its_form(x[:size])
        with torch.no_grad():
            return [part for batch in x.split(size) for part in _parts(target.call(target.shaped(batch)))]
    except ServiceInterrupted:
        raise
    except OutOfQueries:
        raise InputError(f"max_queries {target.meter.limit} does not cover the first probes of the model") from None
    except Exception:  # each model has its own
        return None


def alike(first: Answers | None, second: Answers | None) -> bool:
    if first is None or second is None:
        return first is second
    return len(first) == len(second) and all(map(_same, first, second))


def refuse_unknown_codes(target: TableTarget, rows: torch.Tensor) -> None:
    """Refuse a model that reads the codes of categories, where neither it nor the table says which had each code."""
    if target.form != "categorical frame" or target.boosted:
        return
    for position, at in enumerate(target.given):
        column = target.table.columns[at]
        typed = isinstance(column.dtype, imported("pandas").CategoricalDtype)
        if column.kind != "text" or typed or at in target.recodings:
            continue
        if _reads_codes(target, rows, position):
            raise InputError(
                f"the model reads column {column.name!r} by the codes of its categories, and the table does not say "
                f"which had each code in training: {MEND}"
            )


def _reads_codes(target: TableTarget, rows: torch.Tensor, position: int) -> bool:
    def answers(recode: Callable[[list[Any]], list[Any]]) -> Answers:
        frame = target.prepared(target.shaped(rows).numpy())
        cells = frame.iloc[:, position]
        frame.isetitem(position, cells.cat.set_categories(recode([*cells.cat.categories])))
        return _parts(target.function(frame))

    if not alike(usual := answers(list), answers(list)):
        return False  # it is random, so its answers cannot tell
    for recode in (lambda words: words[::-1], lambda words: ["~", *words]):
        with suppress(Exception):  # it checks the categories, and so knows them
            if not alike(usual, answers(recode)):
                return True
    return False


def _parts(output: Any) -> Answers:
    if isinstance(output, Screened):
        output = output.output, output.rejected
    return [np.array(as_array(part, "the output")) for part in tree_leaves(output)]  # it may reuse its memory


def _same(first: Array, second: Array) -> bool:
    if first.shape != second.shape:
        return False
    if first.dtype.kind == second.dtype.kind == "f":
        return bool(np.allclose(first, second, rtol=1e-6, atol=0, equal_nan=True))
    return repr(first.tolist()) == repr(second.tolist())
