"""Hand the repair over: a module with the model's own answers and the backward pass that an audit would use."""

from typing import Any

import torch
from torch import Tensor, nn

from unmask.attacks.runner import Runner
from unmask.checks.checklist import Checklist
from unmask.checks.codes import by_severity
from unmask.checks.symptoms import check_symptoms
from unmask.core.case import Case, open_case
from unmask.core.effort import PRESETS
from unmask.core.ledger import Ledger
from unmask.data.reading import read_data
from unmask.errors import InputError
from unmask.gradients.diagnosis import diagnose
from unmask.gradients.proxy import Guided
from unmask.options import Setup
from unmask.record import Finding
from unmask.schedule.race import Race, entrants
from unmask.schedule.run import DIAGNOSED_ROWS
from unmask.schedule.trials import sample_rows
from unmask.targets.base import Target
from unmask.targets.model import ModelTarget, applied
from unmask.targets.state import audit_mode, tensors_of
from unmask.threats import ArrayThreat


def repair(model: nn.Module, x: Any, y: Any = None, *, threat: ArrayThreat, **options: Any) -> "RepairedModel":
    """Return a module with the model's own answers, whose gradient with respect to its input is repaired.

    Give it to any attack library or training loop in the model's place. It shares the model's weights. Its `findings`
    say what was repaired, and whether the gradient still fails a check.

    Args:
        model: a torch module that returns scores.
        x, y: some rows with their labels, in any form that `audit` takes. The repairs are chosen on up to 64 of them.
        threat: the norm and budget that the attacks will have.
        options: those of `audit` that describe the model, such as `bounds` or `keep_mode`.
    """
    if not isinstance(model, nn.Module):
        raise InputError(f"the model is a {type(model).__name__}, which has no backward pass: give a torch module")
    own_device = next((tensor.device for tensor in tensors_of(model)), "cpu")
    with open_case(model, read_data(x, y, None), threat, Setup(**{"device": own_device} | options)) as case:
        target = case.target
        if target.access != "gradients" or target.reader.form == "labels":
            raise InputError("the model's answers cannot carry a gradient: make it return a tensor of scores")
        view, findings = _chosen(case)
        target.meter.limit = None
    return RepairedModel(target, view, findings)


def _chosen(case: Case) -> tuple[Target, list[Finding]]:
    """The view to take gradients through: the diagnosis's, or a proxy that clearly beats it on the rows."""
    ledger = next((own for shard in case.shards() if (own := Ledger.opened(case, shard)).open.any()), None)
    if ledger is None:
        raise InputError("the model gets every row wrong: check the labels and the scale of the data")
    preset, runner = PRESETS["standard"], Runner(ledger, case.target, (0,))
    rows = sample_rows(runner, ledger.standing(0), DIAGNOSED_ROWS)
    found, checklist = (
        diagnose(case, ledger.x[rows], ledger.labels[rows], [], preset.draws, True, own_scores=True),
        Checklist(),
    )
    assert found.before is not None and found.after is not None
    check_symptoms(checklist, found.before, found.after)
    view = found.oracle.guide if isinstance(found.oracle, Guided) else found.oracle
    if found.proxies and view is found.oracle:
        (race := Race(runner, PRESETS["quick"], among=rows, entrants=entrants(found))).at_budget()
        checklist.extend(raced := race.findings())
        if (best := race.best_proxy()) and any(own.severity == "error" for own in raced):
            view = best.view
    return view, by_severity([*found.findings, *checklist.findings])


class RepairedModel(nn.Module):
    """What `repair` returns. If the model returns a tuple or a dict, this returns the entry with the scores."""

    def __init__(self, target: ModelTarget, view: Target, findings: list[Finding]) -> None:
        super().__init__()
        self.model, self.findings = target.model, findings
        self._target, self._view = target, view
        self.training = getattr(target.model, "training", False)

    def forward(self, x: Tensor) -> Tensor:
        target = self._target
        if self._view is target or not (x.requires_grad and torch.is_grad_enabled()):
            return torch.as_tensor(target.reader.pick(target.call(x)))
        answer = torch.as_tensor(target.reader.pick(target.call(x.detach().clone())))
        return applied(_RepairedBackward, answer, x, self)

    def _input_gradient(self, x: Tensor, answer: Tensor, weights: Tensor) -> Tensor:
        """The gradient of `sum(weights * answer)` by the view, whose scores are logits or their like."""
        reader, view = self._target.reader, self._view
        weights, answer = (part.reshape(len(x), -1).float().nan_to_num(0) for part in (weights, answer))
        stands_in, probabilities = view.stands_in, reader.form == "probabilities"
        weights = weights * answer if probabilities and not stands_in else weights
        if weights.shape[1] == 1:  # the only score is the second class's
            weights = torch.cat([torch.zeros_like(weights), weights], 1)
        elif not probabilities:
            # Under cross-entropy the weights add up to 0, but that of a very sure answer is lost to rounding.
            top, total = answer.argmax(1, keepdim=True), weights.sum(1, keepdim=True)
            lost = (weights.gather(1, top) == 0) & (total.abs() < 1e-7) & ((weights != 0).sum(1, keepdim=True) > 1)
            weights = weights.scatter_add(1, top, -total * lost)

        def objective(scores: Tensor, _: Tensor, part: slice) -> Tensor:
            if stands_in and probabilities:  # which may be saturated, so the stand-in's are softened
                gap = view.criterion.leads(scores.detach()).clamp(min=1)[:, None]
                scores = (scores / gap).softmax(1)
            return (scores.nan_to_num(0, 0, 0) * weights[part]).sum(1)

        with audit_mode(self.model, x.device, keep_mode=True):
            return view.gradient(x.flatten(1), objective)[2].reshape(x.shape)


class _RepairedBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, answer: Tensor, x: Tensor, model: RepairedModel) -> Tensor:
        ctx.model, ctx.saved = model, (x.detach().clone(), answer.detach())
        return answer.clone()

    @staticmethod
    def backward(ctx: Any, weights: Tensor) -> tuple[Tensor, Tensor, None]:
        return weights, ctx.model._input_gradient(*ctx.saved, weights), None
