"""The default schedules for a patch. They search its place as well as its values.

With gradients, a linear model's best patch comes first, which is exact on such a model. Then many places get a short
ascent each, the best few a long one, and the best of those is moved about.
"""

from collections import Counter
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from unmask.attacks.points import Points
from unmask.attacks.runner import Runner
from unmask.attacks.smoothed_ascent import SmoothedAscent
from unmask.attacks.smoothing import SOFT
from unmask.attacks.sparse_rs import SparseRS
from unmask.core.effort import PRESETS, SOME_WEIGHTS
from unmask.schedule.base import Schedule
from unmask.threats.images import by_channel
from unmask.threats.patch import square_of

SHORT_STEPS, KEPT = 6, 3
LANES = 128  # a search of fewer rows tries several places of each at once
MOVES = ((1, 0), (-1, 0), (0, 1), (0, -1))
CURVE_SIDES = 5  # on either side of the budget


@dataclass(frozen=True, kw_only=True)
class LinearPatch(Points):
    name, rule, access = "reach", "the best patch of a linear model", "gradients"


class PatchSchedule(Schedule):
    judging = 3

    def at_budget(self) -> None:
        late = self._search(int(self.eps), self.rows, len(self.preset.distorted), share=0.4)
        standing = len(self.ledger.standing(self.eps, self.rows))
        fallen = Counter(plain=len(self.rows) - standing)
        self.counts.add(attacked=len(self.rows), broken_by=fallen, late=late * bool(standing))

    def curve(self) -> None:
        side, rounds = int(self.eps), max(1, len(self.preset.distorted) // 2)
        if not side:
            return
        steps = {max(1, round(side * step / CURVE_SIDES)) for step in range(1, CURVE_SIDES + 1)}
        above = side
        for smaller in sorted({side - step for step in steps} | {side // 2}, reverse=True):
            among, above = self.rows[self.ledger.broken(above)[self.rows]], smaller
            self._search(smaller, among, rounds if smaller == side // 2 else 1, share=0.15)
        for larger in sorted(side + step for step in steps):
            self._search(larger, self.rows, rounds if larger == 2 * side else 1, share=0.15)

    def _search(self, side: int, among: Tensor, rounds: int, share: float) -> int:
        """Returns how many rows its last round broke."""
        late = 0
        if side and len(rows := self.ledger.standing(side, among)):
            self._begin(side, rows)
        for number, steps in enumerate(self.preset.distorted[:rounds] if side else ()):
            if not len(rows := self.ledger.standing(side, among)):
                return 0
            self._round(side, rows, number, steps, share)
            late = len(rows) - len(self.ledger.standing(side, rows))
        return late

    def _begin(self, side: int, rows: Tensor) -> None:
        """Tries the best linear patch towards each rival, and notes for each place what it promises."""
        space, ledger, runner = self.case.space, self.ledger, self.runner
        count = 100 if self.case.target.weights < SOME_WEIGHTS else self.preset.rivals
        window = square_of(space, side)[1:]
        self.promise = -torch.inf + F.avg_pool2d(by_channel(ledger.x, space)[:, 0], window, 1)
        for rank in range(min(count, runner.rivals.shape[1])) if ledger.goals is None else [None]:
            if not len(rows := ledger.standing(side, rows)):
                return
            rivals = ledger.aim(rows)[1] if rank is None else runner.rivals[rows, rank]
            assert rivals is not None
            with runner.logged("reach", "gradients", LinearPatch().settings(), side, 0):
                _, lead, gradient = runner.oracle.gradient(ledger.x[rows], partial(self._lead, rows, rivals))
                ledger.charge(rows, 1, 1)
            corner = torch.where((gradient := gradient.nan_to_num(0, 0, 0)) > 0, space.upper, space.lower)
            gains = F.avg_pool2d(by_channel(gradient * (corner - ledger.x[rows]), space).sum(1), window, 1)
            promise = (gains / lead.abs().clamp(min=1e-12).view(-1, 1, 1).to(gains)).nan_to_num(0)
            self.promise[rows] = torch.maximum(self.promise[rows], promise)
            start = torch.cat([self._places(gains.flatten(1).argmax(1)), corner], 1)
            LinearPatch().attempt(runner, rows, side, start=start)

    def _lead(self, rows: Tensor, rivals: Tensor, scores: Tensor, x: Tensor, part: slice) -> Tensor:
        oracle, labels = self.runner.oracle, self.ledger.labels[rows[part]]
        scores, right = oracle.criterion.as_classes(oracle.attacker_scores(scores, labels), labels)
        return (scores.gather(1, rivals[part, None]) - scores.gather(1, right[:, None]))[:, 0]

    def _round(self, side: int, rows: Tensor, number: int, steps: int, share: float) -> None:
        """`steps` is the number of places too. Each place has one turn, unless all have had theirs."""
        x, features = self.ledger.x[rows], self.case.space.features
        best = x.new_full((len(rows), KEPT), torch.inf), x.new_zeros(len(rows), KEPT, 2 + features)
        search = SmoothedAscent(
            steps=SHORT_STEPS, first_step=0.6, last_step=0.15, soften=SOFT * (number % 2), loss="soft"
        )
        places, generator = self._next_places(side, rows, steps), self.runner.generator("patch")
        for some in places.split(self._copies(rows), 1):
            fresh = torch.rand(1, some.shape[1], features, generator=generator, device=x.device).to(x)
            values = x[:, None].lerp(self.case.space.lower + fresh * self.case.space.width, 0.5 * min(number, 2))
            best = self._climb(search, side, rows, torch.cat([some, values], 2), best, rank=None)
        search = SmoothedAscent(steps=steps, first_step=0.3, last_step=0.03, soften=SOFT / 2, loss="soft")
        for start in best[1].split(self._copies(rows), 1):
            best = self._climb(search, side, rows, start, best, rank=number - 2 if number > 1 else None)
        search = SmoothedAscent(steps=max(SHORT_STEPS, steps // 3), first_step=0.4, last_step=0.05)
        moved = best[1][:, :1] + F.pad(x.new_tensor(MOVES), (0, features))
        for start in moved.split(self._copies(rows), 1):
            best = self._climb(search, side, rows, start, best, rank=None)

    def _next_places(self, side: int, rows: Tensor, count: int) -> Tensor:
        """The most promising places that are left. Each makes those around it less so, which spreads them out."""
        promise, chosen, reach = self.promise[rows], list[Tensor](), max(1, side / 2)
        everywhere = self._places(torch.arange(promise[0].numel(), device=rows.device))
        for _ in range(min(count, len(everywhere))):
            chosen.append(place := self._places(promise.flatten(1).argmax(1)))
            nearness = (1 - (everywhere - place[:, None]).abs().amax(2) / (reach + 1)).clamp(min=0)
            promise = promise * (1 - 0.7 * nearness**2 - 0.29 * (nearness == 1)).view_as(promise)
        self.promise[rows] = promise
        return torch.stack(chosen, 1)

    def _climb(
        self,
        search: SmoothedAscent,
        side: int,
        rows: Tensor,
        starts: Tensor,
        best: tuple[Tensor, Tensor],
        rank: int | None,
    ) -> tuple[Tensor, Tensor]:
        """Runs from each row's `starts`. Returns the lowest margins of these and of `best`, with their own starts."""
        ledger, copies, margins = self.ledger, starts.shape[1], torch.full_like(starts[..., 0], torch.inf)
        if (live := ~ledger.broken(side)[rows]).any():
            lanes, starts = rows[live].repeat_interleave(copies), starts.clone()
            aimed = rank is not None and ledger.goals is None
            rivals = self.runner.rivals[lanes, (rank or 0) % self.runner.rivals.shape[1]] if aimed else None
            trial = search.attempt(self.runner, lanes, side, start=starts[live].flatten(0, 1), rivals=rivals)
            margins[live], starts[live, :, 2:] = trial.margin.view(-1, copies), trial.point.unflatten(0, (-1, copies))
        lowest, order = torch.cat([best[0], margins], 1).topk(KEPT, largest=False)
        return lowest, torch.cat([best[1], starts], 1).take_along_dim(order[..., None], 1)

    def _copies(self, rows: Tensor) -> int:
        return max(1, min(LANES, self.case.shard_values // self.case.space.features) // len(rows))

    def _places(self, numbers: Tensor) -> Tensor:
        width = self.promise.shape[2]
        return torch.stack([numbers // width, numbers % width], -1).to(self.promise)


class PatchQuerySchedule(PatchSchedule):
    """Restarts of a random search."""

    def _begin(self, side: int, rows: Tensor) -> None:
        pass

    def _round(self, side: int, rows: Tensor, number: int, steps: int, share: float) -> None:
        wanted = 2 * self.preset.queries * steps // sum(self.preset.distorted)
        if (queries := self.affordable(rows, wanted, share)) > 0:
            SparseRS(queries=queries).attempt(self.runner, rows, side)


def follow_surrogate(runner: Runner, rows: Tensor, eps: float) -> None:
    PatchSchedule(runner, PRESETS["quick"], among=rows).at_budget()
