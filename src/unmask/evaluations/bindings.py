"""The variables of a running attack, so that a wrong value can be traced to the line that sets it."""

import ast
from collections.abc import Iterator
from numbers import Real
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from unmask.checks import places
from unmask.checks.places import Place
from unmask.targets.authors import USER, author


class Binding(NamedTuple):
    value: float | Tensor | nn.Module  # a tensor has one whole number for each row, as labels do
    place: Place


def bindings() -> list[Binding]:
    """What the user's own running functions have assigned or read from their files, from the outermost on."""
    frames = [frame for frame in places.frames() if author(frame.f_code.co_filename) == USER]
    return [binding for frame in reversed(frames) for binding in _of_frame(frame)]


def _of_frame(frame: FrameType) -> Iterator[Binding]:
    code = frame.f_code
    module = places.syntax(code.co_filename)
    inside = (node for node in ast.walk(module) if code.co_firstlineno <= getattr(node, "lineno", 0) <= frame.f_lineno)
    at_top = (node for statement in getattr(module, "body", ()) if _assigns(statement) for node in ast.walk(statement))
    read = {name: frame.f_globals.get(name) for name in code.co_names}
    for nodes, values in ((inside, frame.f_locals), (at_top, read)):
        stored = [node for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)]
        last_lines = {node.id: node.lineno for node in sorted(stored, key=lambda node: node.lineno)}
        for name, line in last_lines.items():
            if (value := _kept(values.get(name))) is not None:
                yield Binding(value, Place(code.co_filename, line))


def _assigns(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Assign | ast.AnnAssign | ast.AugAssign)


def _kept(value: Any) -> float | Tensor | nn.Module | None:
    if isinstance(value, Tensor):
        return value.clone() if value.dtype == torch.int64 and value.ndim == 1 else None
    if isinstance(value, Real) and not isinstance(value, bool):
        return float(value)
    return value if isinstance(value, nn.Module) else None
