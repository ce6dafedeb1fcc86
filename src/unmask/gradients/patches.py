"""Write a repair as a change to the user's own line, in the form of a diff."""

import ast
import difflib
import linecache
from collections.abc import Callable
from pathlib import PurePath

from unmask.checks.places import Place

Text = Callable[[ast.expr], str]  # gives an expression as it is written in the line


def diff(place: Place, rewrite: Callable[[str], str | None]) -> str | None:
    """A unified diff of the file with this line rewritten, or None if there is none or the result does not compile."""
    old = linecache.getlines(place.file or "")
    if place.file is None or not place.line or place.line > len(old) or not (line := rewrite(old[place.line - 1])):
        return None
    new, name = [*old[: place.line - 1], line, *old[place.line :]], PurePath(place.file).name
    try:
        compile("".join(new), name, "exec")
    except (SyntaxError, ValueError):
        return None
    return "".join(difflib.unified_diff(old, new, name, name, n=1))


def replaced(line: str, replacement: Callable[[ast.expr, Text], str | None]) -> str | None:
    """The line with one expression replaced, or None unless it is a whole statement with exactly one to replace."""
    code = line.strip()
    try:
        tree = ast.parse(code + " pass" * code.endswith(":"))
    except SyntaxError:
        return None
    written = code.encode()  # the offsets count bytes

    def text(node: ast.expr) -> str:
        return written[node.col_offset : node.end_col_offset].decode()

    expressions = (node for node in ast.walk(tree) if isinstance(node, ast.expr))
    found = [(node, new) for node in expressions if (new := replacement(node, text)) is not None]
    if len(found) != 1:
        return None
    ((node, new),) = found
    return line.replace(code, written[: node.col_offset].decode() + new + written[node.end_col_offset :].decode())


def called(node: ast.expr) -> str | None:
    """The name of the function or method that an expression calls."""
    return getattr(node.func, "attr", None) if isinstance(node, ast.Call) else None


def operand(node: ast.expr, text: Text) -> str:
    """The expression in a form that can stand anywhere."""
    return text(node) if isinstance(node, ast.Name | ast.Attribute | ast.Call | ast.Subscript) else f"({text(node)})"
