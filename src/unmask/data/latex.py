"""Read the tables of a LaTeX file as grids of plain text."""

import re
from collections.abc import Iterator
from functools import lru_cache
from itertools import chain
from typing import Any

from pylatexenc.latexwalker import LatexWalker
from pylatexenc.macrospec import LatexContextDb, MacroSpec

from unmask.data.cells import Grid
from unmask.data.limits import LONGEST_CELL, MOST_CELLS, LazyGrid, parsed_grids
from unmask.errors import InputError

MOST_COLUMNS = 200
MOST_TABLES = 1000

_SYMBOLS = {"pm": "±", "epsilon": "eps", "varepsilon": "eps", "infty": "inf", "ell": "L"} | dict.fromkeys("\\,;!", " ")
_FRACTIONS = dict.fromkeys(("frac", "dfrac", "tfrac", "nicefrac"), 2)
# How many leading arguments of each macro are not text.
_HIDDEN = {"multirow": 2, "multicolumn": 2, "textcolor": 1, "color": 1, "cellcolor": 1, "rowcolor": 1, "rotatebox": 1}
_HIDDEN |= dict.fromkeys(
    ("cite", "citep", "citet", "footnote", "tnote", "label", "ref", "cline", "phantom", "hspace"), 1
)
_CONTEXT = LatexContextDb()
_CONTEXT.add_context_category("cells", [MacroSpec(name, "{" * count) for name, count in (_HIDDEN | _FRACTIONS).items()])

_OPTION = r"(?:\[[^\]]{0,500}+\])"
_BRACES = r"(?<!\\)(?:(\{)|\})"
_NESTED_TABLE = re.compile(r"\\begin\{tabular\}(?:\[\w\])?\{(?:[^{}]++|\{\})*+\}")
_RULES = re.compile(
    rf"^{_OPTION}|\\(?:hline|addlinespace){_OPTION}?"
    rf"|\\(?:top|mid|bottom|cmid)rule{_OPTION}?(?:\([^)]{{0,500}}+\))?(?:\{{[\d -]*\}})?"
)
_HIDDEN_OPTIONS = re.compile(rf"(\\(?:{'|'.join(_HIDDEN)})(?:\{{[^{{}}]*+\}})?)\s*+{_OPTION}+(?=\s*[{{*])")
# Footnote marks, and the signs of formulas and environments, which a cell may leave open.
_NOT_TEXT = re.compile(r"\^(\{)?\\?(?:d?dagger|star|ast|\*)(?(1)\})|(?<!\\)[$^_]|\\[()]|\\(?:begin|end)\b")


def latex_tables(text: str, source: str) -> list[Grid]:
    """Each tabular's rows, with its caption. A file of bare rows counts as one tabular."""
    text = re.sub(r"(?<!\\)%.*", "", text)
    try:
        return parsed_grids([*_tabulars(text, source)] or [(_rows(text, 0, len(text)), "")], source, _plain)
    except RecursionError:
        raise InputError(f"{source} has braces that are nested too deeply: close them") from None


def _tabulars(text: str, source: str) -> Iterator[LazyGrid]:
    end = number = 0
    while begin := re.compile(r"\\begin\{(tabular[xy*]?|longtable|tblr)\}").search(text, end):
        if (number := number + 1) > MOST_TABLES:
            raise InputError(f"{source} has more than {MOST_TABLES:,} tables: give only those of results")
        start = begin.end()
        for _ in range(2 if begin[1][-1] in "xy*" else 1):  # skip the table's width and the formats of its columns
            if argument := re.compile(rf"\s*+{_OPTION}?\s*+\{{").match(text, start):
                start = _closing(text, argument.end(), _BRACES) + 1
        end = _closing(text, start, rf"\\(?:(begin)|end)\{{{re.escape(begin[1])}\}}")
        yield _rows(text, start, end), _caption(text, start, end)


def _closing(text: str, start: int, delimiters: str) -> int:
    """Where the group that is open at `start` closes. The pattern `delimiters` captures only those that open one."""
    depth = 1
    for delimiter in re.compile(delimiters).finditer(text, start):
        if not (depth := depth + (1 if delimiter[1] else -1)):
            return delimiter.start()
    return len(text)


def _caption(text: str, start: int, end: int) -> str:
    opening, closing = text.rfind("\\begin{table", 0, start), text.find("\\end{table", end)
    found = min(opening, closing) >= 0 and re.compile(rf"\\caption\s*{_OPTION}?\{{").search(text, opening, closing)
    rest = text[found.end() : found.end() + LONGEST_CELL] if found else ""
    return _plain(rest[: _closing(rest, 0, _BRACES)])


def _rows(text: str, start: int, end: int) -> Iterator[tuple[int, Iterator[str]]]:
    """The rows of `text[start:end]`, still in LaTeX. A break inside braces, as in \\makecell, ends no row."""
    body = _NESTED_TABLE.sub("{", text[start:end]).replace("\\end{tabular}", "}")
    rows, depth = list[str](), 0
    for piece in re.split(r"\\\\|\\tabularnewline", body, maxsplit=MOST_CELLS):
        is_open = depth > 0 and len(rows[-1]) < 10_000
        rows.append(f"{rows.pop()} {piece}" if is_open else piece)
        depth = depth * is_open + sum(1 if opens else -1 for opens in re.findall(_BRACES, piece))
    line = 1 + text.count("\n", 0, start)
    for row in rows:
        content = _RULES.sub("", row)
        cells = chain.from_iterable(map(_spanned, re.split(r"(?<!\\)&", content, maxsplit=MOST_CELLS)))
        yield line + content.removesuffix(content.lstrip()).count("\n"), cells
        line += row.count("\n")


def _spanned(cell: str) -> list[str]:
    """A cell, once for each column that it spans."""
    span = re.search(r"\\multicolumn\s*\{(\d{1,3})\}", cell)
    return [cell[span.start() :]] * min(int(span[1]), MOST_COLUMNS) if span else [cell]


@lru_cache(16)  # the tabulars of one float share its caption
def _plain(latex: str) -> str:
    latex = _NOT_TEXT.sub("{}", _HIDDEN_OPTIONS.sub(r"\1", latex))
    if re.search(r"[\\{}]", latex):  # most cells are bare numbers, and the parser is slow
        latex = "".join(map(_text, LatexWalker(latex, _CONTEXT).get_latex_nodes()[0]))
    return " ".join(latex.replace("~", " ").split())


def _text(node: Any) -> str:
    if hasattr(node, "nodelist"):
        return "".join(map(_text, node.nodelist))
    if (name := getattr(node, "macroname", None)) is None:
        return str(getattr(node, "chars", " "))
    if name in _FRACTIONS and node.nodeargd:
        return "/".join(map(_text, node.nodeargd.argnlist))
    symbol = _SYMBOLS.get(name, "" if name.isalpha() else name.strip("{}$^"))
    return symbol if name in _HIDDEN else f"{symbol}{node.macro_post_space}"
