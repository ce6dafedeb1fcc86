"""The user's model as a target: a torch module, an estimator or a function."""

import inspect
import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from unmask.data.dataset import as_array
from unmask.data.npz import Array
from unmask.errors import InputError, first_line, imported
from unmask.options import Setup
from unmask.targets.base import Meter, Objective, Target
from unmask.targets.cuda_code import CudaAsCpu
from unmask.targets.devices import device_of, for_searches, tensors_of
from unmask.targets.estimators import DecidedScores, estimator_method
from unmask.targets.modules import for_copy, forward_of
from unmask.targets.outputs import Reader, Screened, screened_labels, unscreened
from unmask.targets.own_predict import module_function
from unmask.targets.scenes.base import Decoder, Tabling
from unmask.targets.stopwatch import in_model
from unmask.targets.traits import Traits, sound, traits_of
from unmask.targets.work import is_stock

LARGE_INPUT, MANY_WEIGHTS = 3 * 64 * 64, 5_000_000
DEAR_WORK, DEAR_FOR_A_FEATURE = 3_000_000, 500  # values; ResNet-50 computes 200 for each feature of a photo
DEAR_PROBES = 48  # rows, for one test of such a model
PROBE_SHARE = 0.04  # of a cap, for all tests of a model without gradients

# Inputs and a weight for each score -> the gradient of sum(weights * scores) with respect to the inputs.
GradientFunction = Callable[[Array, Array], Any]


