"""Put fused programs in the place of the largest parts of a model that allow it."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import has_torch_function

from unmask.targets.devices import tensors_of
from unmask.targets.fusion.convolution import Convolution
from unmask.targets.fusion.kernels import ByAutograd, Kernel
from unmask.targets.fusion.merging import kernels_of
from unmask.targets.fusion.program import Program
from unmask.targets.fusion.purity import hooks_of, hooks_of_all, is_called_plainly, is_pure
from unmask.targets.fusion.recording import recorded
from unmask.targets.slopes import running_softening

PRODUCTS = {"linear", "matmul", "bmm", "einsum", "scaled_dot_product_attention", "multi_head_attention_forward"}

Place = tuple[nn.Module, torch.Size]  # a part of the model, and the shape of the rows that it is given


class State:
    """All that a part's code can read. The code around it may change that, and the program would not follow."""

    def __init__(self, module: nn.Module) -> None:
        parts = list(module.modules())
        self.settings: list[dict[Any, Any]] = [*hooks_of_all()]
        for part in parts:
            self.settings += [vars(part), part._parameters, part._buffers, part._modules]
            self.settings += [] if part is module else hooks_of(part)
        self.tensors = tensors_of(module)
        self.tensors += [value for part in parts for value in vars(part).values() if isinstance(value, Tensor)]
        self.remembered = [dict(each) for each in self.settings], self._versions()

    def is_unchanged(self) -> bool:
        try:
            return (self.settings, self._versions()) == self.remembered
        except (RuntimeError, ValueError):  # two arrays were compared, so one has been replaced
            return False

    def _versions(self) -> list[tuple[int, int]]:
        return [(tensor._version, tensor.data_ptr()) for tensor in self.tensors]


class Fusion:
    """The programs of a model. It learns them from the first call that is made while it is `installed`."""

    def __init__(self, model: nn.Module, precision: torch.dtype, *, channels_last: bool) -> None:
        self.model, self.precision = model, precision
        self.channels_last = channels_last  # the code after a part can take a result in that layout
        self.programs: dict[Place, tuple[Program, State]] = {}
        self.is_learning = True
        parts = [part for part in model.modules() if any(isinstance(each, nn.Conv2d) for each in part.modules())]
        # Without a cycle, the copies of the weights are freed as soon as the audit ends.
        forward = partial(Fusion._forward, weakref.proxy(self))
        self.forwards = {part: partial(forward, part, part.forward) for part in _pure(parts)}

    @property
    def is_whole(self) -> bool:
        return not self.is_learning and self.model in self.forwards

    def in_place_of_model(self, shape: tuple[int, ...]) -> Program | None:
        """The program that does all that a call of the model does, if there is one."""
        program, state = self.programs.get((self.model, torch.Size(shape)), (None, None))
        if state is None or self.is_learning or any(hooks_of(self.model)) or not is_called_plainly(self.model):
            return None
        with self.installed():
            return program if state.is_unchanged() else None

    @contextmanager
    def installed(self) -> Iterator[None]:
        forwards = self.forwards
        for part, forward in forwards.items():
            vars(part)["forward"] = forward
        try:
            yield
        finally:
            for part in forwards:
                vars(part).pop("forward", None)

    def stop_learning(self) -> None:
        self.is_learning = False
        self.forwards = {part: self.forwards[part] for part, _ in self.programs}
        with self.installed():
            self.programs = {place: (program, State(place[0])) for place, (program, _) in self.programs.items()}

    def _forward(self, part: nn.Module, own: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        x, softening = args[0] if len(args) == 1 and not kwargs else None, running_softening()
        is_watched = has_torch_function(args)  # by a mode that would miss the part's operations
        if type(x) is Tensor and (softening is not None or not is_watched):
            with torch._C.DisableTorchFunction(), _in_full_precision():
                if (program := self._program(part, own, x)) is not None:
                    result = program(x.float(), self.precision, softening)
                    return result if self.channels_last else result.contiguous()
        with nullcontext() if is_watched or softening is None else softening:
            return own(*args, **kwargs)

    def _program(self, part: nn.Module, own: Callable[..., Any], x: Tensor) -> Program | None:
        if x.ndim < 2 or not len(x) or x.dtype not in (torch.float32, self.precision):
            return None
        if self.is_learning and (part, x.shape[1:]) not in self.programs:
            self._learn(part, own, x)
        program, state = self.programs.get((part, x.shape[1:]), (None, None))
        return program if state is not None and state.is_unchanged() else None

    def _learn(self, part: nn.Module, own: Callable[..., Any], x: Tensor) -> None:
        state = State(part)
        with torch._C._EnableTorchFunction():
            operations = recorded(own, x[0].detach().float().contiguous())
        kernels = kernels_of(operations or [])
        if state.is_unchanged() and _is_worth_it(kernels):
            self.programs[part, x.shape[1:]] = Program(kernels), state


def _is_worth_it(kernels: list[Kernel]) -> bool:
    """Products that have no kernel, as those of attention, are faster in the model's own code, which may be cast."""
    others = {kernel.operation.name for kernel in kernels if isinstance(kernel, ByAutograd)}
    return any(isinstance(kernel, Convolution) for kernel in kernels) and others.isdisjoint(PRODUCTS)


def _pure(parts: list[nn.Module]) -> list[nn.Module]:
    """Each part comes before those that it holds, which are pure if it is."""
    known = set[nn.Module]()
    for part in parts:
        if part not in known and is_pure(part):
            known.update(part.modules())
    return [part for part in parts if part in known]


def _in_full_precision() -> Any:
    return torch.autocast("cpu", enabled=False) if torch.is_autocast_enabled("cpu") else nullcontext()
