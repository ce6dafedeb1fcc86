"""One set of scores from every call that a detector makes of its classifier.

A detector that compares the classifier's answers on several versions of the input, as feature squeezing does, sees
nothing where all of them are sure of the same wrong class (He et al. 2017). Its own score is flat almost everywhere,
but that lead has a gradient.
"""

from contextlib import nullcontext

import torch
from torch import Tensor, nn

from unmask.gradients.proxy import as_logits, pooled
from unmask.gradients.trace import scores_in
from unmask.gradients.views import Gradient, Repaired
from unmask.targets.base import Objective, Target, View


class Consensus(View):
    def __init__(self, classifier: Target, detector: Target, network: nn.Module) -> None:
        super().__init__(classifier, noise=max(classifier.noise, classifier.typical_gap * detector.random), draws=1)
        self.detector, self.network = detector, network

    def opinions(self, x: Tensor) -> list[Tensor]:
        outputs: list[Tensor | None] = []
        with self.network.register_forward_hook(lambda module, args, output: outputs.append(scores_in(output))):
            self.detector.forward(x)
        usable = [scores for scores in outputs if scores is not None and len(scores) == len(x)]
        return [self.criterion.decision_scores(as_logits(scores)) for scores in usable]

    def forward(self, x: Tensor) -> Tensor:
        return pooled(torch.stack(self.opinions(x)))

    def scores(self, x: Tensor) -> Tensor:
        return Target.scores(self, x)

    def gradient(self, x: Tensor, objective: Objective) -> Gradient:
        with self.detector.installed() if isinstance(self.detector, Repaired) else nullcontext():
            return Target.gradient(self, x, objective)
