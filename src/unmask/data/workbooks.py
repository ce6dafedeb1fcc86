"""Read the visible sheets of an XLSX file as grids of text cells."""

import io
import re
import zipfile
from pathlib import Path

from unmask.data.cells import Grid
from unmask.data.limits import check_cell
from unmask.data.zips import check_stated_sizes, open_zip
from unmask.errors import InputError, refuse_on_error

MOST_LINES = 1 << 20


def read_workbook(path: Path, most_bytes: int, most_cells: int, *, as_shown: bool = True) -> list[Grid]:
    """A grid for each sheet, with its cells as a spreadsheet shows them, or else as they are stored."""
    from openpyxl import load_workbook

    with refuse_on_error(f"{path} is not a readable XLSX file", "save it again"):
        with open_zip(path) as archive:
            if "[Content_Types].xml" not in archive.namelist():
                raise InputError(f"{path} is a zip archive, and no workbook: unpack it")
            if sum(member.file_size for member in archive.infolist()) > most_bytes:
                raise InputError(f"{path} unpacks to more than {most_bytes:,} bytes: save the table alone, as CSV")
            check_stated_sizes(archive)
        book = load_workbook(io.BytesIO(path.read_bytes()), read_only=True, data_only=True)
        grids, cells = [], 0
        for sheet in (sheet for sheet in book.worksheets if sheet.sheet_state == "visible"):
            sheet.reset_dimensions()  # a sheet may claim any size
            lines = []
            for number, row in enumerate(sheet.iter_rows(), 1):
                if (cells := cells + max(1, len(row))) > most_cells:
                    raise InputError(f"{path} has more than {most_cells:,} cells: save the table alone, as CSV")
                if number > MOST_LINES:
                    raise InputError(f"{path} has a line past {MOST_LINES:,}, which no sheet can have: save it again")
                if not row and not as_shown:
                    continue
                texts = ["" if cell.value is None else str(cell.value) for cell in row]
                check_cell(f"line {number} of {path}", max(texts, key=len, default=""))
                lines.append((number, [_shown(cell.value, cell.number_format) for cell in row] if as_shown else texts))
            grids.append(Grid(lines, sheet.title))
    return grids


def has_uncomputed_formulas(path: Path) -> bool:
    """Whether a workbook has formulas without results, as libraries write them. These read as empty cells."""
    with zipfile.ZipFile(path) as archive:
        sheets = (archive.read(name) for name in archive.namelist() if name.startswith("xl/worksheets/"))
        return any(re.search(rb'(?<!t="str")><f>[^<]*</f>(<v ?/>|<v></v>)?</c>', sheet) for sheet in sheets)


def _shown(value: object, number_format: str | None) -> str:
    if isinstance(value, int | float) and "%" in (number_format or ""):
        return f"{100 * value:.10g}%"
    return "" if value is None else " ".join(str(value).split())
