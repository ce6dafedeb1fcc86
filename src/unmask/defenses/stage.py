"""The kinds of stage. Each says what it is given, and what it gives back."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, fields
from numbers import Real
from typing import Any, ClassVar, NamedTuple, get_args

import numpy as np
import torch
from torch import Tensor, nn

from unmask.data.images import Bounds
from unmask.data.limits import check_value
from unmask.errors import InputError, unknown, whole_number
from unmask.record import Phase, StageKind
from unmask.text import quoted

Classify = Callable[[Tensor], Tensor]  # inputs -> logits


class Between(NamedTuple):
    """The limits of a numeric setting, as in `bits: Annotated[int, Between(1, 16)]`."""

    least: float
    most: float = math.inf


@dataclass(frozen=True)
class Stage:
    _: KW_ONLY
    runs: Phase = "inference"

    name: ClassVar[str]
    kind: ClassVar[StageKind]
    rounds_input: ClassVar[bool] = False  # if so, its backward pass is a smooth stand-in

    def __post_init__(self) -> None:
        for name in (field.name for field in fields(self) if field.repr):  # the others hold data
            check_value(f"{name} of {self.name}", getattr(self, name))
        if self.runs not in get_args(Phase):
            raise unknown(f"phase for {self.name}:", self.runs, get_args(Phase))
        if not callable(getattr(self, "function", print)):
            raise InputError(f"the {self.name}'s function cannot be called: give a function or a torch module")
        self.check()
        for field in fields(self):
            left_out = field.default is None and getattr(self, field.name) is None
            match get_args(field.type):
                case (number_type, Between(least, most)) if not left_out:
                    self.require(field.name, least, most, whole=number_type is int)

    def check(self) -> None:
        """Refuses settings that make no sense, beyond the limits that their annotations state."""

    def settings(self) -> dict[str, Any]:
        """The stage's settings as JSON values, with the name in place of anything else."""
        values = {field.name: getattr(self, field.name) for field in fields(self) if field.name != "runs"}
        return {name: _plain(value) for name, value in values.items() if value is not None}

    def require(self, name: str, least: float, most: float = math.inf, *, whole: bool = False) -> None:
        value = getattr(self, name)
        is_number = isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)
        if not is_number or not least <= value <= most or (whole and not isinstance(value, int | np.integer)):
            span = f" from {least:g} to {most:g}" if most < math.inf else f", {least:g} or more" * (least > -math.inf)
            raise InputError(f"{name} of {self.name} is {quoted(value)}: give a {'whole ' * whole}number{span}")
        if whole:
            whole_number(f"{name} of {self.name}", value, int(least))


class InputStage(Stage, ABC):
    kind = "preprocessor"

    @abstractmethod
    def apply(self, x: Tensor, bounds: Bounds) -> Tensor: ...


class OutputStage(Stage, ABC):
    kind = "postprocessor"

    @abstractmethod
    def apply(self, probabilities: Tensor) -> Tensor: ...


class DetectingStage(Stage, ABC):
    """A detector. Without a threshold, it gets the one that rejects `false_positive_rate` of the clean rows."""

    kind = "detector"
    sign: ClassVar[int] = 1  # -1 rejects scores below the threshold
    threshold: float | None
    false_positive_rate: float

    def check(self) -> None:
        self.require("false_positive_rate", 0, 1)
        if self.threshold is not None:
            self.require("threshold", -math.inf)

    @abstractmethod
    def score(self, x: Tensor, logits: Callable[[], Tensor], classify: Classify, bounds: Bounds) -> Tensor:
        """Scores each row. `x` is this stage's input, `classify` the rest of the chain, and `logits` its answer."""


class ModelStage(Stage, ABC):
    kind = "transformer"

    @abstractmethod
    def transform(self, model: nn.Module, prepare: Callable[[Tensor], Tensor]) -> nn.Module:
        """Returns a new model. `prepare` runs the preprocessors of training."""


def called(function: Callable[..., Any], x: Tensor) -> Tensor:
    """Calls a user's function on a tensor. It may answer with a tensor or an array."""
    result = function(x)
    return result if isinstance(result, Tensor) else torch.as_tensor(np.array(result), device=x.device)


def _plain(value: Any) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, list | tuple):
        return [_plain(entry) for entry in value]
    if isinstance(value, Tensor | np.ndarray):
        return f"{len(value)} rows"
    return getattr(value, "__name__", type(value).__name__)
