"""The cells of LaTeX tables, as plain text."""

import re

from unmask.data.limits import LONGEST_CELL, CellCount
from unmask.errors import InputError

_TABULAR = re.compile(r"\\begin\{(tabular[xy*]?|longtable|tblr)\}")
_ROW_END = re.compile(r"\\\\|\\tabularnewline")
_RULE = re.compile(
    r"\\(?:top|mid|bottom|cmid)rule(?:\[[^\]]{0,500}+\])?(?:\([^)]{0,500}+\))?(?:\{[\d -]*\})?"
    r"|\\(?:hline|addlinespace)(?:\[[^\]]{0,500}+\])?"
)
_SYMBOLS = {"pm": "±", "epsilon": "eps", "varepsilon": "eps", "infty": "inf", "ell": "L"}
# How many arguments are not text.
_DROPPED = {"multirow": 2, "textcolor": 1, "color": 1, "cellcolor": 1, "rowcolor": 1, "cline": 1, "label": 1, "ref": 1}
_DROPPED |= {"cite": 1, "citep": 1, "citet": 1, "footnote": 1, "tnote": 1, "phantom": 1, "rotatebox": 1, "hspace": 1}
MOST_COLUMNS = 200
MOST_TABLES = 1000


def latex_tables(text: str, count: CellCount) -> list[tuple[list[tuple[int, list[str]]], str]]:
    """Each tabular as numbered lines of cells, with its caption. Bare rows count as one tabular."""
    text = re.sub(r"(?<!\\)%.*", "", text)
    tables: list[tuple[list[tuple[int, list[str]]], str]] = []
    position = 0
    while begin := _TABULAR.search(text, position):
        if len(tables) == MOST_TABLES:
            raise InputError(f"{count.source} has more than {MOST_TABLES:,} tables: give only those of results")
        start = _after_arguments(text, begin.end(), 2 if begin[1][-1] in "xy*" else 1)
        position = _matching_end(text, start, begin[1])
        tables.append((_rows(text, start, position, count), _caption(text, begin.start(), position)))
    return tables or [(_rows(text, 0, len(text), count), "")]


def _matching_end(text: str, start: int, name: str) -> int:
    depth = 1
    for mark in re.compile(rf"\\(begin|end)\{{{re.escape(name)}\}}").finditer(text, start):
        if not (depth := depth + (1 if mark[1] == "begin" else -1)):
            return mark.start()
    return len(text)


def _group_end(text: str, start: int) -> int:
    """Just past the brace that closes the one at `start`."""
    depth = 0
    for brace in re.compile(r"(?<!\\)[{}]").finditer(text, start):
        if not (depth := depth + (1 if brace[0] == "{" else -1)):
            return brace.end()
    return len(text)


def _after_arguments(text: str, position: int, count: int) -> int:
    for _ in range(count):
        if ahead := re.compile(r"\s*(?:\[[^\]]{0,500}+\]\s*)?([{*])").match(text, position):
            position = _group_end(text, ahead.start(1)) if ahead[1] == "{" else ahead.end()
    return position


def _caption(text: str, start: int, end: int) -> str:
    opening, closing = text.rfind("\\begin{table", 0, start), text.find("\\end{table", end)
    caption = (
        re.compile(r"\\caption\s*(?:\[[^\]]{0,500}+\])?\{").search(text, opening, closing)
        if min(opening, closing) >= 0
        else None
    )
    if not caption:
        return ""
    rest = text[caption.end() - 1 : caption.end() + LONGEST_CELL]
    return _plain(rest[1 : _group_end(rest, 0) - 1])


def _rows(text: str, start: int, end: int, count: CellCount) -> list[tuple[int, list[str]]]:
    rows, number = [], 1 + text.count("\n", 0, start)
    # A break inside a cell, as in \makecell{a \\ b} or a nested tabular, ends no row.
    body = re.sub(r"\\begin\{tabular\}(?:\[\w\])?\{(?:[^{}]++|\{\})*+\}", "{", text[start:end]).replace(
        "\\end{tabular}", "}"
    )
    pending, depth = "", 0
    for piece in _ROW_END.split(body):
        pending += piece + " "
        if (depth := depth + piece.count("{") - piece.count("}")) > 0 and len(pending) < 10_000:
            continue
        content = _RULE.sub("", re.sub(r"^\[[^\]]{0,500}+\]", "", pending))
        first, cells = number + content[: len(content) - len(content.lstrip())].count("\n"), list[str]()
        for cell in re.split(r"(?<!\\)&", content):
            span = re.search(r"\\multicolumn\s*\{(\d{1,3})\}", cell)
            plain = _plain(cell[_after_arguments(cell, span.end(), 1) :] if span else cell)
            cells += count.checked(first, [plain] * (min(int(span[1]), MOST_COLUMNS) if span else 1))[1]
        rows.append((first, cells))
        number, pending, depth = number + pending.count("\n"), "", 0
    return rows


def _plain(text: str) -> str:
    text = re.sub(r"\\(?:[dt]|nice)?frac\s*\{([^{}]*)\}\s*\{([^{}]*)\}", r"\1/\2", text)
    text = re.sub(r"\^\{?\\?(?:dagger|ddagger|star|ast|\*)\}?", "", text)
    pieces, position = [], 0
    while command := re.compile(r"\\([a-zA-Z]+)").search(text, position):
        pieces += [text[position : command.start()], _SYMBOLS.get(command[1], "")]
        position = _after_arguments(text, command.end(), _DROPPED.get(command[1], 0))
    plain = re.sub(r"\\[,;! ]|~", " ", "".join(pieces) + text[position:])
    return " ".join(re.sub(r"\\([%&_#])|[{}$^_\\]", lambda found: found[1] or "", plain).split())
