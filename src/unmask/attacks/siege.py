"""Run searches on one shard: build their arenas, hand what they find to the judge, and keep the account."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Protocol

import torch
from torch import Tensor

from unmask.attacks.arena import Arena, Trial
from unmask.attacks.softening import Widths
from unmask.ledger.book import Ledger
from unmask.record import AttackRun
from unmask.targets.base import Access, Target, View

_COUNTS = ("rows", "broke", "forward", "backward")


class Search(Protocol):
    @property
    def name(self) -> str: ...
    @property
    def access(self) -> Access: ...
    @property
    def minimal(self) -> bool: ...
    def settings(self) -> dict[str, Any]: ...
    def search(self, arena: Arena) -> None: ...


@dataclass
class Journal:
    """Every search of an audit, summed over shards."""

    announce: Callable[[str], None] = lambda name: None
    runs: dict[str, AttackRun] = field(default_factory=dict)
    starved: bool = False  # a cap on queries cut some search to a fraction, so the curve is only sketched

    def entry(self, search: Search, eps: float | None, purpose: str) -> AttackRun:
        run = AttackRun(name=search.name, access=search.access, settings=search.settings(), eps=eps, purpose=purpose)
        return self.add(run)

    def add(self, run: AttackRun) -> AttackRun:
        """The entry for runs like this one, with this one's counts added."""
        blank = run.model_copy(update=dict.fromkeys(_COUNTS, 0))
        entry = self.runs.setdefault(blank.model_dump_json(), blank)
        for name in _COUNTS:
            setattr(entry, name, getattr(entry, name) + getattr(run, name))
        return entry


@dataclass
class Siege:
    ledger: Ledger
    oracle: Target  # what searches query; the judge always asks the case's own target
    key: tuple[object, ...] = ()  # names the shard, for randomness
    journal: Journal = field(default_factory=Journal)
    purpose: str = "attack"
    calls: Counter[str] = field(default_factory=Counter)
    widths: dict[int, Widths] = field(default_factory=dict)
    stop_early: bool = True

    @cached_property
    def clean_scores(self) -> Tensor:
        return self.oracle.scores(self.ledger.x)

    @cached_property
    def rivals(self) -> Tensor:
        """Each row's wrong classes, by falling clean score."""
        scores = self.clean_scores.nan_to_num(0).scatter(1, self.ledger.labels[:, None], -torch.inf)
        if (shield := self.oracle.shield) is not None:
            scores[:, shield] = -torch.inf
        return scores.argsort(dim=1, descending=True, stable=True)[:, : -1 if shield is None else -2]

    def beside(self, purpose: str, oracle: Target | None = None, ledger: Ledger | None = None) -> "Siege":
        """Searches that are reported apart, perhaps through another oracle or into another ledger."""
        return Siege(ledger or self.ledger, oracle or self.oracle, self.key, self.journal, purpose, self.calls)

    def without_gradients(self) -> "Siege":
        if self.oracle.access != "gradients":
            return self
        (view := View(self.oracle)).access = "scores"
        return self.beside(self.purpose, view)

    def generator(self, name: str) -> torch.Generator:
        self.calls[name] += 1
        return self.ledger.case.generator(*self.key, self.purpose, name, self.calls[name])

    def shuffled(self, rows: Tensor, purpose: str) -> Tensor:
        return rows[torch.randperm(len(rows), generator=self.generator(purpose), device=rows.device)]

    def attempt(
        self,
        search: Search,
        rows: Tensor,
        eps: float,
        *,
        rivals: Tensor | None = None,
        start: Tensor | None = None,
        stop_early: bool = True,
    ) -> Trial:
        """One run of `search` with a lane for each of `rows`. A minimum-norm search stops once it is within `eps`."""
        ledger, case = self.ledger, self.ledger.case
        threat, meter = case.threat, self.oracle.meter
        self.journal.announce(search.name)
        generator = self.generator(search.name)
        region, start = threat.opening(case.space, ledger.x[rows], eps, generator, start)
        arena = Arena(
            self.oracle,
            threat,
            region,
            rows,
            ledger.labels[rows],
            generator,
            goals=None if ledger.goals is None else ledger.goals[rows],
            rivals=rivals,
            start=start,
            minimal=search.minimal,
            stop_early=stop_early and self.stop_early,
            stretch=eps / threat.eps if threat.eps else float(eps > 0) * 2,
            widths=self.widths,
        )
        run = self.journal.entry(search, eps if eps or not search.minimal else None, self.purpose)
        forward, backward, broken = meter.forward, meter.backward, ledger.broken(threat.eps)
        meter.reserve = (
            0 if meter.limit is None else min(3 * self.oracle.rows_sent(len(rows)), (meter.limit - meter.forward) // 4)
        )
        try:
            search.search(arena)
        finally:  # what was found before the queries ran out is still judged
            meter.reserve = 0
            trial = arena.finish()
            # A point can cost many passes, when gradients are averaged or estimated. Its company is no effort on it.
            sent = self.oracle.rows_sent(len(rows)) // max(1, len(rows)) or 1
            for book, points, passes in (
                (ledger.forward, trial.forward, meter.forward - forward),
                (ledger.backward, trial.backward, meter.backward - backward),
            ):
                book.index_add_(0, trial.rows, points * (passes // sent) // points.sum().clamp(min=1))
            self._submit(search, trial, eps)
            run.rows += len(rows.unique())
            fallen = ledger.broken(threat.eps) & ~broken
            if search.access == "gradients" and self.purpose == "attack":
                ledger.by_gradients |= fallen
            run.broke += int(fallen.sum())
            run.forward += meter.forward - forward
            run.backward += meter.backward - backward
        return trial

    def _submit(self, search: Search, trial: Trial, eps: float) -> None:
        ledger, target = self.ledger, self.ledger.case.target
        finder = search.name if self.purpose == "attack" else f"{search.name} ({self.purpose})"
        ledger.unusable[trial.rows[trial.unusable]] = True
        ledger.rejected[trial.rows[trial.rejected]] = True
        found = trial[trial.margin <= 0]
        if not search.minimal:
            ledger.offer(found.rows, found.point, finder, eps)
        elif (
            target.reader.labels_only
            or target.reject_column is not None
            or self.oracle.typical_gap != target.typical_gap
        ):
            # The search kept its distance from the boundary by scores that the judge does not see.
            ledger.offer_boundary(found.rows, found.point, finder)
        else:
            ledger.offer(found.rows, found.point, finder)
