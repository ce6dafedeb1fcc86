"""Runs searches on one shard: builds their batches, hands what they find to the judge, and logs their effort."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from unmask.attacks.batch import SearchBatch, Trial
from unmask.attacks.softening import Widths
from unmask.core.ledger import Ledger
from unmask.record import AttackRun
from unmask.targets.base import Target
from unmask.targets.state import keyed_seed

_COUNTS = ("rows", "broke", "forward", "backward")

SLOPE_PROBES = 16


@dataclass
class AttackLog:
    """Every search of an audit, summed over shards."""

    announce: Callable[[str], None] = lambda name: None
    runs: dict[str, AttackRun] = field(default_factory=dict)
    starved: bool = False  # a cap on queries cut some search to a fraction, so the curve is only sketched

    def add(self, run: AttackRun) -> None:
        """Add a run's counts to those of the runs with the same settings."""
        blank = run.model_copy(update=dict.fromkeys(_COUNTS, 0))
        entry = self.runs.get(key := blank.model_dump_json(), blank)
        self.runs[key] = blank.model_copy(update={name: getattr(entry, name) + getattr(run, name) for name in _COUNTS})

    def note_starved(self, starved: bool = True) -> None:
        self.starved |= starved


@dataclass
class Runner:
    """A ledger with the oracle that searches query, and the source of their randomness."""

    ledger: Ledger
    oracle: Target  # what searches query; the judge always asks the case's own target
    key: tuple[Any, ...] = ()  # the shard's index and any later round, for randomness
    log: AttackLog = field(default_factory=AttackLog)
    purpose: str = "attack"
    calls: Counter[str] = field(default_factory=Counter)
    widths: dict[int, Widths] = field(default_factory=dict)
    stop_early: bool = True  # `Search.run` leaves a row once it is broken
    prove_cheaply: Callable[[], None] = lambda: None  # a schedule calls this before its long searches

    @cached_property
    def clean_scores(self) -> Tensor:
        return self.oracle.scores(self.ledger.x)

    @cached_property
    def rivals_by_score(self) -> Tensor:
        """Each row's wrong classes, from the highest clean score to the lowest."""
        scores, right = self.oracle.criterion.as_classes(self.clean_scores, self.ledger.labels)
        scores = scores.nan_to_num(0).scatter(1, right[:, None], -torch.inf)
        if (rejection := self.oracle.harmless_column) is not None:
            scores[:, rejection] = -torch.inf
        return scores.argsort(dim=1, descending=True, stable=True)[:, : -1 if rejection is None else -2]

    @cached_property
    def rivals(self) -> Tensor:
        """The same, nearest first. A model without classes is about as far from each, so those go by their response."""
        by_score = self.rivals_by_score
        if self.oracle.criterion.has_classes or by_score.shape[1] <= 2:
            return by_score
        distances = self.distances(torch.arange(len(by_score), device=by_score.device), by_score, SLOPE_PROBES)
        return by_score.gather(1, distances.argsort(dim=1, stable=True))

    def distances(self, rows: Tensor, rivals: Tensor, probes: int) -> Tensor:
        """How far each row is from each of its `rivals`, as a multiple of how far noise moves it towards that one."""
        ledger, space = self.ledger, self.ledger.case.space
        region, generator = space.around(ledger.x[rows], 0), self.generator("shortlist")

        def gaps(scores: Tensor) -> Tensor:
            scores, right = self.oracle.criterion.as_classes(scores, ledger.labels[rows])
            return scores.gather(1, right[:, None]) - scores.gather(1, rivals)

        clean = gaps(self.clean_scores[rows])
        response = torch.zeros_like(clean)
        for _ in range(probes):
            noisy = space.clip(region.x + 0.01 * space.width * region.normal(generator))
            response += (gaps(self.oracle.scores(noisy)) - clean).square()
        return (clean / response.sqrt()).nan_to_num(torch.inf)

    def beside(self, purpose: str, oracle: Target | None = None, ledger: Ledger | None = None) -> "Runner":
        """Returns a runner whose searches are reported under `purpose`, perhaps with another oracle or ledger."""
        return Runner(ledger or self.ledger, oracle or self.oracle, self.key, self.log, purpose, self.calls)

    @cached_property
    def rng(self) -> np.random.Generator:
        """The generator of the searches that work in NumPy. All of them draw from it in turn."""
        case, (index, *rest) = self.ledger.case, self.key
        return np.random.default_rng(keyed_seed(case.setup.seed, case.shards()[index].start, self.purpose, *rest))

    @contextmanager
    def logged(self, name: str, access: str, settings: dict[str, Any], eps: float | None, rows: int) -> Iterator[None]:
        """Log the passes and the newly broken rows of one run of a search, however it ends."""
        ledger, meter = self.ledger, self.oracle.meter
        forward, backward, broken = meter.forward, meter.backward, ledger.broken()
        try:
            yield
        finally:
            fallen = ledger.broken() & ~broken
            ledger.note("by_gradients", fallen & (access == "gradients" and self.purpose == "attack"))
            run = AttackRun(
                name=name, access=access, settings=settings, eps=eps, purpose=self.purpose, rows=rows,
                broke=int(fallen.sum()), forward=meter.forward - forward, backward=meter.backward - backward,
            )  # fmt: skip
            self.log.add(run)

    def generator(self, name: str) -> torch.Generator:
        self.calls[name] += 1
        return self.ledger.case.generator(*self.key, self.purpose, name, self.calls[name])

    def shuffled(self, rows: Tensor, purpose: str) -> Tensor:
        return rows[torch.randperm(len(rows), generator=self.generator(purpose), device=rows.device)]

    @contextmanager
    def searching(
        self, name: str, access: str, settings: dict[str, Any], rows: Tensor, eps: float, **options: Any
    ) -> Iterator[SearchBatch]:
        """Yields a batch with a lane for each of `rows`, and then has the judge see what was found in it.

        `options` are fields of the batch. A minimum-norm search stops once it is within `eps`. With
        `offers=False`, the search goes to the judge itself.
        """
        ledger, case, meter = self.ledger, self.ledger.case, self.oracle.meter
        self.log.announce(name)
        offers = options.pop("offers", True)
        generator, goals = self.generator(name), None if ledger.goals is None else ledger.goals[rows]
        region, start = case.threat.opening(case.space, ledger.x[rows], eps, generator, options.get("start"))
        options |= {"start": start, "within_audit": eps <= case.threat.eps, "widths": self.widths}
        batch = SearchBatch(self.oracle, case.threat, region, rows, ledger.labels[rows], generator, goals, **options)
        budget, before = eps if eps or not batch.minimal else None, (meter.forward, meter.backward)
        with self.logged(name, access, settings, budget, len(rows.unique())):
            try:
                with meter.reserving(3 * self.oracle.rows_sent(len(rows))):
                    yield batch
            finally:  # what was found before the queries ran out is still judged
                trial = batch.finish()
                # A point costs many passes when gradients are averaged or estimated. Padding rows are no effort.
                sent = self.oracle.rows_sent(len(rows)) // max(1, len(rows)) or 1
                spent = zip((trial.forward, trial.backward), (meter.forward, meter.backward), before, strict=True)
                shares = [points * ((now - then) // sent) // points.sum().clamp(min=1) for points, now, then in spent]
                ledger.charge(trial.rows, *shares)
                if offers:
                    self._submit(name, trial, None if batch.minimal else eps)

    def _submit(self, name: str, trial: Trial, eps: float | None) -> None:
        """Offers the trial's examples to the judge. `eps` is None for a minimum-norm search."""
        ledger, target = self.ledger, self.ledger.case.target
        finder = name if self.purpose == "attack" else f"{name} ({self.purpose})"
        ledger.note("unusable", trial.rows[trial.unusable])
        ledger.note("rejected", trial.rows[trial.rejected])
        found, no_margin = trial[trial.margin <= 0], target.hides_boundary
        if eps is None and (no_margin or self.oracle.typical_gap != target.typical_gap):
            # The search kept its distance from the boundary by scores that the judge does not see.
            ledger.offer_boundary(found.rows, found.point, finder)
        else:
            ledger.offer(found.rows, found.point, finder, eps)
