"""Read Weka's ARFF format as the lines of a table: the names of its attributes, and then its rows."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from unmask.data.cells import Line
from unmask.errors import InputError

_QUOTED = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\""""
_ATTRIBUTE = re.compile(rf"@attribute\s+({_QUOTED}|[^\s{{]+)\s*(\S*)", re.IGNORECASE)
_WEIGHT = r"\{[\d.eE+ -]++\}\s*+(?:%.*)?$"  # of the row in training, for which an audit has no use
_CELL = re.compile(rf" *+({_QUOTED}|(?:(?!{_WEIGHT})[^,\t%])*+) *+(,?\s*+{_WEIGHT}|,|\t|%.*|$)")


def is_arff(head: Iterable[str]) -> bool:
    first = next((line for line in map(str.strip, head) if line and not line.startswith("%")), "")
    return first.lower().startswith("@relation")


def arff_lines(path: Path, lines: Iterable[str]) -> Iterator[Line]:
    numbered = ((number, line.strip()) for number, line in enumerate(lines, 1))
    filled, names = ((number, line) for number, line in numbered if line and line[0] != "%"), list[str]()
    for number, line in filled:
        if line.lower().startswith("@data"):
            yield number, names
            break
        if attribute := _ATTRIBUTE.match(line):
            if attribute[2].lower() == "relational":
                raise InputError(f"line {number} of {path} declares a table within the table: save it flat, as CSV")
            names.append(_unquoted(attribute[1]))
    for number, line in filled:
        if line.startswith("{"):
            raise InputError(f"line {number} of {path} is a sparse row: save the table as dense ARFF, or as CSV")
        yield number, list(_cells(line, f"line {number} of {path}"))


def _cells(line: str, place: str) -> Iterator[str]:
    start = 0
    while True:
        cell = _CELL.match(line, start)
        if cell is None or (cell[1][:1] in ("'", '"') and not re.fullmatch(_QUOTED, cell[1])):
            raise InputError(f"the quotes in {place} do not match: mend that line")
        yield "" if cell[1].strip() == "?" else _unquoted(cell[1].strip())
        if cell[2] not in (",", "\t"):
            return
        start = cell.end()


def _unquoted(word: str) -> str:
    return re.sub(r"\\(['\"\\%])", r"\1", word[1:-1]) if word[:1] in ("'", '"') else word
