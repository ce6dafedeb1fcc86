"""Where in the user's code the running operation was called."""

import ast
import linecache
import re
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from pathlib import PurePath
from types import FrameType
from typing import Any

import torch

from unmask.checks.codes import finding
from unmask.record import Finding
from unmask.targets.authors import PACKAGE, TORCH, author, raising_line

_OUR_PARTS = ("gradients", "targets", "engine", "evaluations", "attacks", "provers", "checks")
_OURS = tuple(str(PACKAGE / part) for part in (*_OUR_PARTS, "models/onnx", "models/normalised", "defenses/pipeline"))
_GRAD_SWITCH = re.compile(r"no_grad|inference_mode|set_grad_enabled")


@dataclass(frozen=True)
class Place:
    """A line, or the name of a node or submodule where there is no source."""

    file: str | None = None
    line: int | None = None
    node: str | None = None

    def __str__(self) -> str:
        return f"{PurePath(self.file).name}:{self.line}" if self.file and self.line else self.node or "an unknown line"

    def finding(self, code: str, message: str, **details: str | None) -> Finding:
        source = (linecache.getline(self.file, self.line).strip() or None) if self.file and self.line else None
        return finding(code, message, file=self.file, line=self.line, source=source, node=self.node, **details)


def frames() -> Iterator[FrameType]:
    """The stack frames from the running operation out to the call of the model, without our own."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if not frame.f_code.co_filename.startswith(_OURS):
            yield frame
        elif frame.f_code.co_qualname in ("ModelTarget.call", "returned", "Repaired.run", "ClaimantsAttack.examples"):
            return
        frame = frame.f_back


def stack() -> tuple[tuple[str, int], ...]:
    """The call stack of the running operation, which tells apart even two calls on one line."""
    return tuple((frame.f_code.co_filename, frame.f_lasti) for frame in frames() if _distance(frame) < TORCH)


def here() -> Place:
    """The running line: the innermost of the user's own; failing that, of a library; failing that, of torch."""
    callers = list(frames())
    if not callers:
        return Place()
    frame = min(callers, key=_distance)
    if _distance(frame) == TORCH:  # its own lines say nothing to the user
        modules = (caller.f_locals.get("self") for caller in callers)
        owner = next((type(module).__name__ for module in modules if isinstance(module, torch.nn.Module)), None)
        return Place(node=_place(frame).node or owner)
    return _place(frame)


def of_error(error: BaseException) -> Place:
    """The line at which the model raised this, chosen as `here` chooses."""
    return Place(*raising_line(error) or ())


def where_gradients_stop() -> Place:
    """The `with` line or decorator that switched gradients off, or else the running line."""
    for frame in frames():
        if _distance(frame) < TORCH and (line := _switch_around(frame.f_code.co_filename, frame.f_lineno)):
            return Place(frame.f_code.co_filename, line)
    return here()


def definition(function: Callable[..., Any]) -> Place:
    code = getattr(getattr(function, "func", function), "__code__", None)
    return Place(code.co_filename, code.co_firstlineno) if code else Place(node=type(function).__name__)


def registration(hook: Callable[..., Any]) -> Place:
    """The line that registers a module's backward hook, if its own file has one; else where it is defined."""
    place, name = definition(hook), getattr(hook, "__name__", "")
    pattern = re.compile(rf"register_\w*backward\w*hook\(.*\b{re.escape(name)}\b")
    lines = [number for number, text in enumerate(linecache.getlines(place.file or ""), 1) if pattern.search(text)]
    return replace(place, line=lines[0]) if len(lines) == 1 else place


def _place(frame: FrameType) -> Place:
    file = frame.f_code.co_filename
    if file.startswith("<eval_with_key>"):  # code that torch.fx wrote for a graph: a line assigns one node
        return Place(node=linecache.getline(file, frame.f_lineno).split("=")[0].split(":")[0].strip())
    return Place(file, frame.f_lineno)


def _distance(frame: FrameType) -> int:
    return author(frame.f_code.co_filename)


@cache
def syntax(file: str) -> ast.AST:
    """The file's source, parsed. It is empty where there is none."""
    # A garbage collection can run other code in the middle of a parse. A tracer would then parse that code's file,
    # which Python 3.11 cannot do inside another parse.
    tracer = sys.gettrace()
    sys.settrace(None)
    try:
        return ast.parse("".join(linecache.getlines(file)))
    except SyntaxError:
        return ast.parse("")
    finally:
        sys.settrace(tracer)


@cache
def _switch_around(file: str, line: int) -> int | None:
    switches = [
        switch.lineno
        for node in ast.walk(syntax(file))
        if isinstance(node, ast.With | ast.FunctionDef) and node.lineno <= line <= (node.end_lineno or 0)
        for switch in (
            [item.context_expr for item in node.items] if isinstance(node, ast.With) else node.decorator_list
        )
        if _GRAD_SWITCH.search(ast.unparse(switch))
    ]
    return max(switches, default=None)
