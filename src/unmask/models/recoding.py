"""Give a table's columns the categories, and so the codes, that a booster was trained on."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from unmask.data.cells import folded, is_number
from unmask.data.npz import Array
from unmask.data.table import Column, Table
from unmask.errors import InputError, imported
from unmask.models.categories import Categories, TrainedCategories, trained_categories
from unmask.models.nesting import derives_from, estimators_in

MEND = "give a DataFrame or Parquet file whose columns have the categorical types of training"


@dataclass(frozen=True)
class Recoding:
    """Maps one column's values to a booster's codes. An unseen value becomes missing, as with `astype` in pandas."""

    column: Column
    categories: Any  # a pandas Index

    def codes(self, values: Array) -> Array:
        """The code of each value, or -1 for a value that is empty or no category."""
        distinct, which = np.unique(values, return_inverse=True)
        if self.column.kind == "text":
            cells = [None if np.isnan(value) else self.column.words[int(value)] for value in distinct.tolist()]
        else:
            cells = [None if np.isnan(value) else value for value in distinct.tolist()]
        exact = {str(own): code for code, own in enumerate(self.categories)} if self.column.kind == "text" else {}
        alike = dict[object, list[int]]()
        for code, own in enumerate(self.categories):
            alike.setdefault(_meaning(own), []).append(code)

        def code_of(cell: Any) -> int:
            found = [-1] if cell is None else [exact[str(cell)]] if str(cell) in exact else alike.get(_meaning(cell))
            if found is not None and len(found) > 1:
                raise InputError(
                    f"{cell!r} in column {self.column.name!r} could be any of the model's categories "
                    f"{self.categories[found].tolist()}: list the column under text in the threat, spelt as in training"
                )
            return -1 if found is None else found[0]

        return np.asarray(np.array([code_of(cell) for cell in cells], np.int64)[which])

    def series(self, values: Array) -> Any:
        return imported("pandas").Categorical.from_codes(self.codes(values), self.categories)

    def unseen(self, values: Array) -> Array:
        return np.asarray((self.codes(values) < 0) & ~np.isnan(values))


def recodings(table: Table, trained: TrainedCategories, columns: list[int | None]) -> dict[int, Recoding]:
    """The recodings by table column. `columns` has each booster feature's column, or None where a step makes it."""
    found = {}
    for categories, place in zip(trained.lists, _places(table, trained, columns), strict=True):
        if (at := columns[place]) is None:
            continue
        column, values = table.columns[at], table.values[:, at]
        found[at] = Recoding(column, _recovered(categories, column))
        if 0 < found[at].unseen(values).sum() == (~np.isnan(values)).sum():
            raise InputError(
                f"column {column.name!r} holds none of the categories that the model was trained on, such as "
                f"{found[at].categories[:5].tolist()}: spell its values as in training"
            )
    return found


def column_behind(feature: str, names: list[str]) -> int | None:
    """The position of a booster's feature among the columns' names. A ColumnTransformer prefixes its step's name."""
    known = {folded(name): at for at, name in enumerate(names)}
    return known.get(folded(feature), known.get(folded(feature.rpartition("__")[2])))


def made_by_steps(model: Any, trained: TrainedCategories, plain: Any) -> bool:
    """Whether a pipeline makes a booster's categorical features of the `plain` frame, and passes none on as it is."""
    for part in estimators_in(model):
        if not derives_from(part, "sklearn.pipeline", "Pipeline") or len(part) < 2:
            continue
        if not any(own.names == trained.names for own in trained_categories(part[-1])):
            continue
        try:
            made = part[:-1].transform(plain)
            pairs = [
                (made[name], plain.iloc[:, at])
                for name in (trained.names[own.places[0]] for own in trained.lists)
                if (at := column_behind(name, list(plain.columns))) is not None
            ]
        except Exception:  # the steps may need categories themselves
            return False
        return not any(new.dtype != "category" and new.astype(object).equals(old.astype(object)) for new, old in pairs)
    return False


def _meaning(value: Any) -> object:
    """What is left of a category once it has been through a file, which does not tell 7 from "07"."""
    text = str(value).strip()
    if text.lower() in ("true", "false"):
        return float(text.lower() == "true")
    if text.lstrip("+-").isdecimal() and is_number(text):
        return int(text)  # exact beyond the digits of a float
    return float(text) if is_number(text) else text


def _recovered(categories: Categories, column: Column) -> Any:
    """A feature's categories in training. Where the model has not kept them, they are taken from the column."""
    if categories.values is not None:
        return categories.values
    pandas = imported("pandas")
    typed = isinstance(column.dtype, pandas.CategoricalDtype)
    if typed and categories.stored is None:
        return column.dtype.categories
    for words in (list(column.dtype.categories) if typed else [], sorted(column.words, key=str)):
        if categories.stored_as(words):
            return pandas.Index(words)
    raise InputError(
        f"the model reads column {column.name!r} as categories, but has not kept which had each code: {MEND}"
    )


def _places(table: Table, trained: TrainedCategories, columns: list[int | None]) -> tuple[int, ...]:
    """The feature of each list of categories. LightGBM keeps only their order, so the table has to settle it."""
    if all(len(categories.places) == 1 for categories in trained.lists):
        return tuple(categories.places[0] for categories in trained.lists)
    # For each number of lists placed so far, the two placings that leave the fewest cells unexplained.
    best: list[list[tuple[float, tuple[int, ...]]]] = [[(0, ())], *([] for _ in trained.lists)]
    as_declared = 0.0 if len(trained.declared) == len(trained.lists) else np.inf
    for place, at in enumerate(columns):
        plain = _unlike_numbers(table, at, trained.ranges.get(place))
        coded = [_unlike_categories(table, at, own) if place in own.places else np.inf for own in trained.lists]
        if as_declared < np.inf:
            as_declared += coded[trained.declared.index(place)] if place in trained.declared else plain
        for count in reversed(range(len(best))):
            ways = [(cells + plain, places) for cells, places in best[count]]
            ways += [(cells + coded[count - 1], (*places, place)) for cells, places in best[count - 1] if count]
            best[count] = sorted(way for way in ways if way[0] < np.inf)[:2]
    ways = best[-1]
    if ways and as_declared == ways[0][0]:
        return trained.declared
    if len(ways) == 1 or (ways and ways[0][0] == 0 < ways[1][0]):
        return ways[0][1]
    shown = "; ".join(str(categories.values[:5].tolist()) for categories in trained.lists[:3])
    raise InputError(f"the table does not show which columns had the model's categories ({shown}): {MEND}")


def _unlike_numbers(table: Table, at: int | None, seen: tuple[float, float] | None) -> float:
    """How many cells speak against a column having been plain numbers in training."""
    if at is not None and table.columns[at].kind == "text":
        return np.inf
    if at is None or seen is None:
        return 0
    return float(((table.values[:, at] < seen[0]) | (table.values[:, at] > seen[1])).sum())


def _unlike_categories(table: Table, at: int | None, categories: Categories) -> float:
    """How many cells speak against a column having had these categories."""
    if at is None or table.columns[at].kind == "text":
        return 0
    known = [own for own in map(_meaning, categories.values) if not isinstance(own, str)]
    values = table.values[:, at]
    unseen = ~np.isin(values[~np.isnan(values)], np.array(known, np.float64))
    return np.inf if len(unseen) and unseen.all() else float(unseen.sum())