@dataclass(eq=False, kw_only=True)
class ModelTarget(Target):
    """Calls the model exactly as it was given. `connect` probes one, and returns a copy that can read its output."""

    model: Any
    function: Callable[[Any], Any]  # what to call with a batch
    shape: tuple[int, ...]
    dtype: torch.dtype
    traits: Traits
    reader: Reader = field(default_factory=lambda: Reader("logits"))
    device: torch.device | None = None  # of a model that runs where its audit cannot
    weights: int = 0  # how many it shows
    takes_tensors: bool = False
    needs_autograd: bool = False  # some defences differentiate while they predict
    asks_for_cuda: bool = False  # on a machine that has none
    runs_torch: bool = False  # it calls a torch network, whatever it takes and returns
    may_be_followed: bool = False  # a diagnosis is to come, which can find that network's gradient through NumPy
    work: int = 0  # the values that it computes in torch for a row, unless it is a stock model
    supplied_gradient: GradientFunction | None = None
    decoder: Decoder | None = None  # of a detector or a segmenter
    tabling: Tabling | None = None  # what makes the rows in its place, for a search
    reject_label: object = None  # the label by which the model rejects an input
    output_shape: tuple[int, ...] = ()  # of a row's answer, before it is flattened
    first_scores: tuple[float, ...] = ()  # the scores of a few clean rows, by which a resumed audit knows the model
    most_probes: float = math.inf  # queries, whatever the cap
    coarse: bool = False  # its scores often ignore a small change
    remarks: tuple[tuple[str, str], ...] = ()  # the code and message of a finding for each assumption that failed

    @classmethod
    def of(cls, model: Any, function: Callable[[Any], Any], dtype: torch.dtype, **settings: Any) -> Self:
        """A target that has not been probed yet."""
        calls = 2 if isinstance(inspect.unwrap(function), DecidedScores) else 1
        settings |= {"traits": traits_of(model), "takes_tensors": isinstance(model, nn.Module), "calls": calls}
        weights = settings["weights"] = sum(tensor.numel() for tensor in tensors_of(model))
        settings["large"] = math.prod(settings["shape"]) >= LARGE_INPUT or weights >= MANY_WEIGHTS
        if (home := device_of(model)) is not None and for_searches(home) != home:
            settings["device"] = home
        return cls(model=model, function=function, dtype=dtype, precision=torch.finfo(dtype).eps, **settings)

    def with_model(self, model: Any, meter: Meter) -> Self:
        """This probed target for another copy of the model. `model` is None while the target is sent to a worker."""
        function = model if self.function is self.model else for_copy(self.function, model)
        return replace(self, model=model, function=function, meter=meter, traits=replace(self.traits, digest=None))

    def with_remark(self, code: str, message: str) -> Self:
        return replace(self, remarks=(*self.remarks, (code, message)))

    @property
    def probes_left(self) -> float:
        """The queries that tests of the model may still take. Without gradients they are somebody's money.

        A model that has turned out to be random or to depend on its batch gets more, or no figure could be trusted.
        """
        cap = self.meter.limit or math.inf
        spared = 0 if self.meter.clock.is_past_probes else DEAR_PROBES if self.is_dear else math.inf
        if self.access == "gradients" or self.random or self.batching.company is not None:
            return min(spared, cap / 20)
        return min(spared, min(PROBE_SHARE * cap, self.most_probes) - self.meter.forward)

    @property
    def is_followed(self) -> bool:
        return self.runs_torch and self.may_be_followed

    @property
    def is_dear(self) -> bool:
        """Whether a pass does far more than its input and weights account for, as one that loops or votes does.

        A large detector or segmenter counts as such.
        """
        if self.decoder is not None and self.large:
            return True
        return self.work >= max(DEAR_WORK, DEAR_FOR_A_FEATURE * math.prod(self.shape))

    @property
    def is_spared(self) -> bool:
        """Whether tests and the diagnosis must make do with as few passes as they can."""
        return self.is_dear or self.meter.clock.is_past_probes

    def affords(self, queries: int) -> bool:
        return self.rows_sent(queries) <= self.probes_left

    @property
    def briefly_probed(self) -> bool:
        """Whether a few rows will do for each test: the exact scores of a local model show any change at once."""
        return self.large and self.access == "gradients" and not (self.reader.labels_only or self.random)

    @property
    def is_large_stock(self) -> bool:
        """Whether all its code is a known library's, which does the same for any batch, with or without a gradient."""
        return self.large and is_stock(self.model)

    @property
    def hides_boundary(self) -> bool:
        """Whether no margin shows how near an answer is to changing, as none shows a detector's edge."""
        decided = inspect.unwrap(self.function)
        steered = isinstance(decided, DecidedScores) and decided.hides_boundary
        steered |= self.decoder is not None and self.decoder.hides_boundary
        return steered or self.reader.labels_only or self.reader.top_k > 0 or self.reject_column is not None

    @cached_property
    def gives_plain_scores(self) -> bool:
        """Whether a batch goes to the model as it is, and its output is the scores, with nothing to read into it."""
        is_direct = self.function is self.model and self.decoder is None and self.batching.is_plain
        as_they_are = Reader("logits", classes=self.reader.classes, width=self.reader.width)
        return is_direct and self.reject_label is None and self.reader == as_they_are and self.reader.width != 1

    @property
    def abstains(self) -> bool:
        """Whether it answers with labels, of which one is a rejection. That has a last column of its own."""
        return self.reject_label is not None

    @property
    def repeatable_scores(self) -> list[float]:
        return [] if self.random else list(self.first_scores)

    def shaped(self, x: Tensor) -> Tensor:
        """A metered copy in the model's shape and format, which the model is free to overwrite."""
        self.meter.charge(self.calls * len(x))
        return x.reshape(len(x), *self.shape).to(self.device, self.dtype, copy=True)

    def call(self, inputs: Tensor) -> Any:
        return self._ask(inputs) if self.decoder is None else self.decoder.rows(self._ask, inputs, self.tabling)

    def _ask(self, inputs: Tensor | list[Tensor]) -> Any:
        given = inputs if self.takes_tensors else _as_arrays(inputs)
        with torch.set_grad_enabled(self.needs_autograd or torch.is_grad_enabled()), self.on_this_machine(), in_model():
            return self.screened(self.function(given))

    def on_this_machine(self) -> AbstractContextManager[object]:
        """The context in which any part of the model is to run."""
        return CudaAsCpu() if self.asks_for_cuda else nullcontext()

    def screened(self, output: Any) -> Any:
        if self.reject_label is None:
            return output
        labels = as_array(answer, "the output") if isinstance(answer := unscreened(output), Tensor) else answer
        flagged = as_array(output.rejected, "rejected") if isinstance(output, Screened) else False
        return screened_labels(np.array(labels, object).ravel().tolist(), self.reject_label, flagged)

    def gradients(self, x: Tensor, objectives: Sequence[Objective]) -> tuple[Tensor, Tensor, Tensor]:
        if self.random or self.needs_autograd or not is_stock(self.model):  # other code may allow one walk only
            return super().gradients(x, objectives)
        return self.gradients_of_one_pass(x, objectives)

    def forward(self, x: Tensor) -> Tensor:
        if self.supplied_gradient is not None and x.requires_grad:
            return self.reader.scores(applied(_SuppliedGradient, x, self), x)
        return self.reader.scores(self.call(self.shaped(x)), x)


