"""Call a function, or an attack object of torchattacks, Foolbox, ART or AutoAttack, in one way."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, Self

import torch
from torch import Tensor, nn

from unmask.core.case import Case
from unmask.data.dataset import as_array
from unmask.errors import InputError, imported
from unmask.models.factories import defined, is_code
from unmask.text import quoted

FORMS = "give f(model, x, y) -> x_adv, `file.py:f`, or an attack object of torchattacks, Foolbox or ART"

# The attack, the case, the model, rows in its shape and their labels -> examples.
Caller = Callable[[Any, Case, Any, Tensor, Tensor], Any]


@dataclass(frozen=True)
class ClaimantsAttack:
    name: str
    attack: Any
    settings: dict[str, float]  # of an object
    library: str | None = field(compare=False)

    @classmethod
    def of(cls, given: Any, stubs: Sequence[str] = ()) -> Self:
        if isinstance(given, str) and not is_code(given):
            raise InputError(f"evaluation is {quoted(given)}: {FORMS}")
        attack = defined(given, stubs) if isinstance(given, str) else given
        if isinstance(attack, type):
            raise InputError(f"evaluation is the class {attack.__name__}: give an instance of it")
        packages = (base.__module__.partition(".")[0] for base in type(attack).__mro__)
        library = next((package for package in packages if package in CALLERS), None)
        if library is None and not callable(attack):
            raise InputError(f"evaluation is {quoted(given)}: {FORMS}")
        named = attack.func if isinstance(attack, functools.partial) else attack
        name = given if isinstance(given, str) else getattr(named, "__name__", type(attack).__name__)
        attributes = getattr(attack, "__dict__", {}).items()
        settings = {key: float(value) for key, value in attributes if isinstance(value, Real) and key[0] != "_"}
        return cls(name, attack, settings, library)

    @property
    def seeks_smallest(self) -> bool:
        """Whether it has no budget, so that its users count only those examples that happen to fit theirs."""
        return self.library in ("torchattacks", "art") and "eps" not in self.settings

    def setting(self, names: Sequence[str]) -> str | None:
        """The first of these settings that the object has, with its value."""
        return next((f"{name}={self.settings[name]:.4g}" for name in names if name in self.settings), None)

    def examples(self, case: Case, model: Any, x: Tensor, labels: Tensor) -> Tensor:
        """What the attack returns for these flat rows, as flat rows."""
        shaped = x.reshape(len(x), *case.space.shape).to(case.target.dtype, copy=True)
        caller = CALLERS.get(self.library or "", _function)
        returned = caller(self.attack, case, model, shaped, labels.clone())
        first = returned[0] if isinstance(returned, tuple) and returned else returned
        examples = torch.as_tensor(as_array(first, "what the evaluation returns")) if first is not None else x[:0]
        if examples.numel() != x.numel():
            got = "None" if first is None else f"shape {tuple(examples.shape)}"
            raise InputError(f"the evaluation returned {got}: it must return examples of shape {tuple(shaped.shape)}")
        return examples.to(x).reshape(x.shape)


def _function(attack: Any, case: Case, model: Any, x: Tensor, labels: Tensor) -> Any:
    return attack(model, x, labels)


def _torchattacks(attack: Any, case: Case, model: Any, x: Tensor, labels: Tensor) -> Any:
    return attack(x, labels)


def _foolbox(attack: Any, case: Case, model: Any, x: Tensor, labels: Tensor) -> Any:
    if not isinstance(model, nn.Module):
        raise InputError("a Foolbox attack needs a torch module: give f(model, x, y), which wraps the model for it")
    wrapped = imported("foolbox").PyTorchModel(model, bounds=case.space.extent, device=case.device)
    _, within_budget, _ = attack(wrapped, x, labels, epsilons=case.threat.eps)
    return within_budget


def _art(attack: Any, case: Case, model: Any, x: Tensor, labels: Tensor) -> Any:
    return attack.generate(x=x.cpu().numpy(), y=labels.cpu().numpy())


def _autoattack(attack: Any, case: Case, model: Any, x: Tensor, labels: Tensor) -> Any:
    return attack.run_standard_evaluation(x, labels)


CALLERS: dict[str, Caller] = {
    "torchattacks": _torchattacks,
    "foolbox": _foolbox,
    "art": _art,
    "autoattack": _autoattack,
    "pyautoattack": _autoattack,
}
