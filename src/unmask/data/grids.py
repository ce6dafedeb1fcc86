"""Read every table in a CSV, XLSX, Markdown or LaTeX file as a grid of text cells."""

import csv
import io
from itertools import islice
from pathlib import Path

from unmask.data.cells import Grid
from unmask.data.latex import latex_tables
from unmask.data.limits import MOST_CELLS, CellCount
from unmask.data.markdown import markdown_tables
from unmask.data.text_files import decoded, delimiter_of, read_bytes
from unmask.data.workbooks import read_workbook
from unmask.errors import InputError

LARGEST_FILE = 20_000_000  # bytes, also after unpacking


def read_grids(path: Path) -> list[Grid]:
    raw = read_bytes(path, LARGEST_FILE, "give only the table of results", unzip=True)
    count = CellCount(str(path))
    if raw.startswith(b"PK"):
        sheets = read_workbook(path, LARGEST_FILE, MOST_CELLS)
        return [Grid([count.checked(*line) for line in lines], title) for lines, title in sheets]
    text = decoded(raw)
    if "\0" in text:
        raise InputError(f"{path} is not text: save the table as CSV, XLSX, Markdown or LaTeX")
    if "\\begin{" in text or (path.suffix.lower() == ".tex" and "&" in text):
        return latex_tables(text, str(path))
    return markdown_tables(text, str(path)) or [_read_csv(text, count)]


def _read_csv(text: str, count: CellCount) -> Grid:
    try:
        delimiter = delimiter_of([*islice(io.StringIO(text.lstrip("\n")), MOST_CELLS)], skip_spaces=True)
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=delimiter != "\t")
        lines = [count.checked(reader.line_num, [" ".join(cell.split()) for cell in row]) for row in reader if any(row)]
    except csv.Error as error:
        raise InputError(f"{count.source} is not valid CSV ({error}): check its quotes and its longest cell") from error
    return Grid([(number, cells) for number, cells in lines if not cells[0].lower().startswith("sep=")])
