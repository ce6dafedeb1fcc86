"""The classifier's opinions: its scores on each version of the input that a detector shows to it."""

from collections.abc import Callable
from contextlib import nullcontext

import torch
from torch import Tensor, nn

from unmask.gradients.proxy import as_logits
from unmask.gradients.trace import scores_in
from unmask.gradients.views import Gradient, Repaired
from unmask.targets.base import Objective, Target, View

Reading = Callable[[list[Tensor]], Tensor]


class Opinions(View):
    """Runs the detector, and answers with what `reading` makes of the scores from its calls of `network`."""

    def __init__(
        self, classifier: Target, detector: Target, network: nn.Module, reading: Reading = torch.stack
    ) -> None:
        super().__init__(classifier, draws=1)
        self.detector, self.network, self.reading = detector, network, reading

    def one(self, index: int) -> "Opinions":
        return Opinions(self.base, self.detector, self.network, lambda opinions: opinions[index])

    def disagreement(self, index: int) -> "Opinions":
        """A smooth detector, whose suspicion is the divergence of the other opinions from this one."""

        def divergence(opinions: list[Tensor]) -> Tensor:
            wanted = opinions[index].detach().log_softmax(1)
            others = torch.stack([own.log_softmax(1) for at, own in enumerate(opinions) if at != index])
            total = (wanted.exp() * (wanted - others)).sum((0, 2))
            return torch.stack([torch.zeros_like(total), total], 1)

        return Opinions(self.base, self.detector, self.network, divergence)

    def forward(self, x: Tensor) -> Tensor:
        return self.reading(self.each(x))

    def each(self, x: Tensor) -> list[Tensor]:
        outputs: list[Tensor | None] = []
        with self.network.register_forward_hook(lambda module, args, output: outputs.append(scores_in(output))):
            self.detector.forward(x)
        usable = [scores for scores in outputs if scores is not None and len(scores) == len(x)]
        return [self.criterion.decision_scores(as_logits(scores)) for scores in usable]

    def scores(self, x: Tensor) -> Tensor:
        return Target.scores(self, x)

    def gradient(self, x: Tensor, objective: Objective) -> Gradient:
        with self.detector.installed() if isinstance(self.detector, Repaired) else nullcontext():
            return Target.gradient(self, x, objective)
