"""Read and write a table's examples.csv, which holds `row` and then every column of the table."""

import csv
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from unmask.data.cells import unescaped
from unmask.data.npz import Array
from unmask.data.table import Column
from unmask.errors import imported
from unmask.report.evidence import reading_csv, write_csv


@dataclass(frozen=True)
class Lines:
    """A table's examples, as the texts of their cells."""

    kinds: Mapping[str, str]  # of each column
    cells: dict[int, list[str]]  # by row

    def __len__(self) -> int:
        return len(self.cells)

    @property
    def row(self) -> Array:
        return np.array(list(self.cells), np.int64)

    def frame(self) -> Any:
        pandas = imported("pandas")
        series = [pandas.Series(list(self.cells), name="row", dtype=np.int64)]
        for at, (name, kind) in enumerate(self.kinds.items()):
            texts, column = [line[at] for line in self.cells.values()], Column(name, kind)  # type: ignore[arg-type]
            if kind == "text":
                series.append(pandas.Series([text or np.nan for text in texts], name=name, dtype=object))
            else:
                series.append(pandas.Series(column.series(np.array([*map(column.value, texts)], float)), name=name))
        return pandas.concat(series, axis=1)

    def write(self, path: Path) -> None:
        lines: list[list[Any]] = [["row", *self.kinds], *([row, *line] for row, line in self.cells.items())]
        write_csv(path, lines, "\r\n")  # with this ending both kinds of line break are quoted

    @classmethod
    def read(cls, path: Path, kinds: Mapping[str, str]) -> "Lines":
        with reading_csv(path) as file:
            head, *lines = ([*map(unescaped, line)] for line in csv.reader(file) if line)
            cells = {int(line[0]): line[1:] for line in lines}
            if head != ["row", *kinds] or len(cells) < len(lines) or {len(line) for line in lines} - {len(head)}:
                raise ValueError("it needs the table's columns, and at most one line for each row")
            (read := cls(kinds, cells)).frame()
        return read
