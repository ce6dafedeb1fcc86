"""What an expression comes to on rows of a table, and by how much a rule is broken."""

from collections.abc import Callable
from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np

from unmask.data.npz import Array
from unmask.data.table import Table
from unmask.errors import InputError, unknown
from unmask.threats.tables.expressions import COMPARISONS, Node, number

TIE = 1e-6  # by how much equal sides break a strict comparison


def _over(pairwise: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    return lambda *values: reduce(pairwise, values)


OPERATIONS: dict[str, Callable[..., Any]] = {
    "+": _over(np.add), "minus": np.negative, "*": np.multiply, "/": np.divide, "//": np.floor_divide, "%": np.mod,
    "**": np.power, "floor": np.floor, "ceil": np.ceil, "abs": np.abs, "sqrt": np.sqrt, "log": np.log, "exp": np.exp,
    "min": _over(np.minimum), "max": _over(np.maximum), "where": np.where,
    "<": np.less, "<=": np.less_equal, ">": np.greater, ">=": np.greater_equal, "==": np.equal, "!=": np.not_equal,
    "and": _over(np.logical_and), "or": _over(np.logical_or), "not": np.logical_not,
    # Only in the excess of a rule.
    "least": _over(np.fmin), "strict": lambda gap: gap + TIE * (gap >= 0),
    "rounding": lambda a, b: 1e-9 + 1e-12 * np.maximum(np.abs(a), np.abs(b)),
}  # fmt: skip
_OPPOSITES = {"<": ">=", "<=": ">", ">": "<=", ">=": "<", "==": "!=", "!=": "==", "and": "or", "or": "and"}


def evaluate(tree: Node, rows: Array) -> Array:
    """Evaluates a `bound` tree to one number for each row. A condition gives 0 or 1."""

    def value(node: Node) -> Any:
        if not node.args:
            return rows[:, node.value] if node.op == "column" else np.float64(node.value)
        return np.asarray(OPERATIONS[node.op](*map(value, node.args)), np.float64)

    with np.errstate(all="ignore"):
        return np.broadcast_to(value(tree), len(rows))


def bound(tree: Node, table: Table, place: str) -> Node:
    """The tree with positions for its columns' names, and codes for its words."""

    def column(node: Node) -> Node:
        return replace(node, value=table.position(node.value, place))

    def visit(node: Node) -> Node:
        if node.op in ("==", "!="):
            for named, word in (node.args, node.args[::-1]):
                source = table.columns[column(named).value] if named.op == "column" else None
                if source is not None and source.kind == "text" and word.op in ("text", "number"):
                    words = [*map(str, source.words)]
                    spelt = word.value if word.op == "text" else f"{word.value:.15g}"
                    if spelt not in words:
                        raise unknown(f"value of {source.name!r} in {place}:", spelt, words[:50])
                    # As a truth value, so that no word breaks a rule by more than another.
                    return Node("!=", (Node(node.op, (column(named), number(words.index(spelt)))), number(0)))
        if node.op == "text":
            raise InputError(f"in {place}, the text {node.value!r} can only be compared with a text column by == or !=")
        if node.op != "column":
            return replace(node, args=tuple(map(visit, node.args)))
        if (source := table.columns[column(node).value]).kind == "text":
            raise InputError(
                f"in {place}, column {source.name!r} holds text such as {source.words[0] if source.words else ''!r}: "
                "compare it with a word in quotes by == or !=, or mend the cells that are no numbers"
            )
        return column(node)

    return visit(tree)


def conjuncts(tree: Node) -> list[Node]:
    """The conditions that must all hold, with every `not` moved inward."""
    tree = _affirmed(tree)
    return [part for arg in tree.args for part in conjuncts(arg)] if tree.op == "and" else [tree]


def sides(condition: Node) -> list[Node]:
    """Expressions that are at most 0 where the condition holds, and grow as it is broken further."""
    condition = _affirmed(condition)
    op, args = condition.op, condition.args
    if op in ("and", "or"):
        parts = [Node("max", tuple(both)) if len(both := sides(arg)) > 1 else both[0] for arg in args]
        return [Node("max" if op == "and" else "least", tuple(parts))]
    if op == "!=":
        return [Node("where", (condition, number(-1), number(1)))]
    small, large = args[::-1] if op in (">", ">=") else args
    gap = Node("+", (small, Node("minus", (large,))))
    if op == "==":
        return [Node("+", (side, Node("minus", (Node("rounding", args),)))) for side in (gap, Node("minus", (gap,)))]
    return [Node("strict", (gap,)) if op in ("<", ">") else gap]


def _affirmed(tree: Node, *, negated: bool = False) -> Node:
    if tree.op == "not":
        return _affirmed(tree.args[0], negated=not negated)
    if tree.op not in (*COMPARISONS, "and", "or"):
        tree = Node("!=", (tree, number(0)))
    if not negated:
        return tree
    args = tree.args if tree.op in COMPARISONS else tuple(Node("not", (arg,)) for arg in tree.args)
    return Node(_OPPOSITES[tree.op], args)
