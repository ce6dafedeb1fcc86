"""Attacks that a user has made for one defence. What they find goes through the same judge."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from unmask.attacks import APGD, Attack
from unmask.attacks.ascent import cosine
from unmask.attacks.base import Search
from unmask.attacks.batch import SearchBatch
from unmask.attacks.losses import UserLoss, margin_loss
from unmask.attacks.runner import Runner
from unmask.attacks.smoothed_ascent import SmoothedAscent
from unmask.core.case import Case
from unmask.core.ledger import Ledger
from unmask.data.dataset import as_array
from unmask.data.npz import Array
from unmask.errors import InputError, unknown


@dataclass(frozen=True, kw_only=True)
class Adaptive:
    """Your knowledge of a defence. Each part adds searches to the audit; none replaces any.

    Args:
        loss: `(scores, labels)` or `(scores, labels, x_adv, x)` to one value a row, to be maximised.
        backward: a submodule's name to a differentiable stand-in for it, or to `(x, gradient) -> gradient`.
        reparameterise: a differentiable map from inputs to inputs. The search moves its argument.
        examples: `(rows, x_adv)` found elsewhere, or one `x_adv` for each audited row.
    """

    loss: UserLoss | None = None
    backward: Mapping[str, Callable[..., Tensor]] = field(default_factory=dict)
    reparameterise: Callable[[Tensor], Tensor] | None = None
    examples: Any = None


def parts(adaptive: Adaptive) -> list[str]:
    given = [name for name in ("loss", "reparameterise", "examples") if getattr(adaptive, name) is not None]
    return given + [f"backward pass for {name}" for name in adaptive.backward]


def check(adaptive: Adaptive, case: Case) -> None:
    model = case.target.model
    names = [name for name, _ in model.named_modules() if name] if isinstance(model, nn.Module) else []
    for name, given in adaptive.backward.items():
        if name not in names:
            raise unknown("submodule", name, names or ["none: the model is no torch module"])
        if not callable(given):
            raise InputError(f"the backward pass for {name!r} is no function: give one, such as lambda x: x")
    if (adaptive.loss or adaptive.reparameterise) and case.target.access != "gradients":
        raise InputError(f"a loss or reparameterisation needs gradients, but the model gives {case.target.access}")


def own_examples(adaptive: Adaptive, case: Case) -> tuple[Array, Array]:
    """Returns the row numbers and examples that the user gave, on the scale that the model reads."""
    audited, shape = case.inputs.data.rows, case.space.shape
    if adaptive.examples is None:
        return audited[:0], np.empty((0, *shape))
    given = adaptive.examples if isinstance(adaptive.examples, tuple) else (audited, adaptive.examples)
    rows, examples = as_array(given[0], "rows"), as_array(given[-1], "examples")
    if examples.shape != (len(rows), *shape) or examples.dtype.kind not in "iuf":
        raise InputError(f"examples have shape {examples.shape}: give numbers of shape {(len(rows), *shape)}")
    if len(unaudited := np.setdiff1d(rows, audited)):
        raise InputError(f"an example is for row {unaudited[0]}, which is not audited: count rows from 0 in the data")
    return rows, examples / case.inputs.divisor if examples.dtype == np.uint8 else examples


def offer_examples(ledger: Ledger, shard_rows: Array, rows: Array, examples: Array) -> int:
    """Offers the user's examples to the judge. Returns how many failed to break a right row within the budget."""
    mine, threat = np.isin(rows, shard_rows), ledger.case.threat
    if not mine.any():
        return 0
    positions = torch.as_tensor(np.searchsorted(shard_rows, rows[mine]), device=ledger.x.device)
    points = torch.as_tensor(examples[mine].reshape(len(positions), -1)).to(ledger.x)
    fits = threat.measure(points, ledger.x[positions], ledger.case.space) <= threat.eps * (1 + 1e-4)  # but for rounding
    ledger.offer(positions[fits], points[fits], "given examples", threat.eps)
    ledger.offer(positions[~fits], points[~fits], "given examples")
    return len(ledger.standing(threat.eps, positions))


def run_searches(runner: Runner, adaptive: Adaptive, steps: int) -> None:
    searches: list[Attack] = []
    if adaptive.loss is not None:
        searches.append(SmoothedAscent(steps=steps, loss=adaptive.loss))
        if runner.ledger.case.threat.name in APGD.norms:
            searches.append(APGD(steps=steps, loss=adaptive.loss))
    if adaptive.reparameterise is not None:
        searches.append(Reparameterised(steps=steps, mapping=adaptive.reparameterise))
    if adaptive.backward:
        searches += [SmoothedAscent(steps=steps), SmoothedAscent(steps=steps, jitter=1.5, random_start=True)]
    eps = runner.ledger.case.threat.eps
    for budget in (eps, eps / 2, 2 * eps) if eps else ():
        for search in searches:
            search.run(runner, runner.ledger.standing(0), budget)


@dataclass(frozen=True, kw_only=True)
class Reparameterised(Search):
    """Move u, and try the allowed point nearest to mapping(u)."""

    name, rule = "reparameterised", "cosine-annealed step"

    steps: int
    mapping: Callable[[Tensor], Tensor]

    def search(self, batch: SearchBatch) -> None:
        state = batch.track(move=torch.zeros_like(batch.region.x))
        for step in batch.steps(self.steps):
            x = batch.region.x
            source = (x + state.move).requires_grad_()
            image = self.mapping(source.reshape(-1, *batch.region.space.shape))
            if image.numel() != x.numel() or not image.requires_grad:
                raise InputError("reparameterise must return inputs of the same shape, made by torch operations")
            _, outer = batch.gradient(batch.project(image.detach().reshape_as(x) - x), margin_loss)
            (gradient,) = torch.autograd.grad(image, source, outer.reshape_as(image))
            direction = batch.threat.direction(gradient.nan_to_num(0, 0, 0), state.move, batch.region)
            # The mapping may shrink a change, so its argument gets more room than the budget.
            wider = batch.region.with_radius(2 * batch.region.radius)
            state.move = batch.threat.project(state.move + cosine(0.5, 0.04, step, self.steps) * direction, wider)
