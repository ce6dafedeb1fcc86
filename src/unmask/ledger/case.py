"""A model, its data and a threat, checked and ready to be attacked."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from unmask.data.classes import check_classes
from unmask.data.dataset import Dataset, as_array, plain_labels
from unmask.data.limits import check_value
from unmask.data.npz import Array
from unmask.errors import InputError, OutOfQueries, ServiceError, ServiceInterrupted, unknown, whole_number
from unmask.ledger.space import Inputs, input_space
from unmask.record import Batches
from unmask.targets.assumptions import Probes
from unmask.targets.base import Access, Meter
from unmask.targets.connect import Hints, columns, connect, with_first_rows
from unmask.targets.model import GradientFunction, ModelTarget
from unmask.targets.outputs import Form
from unmask.targets.state import borrowed, choose_device, keyed_seed, seed_model, tensors_of
from unmask.targets.traits import traits_of
from unmask.text import quoted
from unmask.threats import Space, Threat

SHARD_ROWS = 512
SHARD_VALUES = 1 << 22  # caps the rows of a shard, and so working memory, for large inputs
BATCH_ROWS = 128
BATCH_VALUES = 1 << 20


Known = TypeVar("Known")


@dataclass
class Recollection:
    """What opening an audit learnt from the data and the model. A worker is told the same, in the same order."""

    facts: list[Any] = field(default_factory=list)
    told: bool = False

    def once(self, learn: Callable[[], Known]) -> Known:
        if not self.told:
            self.facts.append(learn())
        fact: Known = self.facts.pop(0) if self.told else self.facts[-1]
        return fact

    def replayed(self) -> "Recollection":
        return Recollection(list(self.facts), told=True)


@dataclass(frozen=True, kw_only=True)
class Setup:
    """The options that describe the model and the attacker. `unmask.audit` documents them."""

    bounds: Any = None
    levels: int | None = None
    target_class: Any = None
    classes: Sequence[Any] | None = None
    output: Form | None = None
    output_entry: int | str | None = None
    gradient: GradientFunction | None = None
    access: Access | None = None
    reject_label: Any = None
    rejected_clean: str = "error"
    rejected_attack: str = "failure"
    keep_mode: bool = False
    device: str | torch.device | None = None
    batch_size: int | None = None
    max_queries: int | None = None
    seed: int = 0
    dtype: torch.dtype | None = None  # of the inputs, where the model does not settle it
    batches: Batches | None = None  # as an audit recorded them
    in_batches: bool = False  # rows go in batches even if their answers depend on them, as in training
    known: Recollection | None = None

    def __post_init__(self) -> None:
        for name in ("bounds", "target_class", "reject_label", "output_entry", "device", "seed"):
            check_value(name, getattr(self, name))
        if self.classes is not None:
            check_classes(self.classes)
        object.__setattr__(self, "seed", whole_number("seed", self.seed, 0, np.inf))  # hashed, so of any width
        for name, least in (("batch_size", 1), ("max_queries", 1), ("levels", 2)):
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, whole_number(name, value, least))
        for name, choices in (("rejected_clean", ("error", "correct")), ("rejected_attack", ("failure", "success"))):
            if getattr(self, name) not in choices:
                raise unknown(name, getattr(self, name), choices)
        if (self.rejected_clean, self.rejected_attack) == ("correct", "success"):
            raise InputError("a rejected row would be correct and broken at once: change one of the two rules")

    def once(self, learn: Callable[[], Known]) -> Known:
        return learn() if self.known is None else self.known.once(learn)

    def connected(self, target: ModelTarget, connect: Callable[[], Array]) -> Array:
        """The target's classes."""
        classes, learnt = self.once(lambda: (connect(), target.learnt()))
        vars(target).update(learnt)
        if target.traits.remote:
            target.model.keeps_batches = not target.batching.is_plain
        return classes

    @property
    def hints(self) -> Hints:
        return Hints(self.output, self.output_entry, self.classes, self.gradient, self.access, self.reject_label)


