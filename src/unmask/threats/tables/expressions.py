"""The language of rules and derived columns. Text becomes a tree of known operations; nothing is run as Python."""

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from unmask.errors import InputError, unknown

DEEPEST = 40
LARGEST = 5000  # operations and operands
FUNCTIONS = {  # the fewest and most arguments
    **dict.fromkeys(["floor", "ceil", "abs", "sqrt", "log", "exp"], (1, 1)),
    **dict.fromkeys(["min", "max"], (2, LARGEST)),
    "where": (3, 3),
}
COMPARISONS = ("<=", ">=", "==", "!=", "<", ">")
CONDITIONS = (*COMPARISONS, "and", "or", "not")
KEYWORDS = ("and", "or", "not", "true", "false", "True", "False")

_TOKEN = re.compile(
    r"""\s*(?:(?P<number>(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?)|(?P<name>[^\W\d]\w*)|`(?P<column>[^`]+)`"""
    r"""|(?P<text>"[^"]*"|'[^']*')|(?P<symbol>\*\*|//|[<>=!]=|[-+*/%<>(),]))"""
)


@dataclass(frozen=True)
class Node:
    op: str  # "number", "text", "column", an operator or a function
    args: tuple["Node", ...] = ()
    value: Any = None

    @cached_property
    def depth(self) -> int:
        return 1 + max((arg.depth for arg in self.args), default=0)

    @cached_property
    def size(self) -> int:
        return 1 + sum(arg.size for arg in self.args)

    @cached_property
    def columns(self) -> frozenset[Any]:
        named = [self.value] if self.op == "column" else []
        return frozenset(named).union(*(arg.columns for arg in self.args))


def number(value: float) -> Node:
    return Node("number", value=float(value))


def parse(text: str, place: str) -> Node:
    """Parses an expression. `place` names its rule or column in a message."""
    try:
        parser = _Parser(text)
        tree = parser.disjunction()
        parser.expect("end")
    except InputError as error:
        raise InputError(f"in {place}, {error}") from None
    return tree


def _tokens(text: str) -> Iterator[tuple[str, str]]:
    text, at = text.rstrip(), 0
    while at < len(text):
        if not (match := _TOKEN.match(text, at)):
            rest = text[at:].lstrip()
            hints = {"=": "compare with ==", "&": "write and", "|": "write or", "^": "write ** for a power"}
            raise InputError(f"{rest[:20]!r} cannot be read: {hints.get(rest[0], 'put an odd column name in `marks`')}")
        kind, at = match.lastgroup or "", match.end()
        word = match[kind]
        yield (word, word) if kind == "symbol" or (kind == "name" and word in KEYWORDS) else (kind, word)
    yield "end", "the end"


class _Parser:
    """A recursive-descent parser with one method for each level of precedence, which is Python's."""

    def __init__(self, text: str) -> None:
        self.tokens, self.nesting = _tokens(text), 0
        self.kind, self.word = next(self.tokens)

    def take(self, *kinds: str) -> str | None:
        if self.kind not in kinds:
            return None
        word = self.word
        self.kind, self.word = next(self.tokens, ("end", "the end"))
        return word

    def expect(self, kind: str) -> None:
        if self.take(kind) is None:
            raise InputError(f"{self.word[:20]!r} comes where {'an operator' if kind == 'end' else repr(kind)} should")

    def nested(self, level: Callable[[], Node]) -> Node:
        self.nesting += 1
        _check(self.nesting, 0)
        tree = level()
        self.nesting -= 1
        return tree

    def series(self, op: str, level: Callable[[], Node]) -> list[Node]:
        parts = [level()]
        while self.take(op):
            parts.append(level())
            _check(0, len(parts))
        return parts

    def disjunction(self) -> Node:
        return _joined("or", self.series("or", lambda: _joined("and", self.series("and", self.negation))))

    def negation(self) -> Node:
        return _node("not", self.nested(self.negation)) if self.take("not") else self.comparison()

    def comparison(self) -> Node:
        left, links = self.sum(), []
        while op := self.take(*COMPARISONS):
            links.append(_node(op, left, left := self.sum()))
            _check(0, len(links))
        return _joined("and", links or [left])

    def sum(self) -> Node:
        terms = [self.product()]
        while op := self.take("+", "-"):
            terms.append(self.product() if op == "+" else _node("minus", self.product()))
            _check(0, len(terms))
        return _joined("+", terms)

    def product(self) -> Node:
        tree = self.signed()
        while op := self.take("*", "/", "//", "%"):
            tree = _node(op, tree, self.signed())
        return tree

    def signed(self) -> Node:
        if op := self.take("+", "-"):
            tree = self.nested(self.signed)
            return tree if op == "+" else number(-tree.value) if tree.op == "number" else _node("minus", tree)
        tree = self.atom()
        return _node("**", tree, self.nested(self.signed)) if self.take("**") else tree

    def atom(self) -> Node:
        if word := self.take("number"):
            if math.isinf(float(word)):
                raise InputError(f"{word[:20]!r} starts a number too large for a float: write a smaller one")
            return number(float(word))
        if word := self.take("true", "false", "True", "False"):
            return number(word.lower() == "true")
        if word := self.take("text"):
            return Node("text", value=word[1:-1])
        if word := self.take("column"):
            return Node("column", value=word)
        if word := self.take("name"):
            return self.call(word) if self.take("(") else Node("column", value=word)
        if not self.take("("):
            raise InputError(f"{self.word[:20]!r} comes where a number, a column or a bracket should")
        tree = self.nested(self.disjunction)
        self.expect(")")
        return tree

    def call(self, name: str) -> Node:
        if name not in FUNCTIONS:
            raise unknown("function", name[:40], FUNCTIONS)
        args, (fewest, most) = self.series(",", lambda: self.nested(self.disjunction)), FUNCTIONS[name]
        self.expect(")")
        if not fewest <= len(args) <= most:
            raise InputError(f"{name} has {len(args)} arguments: give it {fewest}{' or more' * (most > fewest)}")
        return _node(name, *args)


def _node(op: str, *args: Node) -> Node:
    tree = Node(op, args)
    _check(tree.depth, tree.size)
    return tree


def _joined(op: str, parts: list[Node]) -> Node:
    return parts[0] if len(parts) == 1 else _node(op, *parts)


def _check(depth: int, size: int) -> None:
    if depth > DEEPEST:
        raise InputError(f"the nesting is deeper than {DEEPEST} levels: simplify it")
    if size > LARGEST:
        raise InputError(f"there are more than {LARGEST:,} terms: simplify it")
