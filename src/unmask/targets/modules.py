"""How a torch module is asked: by its `forward`, and also by its own `predict` where that answers otherwise."""

import copy
import inspect
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from unmask.criteria.values import ValueCriterion
from unmask.data.npz import Array
from unmask.errors import InputError
from unmask.options import Setup
from unmask.targets import steering
from unmask.targets.estimators import DecidedScores
from unmask.targets.outputs import Reader, Screened, as_numpy, in_unit_range, is_whole
from unmask.targets.placeholder import Placeholder
from unmask.targets.traits import sound

Function = Callable[[Any], Any]


def keras_options(model: Any) -> dict[str, bool]:
    """What Keras's `predict` passes to a model. A bare call would leave its augmentation layers on."""
    is_keras = any(kind.__module__.startswith("keras.") and kind.__name__ == "Layer" for kind in type(model).__mro__)
    return {"training": False} if is_keras and "training" in inspect.signature(model.call).parameters else {}


@dataclass
class KerasInference:
    model: Any

    def __call__(self, x: Tensor) -> Any:
        return self.model(x, training=False)


def forward_of(module: nn.Module) -> Function:
    return KerasInference(module) if keras_options(module) else module


def for_copy(function: Any, module: Any) -> Any:
    """The function for another copy of its module. Any function that is none of this file's is left as it is."""
    if isinstance(function, KerasInference):
        return KerasInference(module)
    if isinstance(function, DecidedModule):
        function = copy.copy(function)
        function.estimator = module
    return function


class DecidedModule(DecidedScores):
    """A module's scores, changed so that they give the answer of its `predict`. Their gradient is `forward`'s."""

    hides_boundary = True

    def __init__(self, module: nn.Module, setup: Setup) -> None:
        super().__init__(module, "forward", setup)
        self.stated, self.criterion = setup.output, setup.criterion
        self.takes_arrays = False
        self.entry: int | str | None = None  # of the output of `forward`
        self.gives_probabilities = False  # if `predict` gives scores

    def __call__(self, x: Tensor) -> Any:
        if isinstance(x, Placeholder):
            raise NotImplementedError("the module's predict decides, which need not be its top score")
        scores = self.picked(forward_of(self.estimator)(x.clone()))
        return self.as_output(_decided(scores, x, self))

    def picked(self, output: Any) -> Any:
        return Reader("logits", self.entry).pick(output)

    def as_output(self, scores: Any) -> Any:
        """The scores under the name that `output_entry` may have for them."""
        if isinstance(scores, Screened):
            return Screened(self.as_output(scores.output), scores.rejected)
        return scores if self.entry is None else {self.entry: scores}

    def given(self, x: Tensor) -> Any:
        return x.detach().cpu().numpy().copy() if self.takes_arrays else x.clone()

    def predicted(self, given: Any) -> Any:
        """The output of `predict`, which may well switch the module to training when it is done."""
        modes = [(part, part.training) for part in self.estimator.modules() if hasattr(part, "training")]
        try:
            with warnings.catch_warnings(action="ignore", category=UserWarning):  # about a tensor in place of an array
                return self.estimator.predict(given)
        finally:
            for part, training in modes:
                part.training = training

    def answers(self, x: Tensor) -> Array:
        with torch.no_grad():
            return as_numpy(answer_in(self.predicted(self.given(x.detach())), len(x))).reshape(len(x), -1)

    def checked(self, answers: Array) -> Array:
        """The answers, unless they show that scores which are cut at 0 were taken for ones that are cut at 0.5."""
        if self.gives_probabilities and not in_unit_range(answers):
            raise InputError(
                "the module's predict gave probabilities for the first rows, but also gives numbers outside 0 to 1: "
                "audit a function that calls predict, and say what it returns with output (--output)"
            )
        return answers

    def decided(self, scores: Tensor, x: Tensor) -> Any:
        logits, answers = steering.as_logits(scores, probabilities=self.probabilities), self.answers(x)
        rejected = None
        if are_labels(answers):
            columns, rejected = self.columns_of(answers, logits.shape[1])
        else:
            cut = 0.5 if self.gives_probabilities else 0
            columns = answers.argmax(1) if answers.shape[1] > 1 else (self.checked(answers)[:, 0] > cut).astype(int)
        chosen = torch.as_tensor(columns, device=logits.device)
        self.overruled += int(((logits.argmax(1) != chosen) & (chosen >= 0)).sum())
        logits = steering.with_class(logits, chosen)
        decided = _like(scores, logits.softmax(1) if self.stated == "probabilities" else logits)
        return decided if rejected is None else Screened(decided, rejected)


class TaggingModule(DecidedModule):
    """The same for a module that gives each row any number of labels."""

    def decided(self, scores: Tensor, x: Tensor) -> Any:
        answers, scores = self.checked(self.answers(x)), scores.reshape(len(x), -1)
        present = torch.as_tensor(answers > (0.5 if self.gives_probabilities else 0), device=scores.device)
        self.overruled += int((present != (scores > (0.5 if self.probabilities else 0))).any(1).sum())
        return _like(scores, steering.with_labels(scores, present, probabilities=self.probabilities))


class ValuingModule(DecidedModule):
    """A module whose `predict` gives other numbers than its `forward`, where the numbers themselves are judged."""

    hides_boundary = False
    differentiable = False  # so `predict` needs no help from `forward`

    def __call__(self, x: Tensor) -> Any:
        if x.requires_grad and not self.differentiable:
            return super().__call__(x)
        answer = answer_in(self.predicted(self.given(x)), len(x))
        return self.as_output(answer if isinstance(answer, Tensor) else torch.tensor(np.asarray(answer)).to(x.device))

    def decided(self, scores: Tensor, x: Tensor) -> Any:
        values = torch.tensor(self.answers(x)).to(scores)
        if isinstance(self.criterion, ValueCriterion):
            return values + (scores - scores.detach()).reshape(values.shape)
        logits = steering.as_logits(scores, probabilities=self.probabilities).to(scores)
        change = logits - logits.detach()
        if values.shape[1] > 1:
            return values * change.exp() if self.gives_probabilities else values + change
        slope = values * (1 - values) if self.gives_probabilities else 1
        return values + slope * (change[:, 1:] - change[:, :1])


def _like(scores: Tensor, steered: Tensor) -> Tensor:
    """The steered scores in the model's own format, unless that is too coarse for their leads."""
    return steered if scores.dtype == torch.float64 else steered.float()


@sound
def _decided(scores: Tensor, x: Tensor, module: DecidedModule) -> Any:
    return module.decided(scores, x)


def answer_in(output: Any, rows: int) -> Any:
    """The part of the output of `predict` that is its answer: the labels if it has any, and else the first scores."""
    parts = [output]
    if isinstance(output, Mapping):
        parts = list(output.values())
    elif isinstance(output, tuple) and not all(map(np.isscalar, output)):
        parts = list(output)
    parts = [part for part in parts if np.shape(part)[:1] == (rows,) or (rows == 1 and part is not None)]
    if not parts:
        raise InputError(f"the module's predict gives no answer for each of {rows} rows: audit a function that does")
    if len(parts) == 1:
        return parts[0]
    # Flags, such as whether a row was accepted, come last.
    return min(parts, key=lambda part: {"f": 1, "b": 2}.get(as_numpy(part).dtype.kind, 0))


def are_labels(answers: Array) -> bool:
    return answers.shape[1] == 1 and (answers.dtype.kind != "f" or is_whole(answers))
