"""A model, a table and a threat file, checked and ready to be attacked."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from unmask.data.cells import folded
from unmask.data.dataset import Rows, as_array, choose_rows, plain_labels, stripped
from unmask.data.npz import Array
from unmask.data.spellings import unified
from unmask.data.table import Table
from unmask.data.table_files import read_frame
from unmask.errors import DataMismatch, InputError, unknown
from unmask.ledger.case import Setup, even_shards, first_probes, hash_of_rows
from unmask.tabular.constraints import Constraints
from unmask.tabular.frames import TableTarget, given_columns, respelt
from unmask.tabular.threat_file import ThreatFile
from unmask.targets.assumptions import Probes
from unmask.targets.base import Meter
from unmask.targets.connect import columns, connect, with_first_rows
from unmask.targets.state import borrowed, choose_device, keyed_seed, seed_model

SHARD_ROWS = 256
DONORS = 512


@dataclass(frozen=True)
class TableCase:
    target: TableTarget
    constraints: Constraints
    eps: float
    setup: Setup
    classes: Array
    y: Array  # of the whole table
    rows: Array  # those to attack
    others: Array  # selected, but of another class
    labels: Array  # of `rows`, as output columns
    goal: int | None  # the only column that counts as an evasion
    merged: list[list[str]]  # labels that were taken for one class, with the spelling that was kept first

    @property
    def table(self) -> Table:
        return self.constraints.table

    @property
    def device(self) -> torch.device:
        return self.target.like.device

    def shards(self) -> list[slice]:
        return even_shards(len(self.rows), max(1, min(SHARD_ROWS, 100 * SHARD_ROWS // len(self.table.columns))))

    def rng(self, *keys: object) -> np.random.Generator:
        return np.random.default_rng(keyed_seed(self.setup.seed, *keys))

    def donors(self) -> Array:
        """Real rows that an evasion might resemble."""
        pool = np.flatnonzero(~np.isin(self.y, self.y[self.rows]))
        return np.asarray(self.table.values[self.rng("donors").choice(pool if len(pool) else len(self.y), DONORS)])

    def data_hash(self) -> str:
        labels = repr(self.y[self.rows].tolist())
        return hashlib.sha256((self.table.digest(self.rows) + labels).encode()).hexdigest()

    def rows_hash(self) -> str:
        return hash_of_rows(self.rows)

    def class_name(self, column: int) -> str:
        return self.target.class_name(column, self.classes)


def table_from(x: Any, file: ThreatFile) -> Table:
    # An ignored column, such as an id, need not be understood, and is written back as it came.
    trees = [*file.parsed_rules().values(), *file.parsed_derived().values()]
    used = {*file.features, *file.derived}.union(*(tree.columns for tree in trees))
    used.update(name for feature in file.features.values() for name in feature.columns)
    unread = set(file.ignore) - used - {file.label}
    if isinstance(x, str | os.PathLike):
        x = read_frame(Path(x), [*file.text, *unread], decimal=file.decimal, sheet=file.sheet)
    return Table.from_frame(x, unread)


def labels_from(table: Table, file: ThreatFile, y: Any) -> Array:
    if y is not None:
        if len(labels := plain_labels(as_array(y, "y"))) != len(table):
            raise InputError(f"the table has {len(table)} rows but y has {len(labels)}: give one label for each row")
        return labels
    if file.label is None:
        raise InputError('the threat names no column of labels: add a line like label = "label", or give y')
    column = table.columns[at := table.position(file.label, "label")]
    if len(empty := np.flatnonzero(np.isnan(table.values[:, at]))):
        raise InputError(f"row {empty[0]} has no label in {column.name!r}: fill it in, or remove the row")
    return stripped(plain_labels(np.asarray(column.series(table.values[:, at]))))


@contextmanager
def open_table(
    model: Any, table: Table, y: Any, file: ThreatFile, eps: float, rows: Rows, setup: Setup
) -> Iterator[TableCase]:
    if isinstance(y, str):
        file, y = file.model_copy(update={"label": y}), None
    if y is not None and file.label is not None and table.find(file.label) is None:
        file = file.model_copy(update={"label": None})
    labels, selected = labels_from(table, file, y), choose_rows(rows, len(table))
    listed = getattr(model, "classes_", None) if setup.classes is None else setup.classes
    named = file.evade if isinstance(file.evade, list) else [file.evade]
    labels, merged = unified(labels, () if listed is None else listed, [*named, file.goal])
    constraints = Constraints.of(file, respelt(table, model))
    table, device = constraints.table, choose_device(model, setup.device)
    withheld = [table.position(name, "ignore") for name in [*file.ignore, *filter(None, [file.label])]]
    attacked = _attacked(file, labels, selected)
    with borrowed(model, device, keep_mode=setup.keep_mode) as lent:
        seed_model(device, setup.seed)
        given = given_columns(table, model, withheld, constraints.free)
        target = TableTarget(lent, table, given, Meter(setup.max_queries), setup.batch_size)
        if target.traits.remote:
            lent.meter = target.meter
        if not {*constraints.free, *constraints.moving} & set(target.given):
            raise InputError("no column that the threat lets change reaches the model: check [features] and ignore")
        classes = setup.connected(target, lambda: _connect(target, labels, selected, setup))
        target.supplied_gradient = setup.gradient and target.whole_rows(setup.gradient)
        goal = None if file.goal is None else int(columns(_alike([file.goal], classes), classes, "goal")[0])
        own = columns(_alike(labels[attacked].tolist(), classes), classes)
        others = np.setdiff1d(selected, attacked)
        yield TableCase(target, constraints, eps, setup, classes, labels, attacked, others, own, goal, merged)


def _alike(values: list[Any], labels: Array) -> Array:
    """Classes written as `labels` are, be that as text, as numbers, in another case or with other spaces."""
    spellings = np.unique(labels).tolist()
    exact, close = ({spelt(label): label for label in spellings} for spelt in (str, folded))
    plain = plain_labels(np.array(values)).tolist()
    return np.array([exact.get(str(value), close.get(folded(value), value)) for value in plain])


def _attacked(file: ThreatFile, labels: Array, selected: Array) -> Array:
    attacked = selected
    if file.evade is not None:
        wanted = _alike(file.evade if isinstance(file.evade, list) else [file.evade], labels)
        if strangers := sorted({*wanted.astype(str)} - {*labels.astype(str)}):
            raise unknown("class in evade:", str(strangers[0]), np.unique(labels).astype(str).tolist()[:20])
        attacked = attacked[np.isin(labels[attacked].astype(str), wanted.astype(str))]
    if file.goal is not None:
        attacked = attacked[labels[attacked].astype(str) != _alike([file.goal], labels).astype(str)[0]]
    if not len(attacked):
        raise DataMismatch(
            f"no selected row is of a class to attack; their labels are {np.unique(labels[selected])[:10].tolist()}: "
            "mend evade in the threat, or choose other rows"
        )
    return attacked


def _connect(target: TableTarget, labels: Array, selected: Array, setup: Setup) -> Array:
    values = target.table.values
    gapped = selected[np.isnan(values[selected][:, target.given]).any(1)]
    hints = replace(setup.hints, gradient=setup.gradient and target.whole_rows(setup.gradient))
    if hints.output is None and getattr(target.function, "__name__", "") == "decision_function":
        hints = replace(hints, output="logits")  # on a few rows its values may look like probabilities

    def attempt(first: Array) -> Array:
        elsewhere = np.linspace(0, len(values) - 1, min(len(values), 4 * len(first))).astype(int)
        elsewhere = np.concatenate([gapped[: len(first) // 2], elsewhere])
        probes = Probes(
            x=torch.from_numpy(values[selected[first]]),
            far=torch.from_numpy(values[elsewhere]),
            numbers=np.arange(len(values)),
            fetch=lambda numbers: torch.from_numpy(values[numbers]),
            batch_size=setup.batch_size,
            recorded=setup.batches,
        )
        target.learn_form(probes.x)
        return connect(target, probes, np.concatenate([labels[selected[first]], labels]), hints)

    with first_probes(setup.max_queries):
        classes = with_first_rows(target, len(selected), attempt)
    target.guessed = hints.output is None and target.traits.output is None
    target.shield = target.reject_column if setup.rejected_attack == "failure" else None
    return classes
