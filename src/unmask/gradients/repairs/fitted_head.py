"""A proxy for any discrete or opaque head: a small one, fitted to the model's answers on the last good tensor."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional as F

from unmask.gradients.base import Repair, Watch
from unmask.gradients.experiment import Experiment
from unmask.gradients.proxy import Proxy
from unmask.gradients.stand_ins import trained
from unmask.gradients.views import Repaired

MOST_FEATURES = 16_384
MIXTURES = 1024  # of two rows each, which reach the boundaries between classes
LANES, STEPS, ROUNDS = 128, 6, 3  # of short attacks on the head so far, whose points show where it is wrong
HIDDEN = 64
SOFTNESS = 3  # the model's scores are divided by this, so that those of unlikely classes teach something too

Seen = tuple[Tensor, Tensor]  # the head's input, and the model's scores


@dataclass(frozen=True, eq=False, kw_only=True)
class FittedHead(Proxy):
    watch: Watch
    head: Callable[[Tensor], Tensor] = torch.clone

    kind, fault, remedy = "shattered", "a discrete head", "fit a differentiable head in its place"
    fitted = True

    @classmethod
    def propose(cls, experiment: Experiment, kept: frozenset[Repair]) -> Iterator[Repair]:
        graph, structure, target = experiment.graph, experiment.structure, experiment.target
        if graph is None or structure is None or structure.head is None:
            return
        node, has_scores = (
            graph.nodes[structure.head],
            any(own.position <= structure.head for own in experiment.readouts),
        )
        if has_scores or node.value is None or node.value[0].numel() > MOST_FEATURES:
            return
        cause, watch = next(own for own in structure.features if own.name == cls.fault), Watch(node.place, node.key)
        proxy = cls(node.place, cause=cause, repairs=experiment.exact | {watch}, watch=watch)
        model, generator = Repaired(target, proxy.repairs), graph.case.generator("fitted head")
        size = min(target.batch_size, target.batching.most or target.batch_size)
        with torch.no_grad():
            seen = [proxy._run(model, part) for part in _mixtures(experiment, generator).split(size)]
        for _ in range(ROUNDS):
            seen += proxy._fitted(seen, generator)._attacked(model, experiment, min(LANES, size), generator)
        yield proxy._fitted(seen, generator)

    def logits(self, model: Repaired, x: Tensor) -> Tensor:
        return self.head(self._run(model, x)[0])

    def describe(self) -> str:
        return f"a head fitted to the tensor of {self.place}"

    def _run(self, model: Repaired, x: Tensor) -> Seen:
        self.watch.seen.clear()
        scores = model.forward(model.batching.sized(x)).detach().float()
        # Labels have no scale of their own.
        scores = 30 * scores if model.model.reader.labels_only else scores
        return self.watch.seen.pop().flatten(1).to(x.device, torch.float32)[: len(x)], scores[: len(x)]

    def _attacked(self, model: Repaired, experiment: Experiment, lanes: int, generator: torch.Generator) -> list[Seen]:
        """What the model makes of each point of short attacks on this head, towards likely classes drawn at random."""
        sample, seen, goals = experiment.sample, list[Seen](), None
        point = experiment.rows[
            torch.randint(len(experiment.rows), (lanes,), generator=generator, device=sample.x.device)
        ]
        for _ in range(STEPS):
            with model.installed(), torch.enable_grad():
                features, scores = self._run(model, point := point.detach().requires_grad_())
                logits = self.head(features)
                if goals is None:
                    others = logits.detach().scatter(1, model.criterion.answer(scores)[:, None], -torch.inf)
                    goals = torch.multinomial((others / 2).softmax(1), 1, generator=generator)[:, 0]
                (gradient,) = torch.autograd.grad(F.cross_entropy(logits, goals, reduction="sum"), point)
            model.meter.charge(0, lanes)
            seen.append((features.detach(), scores))
            point = sample.space.clip(point - 0.3 * sample.radius * gradient.nan_to_num(0).sign())
        return seen

    def _fitted(self, seen: list[Seen], generator: torch.Generator) -> "FittedHead":
        features, scores = (torch.cat(column).nan_to_num(0) for column in zip(*seen, strict=True))
        mean, scale = features.mean(0), features.std(0).norm().clamp(min=1e-30)
        width, columns = features.shape[1], scores.shape[1]

        def family(given: Tensor, linear: Tensor, bias: Tensor, first: Tensor, second: Tensor) -> Tensor:
            centred = (given - mean) / scale
            logits: Tensor = centred @ linear + bias + F.gelu(centred @ first) @ second / math.sqrt(HIDDEN)
            return logits

        first = features.new_empty(width, HIDDEN).normal_(generator=generator)
        weights = [
            features.new_zeros(width, columns),
            features.new_zeros(columns),
            first,
            first.new_zeros(HIDDEN, columns),
        ]
        wanted = (scores / SOFTNESS).softmax(1)
        return replace(self, head=trained(family, weights, features, wanted, generator, F.cross_entropy))


def _mixtures(experiment: Experiment, generator: torch.Generator) -> Tensor:
    rows, sample = experiment.rows, experiment.sample
    first, second = rows[torch.randint(len(rows), (2, MIXTURES), generator=generator, device=rows.device)]
    noise = sample.space.around(first, 0).uniform(generator)
    return sample.space.clip(first.lerp(second, noise[:, :1].abs()) + sample.radius * noise * noise[:, -1:])
