"""Read every table in a CSV, XLSX, Markdown or LaTeX file as a grid of text cells."""

import csv
import io
import re
from collections.abc import Iterator
from itertools import groupby, islice
from pathlib import Path

from markdown_it import MarkdownIt

from unmask.data.cells import Grid, Line
from unmask.data.latex import latex_tables
from unmask.data.limits import MOST_CELLS, checked_grids, parsed_grids
from unmask.data.text_files import as_text, delimiter_of, read_bytes
from unmask.data.workbooks import read_workbook
from unmask.errors import InputError

LARGEST_FILE = 20_000_000  # bytes, also after unpacking

_MARKDOWN = MarkdownIt("zero", {"html": True}).enable(["link", "html_inline"])  # no emphasis: * also marks footnotes
# Footnote marks, and the targets of links, which the parser refuses if they have spaces or name a file.
_HIDDEN = re.compile(r"<sup>.{0,20}?</sup>|(?<=\]\()[^)]{0,500}+(?=\))")
_STYLES = re.compile(r"\*\*|__|[`$]|\\(?=[a-z])")  # bold, code and formulas


def read_grids(path: Path) -> list[Grid]:
    raw, source = read_bytes(path, LARGEST_FILE, "give only the table of results", unzip=True), str(path)
    if raw.startswith(b"PK"):
        return checked_grids(read_workbook(path, LARGEST_FILE, MOST_CELLS), source)
    text = as_text(io.BytesIO(raw)).read()
    if "\0" in text:
        raise InputError(f"{path} is not text: save the table as CSV, XLSX, Markdown or LaTeX")
    if "\\begin{" in text or (path.suffix.lower() == ".tex" and "&" in text):
        return latex_tables(text, source)
    return markdown_tables(text, source) or checked_grids([(_csv_lines(text, source), "")], source)


def _csv_lines(text: str, source: str) -> Iterator[Line]:
    try:
        delimiter = delimiter_of([*islice(io.StringIO(text.lstrip("\n")), MOST_CELLS)], skip_spaces=True)
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=delimiter != "\t")
        for row in reader:
            if any(row) and not row[0].lstrip().lower().startswith("sep="):
                yield reader.line_num, [" ".join(cell.split()) for cell in row]
    except csv.Error as error:
        raise InputError(f"{source} is not valid CSV ({error}): check its quotes and its longest cell") from error


def markdown_tables(text: str, source: str) -> list[Grid]:
    """Each table's rows, and as its title the last three lines of prose above it.

    Rows are split here, since the parser's own table rule drops a row's surplus cells without a word, and passes over
    a table whose line of dashes has another width than its heading.
    """
    tables, prose = [], list[str]()
    for has_pipes, group in groupby(enumerate(text.split("\n"), 1), lambda line: "|" in line[1]):
        lines = list(group)
        if not has_pipes:
            prose = [*prose, *filter(None, (line.strip() for _, line in lines))][-3:]
        elif len(lines) > 1 and "-" in lines[1][1] and re.fullmatch(r"[\s|:-]+", lines[1][1]):
            del lines[1]
            tables.append((((number, _markdown_cells(line)) for number, line in lines), " ".join(prose)))
            prose = []
    return parsed_grids(tables, source, _without_markdown)


def _markdown_cells(line: str) -> list[str]:
    line = _HIDDEN.sub("", line).strip().removeprefix("|").removesuffix("|")
    return re.split(r"(?<!\\)\|", line, maxsplit=MOST_CELLS)


def _without_markdown(cell: str) -> str:
    tokens = _MARKDOWN.parseInline(cell)[0].children or []
    pieces = (" " * ("<br" in token.content) if token.type == "html_inline" else token.content for token in tokens)
    return " ".join(_STYLES.sub("", "".join(pieces)).split()).strip("*_")
