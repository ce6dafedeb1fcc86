"""A proxy for any discrete or opaque head: a linear one, fitted to the model's answers on the last good tensor."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional as F

from unmask.gradients.base import Repair, Watch
from unmask.gradients.experiment import Experiment
from unmask.gradients.proxy import Proxy
from unmask.gradients.views import Repaired

MOST_FEATURES = 16_384
MIXTURES = 1024  # of two rows each, which reach the boundaries between classes
LANES, STEPS, ROUNDS = 128, 6, 2  # of short attacks on the head so far, whose points show where it is wrong
DECAY = 1e-3


@dataclass(frozen=True, eq=False, kw_only=True)
class FittedHead(Proxy):
    watch: Watch
    weight: Tensor
    bias: Tensor

    kind, fault, remedy = "shattered", "a discrete head", "fit a linear head in its place"
    fitted = True

    @classmethod
    def propose(cls, experiment: Experiment, kept: frozenset[Repair]) -> Iterator[Repair]:
        graph, structure, target = experiment.graph, experiment.structure, experiment.target
        if graph is None or structure is None or structure.head is None or experiment.readouts:
            return
        node, columns = graph.nodes[structure.head], graph.trace.scores.shape[1]
        if node.value is None or (width := node.value[0].numel()) > MOST_FEATURES:
            return
        cause = next(own for own in structure.features if own.name == cls.fault)
        watch, zeros = Watch(node.place, node.key), node.value.new_zeros
        repairs = experiment.exact | {watch}
        head = cls(
            node.place, cause=cause, repairs=repairs, watch=watch, weight=zeros(width, columns), bias=zeros(columns)
        )
        model, generator = Repaired(target, repairs), graph.case.generator("fitted head")
        seen = [head._observed(model, part) for part in _mixtures(experiment, generator).split(target.batch_size)]
        for _ in range(ROUNDS):
            seen += (head := head._fitted(seen))._attacked(model, experiment, generator)
        yield head._fitted(seen)

    def logits(self, model: Repaired, x: Tensor) -> Tensor:
        return self._run(model, x)[0] @ self.weight + self.bias

    def describe(self) -> str:
        return f"a linear head fitted to the tensor of {self.place}"

    def _run(self, model: Repaired, x: Tensor) -> tuple[Tensor, Tensor]:
        """The head's input and the model's answers."""
        self.watch.seen.clear()
        answers = model.criterion.answer(model.forward(model.batching.sized(x)))
        return self.watch.seen.pop().flatten(1).float()[: len(x)], answers[: len(x)]

    def _observed(self, model: Repaired, x: Tensor) -> tuple[Tensor, Tensor]:
        with torch.no_grad():
            return self._run(model, x)

    def _attacked(
        self, model: Repaired, experiment: Experiment, generator: torch.Generator
    ) -> list[tuple[Tensor, Tensor]]:
        """What the model makes of each point of short attacks on this head, towards classes drawn at random."""
        sample, seen = experiment.sample, []
        x = experiment.rows[torch.arange(min(LANES, model.batch_size)) % len(experiment.rows)]
        goals = torch.multinomial(self.bias.softmax(0) ** 0.1, len(x), replacement=True, generator=generator)
        point = x
        for _ in range(STEPS):
            with model.installed(), torch.enable_grad():
                features, answers = self._run(model, point := point.detach().requires_grad_())
                loss = F.cross_entropy(features @ self.weight + self.bias, goals, reduction="sum")
                (gradient,) = torch.autograd.grad(loss, point)
            model.meter.charge(0, len(x))
            seen.append((features.detach(), answers))
            point = sample.space.clip(point - 0.3 * sample.radius * gradient.nan_to_num(0).sign())
        return seen

    def _fitted(self, seen: list[tuple[Tensor, Tensor]]) -> "FittedHead":
        features, answers = (torch.cat(column) for column in zip(*seen, strict=True))
        mean, scale = features.mean(0), features.std(0).mean().clamp(min=1e-30)
        centred = ((features - mean) / scale).nan_to_num(0, 0, 0)
        weight, bias = (torch.zeros_like(part, requires_grad=True) for part in (self.weight, self.bias))
        optimiser = torch.optim.LBFGS([weight, bias], max_iter=60, line_search_fn="strong_wolfe")

        def loss() -> Tensor:
            optimiser.zero_grad()
            total = F.cross_entropy(centred @ weight + bias, answers) + DECAY * weight.square().sum()
            total.backward()
            return total

        optimiser.step(loss)
        return replace(self, weight=(own := weight.detach() / scale), bias=bias.detach() - mean @ own)


def _mixtures(experiment: Experiment, generator: torch.Generator) -> Tensor:
    rows, sample = experiment.rows, experiment.sample
    first, second = rows[torch.randint(len(rows), (2, MIXTURES), generator=generator, device=rows.device)]
    noise = sample.space.around(first, 0).uniform(generator)
    return sample.space.clip(first.lerp(second, noise[:, :1].abs()) + sample.radius * noise * noise[:, -1:])
