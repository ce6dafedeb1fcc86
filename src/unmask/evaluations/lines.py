"""Follow an attack's own torch operations, to learn which point it is trying and which line does what."""

import ast
from collections import deque
from collections.abc import Callable, Iterator
from enum import Enum, auto
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from unmask.checks import places
from unmask.checks.places import Place
from unmask.targets.authors import TORCH, author

RECENT = 16  # tensors before a call, among which the attack's point is looked for
FOLLOWED_STEPS = 40  # gradients, within which an attack has surely taken a step
_JOINS = {"add", "sub", "rsub", "addcmul", "lerp"}
_LIMITS = {"clamp", "clip", "min", "max", "minimum", "maximum", "renorm", "clamp_min", "clamp_max"}


class Role(Enum):
    CALL = auto()  # of the model, for a gradient
    SWITCH = auto()  # of the model's mode or an attribute
    LOSS = auto()
    LABELS = auto()  # where they meet the scores
    LOSS_SIGN = auto()
    STEP_SIGN = auto()
    STEP = auto()
    PROJECTION = auto()
    LOOP = auto()
    RETURN = auto()


class Source(Enum):
    """What a tensor was computed from. The later ones take precedence."""

    SCORES = 1
    GRADIENT = 2
    STEP = 3


class Loop(NamedTuple):
    """A `for` over a `range`, and the globals in which that name is looked up."""

    place: Place
    namespace: dict[str, Any]


class Lines(TorchFunctionMode):
    def __init__(self, features: int, bounds: tuple[float, float]) -> None:
        super().__init__()
        self.features, self.bounds = features, bounds
        self.places = dict[Role, Place]()
        self.loop: Loop | None = None
        self.is_paused = False  # while the model or the recorder runs
        self.recent = deque[Tensor](maxlen=RECENT)  # batches of rows that need a gradient, since the last answer
        self._sources = WeakIdKeyDictionary()
        self._iterates = list[Tensor]()
        self._gradients = 0

    def note(self, role: Role) -> None:
        if role not in self.places:
            self.places[role] = places.here()

    def answered(self, scores: Tensor, point: Tensor) -> None:
        """Takes in the model's answer about this point."""
        if scores.requires_grad:
            self.note(Role.CALL)
            self._gradients += 1
            if Role.STEP in self.places:
                self._gradients = FOLLOWED_STEPS + 1
            self._sources[scores] = Source.SCORES
            self._iterates = [point, *self.recent]
        self.recent.clear()

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **kwargs or {})
        if self.is_paused:
            return result
        operands = tree_leaves((args, kwargs))
        tensors = [operand for operand in operands if isinstance(operand, Tensor)]
        for tensor in tensors:
            if tensor.requires_grad and self.is_rows(tensor) and not any(tensor is known for known in self.recent):
                self.recent.append(tensor)
        if 0 < self._gradients <= FOLLOWED_STEPS:
            self._follow(_name(function), operands, tensors, result)
        return result

    def is_rows(self, tensor: Tensor) -> bool:
        return tensor.is_floating_point() and tensor.ndim > 1 and tensor.numel() == len(tensor) * self.features > 0

    def _follow(self, name: str, operands: list[Any], tensors: list[Tensor], result: Any) -> None:
        results = [own for own in tree_leaves(result) if isinstance(own, Tensor) and own.is_floating_point()]
        sources = [self._sources.get(tensor) for tensor in tensors]
        source = Source.GRADIENT if name == "grad" else max(filter(None, sources), key=_precedence, default=None)
        if source is None or not results or name.endswith("_like"):
            return
        if _is_torchs_own():
            self._note_loop()
            return
        is_negated = _negates(name, operands, [own is source for own in sources])
        if source is Source.SCORES:
            if not results[0].requires_grad:
                return
            self._note_loss(name, tensors, is_negated=is_negated)
        elif source is Source.GRADIENT:
            if is_negated:
                self.note(Role.STEP_SIGN)
            if name in _JOINS and any(map(self._is_iterate, tensors)):
                self._note_step()
                source = Source.STEP
        elif name in _LIMITS and not any(isinstance(own, Real) and own in self.bounds for own in operands):
            self.note(Role.PROJECTION)
        for own in results:
            self._sources[own] = source

    def _note_loss(self, name: str, tensors: list[Tensor], *, is_negated: bool) -> None:
        self.note(Role.LOSS)
        if any(tensor.dtype == torch.int64 for tensor in tensors):
            self.note(Role.LABELS)
        if is_negated and name != "sub":  # a difference of scores is a margin
            self.note(Role.LOSS_SIGN)

    def _note_step(self) -> None:
        self.note(Role.STEP)
        self._note_loop()
        if returning := _last_return(self.places.get(Role.LOOP, self.places[Role.STEP])):
            self.places.setdefault(Role.RETURN, returning)

    def _note_loop(self) -> None:
        if self.loop is None and (loop := next(_loops(), None)) is not None:
            self.loop, self.places[Role.LOOP] = loop, loop.place

    def _is_iterate(self, tensor: Tensor) -> bool:
        if not self.is_rows(tensor) or self._sources.get(tensor) is Source.GRADIENT:
            return False
        point, *others = self._iterates
        is_point = tensor.numel() == point.numel() and torch.equal(tensor.flatten(), point.flatten().to(tensor))
        return is_point or any(tensor.data_ptr() == other.data_ptr() for other in others)