def _as_arrays(inputs: Tensor | list[Tensor]) -> Any:
    return inputs.detach().cpu().numpy() if isinstance(inputs, Tensor) else [_as_arrays(image) for image in inputs]


def applied(function: Any, *args: Any) -> Tensor:
    """`Function.apply`, which torch types differently from version to version."""
    result: Tensor = function.apply(*args)
    return result


@sound
def with_supplied_gradient(x: Tensor, model: Any, gradient: GradientFunction) -> Tensor:
    """The model's scores, as one differentiable operation."""
    settings = {"shape": tuple(x.shape[1:]), "meter": Meter(), "batch_size": len(x), "supplied_gradient": gradient}
    target = ModelTarget.of(model, prediction_function(model), x.dtype, **settings)
    return applied(_SuppliedGradient, x.flatten(1), target)


class _SuppliedGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, target: ModelTarget) -> Tensor:
        ctx.x, ctx.target = x.detach(), target
        output = target.call(target.shaped(x))
        return output.detach() if isinstance(output, Tensor) else torch.as_tensor(np.array(output), device=x.device)

    @staticmethod
    def backward(ctx: Any, weights: Tensor) -> tuple[Tensor, None]:
        x, target = ctx.x, ctx.target
        inputs = x.reshape(len(x), *target.shape).to(target.dtype, copy=True).cpu().numpy()
        try:
            with torch.enable_grad():  # the function may use autograd itself
                gradient = np.array(target.supplied_gradient(inputs, weights.cpu().numpy().copy()))
        except Exception as error:
            raise InputError(f"the gradient function failed ({first_line(error)}): it gets x and weights") from error
        if gradient.shape != inputs.shape:
            raise InputError(
                f"the gradient function returned shape {gradient.shape}: return the inputs' {inputs.shape}"
            )
        return torch.as_tensor(gradient).to(x).reshape(x.shape), None


def prediction_function(model: Any, setup: Setup | None = None) -> Callable[[Any], Any]:
    """The model's prediction method, for arrays or tensors. An estimator gets flat rows with its columns' names."""
    method = prediction_method(model, setup)
    count, names = getattr(model, "n_features_in_", None), getattr(model, "feature_names_in_", None)
    if count is None or method is model or isinstance(model, nn.Module):
        return method
    frame = None if names is None else imported("pandas").DataFrame

    def predict(x: Array) -> Any:
        flat = x.reshape(len(x), -1) if x[0].size == count else x
        return method(flat if frame is None else frame(flat, columns=names))

    predict.__wrapped__ = method  # type: ignore[attr-defined]
    return predict


def prediction_method(model: Any, setup: Setup | None = None) -> Callable[[Any], Any]:
    if isinstance(model, type):
        raise InputError(f"{model.__name__} is a class: pass an instance of it, with its weights loaded")
    if isinstance(model, nn.Module):
        return forward_of(model) if setup is None else module_function(model, setup)
    if (method := estimator_method(model, setup or Setup())) is not None:
        return method
    if not callable(model):
        raise InputError(f"the model is a {type(model).__name__}: give a torch module, an estimator or a function")
    function: Callable[[Any], Any] = model
    return function