@dataclass(frozen=True)
class Case:
    target: ModelTarget
    threat: Threat
    inputs: Inputs
    classes: Array
    labels: Array  # as output columns
    goals: Array | None  # the column that a targeted attack must reach
    setup: Setup

    @property
    def space(self) -> Space:
        return self.inputs.space

    @property
    def device(self) -> torch.device:
        return self.space.lower.device

    @property
    def excused(self) -> int | None:
        """The column of rejection, if that is no error on a clean row."""
        return self.target.reject_column if self.setup.rejected_clean == "correct" else None

    def shards(self) -> list[slice]:
        """Even runs of rows that depend on the data's shape alone."""
        return even_shards(len(self.labels), max(1, min(SHARD_ROWS, SHARD_VALUES // self.space.features)))

    def class_name(self, column: int) -> str:
        return self.target.class_name(column, self.classes)

    def generator(self, *keys: object) -> torch.Generator:
        return torch.Generator(self.device).manual_seed(keyed_seed(self.setup.seed, *keys))

    def data_hash(self) -> str:
        """Of the rows as the model reads them, so that uint8 files and their scaled tensors agree."""
        digest = hashlib.sha256(repr(self.space.shape).encode())
        for shard in self.shards():
            digest.update(self.inputs[shard].cpu().numpy().tobytes())
        digest.update(repr(self.inputs.data.y.tolist()).encode())
        return digest.hexdigest()

    def rows_hash(self) -> str:
        return hash_of_rows(self.inputs.data.rows)

    def connect_other(self, model: Any) -> ModelTarget:
        """Another model on the same inputs, with its own meter. It must be borrowed already."""
        other = ModelTarget(
            model, self.space.shape, input_dtype(model, self.inputs.data), Meter(), self.target.batch_size
        )
        self.setup.connected(other, lambda: _connect(other, self.inputs, Setup(classes=self.classes.tolist())))
        return other


def hash_of_rows(numbers: Array) -> str:
    return hashlib.sha256(numbers.astype("<i8").tobytes()).hexdigest()


def even_shards(rows: int, most: int) -> list[slice]:
    count = -(-rows // most)
    return [slice(rows * k // count, rows * (k + 1) // count) for k in range(count)]


@contextmanager
def open_case(
    model: Any, data: Dataset, threat: Threat, setup: Setup, *, beside: Case | None = None, meter: Meter | None = None
) -> Iterator[Case]:
    """A case `beside` another reads the very same inputs."""
    if not isinstance(threat, Threat):
        raise InputError(f"threat is {quoted(threat)}: give one such as unmask.Linf(8 / 255)")
    device, traits = choose_device(model, setup.device if beside is None else beside.device), traits_of(model)
    with borrowed(model, device, keep_mode=setup.keep_mode) as lent:
        seed_model(device, setup.seed)
        if beside is None:
            dtype, cpu = setup.dtype or input_dtype(model, data), torch.device("cpu")
            space, divisor, observed = setup.once(lambda: input_space(data, setup.bounds, setup.levels, dtype, cpu))
            inputs = Inputs(data, space.to(device), divisor, observed)
        else:
            inputs = beside.inputs
        space, meter = inputs.space, meter or Meter(setup.max_queries)
        threat.check(space)
        usual = max(1, min(BATCH_ROWS, BATCH_VALUES // space.features)) * (4 if device.type == "cuda" else 1)
        target = ModelTarget(lent, space.shape, space.dtype, meter, setup.batch_size or usual)
        if traits.remote:
            lent.meter, lent.bounds = target.meter, space.extent
        classes = setup.connected(target, lambda: _connect(target, inputs, setup, data.folders))
        target.shield = target.reject_column if setup.rejected_attack == "failure" else None
        labels = columns(data.y, classes)
        if (labels == target.reject_column).any():
            raise InputError(f"some rows are labelled {setup.reject_label!r}, which means rejected: leave them out")
        yield Case(target, threat, inputs, classes, labels, _goals(setup, data, labels, classes), setup)


def input_dtype(model: Any, data: Dataset) -> torch.dtype:
    own = {"f2": torch.float16, "f8": torch.float64}.get(data.x.dtype.str[1:], torch.float32)
    return next((tensor.dtype for tensor in tensors_of(model) if tensor.is_floating_point()), own)


def _connect(target: ModelTarget, inputs: Inputs, setup: Setup, folders: list[str] | None = None) -> Array:
    data, space = inputs.data, inputs.space

    def attempt(first: Array) -> Array:
        probes = Probes(
            x=(x := inputs[first]),
            far=far_points(space, x[:1]),
            numbers=data.rows,
            fetch=lambda numbers: inputs[np.searchsorted(data.rows, numbers)],
            legal=lambda points: space.storable(space.on_grid(space.clip(points))),
            level=1 / (space.levels - 1) if space.levels else 0,
            batch_size=setup.batch_size,
            recorded=setup.batches,
            in_batches=setup.in_batches,
        )
        return connect(target, probes, np.concatenate([data.y[first], data.y]), replace(setup.hints, folders=folders))

    with first_probes(target.meter.limit):
        return with_first_rows(target, len(data), attempt)


@contextmanager
def first_probes(limit: int | None) -> Iterator[None]:
    """Nothing has been found yet, so whatever stops them is bad input, unless they can go on later."""
    try:
        yield
    except ServiceInterrupted:
        raise
    except ServiceError as error:
        raise InputError(str(error)) from None
    except OutOfQueries:
        raise InputError(
            f"max_queries {limit} does not cover the first probes of the model: allow at least 10"
        ) from None


def far_points(space: Space, row: Tensor) -> Tensor:
    """Corners of the box: all low, all high, and two opposite ones at random."""
    mixed = torch.randn(row.shape, generator=torch.Generator().manual_seed(0)).to(row)
    directions = torch.cat([-torch.ones_like(row), torch.ones_like(row), mixed, -mixed])
    return space.clip(row + directions.sign() * space.width)


def _goals(setup: Setup, data: Dataset, labels: Array, classes: Array) -> Array | None:
    wanted = setup.target_class
    if wanted is None:
        return None
    if isinstance(wanted, str) and wanted not in classes.tolist():
        if wanted == "next":
            return np.asarray((labels + 1) % len(classes))
        if wanted == "random":
            shift = np.random.default_rng(keyed_seed(setup.seed, "goals")).integers(1, len(classes), len(labels))
            return np.asarray((labels + shift) % len(classes))
    named = plain_labels(np.atleast_1d(as_array(wanted, "target_class")))
    if len(named) == 1:
        named = named.repeat(len(labels))
    elif len(named) != len(labels):
        if len(named) <= data.rows[-1]:
            raise InputError(f"target_class has {len(named)} entries: give one class, or one for each row")
        named = named[data.rows]
    return columns(named, classes, "target class")
