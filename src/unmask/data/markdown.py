"""Read the tables of a Markdown file as grids of plain text."""

import re
from itertools import groupby

from markdown_it import MarkdownIt

from unmask.data.cells import Grid
from unmask.data.limits import MOST_CELLS, CellCount

_PARSER = MarkdownIt("zero", {"html": True}).enable(["link", "backticks", "emphasis", "html_inline"])
# Footnote marks, and the targets of links, which the parser refuses if they have spaces or name a file.
_HIDDEN = re.compile(r"<sup>.{0,20}?</sup>|(?<=\]\()[^)]{0,500}+(?=\))")
_NOT_MARKDOWN = re.compile(r"\*\*|__|[`$]|\\(?=[a-z])")  # marks that pair with none, and those of formulas


def markdown_tables(text: str, source: str) -> list[Grid]:
    """Each table's rows, and as its title the last three lines of prose above it.

    Rows are split here, since the parser's own table rule drops a row's surplus cells without a word, and passes over
    a table whose line of dashes has another width than its heading.
    """
    tables, prose, count = [], list[str](), CellCount(source)
    for has_pipes, group in groupby(enumerate(text.split("\n"), 1), lambda line: "|" in line[1]):
        lines = list(group)
        if not has_pipes:
            prose = [*prose, *filter(None, (line.strip() for _, line in lines))][-3:]
        elif len(lines) > 1 and "-" in lines[1][1] and re.fullmatch(r"[\s|:-]+", lines[1][1]):
            del lines[1]
            tables.append(([count.checked(number, _split(line)) for number, line in lines], " ".join(prose)))
            prose = []
    # Parsing is slow, so it waits until the whole file is known to be within the limits.
    count = CellCount(source)
    return [Grid([count.checked(at, [*map(_plain, cells)]) for at, cells in rows], title) for rows, title in tables]


def _split(line: str) -> list[str]:
    return re.split(r"(?<!\\)\|", line.strip().removeprefix("|").removesuffix("|"), maxsplit=MOST_CELLS)


def _plain(cell: str) -> str:
    tokens = _PARSER.parseInline(_HIDDEN.sub("", cell))[0].children or []
    pieces = (" " * ("<br" in token.content) if token.type == "html_inline" else token.content for token in tokens)
    return " ".join(_NOT_MARKDOWN.sub("", "".join(pieces)).split()).strip("*_")
