"""Read the tables of a LaTeX file as grids of plain text."""

import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

from pylatexenc.latexwalker import LatexWalker
from pylatexenc.macrospec import LatexContextDb, MacroSpec, SpecialsSpec

from unmask.data.cells import Grid, Line
from unmask.data.limits import LONGEST_CELL, CellCount
from unmask.errors import InputError

MOST_COLUMNS = 200
MOST_TABLES = 1000

_SYMBOLS = {"pm": "±", "epsilon": "eps", "varepsilon": "eps", "infty": "inf", "ell": "L"}
_ROW_ENDS = ("\\", "tabularnewline")
_FRACTIONS = ("frac", "dfrac", "tfrac", "nicefrac")
# How many leading arguments of each macro are not text.
_HIDDEN = {"multirow": 2, "textcolor": 1, "color": 1, "cellcolor": 1, "rowcolor": 1, "cline": 1, "label": 1, "ref": 1}
_HIDDEN |= {"cite": 1, "citep": 1, "citet": 1, "footnote": 1, "tnote": 1, "phantom": 1, "rotatebox": 1, "hspace": 1}
_HIDDEN |= {"multicolumn": 2}
_CONTEXT = LatexContextDb()
_CONTEXT.add_context_category(
    "tables",
    macros=[MacroSpec(name, "{" * count) for name, count in (_HIDDEN | dict.fromkeys(_FRACTIONS, 2)).items()],
    specials=[SpecialsSpec("&")],
)

_OPTION = r"(?:\[[^\]]{0,500}+\])"
_TABULAR = re.compile(r"\\begin\{(tabular[xy*]?|longtable|tblr)\}")
_SPAN = re.compile(r"\\multicolumn\s*\{(\d{1,3})\}")
# The parser reads on to the end of the text for a bracket, a $ or an environment that is not closed, so these go first.
_REWRITES = {
    rf"\\(?:top|mid|bottom|cmid)rule{_OPTION}?(?:\([^)]{{0,500}}+\))?(?:\{{[\d -]*\}})?": "",
    rf"\\(?:hline|addlinespace){_OPTION}?": "",
    rf"(\\(?:\\|tabularnewline|{'|'.join(_HIDDEN)})){_OPTION}+": r"\1 ",
    r"\^\{\\?(?:d?dagger|star|ast|\*)\}|\^\\?(?:d?dagger|star|ast|\*)": "",  # footnote marks
    r"\\begin\{tabular\}(?:\[\w\])?\{(?:[^{}]++|\{\})*+\}": "{",  # a table inside a cell
    r"\\end\{tabular\}": "}",
    r"(?<![^\\]\\)\$|\\(?:begin|end)\b": "{}",
}


def latex_tables(text: str, source: str) -> list[Grid]:
    """Each tabular's rows, with its caption. A file of bare rows counts as one tabular."""
    text = re.sub(r"(?<!\\)%.*", "", text)
    tables, count = [*_tabulars(text, source)] or [(0, len(text), 0)], CellCount(source)
    # Parsing is slow, so a rough split first shows that the whole file is within the limits.
    for start, end, _ in tables:
        line = 1 + text.count("\n", 0, start)
        for cell in re.split(r"(?<!\\)&|\\\\|\\tabularnewline", text[start:end]):
            count.checked(line + cell.removesuffix(cell.lstrip()).count("\n"), [cell] * _width(cell))
            line += cell.count("\n")
    count = CellCount(source)
    try:
        return [
            Grid([count.checked(*row) for row in _rows(text, start, end, arguments)], _caption(text, start, end))
            for start, end, arguments in tables
        ]
    except RecursionError:
        raise InputError(f"{source} has braces that are nested too deeply: close them") from None


def _tabulars(text: str, source: str) -> Iterator[tuple[int, int, int]]:
    """Where each outermost tabular's contents start and end, and how many arguments they begin with."""
    end = number = 0
    while begin := _TABULAR.search(text, end):
        if (number := number + 1) > MOST_TABLES:
            raise InputError(f"{source} has more than {MOST_TABLES:,} tables: give only those of results")
        depth, end = 1, len(text)
        for mark in re.compile(rf"\\(begin|end)\{{{re.escape(begin[1])}\}}").finditer(text, begin.end()):
            if not (depth := depth + (1 if mark[1] == "begin" else -1)):
                end = mark.start()
                break
        yield begin.end(), end, 2 if begin[1][-1] in "xy*" else 1


def _walker(latex: str) -> Any:
    for pattern, replacement in _REWRITES.items():
        latex = re.sub(pattern, replacement, latex)
    return LatexWalker(latex, _CONTEXT, tolerant_parsing=True)


def _caption(text: str, start: int, end: int) -> str:
    opening, closing = text.rfind("\\begin{table", 0, start), text.find("\\end{table", end)
    found = min(opening, closing) >= 0 and re.compile(rf"\\caption\s*{_OPTION}?(?=\{{)").search(text, opening, closing)
    return _first_group(text[found.end() : min(closing, found.end() + LONGEST_CELL)]) if found else ""


@lru_cache(1)  # the tabulars of one float share its caption
def _first_group(latex: str) -> str:
    return _plain([_walker(latex).get_latex_braced_group(0)[0]])


def _rows(text: str, start: int, end: int, arguments: int) -> Iterator[Line]:
    """The rows of `text[start:end]`. A line break inside braces, as in \\makecell{a \\\\ b}, ends no row."""
    walker, position = _walker(text[start:end] + " \\\\"), 0
    for _ in range(arguments):
        if ahead := re.compile(rf"\s*{_OPTION}?\s*(?=\{{)").match(walker.s, position):
            position = sum(walker.get_latex_braced_group(ahead.end())[1:])
    first_line, cells, nodes = text.count("\n", 0, start), list[str](), list[Any]()
    for node in walker.get_latex_nodes(position)[0]:
        if (name := getattr(node, "macroname", None)) == "multicolumn":
            nodes = [node]
        elif node.latex_verbatim() != "&" and name not in _ROW_ENDS:
            nodes.append(node)
        else:
            cells += [_plain(nodes)] * _width(nodes[0].latex_verbatim() if nodes else "")
            nodes = []
        if name in _ROW_ENDS:
            content_start = node.pos - len(walker.s[position : node.pos].lstrip())
            yield first_line + walker.pos_to_lineno_colno(content_start)[0], cells
            cells, position = [], node.pos + node.len


def _width(cell: str) -> int:
    """How many columns a cell spans."""
    return min(int(span[1]), MOST_COLUMNS) if (span := _SPAN.search(cell)) else 1


def _plain(nodes: Sequence[Any]) -> str:
    return " ".join("".join(map(_text, nodes)).split())


def _text(node: Any) -> str:
    if hasattr(node, "nodelist"):
        return "".join(map(_text, node.nodelist))
    if (name := getattr(node, "macroname", None)) is None:
        return re.sub(r"[\^_]", "", getattr(node, "chars", " ")).replace("~", " ")
    if name in _FRACTIONS and node.nodeargd:
        return "/".join(map(_text, node.nodeargd.argnlist))
    if name in (*_ROW_ENDS, *",;!~"):
        return " "
    symbol = _SYMBOLS.get(name, "") if name.isalpha() else name.strip("{}$^")
    return symbol if name in _HIDDEN else f"{symbol}{node.macro_post_space}"
