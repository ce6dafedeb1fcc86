"""Tables of text cells, from CSV, XLSX, Markdown or LaTeX."""

import codecs
import csv
import gzip
import io
import re
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from unmask.data.latex import latex_tables
from unmask.data.limits import MOST_CELLS, CellCount, check_cell
from unmask.errors import InputError, first_line

LARGEST_FILE = 20_000_000  # bytes, also after unpacking

Line = tuple[int, list[str]]  # its number in the file, and its cells


@dataclass(frozen=True)
class Grid:
    lines: list[Line]
    title: str = ""  # a caption, heading or sheet name


def read_grids(path: Path) -> list[Grid]:
    try:
        with path.open("rb") as file:
            raw = (gzip.open(file) if file.peek(2)[:2] == b"\x1f\x8b" else file).read(LARGEST_FILE + 1)  # noqa: SIM115
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(f"{path} is a damaged gzip file ({first_line(error)}): save it again") from error
    except OSError as error:
        raise InputError(f"cannot read {path} ({error.strerror}): check the path") from error
    if len(raw) > LARGEST_FILE:
        raise InputError(f"{path} is larger than {LARGEST_FILE:,} bytes: give only the table of results")
    count = CellCount(str(path))
    if raw.startswith(b"PK"):
        sheets = workbook(path, LARGEST_FILE, MOST_CELLS)
        return [Grid([count.checked(*line) for line in sheet.lines], sheet.title) for sheet in sheets]
    text = decoded(raw)
    if "\0" in text:
        raise InputError(f"{path} is not text: save the table as CSV, XLSX, Markdown or LaTeX")
    if "\\begin{" in text or (path.suffix.lower() == ".tex" and "&" in text):
        return [Grid(lines, title) for lines, title in latex_tables(text, count)]
    return _markdown(text, count) or [_separated(path, text, count)]


def decoded(raw: bytes) -> str:
    if raw[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
        text = raw.decode("utf-16", "replace")
    else:
        try:
            text = raw.decode("utf-8-sig")
        except UnicodeError:
            text = raw.decode("cp1252", "replace")
    return re.sub(r"\r\n?", "\n", text)


def _tidy(cell: object) -> str:
    return "" if cell is None else " ".join(str(cell).split())


def _separated(path: Path, text: str, count: CellCount) -> Grid:
    def split(delimiter: str) -> Iterator[Line]:
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=delimiter != "\t")
        return ((reader.line_num, cells) for cells in reader if cells)

    def regularity(delimiter: str) -> int:
        widths = Counter(len(cells) for _, cells in islice(split(delimiter), MOST_CELLS) if len(cells) > 1)
        return max(widths.values(), default=0)

    try:
        # Decimal commas make a comma look regular too, so it comes last.
        delimiter = max("\t;|,", key=regularity)
        lines = [count.checked(number, [*map(_tidy, cells)]) for number, cells in split(delimiter) if any(cells)]
    except csv.Error as error:
        raise InputError(f"{path} is not valid CSV ({error}): check its quotes and its longest cell") from error
    return Grid([(number, cells) for number, cells in lines if not cells[0].lower().startswith("sep=")])


def _markdown(text: str, count: CellCount) -> list[Grid]:
    """Each table takes the text between it and the table before as its title."""
    grids, prose, block, ruled = [], list[str](), list[tuple[int, str]](), False
    for number, line in enumerate([*text.split("\n"), ""], 1):
        if "|" not in line:
            if ruled:
                grids.append(Grid([count.checked(at, _markdown_cells(row)) for at, row in block], " ".join(prose)))
            prose, block, ruled = [*([] if ruled else prose), *filter(None, [line.strip()])][-3:], [], False
        elif len(block) == 1 and not ruled and "-" in line and re.fullmatch(r"[\s|:-]+", line):
            ruled = True
        else:
            block.append((number, line))
    return grids


def _markdown_cells(line: str) -> list[str]:
    plain = re.sub(r"\[([^\]]{0,200}+)\]\([^)]{0,500}+\)", r"\1", line)
    plain = re.sub(r"<br\s*/?>", " ", plain)
    plain = re.sub(r"<sup>.{0,20}?</sup>|</?\w+>|\*\*|__|[`$]|\\(?=[a-z])", "", plain).strip()
    cells = re.split(r"(?<!\\)\|", plain.removeprefix("|").removesuffix("|"), maxsplit=MOST_CELLS)
    return [_tidy(cell).strip("*_") for cell in cells]


def workbook(path: Path, most_bytes: int, most_cells: int, *, tidy: bool = True) -> list[Grid]:
    """If `tidy`, cells are as they are shown; else as they are stored."""
    from openpyxl import load_workbook

    try:
        with zipfile.ZipFile(path) as archive:
            if "[Content_Types].xml" not in archive.namelist():
                raise InputError(f"{path} is a zip archive, and no workbook: unpack it")
            if sum(member.file_size for member in archive.infolist()) > most_bytes:
                raise InputError(f"{path} unpacks to more than {most_bytes:,} bytes: save the table alone, as CSV")
        book = load_workbook(io.BytesIO(path.read_bytes()), read_only=True, data_only=True)
        grids, cells = [], 0
        for sheet in (sheet for sheet in book.worksheets if sheet.sheet_state == "visible"):
            sheet.reset_dimensions()  # a sheet may claim any size
            lines = []
            for number, row in enumerate(sheet.iter_rows(), 1):
                if (cells := cells + max(1, len(row))) > most_cells:
                    raise InputError(f"{path} has more than {most_cells:,} cells: save the table alone, as CSV")
                stored = ["" if cell.value is None else str(cell.value) for cell in row]
                check_cell(f"line {number} of {path}", max(stored, key=len, default=""))
                lines.append((number, [_shown(cell.value, cell.number_format) for cell in row] if tidy else stored))
            grids.append(Grid(lines, sheet.title))
    except InputError:
        raise
    except Exception as error:  # openpyxl raises whatever its XML and zip layers do
        raise InputError(f"{path} is not a readable XLSX file ({first_line(error)}): save it again") from error
    return grids


def has_uncomputed_formulas(path: Path) -> bool:
    """Libraries write formulas without their results, which then read as empty cells."""
    with zipfile.ZipFile(path) as archive:
        sheets = (archive.read(name) for name in archive.namelist() if name.startswith("xl/worksheets/"))
        return any(re.search(rb'(?<!t="str")><f>[^<]*</f>(<v ?/>|<v></v>)?</c>', sheet) for sheet in sheets)


def _shown(value: object, number_format: str | None) -> str:
    if isinstance(value, int | float) and "%" in (number_format or ""):
        return f"{100 * value:.10g}%"
    return _tidy(value)
