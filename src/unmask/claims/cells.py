"""Make a claim of each cell of results, from its column's headings, its row's labels and its section lines."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal, TypeVar
from unicodedata import normalize

from unmask.claims.budgets import budget_in_cell, budget_value, norm_in
from unmask.claims.claim import Claim, Place
from unmask.claims.columns import Column, having
from unmask.claims.figures import BLANK, count_in, figure_in
from unmask.claims.labels import Label, label_of
from unmask.claims.layout import Row, spread
from unmask.claims.vocabulary import WHITE_BOX, Access, Family, Metric, dataset_in, mentions
from unmask.errors import InputError
from unmask.text import quoted

T = TypeVar("T")


@dataclass(frozen=True)
class Defaults:
    """What holds for a cell where the table does not say."""

    dataset: str | None
    norm: str | None
    eps: str | None
    eps_is_sure: bool
    family: Family | None
    access: Access | None
    metric: Metric
    test_size: int | None
    metric_is_forced: bool


@dataclass
class _RowLabels:
    models: list[str] = field(default_factory=list)
    settings: list[str] = field(default_factory=list)  # as printed, where they are not understood
    labels: list[Label] = field(default_factory=list)
    attack: Label | None = None
    dataset: str = ""
    counts: dict[str, int | None] = field(default_factory=dict)


def claims_of(
    columns: list[Column], rows: list[Row], places: list[Place], defaults: Defaults, problems: list[str]
) -> Iterator[Claim]:
    """The claims of one block, with accuracies as printed. What cannot be read is added to `problems`."""
    _fill_blanks(columns)
    figures, settings = having(columns, "figures"), _settings(columns)
    has_clean = any(column.is_clean for column in figures)
    for at, row in enumerate(rows if figures else []):
        place = places[row.position]
        try:
            if row.surplus:
                raise InputError('more cells than the heading: quote cells that hold the separator, such as "93,1"')
            own = _row_labels(settings, at, row)
        except InputError as error:
            problems.append(f"{place} has {error}")
            continue
        for number, column in enumerate(figures):
            cell = column.cells[at]
            repeats_clean = has_clean and own.attack and own.attack.family == "clean" and not column.is_clean
            if figure_in(cell) and not repeats_clean:
                yield from filter(None, [_claim(column, own, cell, defaults, (place, row.position, number))])
            elif not (BLANK.fullmatch(cell) or repeats_clean):
                problems.append(
                    f"{place} has {quoted(cell)} where an accuracy belongs: write a number, or leave it empty"
                )


def _settings(columns: list[Column]) -> list[Column]:
    """The columns that describe rows. An unknown one to the right of the results is more likely a result itself."""
    first = next((at for at, column in enumerate(columns) if column.role == "figures"), 0)
    return [
        column
        for at, column in enumerate(columns)
        if column.role not in ("figures", "ignored")
        and (
            column.role != "setting" or at < first or mentions("seed|run|fold|trial|access|mode|targeted", column.title)
        )
    ]


def _fill_blanks(columns: list[Column]) -> None:
    """A blank label is that of its group. A blank attack is none, unless its row has a budget, a norm or steps."""
    labels = [column for column in _settings(columns) if column.role not in ("classes", "test_size")]
    details = having(labels, "eps", "steps", "norm")
    for at, column in enumerate(labels):
        inner = [*zip(*(other.cells for other in labels[at + 1 :]), strict=True)] or [*range(len(column.cells))]
        if column.role == "attack":
            filled = spread(column.cells, inner if all(column.cells[:1]) else range(len(inner)))
            for row, cell in enumerate(column.cells):
                detailed = any(not BLANK.fullmatch(other.cells[row]) for other in details)
                if BLANK.fullmatch(cell) and not label_of(cell).family:
                    above = filled[row] if not cell and label_of(filled[row]).family != "clean" else ""
                    column.cells[row] = above if detailed else "no attack"
        elif column.role in ("model", "dataset", "source") or (at + 1 < len(labels) and all(column.cells[:1])):
            column.cells = spread(column.cells, inner)


def _row_labels(settings: list[Column], at: int, row: Row) -> _RowLabels:
    own = _RowLabels()
    for column in settings:
        cell = column.cells[at]
        if column.role in ("model", "source"):
            own.models += [f"{column.lowest} {cell}" if figure_in(cell) else cell] * bool(cell)
            source: Access | None = "black-box" if column.role == "source" else None
            own.labels.append(Label(cell, dataset=dataset_in(cell), access=source))
        elif column.role == "attack":
            own.attack = label_of(cell)
        elif BLANK.fullmatch(cell):
            continue
        elif column.role == "dataset":
            own.dataset = cell
            own.labels.append(Label(cell, eps=label_of(cell).eps, norm=label_of(cell).norm))
        elif column.role == "eps":
            own.labels.append(_budget(cell, column))
        elif column.role == "norm":
            own.labels.append(label_of(cell if label_of(cell).says_something else f"l{cell}"))
        elif column.role != "setting":
            if (count := count_in(cell)) is None:
                raise InputError(
                    f"{quoted(cell)} for {column.role.replace('_', ' ')}: write a whole number, or leave it empty"
                )
            own.counts[column.role] = count or None
        elif figure_in(cell) or not (label_of(cell).says_something or label_of(cell).unknown):
            own.labels.append(Label(cell, unknown=frozenset([f"{column.lowest} {cell}".strip()])))
            own.settings.append(f"{column.lowest} {cell}".strip())
        else:
            own.labels.append(label_of(cell))
            own.settings += [cell] * bool(label_of(cell).unknown)
    own.labels += map(label_of, row.sections[::-1])
    own.settings += [text for text in row.sections if label_of(text).unknown]
    return own


def _budget(cell: str, column: Column) -> Label:
    eps, label = budget_in_cell(cell), label_of(cell)
    if eps is None and label.family == "clean":
        eps = "0"
    if eps is None and "=" in cell:  # another parameter, such as the constant of C&W
        return label
    if eps is None:
        raise InputError(f"{quoted(cell)} where a budget belongs: write it like 0.3 or 8/255")
    levels = re.search(r"25[56]", column.title) and "/" not in eps
    return Label(cell, eps=f"{eps}/255" if levels else eps, norm=label.norm or norm_in(column.title))


def _claim(column: Column, row: _RowLabels, cell: str, defaults: Defaults, at: tuple[Place, int, int]) -> Claim | None:
    figure, attack = figure_in(cell), None if column.is_clean else row.attack
    labels = [*filter(None, [attack]), *column.labels, *row.labels]
    named = _first(label for label in labels if label.family) if attack is None or column.names_attack else attack
    metric = _first(label.metric for label in [*column.labels, *filter(None, [attack]), *row.labels])
    if figure is None or metric == "other" or (attack and attack.metric == "other"):
        return None
    stated_eps, steps = (
        _first(label.eps for label in labels),
        row.counts.get("steps") or _first(own.steps for own in labels),
    )
    eps_text = stated_eps or defaults.eps or ""
    eps = budget_value(eps_text)
    family = _family(named, steps, eps, _first(label.access for label in labels) or defaults.access, defaults)
    clean = family == "clean"
    if metric is None or defaults.metric_is_forced:
        own_metric: Metric = "accuracy" if clean and defaults.metric == "success" else defaults.metric
    else:
        own_metric = metric
    norm = _first(label.norm for label in labels) or defaults.norm
    assumed: dict[Literal["metric", "norm", "eps"], bool] = {
        "metric": metric is None,
        "norm": norm is None,
        "eps": not (stated_eps or defaults.eps_is_sure),
    }
    unknown_attack = named is not None and named.family is None
    qualifying = [own for own in labels if own.text not in column.model and not (own is named and unknown_attack)]
    printed = [
        own.text
        for own in column.labels[::-1]
        if own.text not in column.model and (own.family or own.attacked or not own.dataset)
    ]
    return Claim(
        defence=" ".join([*row.models, *row.settings, *column.model]) or "the model",
        dataset=row.dataset or _first(label.dataset for label in labels) or defaults.dataset or "",
        model=tuple(normalize("NFKC", text).casefold().rstrip(".") for text in [*row.models, *column.model]),
        qualifiers=frozenset[str]().union(*(label.unknown for label in qualifying)),
        attack=(attack.text if attack else " ".join(printed) or (named.text if named else "")) or "unnamed attack",
        name=named.name if named else "",
        family=family,
        steps=None if clean else steps,
        norm=None if clean else norm,
        eps=None if clean else eps,
        eps_text="" if clean else eps_text,
        metric=own_metric,
        accuracy=figure.value,
        spread=figure.spread,
        text=cell,
        place=at[0],
        row=at[1],
        column=at[2],
        classes=row.counts.get("classes"),
        test_size=figure.rows or row.counts.get("test_size") or defaults.test_size,
        assumed=frozenset(name for name, holds in assumed.items() if holds),
    )


def _family(
    named: Label | None, steps: int | None, eps: float | None, access: Access | None, defaults: Defaults
) -> Family:
    family = (named.family if named else defaults.family) or "other"
    if family == "clean" or eps == 0:
        return "clean"
    if access == "black-box" and family in (*WHITE_BOX, "other"):
        return "transfer"
    if steps and family in ("single-step", "iterative"):
        return "iterative" if steps > 1 else "single-step"
    return family


def _first(values: Iterable[T | None]) -> T | None:
    return next(filter(None, values), None)
