"""A failed attack beside what the audit has found, and the suspects that a reading of it can give."""

import math
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor, nn

from unmask.checks.places import Place
from unmask.core.ledger import Ledger
from unmask.core.shard import Shard
from unmask.evaluations.changes import Change
from unmask.evaluations.lines import Role
from unmask.evaluations.trail import Call, Trail
from unmask.evaluations.trial import Trial
from unmask.record.claims import EvaluationFault


class Proof(Enum):
    """What it takes to accuse a suspect."""

    TRAIL = auto()  # nothing more: no sound attack leaves such a trail
    GAP = auto()  # the attack must also miss many rows that the audit breaks
    RERUN = auto()  # and the change must win many of them back
    EXPLAINS = auto()  # and those must be much of the gap, since sound attacks have this in some measure


class Suspect(NamedTuple):
    kind: EvaluationFault
    proof: Proof
    message: str
    place: Place
    change: Change | Tensor | None = None  # or the rows that it would fool without the fault, if that is known
    settings: tuple[str, ...] = ()  # the usual names of the one to blame


@dataclass
class Scene:
    trial: Trial
    shard: Shard
    judged: Ledger
    is_masked: bool  # the model hides its gradient, which is enough to keep a sound attack from converging

    @property
    def trail(self) -> Trail:
        return self.trial.trail

    @cached_property
    def sign(self) -> float:
        """1 if the attack raises its loss, and -1 if it lowers it."""
        return math.copysign(1, self.trail.heading())

    @cached_property
    def missed(self) -> Tensor:
        """The rows that the audit has broken, and the attack has not."""
        return self.judged.broken() & ~self.trial.fooled

    @cached_property
    def failed(self) -> Tensor:
        """The rows to read the trail on: those that it missed, or else all on which it failed."""
        return self.missed if self.missed.any() else self.judged.open & ~self.trial.fooled

    @cached_property
    def first_loss(self) -> Call | None:
        """Each row's first call for a gradient, as one call."""
        calls, seen = list[list[Tensor]](), ~self.judged.open
        for call in self.trail.steered:
            if call.weights is not None and (is_new := ~seen[call.rows]).any():
                parts = (call.rows, call.sizes, call.margins, call.runners_up, call.weights)
                calls.append([part[is_new] for part in parts])
                seen = seen.index_fill(0, call.rows, True)
        return Call(*map(torch.cat, zip(*calls, strict=True))) if calls else None  # type: ignore[arg-type]

    @cached_property
    def gave_up(self) -> Tensor:
        """The rows that it has tried and then returned as they came, as many attacks do where they fail."""
        trail = self.trail
        furthest = trail.by_row(trail.calls, [call.sizes for call in trail.calls]).nan_to_num().amax(0)
        return trail.sizes(self.trial.examples, self.judged.every_row()) < 0.01 * furthest.clamp(max=trail.threat.eps)

    @cached_property
    def reached(self) -> Tensor:
        """Each example, or the best point that it tried where the attack has given up and returned the row."""
        return torch.where(self.gave_up[:, None], self.trail.best, self.trial.examples)

    @cached_property
    def used(self) -> Tensor:
        """The share of the budget that each example uses. Under L∞ that is a mean over the features."""
        threat, x = self.trail.threat, self.judged.x
        region, delta = self.shard.case.space.around(x, threat.eps), (self.reached - x).nan_to_num()
        if threat.order != math.inf:
            return threat.size(delta) / threat.eps
        wanted = torch.where(delta != 0, delta, self.trail.gradient * self.sign)
        room = threat.project(wanted.sign() * threat.eps, region).abs().sum(1)
        return (delta.abs().sum(1) / room).nan_to_num()

    def place(self, *roles: Role) -> Place:
        known = self.trial.lines.places
        return next((known[role] for role in roles if role in known), Place())

    def setting_of(self, value: float | nn.Module) -> Place | None:
        """The line that gives a variable this number or this module."""
        for binding in (binding for call in self.trail.calls for binding in call.bindings):
            are_numbers = isinstance(value, float) and isinstance(binding.value, float)
            if binding.value is value or (are_numbers and math.isclose(binding.value, value, rel_tol=0.01)):  # type: ignore[arg-type]
                return binding.place
        return None

    def typical(self, values: Tensor, rows: Tensor | None = None) -> float:
        """The median over the rows on which the attack failed; NaN if there are none."""
        chosen = values[self.failed if rows is None else rows].double()
        return float(chosen.nanmedian()) if len(chosen) else math.nan

    def push(self, call: Call) -> Tensor:
        """Which way, and how hard, the call's step moves each score."""
        assert call.weights is not None
        return call.weights.double() * self.sign

    def pushes(self, call: Call) -> tuple[Tensor, Tensor]:
        """Where the call's step helps the true label, and where it does so as a reversed attack on that label would."""
        push = self.push(call)
        own = push.gather(1, self.judged.labels[call.rows, None])[:, 0]
        on_runner_up = push.gather(1, call.runners_up[:, None])[:, 0]
        helps = own > push.mean(1)
        return helps, helps & (own >= 0) & (on_runner_up <= 0.99 * push.amin(1).clamp(max=0))
