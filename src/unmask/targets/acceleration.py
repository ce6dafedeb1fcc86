"""Faster arithmetic for searches: channels last, fused layers, bfloat16 and compilation. The judge uses none of it."""

import copy
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import has_torch_function

from unmask.errors import first_line
from unmask.record import Arithmetic
from unmask.targets.base import Objective, Target, View
from unmask.targets.fusion.parts import Fusion
from unmask.targets.fusion.program import Program
from unmask.targets.model import LARGE_INPUT, ModelTarget
from unmask.targets.objectives import ClosedForm
from unmask.targets.slopes import running_softening
from unmask.targets.stopwatch import in_model

OPTIONS = ("channels_last", "fused", "precision", "compiled")  # of `Arithmetic`, in the order in which they are tried
CHECKED_ROWS, CHECKED_LARGE_ROWS = 7, 2  # fused layers pad 7 rows to 8, so the check covers that
MOST_FUSED_WEIGHTS = 100_000_000  # fused layers hold up to three further copies of each
CACHE_BYTES, LEAST_BATCH = 4 << 20, 3
LEAST_AGREEMENT = 0.98  # the mean cosine between a fast gradient and the model's own


class Accelerated(View):
    """The model in faster arithmetic. Rows whose lead is within its rounding `error` are scored again exactly."""

    def __init__(self, base: ModelTarget, arithmetic: Arithmetic) -> None:
        super().__init__(base)
        self.model, self.arithmetic, self.error = base, arithmetic, 0.0
        self.compiled = torch.compile(base.function, dynamic=True) if arithmetic.compiled else None
        self.backward = torch.bfloat16 if arithmetic.precision == "bfloat16" else torch.float32
        self.fusion: Fusion | None = None
        if arithmetic.fused:
            self.fusion = Fusion(base.model, self.backward, channels_last=arithmetic.channels_last)

    @property
    def is_fused_whole(self) -> bool:
        return self.fusion is not None and self.fusion.is_whole

    def scores(self, x: Tensor) -> Tensor:
        return Target.scores(self, x)

    def scores_like(self, other: Target) -> bool:
        return other in (self, self.model)

    def gradient(self, x: Tensor, objective: Objective) -> tuple[Tensor, Tensor, Tensor]:
        return self._rescored(x, *Target.gradient(self, x, objective))

    def gradients(self, x: Tensor, objectives: Sequence[Objective]) -> tuple[Tensor, Tensor, Tensor]:
        if self.compiled is not None:  # it frees its graph as it walks it
            return Target.gradients(self, x, objectives)
        return self._rescored(x, *self.gradients_of_one_pass(x, objectives))

    def _gradients(
        self, x: Tensor, objectives: Sequence[Objective], part: slice
    ) -> tuple[Tensor, list[Tensor], list[Tensor]]:
        """A whole program and objectives in closed form need no autograd."""
        closed = [each for each in objectives if isinstance(each, ClosedForm)]
        if len(closed) < len(objectives) or (program := self._whole_program(x)) is None:
            return super()._gradients(x, objectives, part)
        rows, values, gradients = x.shape[0], [], []
        self.meter.charge(rows)
        with in_model():
            scores, pull_back = program.forward(x.reshape(rows, *self.model.shape), self.backward, running_softening())
        for objective in closed:
            own, weights = objective.differentiated(scores, part)
            self.meter.charge(0, rows)
            with in_model():
                gradients.append(pull_back(weights).reshape(rows, -1))
            values.append(own)
        return scores, values, gradients

    def _whole_program(self, x: Tensor) -> Program | None:
        if self.fusion is None or not self.model.gives_plain_scores or x.dtype != torch.float32:
            return None
        program = self.fusion.in_place_of_model(self.model.shape)
        return program if program is not None and program.shape == (self.model.reader.width,) else None

    def _rescored(self, x: Tensor, scores: Tensor, values: Tensor, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """A search must not stop at a win that the judge will refuse."""
        if self.error and len(close := (self.criterion.leads(scores) < self.error).nonzero()[:, 0]):
            scores[close] = self.scores(x[close])
        return scores, values, gradient

    def forward(self, x: Tensor) -> Tensor:
        if not x.requires_grad and (program := self._whole_program(x)) is not None:
            self.meter.charge(rows := x.shape[0])
            with in_model():
                return program.forward(x.reshape(rows, *self.model.shape))[0]
        inputs = self.model.shaped(x)
        if self.arithmetic.channels_last and not self.is_fused_whole:
            inputs = inputs.to(memory_format=torch.channels_last)
        # Soft slopes change from step to step, and a single row has a graph of its own: either would compile anew.
        call = self.model.call if self.compiled is None or len(x) == 1 or has_torch_function((x,)) else self.compiled
        # Searches without gradients compare scores that differ in their last digits.
        bfloat16 = self.arithmetic.precision == "bfloat16" and x.requires_grad
        precision = torch.autocast(inputs.device.type, torch.bfloat16) if bfloat16 else nullcontext()
        with in_model(), precision, nullcontext() if self.fusion is None else self.fusion.installed():
            output = call(inputs)
        return self.model.reader.scores(output, x)


def wanted_arithmetic(target: ModelTarget, x: Tensor, precision: str, compiled: bool) -> Arithmetic:
    """Choose the faster arithmetic to try, by a fixed rule and not by timings, so that runs repeat."""
    device = target.device or x.device
    bfloat16 = precision == "bfloat16" or (
        precision == "auto" and x.shape[1] >= LARGE_INPUT and target.dtype == torch.float32 and has_bfloat16(device)
    )
    parts = target.model.modules() if isinstance(target.model, nn.Module) and len(target.shape) == 3 else ()
    # A vision transformer has a single convolution, which is not worth the trial.
    convolves = sum(isinstance(part, nn.Conv2d) for part in parts) >= (2 if target.large else 1)
    has_onednn = device.type == "cpu" and torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled
    has_kernels = bool(has_onednn) and target.dtype == torch.float32
    may_fuse = has_kernels and target.weights <= MOST_FUSED_WEIGHTS and target.decoder is None and not compiled
    return Arithmetic(
        precision="bfloat16" if bfloat16 else "full",
        channels_last=convolves and (bfloat16 or device.type == "cpu"),
        fused=convolves and may_fuse,
        compiled=compiled,
    )


def accelerate(target: ModelTarget, x: Tensor, objective: Objective, wanted: Arithmetic) -> tuple[Target, Arithmetic]:
    """The fastest view that agrees with the model on the rows `x`. If all options together fail, each is tried."""
    view: Target = target
    used, refused = Arithmetic(), {}
    options = [name for name in OPTIONS if getattr(wanted, name) != getattr(used, name)]
    if not options:
        return view, used
    x = x[: min(CHECKED_LARGE_ROWS if target.large else CHECKED_ROWS, target.batch_size)]
    scores, _, gradient = target.gradient(x, objective)
    trial = partial(_checked, target, x, objective, scores, gradient)
    all_together = trial(wanted)
    if isinstance(all_together, Accelerated):
        return all_together, all_together.arithmetic
    for name in options:
        arithmetic = used.model_copy(update={name: getattr(wanted, name)})
        is_all = all(getattr(arithmetic, each) == getattr(wanted, each) for each in OPTIONS)
        outcome = all_together if is_all else trial(arithmetic)
        if isinstance(outcome, Accelerated):
            view, used = outcome, outcome.arithmetic
        else:
            refused[name] = outcome
    return view, used.model_copy(update={"refused": refused})


def _checked(
    target: ModelTarget, x: Tensor, objective: Objective, scores: Tensor, gradient: Tensor, arithmetic: Arithmetic
) -> Accelerated | str:
    """The view in this arithmetic, or why it does not give the model's own `scores` and `gradient`."""
    try:
        faster = Accelerated(target, arithmetic)
        fast_scores, _, fast_gradient = faster.gradient(x, objective)
        if faster.fusion is not None:
            faster.fusion.stop_learning()
        error = float((fast_scores - scores).nan_to_num(0).abs().max())
        exact = torch.allclose(faster.scores(x), scores, 0, float(target.tolerance(scores).max()), equal_nan=True)
    except Exception as failure:
        return f"the model raises {first_line(failure)}"
    agreement = _agreement(fast_gradient, gradient)
    if not exact or agreement < LEAST_AGREEMENT:
        return f"the gradients' cosine is {agreement:.3f}" if exact else "the scores differ"
    if faster.fusion is not None and not faster.fusion.programs:
        faster.fusion = None
    faster.arithmetic = arithmetic.model_copy(update={"agreement": agreement, "fused": faster.fusion is not None})
    faster.error = 8 * error * (arithmetic.precision == "bfloat16")
    return faster


def in_cached_batches(view: Target, x: Tensor) -> Target:
    """The view with batches whose largest activation stays in the CPU's cache, which makes each row cheaper."""
    sizes = [x[0].nbytes]

    def note(module: nn.Module, args: Any, output: Any) -> None:
        sizes.append(output.nbytes if isinstance(output, Tensor) and output.layout == torch.strided else 0)

    with nn.modules.module.register_module_forward_hook(note):
        view.scores(x[:1])
    smaller = copy.copy(view)
    smaller.batch_size = min(view.batch_size, max(LEAST_BATCH, CACHE_BYTES // max(sizes)))
    return smaller


def _agreement(fast: Tensor, own: Tensor) -> float:
    fast, own = fast.double().nan_to_num(0, 0, 0), own.double().nan_to_num(0, 0, 0)
    cosines = torch.where((fast == own).all(1), 1, F.cosine_similarity(fast, own, eps=1e-150))
    return round(float(cosines.mean()), 5)


def has_bfloat16(device: torch.device) -> bool:
    """Whether the hardware has bfloat16. Emulated, it is many times slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    features: dict[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()
    return device.type == "cpu" and bool(features.get("avx512_bf16") or features.get("amx_bf16"))
