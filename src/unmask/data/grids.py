"""Tables of text cells, from CSV, XLSX, Markdown or LaTeX."""

import codecs
import csv
import gzip
import io
import re
import zipfile
import zlib
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from unmask.data.latex import latex_tables
from unmask.errors import InputError, first_line

LARGEST_FILE = 20_000_000  # bytes, also after unpacking
MOST_CELLS = 200_000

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
    if raw.startswith(b"PK"):
        return workbook(path, LARGEST_FILE, MOST_CELLS)
    text = decoded(raw)
    if "\0" in text:
        raise InputError(f"{path} is not text: save the table as CSV, XLSX, Markdown or LaTeX")
    if "\\begin{" in text or (path.suffix.lower() == ".tex" and "&" in text):
        return [Grid(lines, title) for lines, title in latex_tables(text)]
    return _markdown(text) or [_separated(path, text)]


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


def _separated(path: Path, text: str) -> Grid:
    def split(delimiter: str) -> list[Line]:
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=delimiter != "\t")
        return [(reader.line_num, [_tidy(cell) for cell in cells]) for cells in reader]

    def regularity(lines: list[Line]) -> int:
        widths = Counter(len(cells) for _, cells in lines if len(cells) > 1)
        return max(widths.values(), default=0)

    try:
        # Decimal commas make a comma look regular too, so it comes last.
        lines = max(map(split, "\t;|,"), key=regularity)
    except csv.Error as error:
        raise InputError(f"{path} is not valid CSV ({error}): check its quotes") from error
    return Grid([(number, cells) for number, cells in lines if not cells or not cells[0].lower().startswith("sep=")])


def _markdown(text: str) -> list[Grid]:
    """Each table takes the text between it and the table before as its title."""
    grids, prose, block, ruled = [], list[str](), list[Line](), False
    for number, line in enumerate([*text.split("\n"), ""], 1):
        if "|" not in line:
            if ruled:
                grids.append(Grid(block, " ".join(prose[-3:])))
            prose, block, ruled = [*([] if ruled else prose), *filter(None, [line.strip()])], [], False
        elif re.fullmatch(r"[\s|:-]+", line) and "-" in line and len(block) == 1 and not ruled:
            ruled = True
        else:
            plain = re.sub(r"\[([^\]]{0,200})\]\([^)]{0,500}\)", r"\1", line)
            plain = re.sub(r"<br\s*/?>", " ", plain)
            plain = re.sub(r"<sup>.{0,20}?</sup>|</?\w+>|\*\*|__|[`$]|\\(?=[a-z])", "", plain).strip()
            block.append(
                (
                    number,
                    [
                        _tidy(cell).strip("*_")
                        for cell in re.split(r"(?<!\\)\|", plain.removeprefix("|").removesuffix("|"))
                    ],
                )
            )
    return grids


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
