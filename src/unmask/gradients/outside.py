"""The lines that a model runs outside torch, where a trace sees no operation, and what each does to the values.

Nothing about the arrays is changed, so NumPy, Pillow and OpenCV behave as ever. A line is read from its source when it
runs, with the values that its names then have.
"""

import ast
import inspect
import linecache
import re
import sys
from collections.abc import Callable, Iterator
from enum import IntEnum
from functools import cache
from types import CodeType, FrameType
from typing import Any, NamedTuple, Self

import numpy as np
from torch import Tensor

from unmask.checks import places
from unmask.checks.places import Place
from unmask.gradients.operations import ROUNDINGS
from unmask.targets.authors import PACKAGE, TORCH, USER, author

MOST_LINES = 200_000  # that are followed; code in pure Python would crawl

_DISCRETE = ROUNDINGS | {"rint", "around", "sign", "digitize", "searchsorted", "floor_divide", "heaviside", "uint8"}
_DISCRETE |= {"argmax", "argmin", "argsort", "argpartition", "bincount", "unique", "mode", "Counter", "median"}
_DISCRETE |= {"median_filter", "medianBlur", "medfilt", "threshold", "imencode", "quantize", "posterize", "greater"}
_DRAWS = {"normal", "standard_normal", "uniform", "randn", "rand", "randint", "integers", "random", "choice", "gauss"}
_DRAWS |= {"binomial", "laplace", "poisson", "permutation", "shuffle", "random_sample", "randrange"}
_CONVERSIONS = {"numpy", "detach", "cpu", "asarray", "array", "tolist", "item", "astype", "copy", "clone", "float"}
_CONVERSIONS |= {"isinstance", "is_tensor", "hasattr", "transpose", "permute", "squeeze", "reshape", "contiguous", "to"}
_HARMLESS = {"softmax", "log_softmax", "expit", "logsumexp"}
_ABOUT_THE_ARRAY = {"shape", "size", "ndim", "dtype", "device"}
_ARRAY_LIBRARIES = {"scipy", "cv2", "PIL", "skimage", "sklearn", "pywt", "librosa"}
_WHOLE_TYPE = re.compile(r"int|bool|byte")


class Effect(IntEnum):
    """In the order in which lines are blamed."""

    DISCRETE = 0  # it rounds, compares, picks or votes
    DRAW = 1
    OPAQUE = 2  # it hands the values to another library


class Line(NamedTuple):
    effect: Effect
    place: Place
    position: int  # how many nodes the trace had when it ran


class Lines:
    """Collects the lines that have some effect, from `follow` until the context ends."""

    def __init__(self, position: Callable[[], int]) -> None:
        self.position = position
        self.seen = list[Line]()
        self._effects = dict[tuple[CodeType, int], Effect | None]()
        self._left = MOST_LINES
        self._is_following = False

    def __enter__(self) -> Self:
        self._debugger = sys.gettrace()
        return self

    def __exit__(self, *error: object) -> None:
        if self._is_following:
            sys.settrace(self._debugger)

    def follow(self, *, running: bool = True) -> None:
        """Goes on from the next call, and in a model that is `running` from its line and those that called it."""
        self._is_following = True
        sys.settrace(self._called)
        for frame in filter(_is_followed, places.frames()) if running else ():
            frame.f_trace = self._ran
            self._ran(frame, "line", None)

    def _called(self, frame: FrameType, event: str, argument: Any) -> Any:
        return self._ran if self._left > 0 and _is_followed(frame) else None

    def _ran(self, frame: FrameType, event: str, argument: Any) -> Any:
        if event == "line":
            self._left -= 1
            if (key := (frame.f_code, frame.f_lineno)) not in self._effects:
                self._effects[key] = _effect(frame)
            if (effect := self._effects[key]) is not None:
                is_own = author(file := frame.f_code.co_filename) == USER  # else the user's line that has led there
                self.seen.append(
                    Line(effect, Place(file, frame.f_lineno) if is_own else places.here(), self.position())
                )
        return self._ran if self._left > 0 else None


