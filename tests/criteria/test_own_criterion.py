"""A criterion that the engine has never heard of: only a top class outside the label's group is wrong."""

from dataclasses import dataclass

import torch
from torch import nn

import unmask
from unmask.criteria.base import Criterion

GROUP = torch.tensor([0, 0, 1])


@dataclass(frozen=True)
class Groups(Criterion):
    name = "groups"

    def as_classes(self, scores, labels):
        inside = GROUP.to(labels) == GROUP.to(labels)[labels, None]
        best = scores.masked_fill(~inside, -torch.inf).amax(1, keepdim=True)
        return scores.masked_fill(inside, -1e3).scatter(1, labels[:, None], best), labels

    def answer_to(self, scores, labels):
        top, group = self.answer(scores), GROUP.to(labels)
        return labels.where(group[top] == group[labels], top)


def audited(eps, **options):
    """The third class wins only where the second feature is above 0.9, which a grey row's is not."""
    model = nn.Linear(2, 3).requires_grad_(False).eval()
    model.weight[:] = torch.tensor([[1.0, 0], [-1, 0], [0, 20]])
    model.bias[:] = torch.tensor([-0.5, 0.5, -18])
    x = torch.rand(20, 2, generator=torch.Generator().manual_seed(0)) * torch.tensor([1, 0.3])
    return unmask.audit(model, x, torch.arange(20) % 2, threat=unmask.Linf(eps), criterion=Groups(), **options)


def test_one_grey_image_may_be_right_for_a_whole_group():
    report = audited(0.1)
    assert (report.counts.robust, report.verdict) == (20, "consistent")


def test_a_target_class_that_would_be_right_is_no_attack_that_failed():
    report = audited(1, target_class="next")
    assert [row.target_hit for row in report.rows] == [None, True] * 10
