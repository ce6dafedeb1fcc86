"""How a chain calls the model at its centre, and reads the answer. Both are learnt on first use."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from unmask.errors import InputError
from unmask.targets.model import GradientFunction, prediction_function, with_supplied_gradient
from unmask.targets.outputs import Form, Reader, choose_entry, entry_values, guess_form
from unmask.targets.traits import traits_of


@dataclass
class Core:
    output: Form | None
    entry: int | str | None
    gradient: GradientFunction | None
    takes_tensors: bool | None = None  # of a plain function
    reader: Reader | None = None

    def differentiates(self, model: Any) -> bool:
        return isinstance(model, nn.Module) or self.gradient is not None or bool(self.takes_tensors)

    def call(self, model: Any, x: Tensor) -> Any:
        """Input and answer are copied, since detectors read both after they have called the model again."""
        return tree_map_only((Tensor, np.ndarray), _copied, self._answer(model, x))

    def _answer(self, model: Any, x: Tensor) -> Any:
        if self.gradient is not None:
            return with_supplied_gradient(x, model, self.gradient)
        if isinstance(model, nn.Module) or self.takes_tensors:
            return model(x.clone())
        try:
            output = prediction_function(model)(x.detach().cpu().numpy().copy())
        except Exception:
            if self.takes_tensors is not None or prediction_function(model) is not model:
                raise
            output, self.takes_tensors = model(x.clone()), True
        self.takes_tensors = bool(self.takes_tensors)
        return output

    def logits(self, model: Any, output: Any, like: Tensor) -> Tensor:
        if self.reader is None:
            entry = choose_entry(output, self.entry, len(like), lambda values: 0)
            values = entry_values(output, entry, len(like))
            form = traits_of(model).output or self.output or guess_form(values, lambda: values)
            if form == "labels":
                raise InputError("this chain has a stage that needs scores, but the model gives labels: leave it out")
            self.reader = Reader(form, entry)
        return self.reader.scores(output, like)


def _copied(values: Any) -> Any:
    return values.clone() if isinstance(values, Tensor) else values.copy()
