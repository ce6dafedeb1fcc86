"""The shard: some rows of an audit, with all that a stage needs to work on them."""

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from unmask.core import rivals
from unmask.core.case import Case
from unmask.core.effort import STANDARD, Effort
from unmask.core.ledger import Ledger
from unmask.core.log import Log
from unmask.core.notes import Notes
from unmask.core.results import ShardResult
from unmask.core.spectrum import Spectrum
from unmask.data.npz import Array
from unmask.errors import OutOfQueries
from unmask.record import AttackRun
from unmask.targets.base import Target
from unmask.targets.state import keyed_seed

ATTACK = "attack"  # the purpose of the searches that follow the model itself, for the audit's figures
CHECK_SHARE = 0.05  # of a shard's queries. With the first probes, that stays within a tenth of a cap


class Layer(NamedTuple):
    """A sort of layer of hard units."""

    unit: str
    shape: tuple[int, ...]  # for one row


Widths = dict[Layer, list[float]]  # of soft slopes: for the layers of each sort, in running order


@dataclass
class Shard:
    """A ledger, the view of the model that searches query, and the source of their randomness."""

    ledger: Ledger
    oracle: Target  # the judge always asks the case's own target instead
    key: tuple[Any, ...] = (0,)  # the shard's index and any later round, for randomness
    effort: Effort = STANDARD
    log: Log = field(default_factory=Log)
    result: ShardResult = field(default_factory=ShardResult)
    purpose: str = ATTACK  # under which the report lists its searches
    ceiling: float = math.inf  # a reading of the oracle's meter that searches which adapt to a cap stay below
    draws: Counter[str] = field(default_factory=Counter)  # how many generators each name has had
    spectra: list[Spectrum] = field(default_factory=list)  # empty until a search asks for it

    def __post_init__(self) -> None:
        self.widths: dict[int, Widths] = {}  # by size of budget

    def beside(self, purpose: str | None = None, oracle: Target | None = None, **changes: Any) -> "Shard":
        """The same rows under another purpose, view, effort or ceiling. What is found goes into the same ledger."""
        other = self.aside(self.ledger, purpose, oracle, **{"result": self.result} | changes)
        other.notes = self.notes
        if other.oracle is self.oracle:
            other.widths = self.widths
        return other

    def aside(
        self, ledger: Ledger, purpose: str | None = None, oracle: Target | None = None, **changes: Any
    ) -> "Shard":
        """A search of its own, in another ledger. Only its log is shared."""
        kept: dict[str, Any] = {"key": self.key, "effort": self.effort, "log": self.log, "ceiling": self.ceiling}
        kept |= {"draws": self.draws, "spectra": self.spectra}
        return Shard(ledger, oracle or self.oracle, purpose=purpose or self.purpose, **kept | changes)

    @property
    def case(self) -> Case:
        return self.ledger.case

    @property
    def eps(self) -> float:
        return self.case.threat.eps

    @property
    def positions(self) -> slice:
        """Of its rows, among all that are audited."""
        index: int = self.key[0]
        return self.case.shards()[index]

    @property
    def numbers(self) -> Array:
        """Of its rows, in the data as a whole."""
        return self.case.numbers[self.positions]

    @property
    def queries_left(self) -> float:
        meter = self.oracle.meter
        return min(self.ceiling, meter.ceiling() - meter.reserved) - meter.forward

    @cached_property
    def notes(self) -> Notes:
        return Notes.blank(self.ledger)

    @property
    def spectrum(self) -> Spectrum:
        """It belongs to the model, so all searches of these rows share it."""
        if not self.spectra:
            self.spectra.append(Spectrum(self.ledger.x, self.case.space.shape))
        return self.spectra[0]

    @cached_property
    def clean_scores(self) -> Tensor:
        known = self.ledger.clean_scores
        if known is not None and self.oracle.scores_like(self.case.target):
            return known
        return self.oracle.scores(self.ledger.x)

    @cached_property
    def clean_margins(self) -> Tensor:
        return self.margins(self.oracle, self.clean_scores)

    def margins(self, view: Target, scores: Tensor) -> Tensor:
        """How far each row is from a wrong answer, by a view's scores for one point of each."""
        labels, goals = self.ledger.aim(slice(None))
        margins = view.criterion.margin(view.attacker_scores(scores, labels), labels, goals)
        return margins.double().nan_to_num(math.inf, math.inf)

    @cached_property
    def rivals_by_score(self) -> Tensor:
        return rivals.by_score(self.oracle, self.clean_scores, self.ledger.labels)

    @cached_property
    def rivals(self) -> Tensor:
        """Each row's wrong classes, nearest first.

        A model without classes is about as far from each of its own, so those go by their response to noise.
        """
        by_score = self.rivals_by_score
        if self.oracle.criterion.ranks_rivals or by_score.shape[1] <= 2:
            return by_score
        distances = self.distances(self.ledger.every_row(), by_score, rivals.SLOPE_PROBES)
        return by_score.gather(1, distances.argsort(dim=1, stable=True))

    def distances(self, rows: Tensor, classes: Tensor, probes: int) -> Tensor:
        region = self.case.space.around(self.ledger.x[rows], 0)
        generator = self.generator("shortlist")
        labels = self.ledger.labels[rows]
        return rivals.distances(self.oracle, region, self.clean_scores[rows], labels, classes, probes, generator)

    def generator(self, name: str) -> torch.Generator:
        self.draws[name] += 1
        return self.case.generator(*self.key, self.purpose, name, self.draws[name])

    @cached_property
    def rng(self) -> np.random.Generator:
        """The generator of the searches that work in NumPy. All of them draw from it in turn."""
        return np.random.default_rng(
            keyed_seed(self.case.setup.seed, self.positions.start, self.purpose, *self.key[1:])
        )

    def shuffled(self, rows: Tensor, name: str) -> Tensor:
        return rows[torch.randperm(len(rows), generator=self.generator(name), device=rows.device)]

    def sample(self, rows: Tensor, count: int) -> Tensor:
        return self.shuffled(rows, "sample rows")[:count]

    @contextmanager
    def if_affordable(self) -> Iterator[None]:
        """For work that the audit can do without. Under a cap it ends once it has had half of what is left."""
        meter = self.oracle.meter
        with (
            suppress(OutOfQueries),
            meter.reserving(0 if self.queries_left == math.inf else int(self.queries_left / 2)),
        ):
            yield

    @contextmanager
    def sparingly(self, kept: int = 0) -> Iterator[None]:
        """For checks and the curve, which share a small part of a cap if there are no gradients.

        They end when that is spent, but for so many queries `kept` for later ones.
        """
        target, log = self.case.target, self.log
        meter, before = target.meter, target.meter.forward
        if meter.limit is None or target.access == "gradients":
            yield
            return
        allowed = max(0, int(CHECK_SHARE * meter.limit) - log.on_checks - kept)
        try:
            with meter.reserving(max(0, meter.limit - meter.reserved - before - allowed)):
                yield
        except OutOfQueries:
            log.note_starved()
        finally:
            log.on_checks += meter.forward - before

    @contextmanager
    def logged(self, name: str, access: str, settings: dict[str, Any], eps: float | None, rows: int) -> Iterator[None]:
        """Log the passes and the newly broken rows of a search that runs alone, however it ends."""
        meter = self.oracle.meter
        forward, backward = meter.forward, meter.backward
        broken = self.ledger.broken()
        try:
            yield
        finally:
            run = AttackRun(name=name, access=access, settings=settings, eps=eps, purpose=self.purpose, rows=rows)
            self.note_run(run, self.ledger.broken() & ~broken, meter.forward - forward, meter.backward - backward)

    def note_run(self, run: AttackRun, fallen: Tensor, forward: int, backward: int) -> None:
        if run.access == "gradients" and self.purpose == ATTACK:
            self.ledger.note("by_gradients", fallen)
        self.log.add(run.model_copy(update={"broke": int(fallen.sum()), "forward": forward, "backward": backward}))
