"""Stages that return a new model. The one given stays as it is."""

import copy
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field
from typing import Annotated, Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from unmask.data.dataset import as_array
from unmask.defenses.stage import Between, ModelStage
from unmask.errors import LARGEST_SIZE, InputError
from unmask.targets.devices import tensors_of
from unmask.targets.state import audit_mode, seed_model


@dataclass(frozen=True)
class Quantisation(ModelStage):
    """Round the weights of dense and convolutional layers, symmetrically and with a scale for each output."""

    name = "quantisation"

    bits: Annotated[int, Between(2, 16)] = 8

    def transform(self, model: nn.Module, prepare: Callable[[Tensor], Tensor]) -> nn.Module:
        model = copy.deepcopy(model)
        for weight in (parameter.data for parameter in model.parameters() if parameter.ndim > 1):
            step = weight.abs().amax(tuple(range(1, weight.ndim)), keepdim=True) / (2 ** (self.bits - 1) - 1)
            weight.copy_(torch.where(step > 0, (weight / step).round() * step, 0))
        return model


@dataclass(frozen=True)
class Distillation(ModelStage):
    """Defensive distillation (Papernot et al. 2016), with the model as teacher.

    A copy of it learns the model's probabilities on the rows `x` at a high temperature, and is served at temperature 1.
    uint8 rows are divided by 255.
    """

    name = "distillation"

    x: Any = field(repr=False, compare=False)
    _: KW_ONLY
    temperature: Annotated[float, Between(1)] = 100.0
    epochs: Annotated[int, Between(1)] = 5
    learning_rate: Annotated[float, Between(0, LARGEST_SIZE)] = 1e-3
    seed: int = 0

    def check(self) -> None:
        if (rows := as_array(self.x, "x")).ndim < 2 or len(rows) < 2:
            raise InputError(f"x of distillation has shape {rows.shape}: give rows to train on")

    def transform(self, model: nn.Module, prepare: Callable[[Tensor], Tensor]) -> nn.Module:
        if not list(model.parameters()):
            raise InputError("distillation needs a model with parameters: leave it out")
        like, rows = tensors_of(model)[0], torch.tensor(as_array(self.x, "x"))
        with audit_mode(model, like.device, keep_mode=False) as teacher:
            seed_model(like.device, self.name, self.seed)
            student = copy.deepcopy(teacher).requires_grad_().train()
            optimiser = torch.optim.Adam(student.parameters(), self.learning_rate)
            for _ in range(self.epochs):
                for batch in torch.randperm(len(rows)).tensor_split(-(-len(rows) // 64)):
                    x = prepare(rows[batch].to(like) / (255 if rows.dtype == torch.uint8 else 1))
                    with torch.no_grad():
                        soft_labels = teacher(x).softmax(1)
                    F.cross_entropy(student(x) / self.temperature, soft_labels).backward()
                    optimiser.step()
                    optimiser.zero_grad()
        trained: nn.Module = student.eval()
        return trained