def _precedence(source: Source) -> int:
    return source.value


def _name(function: Callable[..., Any]) -> str:
    """One name for `a + b`, `a += b`, `a.add_(b)` and `torch.add(a, b)`."""
    name: str = getattr(function, "__name__", "")
    if name == "__get__":
        name = getattr(getattr(function, "__self__", None), "__name__", "")
    name = name.strip("_")
    return {"iadd": "add", "radd": "add", "isub": "sub", "imul": "mul", "rmul": "mul"}.get(name, name)


def _negates(name: str, operands: list[Any], is_followed: list[bool]) -> bool:
    """Whether the operation turns the sign of the tensor that is followed."""
    if name in ("sub", "subtract"):
        return not is_followed[0]
    has_negative_factor = any(isinstance(operand, Real) and float(operand) < 0 for operand in operands)
    return name in ("neg", "negative", "rsub") or (name in ("mul", "div", "truediv", "add") and has_negative_factor)


def _is_torchs_own() -> bool:
    """Whether an optimiser is running. Its steps are as sound as the loss that it is given."""
    innermost = next(places.frames(), None)
    file = innermost.f_code.co_filename if innermost else ""
    return author(file) == TORCH and "optim" in file


def _loops() -> Iterator[Loop]:
    """The loops over a `range` that are running, from the innermost on."""
    for frame in places.frames():
        if author(file := frame.f_code.co_filename) == TORCH:
            continue
        around = [
            node
            for node in ast.walk(places.syntax(file))
            if isinstance(node, ast.For) and node.lineno < frame.f_lineno <= (node.end_lineno or 0)
        ]
        for node in sorted(around, key=lambda node: -node.lineno):
            if node.lineno > frame.f_code.co_firstlineno and "range(" in ast.unparse(node.iter):
                yield Loop(Place(file, node.lineno), frame.f_globals)


def _last_return(inside: Place) -> Place | None:
    functions = [
        node
        for node in ast.walk(places.syntax(inside.file or ""))
        if isinstance(node, ast.FunctionDef) and node.lineno <= (inside.line or 0) <= (node.end_lineno or 0)
    ]
    innermost = max(functions, key=lambda node: node.lineno, default=None)
    lines = [node.lineno for node in ast.walk(innermost) if isinstance(node, ast.Return)] if innermost else []
    return Place(inside.file, max(lines)) if lines else None
