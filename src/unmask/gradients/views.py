"""Other ways to take a target's gradient. Searches query these; the judge never does."""

from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from unmask.attacks.losses import required_parameters
from unmask.gradients.functions import intercepted
from unmask.gradients.repairer import Repairer
from unmask.gradients.surrogates import graft
from unmask.gradients.suspects import Suspect
from unmask.gradients.trace import returned
from unmask.targets.base import Objective, Target, View
from unmask.targets.model import ModelTarget, applied
from unmask.threats import Space

Gradient = tuple[Tensor, Tensor, Tensor]


class Repaired(View):
    """The model with repairs in its backward pass. They are in place only while a query runs."""

    def __init__(self, base: ModelTarget, repairs: Collection[Suspect]) -> None:
        super().__init__(base)
        self.model, self.repairs = base, repairs
        readouts = [repair for repair in repairs if repair.family == "readout"]
        self.readout = min(readouts, key=lambda readout: readout.detail.order, default=None)
        self.mode = Repairer(repairs)
        self.answer = torch.empty(0)  # the model's own scores, from the last call
        if self.readout is not None:
            self.typical_gap = self.readout.detail.gap
            self.noise = base.noise and self.typical_gap * min(1, base.noise / max(base.typical_gap, 1e-30))

    def scores(self, x: Tensor) -> Tensor:
        return self.base.scores(x) if self.readout is None else Target.scores(self, x)

    def gradient(self, x: Tensor, objective: Objective) -> Gradient:
        with self.in_place():
            return Target.gradient(self, x, objective)

    @contextmanager
    def in_place(self) -> Iterator[None]:
        """The repairs that touch the user's classes and modules."""
        with ExitStack() as stack:
            classes = {repair.key for repair in self.repairs if repair.family == "function"}
            stack.enter_context(intercepted(classes, self.mode.through_function))
            for repair in self.repairs:
                if repair.family == "module_hook":
                    stack.enter_context(_without(repair.detail, repair.key))
                elif repair.family == "supplied":
                    stack.enter_context(_with_backward(*repair.detail))
            yield

    def forward(self, x: Tensor) -> Tensor:
        inputs = self.model.shaped(x)
        mode = self.mode if torch.is_grad_enabled() or self.readout is None else Repairer([self.readout])
        mode.begin(inputs)
        try:
            with mode:
                output = returned(self.model.call(inputs), self.model)
            answer = self.model.reader.read(output, x)
            self.answer = answer.detach()
            early = None if self.readout is None else mode.seen.get(self.readout.key)
        finally:
            mode.begin(None)
        if self.readout is None or early is None:
            return answer
        scores: Tensor = self.readout.detail.scores(early)
        return scores if self.random else self._deciding_as(scores, self.answer)

    def _deciding_as(self, scores: Tensor, answer: Tensor) -> Tensor:
        """Where a later stage overrules the early scores, a search must not think that it has won."""
        decided = answer.argmax(1, keepdim=True)
        known = (decided < min(scores.shape[1], len(self.model.reader.classes))) & answer.amax(
            1, keepdim=True
        ).isfinite()
        column = decided * known
        behind = (scores.amax(1, keepdim=True) - scores.gather(1, column)).detach().nan_to_num(0, 0, 0)
        lift = (behind + 0.01 * self.typical_gap) * (known & (behind > 0))
        return scores + torch.zeros_like(scores).scatter_(1, column, lift)


@contextmanager
def _without(hooks: dict[int, Any], number: int) -> Iterator[None]:
    saved = dict(hooks)
    del hooks[number]
    try:
        yield
    finally:
        hooks.clear()
        hooks.update(saved)


@contextmanager
def _with_backward(module: nn.Module, given: Callable[..., Tensor]) -> Iterator[None]:
    """`given` is a differentiable stand-in for the module, or `(input, output's gradient) -> input's gradient`."""
    explicit = required_parameters(given) == 2
    inputs: list[Tensor] = []

    def before(_: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        inputs.append(args[0])
        return args[0].data.clone(), *args[1:]

    def after(_: nn.Module, args: Any, output: Tensor) -> Tensor:
        x = inputs.pop()
        return applied(_ExplicitBackward, x, output, given) if explicit else graft(output, given(x))

    with module.register_forward_pre_hook(before), module.register_forward_hook(after):
        yield


class _ExplicitBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, output: Tensor, backward: Callable[..., Tensor]) -> Tensor:
        ctx.x, ctx.given = x.detach(), backward
        return output.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        with torch.enable_grad():
            return ctx.given(ctx.x, gradient), None, None


class Negated(View):
    def gradient(self, x: Tensor, objective: Objective) -> Gradient:
        scores, values, gradient = self.base.gradient(x, objective)
        return scores, values, -gradient


class Averaged(View):
    """Expectation over transformation (Athalye et al. 2018): the mean over draws of a random target."""

    def __init__(self, base: Target, draws: int) -> None:
        super().__init__(base)
        self.count = draws

    def scores(self, x: Tensor) -> Tensor:
        return torch.stack([self.base.scores(x) for _ in range(self.count)]).mean(0)

    def gradient(self, x: Tensor, objective: Objective) -> Gradient:
        totals = [torch.zeros(()).to(x)] * 3
        for _ in range(self.count):
            scores, values, gradient = self.base.gradient(x, objective)
            totals = [
                total + part for total, part in zip(totals, (scores, values, gradient.nan_to_num(0, 0, 0)), strict=True)
            ]
        return totals[0] / self.count, totals[1] / self.count, totals[2] / self.count


class Estimated(View):
    """Gradients from central differences of the scores: along each feature if they are few, else at random.

    A `step` as large as the budget gives the gradient of a smoothed model, which sees past steps and ripples.
    """

    def __init__(self, base: Target, space: Space, step: float, probes: int, generator: torch.Generator) -> None:
        super().__init__(base)
        self.access, self.space, self.step, self.generator = "gradients", space, step, generator
        self.probes = min(probes, space.features)

    def gradient(self, x: Tensor, objective: Objective) -> Gradient:
        scores = self.base.scores(x).requires_grad_()
        with torch.enable_grad():
            values = objective(scores, x, slice(None))
            (weights,) = torch.autograd.grad(values.sum(), scores)
        exact, gradient = self.probes == self.space.features, torch.zeros_like(x)
        together = max(1, 4 * self.batch_size // len(x))
        for first in range(0, self.probes, together):
            count = min(together, self.probes - first)
            if exact:
                directions = torch.eye(self.probes).to(x)[first : first + count, None]
            else:
                directions = x.new_empty(count, *x.shape).bernoulli_(generator=self.generator) * 2 - 1
            ahead, behind = (self.space.clip(x + side * self.step * self.space.width * directions) for side in (1, -1))
            change = self.base.scores(ahead.flatten(0, 1)) - self.base.scores(behind.flatten(0, 1))
            rise = (change.view(count, *scores.shape).nan_to_num(0, 0, 0) * weights).sum(2, keepdim=True)
            run = ahead - behind
            gradient += torch.where(run != 0, rise / run, 0).sum(0).to(x.dtype)
        return scores.detach(), values.detach(), gradient if exact else gradient / self.probes


class Transferred(View):
    """The target's scores with a surrogate's gradient."""

    def __init__(self, base: Target, surrogate: Target) -> None:
        super().__init__(base)
        self.access, self.surrogate = "gradients", surrogate

    def gradient(self, x: Tensor, objective: Objective) -> Gradient:
        _, values, gradient = self.surrogate.gradient(x, objective)
        return self.base.scores(x), values, gradient