def leaving_place() -> Place:
    """The line at which values leave torch. A helper that only converts them is passed over for its caller."""
    callers = [frame for frame in places.frames() if author(frame.f_code.co_filename) == USER]
    if len(callers) > 1 and _only_converts(callers[0].f_code):
        return Place(callers[1].f_code.co_filename, callers[1].f_lineno)
    return places.here()


def _is_followed(frame: FrameType) -> bool:
    file, package = frame.f_code.co_filename, str(frame.f_globals.get("__name__")).partition(".")[0]
    is_plumbing = package == "numpy" or package in _ARRAY_LIBRARIES or package in sys.stdlib_module_names
    return author(file) != TORCH and not file.startswith(str(PACKAGE)) and (author(file) == USER or not is_plumbing)


def _effect(frame: FrameType) -> Effect | None:
    nodes = _expressions(frame.f_code.co_filename).get(frame.f_lineno, [])
    if not nodes:
        return None
    names = frame.f_builtins | frame.f_globals | frame.f_locals
    return min(filter(lambda effect: effect is not None, (_effect_of(node, names) for node in nodes)), default=None)  # type: ignore[type-var]


def _effect_of(node: ast.expr, names: dict[str, Any]) -> Effect | None:
    if not isinstance(node, ast.Call):  # a comparison, or a division to whole numbers
        return Effect.DISCRETE if _reads_arrays(node, names) else None
    name, root = _called_name(node), names.get(ast.unparse(node.func).partition(".")[0])
    package = str(getattr(root, "__name__" if inspect.ismodule(root) else "__module__", "")).partition(".")[0]
    if name in _DRAWS and package != "torch":
        return Effect.DRAW
    if not _reads_arrays(node, names):
        return None
    if name in _DISCRETE or (name == "astype" and node.args and _WHOLE_TYPE.search(ast.unparse(node.args[0]))):
        return Effect.DISCRETE
    return Effect.OPAQUE if package in _ARRAY_LIBRARIES and name not in _HARMLESS else None


def _reads_arrays(node: ast.AST, names: dict[str, Any]) -> bool:
    """Whether the expression takes in the values of something like an array, and not just its size."""
    if isinstance(node, ast.Attribute) and node.attr in _ABOUT_THE_ARRAY:
        return False
    if isinstance(node, ast.Call) and _called_name(node) in ("len", "numpy"):
        return _called_name(node) == "numpy"
    if isinstance(node, ast.Name):
        value = names.get(node.id)
        value = value[0] if isinstance(value, list) and value else value
        is_array = hasattr(type(value), "__array_interface__") and not isinstance(value, np.generic | Tensor)
        return is_array or node.id not in names  # as the variable of a comprehension is not yet
    return any(_reads_arrays(child, names) for child in ast.iter_child_nodes(node))


def _called_name(node: ast.Call) -> str:
    return str(getattr(node.func, "attr", getattr(node.func, "id", "")))


@cache
def _expressions(file: str) -> dict[int, list[ast.expr]]:
    """By line, the calls, comparisons and divisions to whole numbers."""
    found = dict[int, list[ast.expr]]()
    for node in _computing(places.syntax(file)):
        compares = isinstance(node, ast.Compare) and isinstance(node.ops[0], ast.Lt | ast.LtE | ast.Gt | ast.GtE)
        floors = isinstance(node, ast.BinOp) and isinstance(node.op, ast.FloorDiv | ast.RShift)
        if isinstance(node, ast.expr) and (compares or floors or isinstance(node, ast.Call)):
            found.setdefault(node.lineno, []).append(node)
    return found


def _computing(node: ast.AST) -> Iterator[ast.AST]:
    """The nodes, without those that only check the input."""
    yield node
    for child in () if isinstance(node, ast.Assert | ast.Raise) else ast.iter_child_nodes(node):
        if not (isinstance(node, ast.If | ast.While) and child is node.test):
            yield from _computing(child)


@cache
def _only_converts(code: CodeType) -> bool:
    lines = {line for *_, line in code.co_lines() if line}
    nodes = (node for line in lines for node in _expressions(code.co_filename).get(line, []))
    is_read = bool(linecache.getlines(code.co_filename))
    return is_read and all(isinstance(node, ast.Call) and _called_name(node) in _CONVERSIONS for node in nodes)
