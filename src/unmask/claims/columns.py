"""Decide what each column of a block holds, and whether attacks run along its rows or its columns."""

import re
from dataclasses import dataclass, field
from itertools import takewhile

from unmask.claims.budgets import budget_in_cell
from unmask.claims.claim import Doubt, clipped
from unmask.claims.context import Context
from unmask.claims.figures import BLANK, count_in, figure_in, has_figure
from unmask.claims.labels import Label, label_of
from unmask.claims.layout import Block
from unmask.claims.roles import Role, role_named
from unmask.claims.vocabulary import NO_ATTACK, mentions

_TRAINING = r"train\w*|defen[cs]\w*|at|free|fast|trades|mart|awp|madry|ours|vanilla"
_MODELS = r"train\w*|defen[cs]\w*|(?<!threat )models?|arch\w*|networks?|backbones?"


@dataclass(eq=False)
class Column:
    heading: tuple[str, ...]  # from the top down
    cells: list[str]
    role: Role = "ignored"
    labels: list[Label] = field(default_factory=list)  # of a column of figures: its headings, the lowest first
    model: tuple[str, ...] = ()  # those of its headings that name a model

    @property
    def title(self) -> str:
        return clipped(" ".join(self.heading))

    @property
    def lowest(self) -> str:
        return self.heading[-1] if self.heading else ""

    @property
    def filled(self) -> list[str]:
        return [cell for cell in self.cells if not BLANK.fullmatch(cell)]

    @property
    def values(self) -> list[float]:
        return [figure.value for cell in self.cells if (figure := figure_in(cell))]

    @property
    def lists_budgets(self) -> bool:
        labels = [label_of(cell) for cell in self.filled]
        return 2 * sum(bool(label.eps) and not label.unknown for label in labels) >= max(len(labels), 1)

    @property
    def is_clean(self) -> bool:
        return next((label.family for label in self.labels if label.family), None) == "clean"

    @property
    def names_attack(self) -> bool:
        return not self.is_clean and any(label.names_attack for label in self.labels)


def columns_of(block: Block, context: Context) -> tuple[list[Column], list[Doubt]]:
    """The columns with their roles. One has the role "attack" only if the rows are attacks."""
    columns = [Column(heading, [row.cells[at] for row in block.rows]) for at, heading in enumerate(block.headings)]
    for at, column in enumerate(columns):
        column.role = _role(column, first=not at)
        column.labels = [label_of(text) for text in reversed(column.heading)] if column.role == "figures" else []
    for role in ("eps", "steps", "test_size"):  # a second one says the same in another unit
        for column in having(columns, role)[1:]:
            column.role = "ignored"
    doubts = _find_attack_column(columns, context)
    for column in having(columns, "method"):
        is_model = role_named(column.lowest) or column in takewhile(_is_label, columns)
        column.role = "model" if is_model and not column.lists_budgets else "setting"
    return columns, doubts


def having(columns: list[Column], *roles: Role) -> list[Column]:
    return [column for column in columns if column.role in roles]


def _is_label(column: Column) -> bool:
    return column.role != "figures"


def _role(column: Column, *, first: bool) -> Role:
    filled, label = column.filled, label_of(column.lowest)
    numeric = bool(filled) and 2 * sum(map(has_figure, filled)) >= len(filled)
    named = role_named(column.lowest)
    if named == "steps" and label.names_attack and numeric and not any(map(count_in, filled)):  # "PGD (steps)"
        return "figures"
    if named == "eps" and any(mentions(r"train\w*", text) for text in column.heading):
        return "model"
    if named and not (numeric and not first and named in ("attack", "norm") and not {*filled} <= {"0", "1", "2"}):
        return "method" if named == "ignored" and first and not numeric and _lists_attacks(column) else named
    fractions = bool(filled) and all(re.fullmatch(r"0|[\d.]+ ?/ ?255", cell) for cell in filled) and {*filled} != {"0"}
    if label.norm and not (label.family or label.unknown) and (first or fractions) and all(map(budget_in_cell, filled)):
        return "eps"
    if first and numeric and not label.says_something:
        return "setting"
    if numeric or (label.metric and label.metric != "other" and not first) or (not filled and label.family):
        return "figures"
    if label.metric == "other" and not (first or column.lists_budgets):
        return "ignored"
    if mentions(r"^attacks?", column.lowest) and not mentions(r"^attack (acc\w*|success)", column.lowest):
        return (
            "attack" if _lists_attacks(column) or any(mentions(NO_ATTACK, cell) for cell in column.cells) else "setting"
        )
    if mentions(_MODELS, column.lowest):
        return "model"
    return "method" if first or _lists_attacks(column) else "setting"


def _lists_attacks(column: Column) -> bool:
    labels = [label_of(cell) for cell in dict.fromkeys(column.cells) if cell]
    named = [label for label in labels if label.family or (label.attacked and not label.unknown)]
    return 2 * len(named) >= len(labels) and any(label.family != "clean" for label in named)


def _find_attack_column(columns: list[Column], context: Context) -> list[Doubt]:
    """FGSM and PGD name attacks, and also the models that were trained against them."""
    figures = having(columns, "figures")
    across = [column for column in figures if column.names_attack]
    stated = next(iter(having(columns, "attack")), None)
    labels = takewhile(_is_label, columns)
    candidates = [column for column in labels if column.role in ("method", "model") and _lists_attacks(column)]
    found = stated or next(iter(having(candidates, "method") or candidates), None)
    for column in having(columns, "attack"):
        column.role = "setting"
    if found is None:
        return []
    clean_row = any(mentions(NO_ATTACK, cell) for cell in found.cells)
    clean_column = any(column.is_clean and mentions(NO_ATTACK, column.title) for column in figures)
    if across:
        only_certified = all(label.family in (None, "certified") for column in across for label in column.labels)
        rows_win = found.role != "model" and not clean_column and (clean_row or bool(stated and _lists_attacks(found)))
        if not (rows_win or (stated and only_certified)):
            found.role = "model"
            sure = clean_column or not _lists_attacks(found) or _says_training(found)
            return [] if sure or any(column.is_clean for column in figures) else [_doubt(found, "models", "attack")]
        found.role = "attack"
        for column in [] if only_certified else figures:
            column.model, column.labels = column.heading, []
        return []
    if found.role == "model":  # "Model" may also head a line of models' names
        says_nothing = not any(label.says_something for column in figures for label in column.labels[:1])
        if mentions(r"train\w*", found.lowest) or not (
            (says_nothing and len(figures) > 1) or _tops_columns(found, figures)
        ):
            return []
    elif not stated and _says_training(found) and not _tops_columns(found, figures):
        return []
    found.role = "attack"
    never_trained_on = any(label_of(cell).names_attack and not mentions("[a-z]?fgsm|pgd", cell) for cell in found.cells)
    introduced = context.mentions(r"attack\w*") and not context.mentions(r"train\w*|defen[cs]\w*")
    if (
        stated
        or never_trained_on
        or introduced
        or _tops_columns(found, figures)
        or (clean_row and len(found.filled) == 2)
    ):
        return []
    return [_doubt(found, "attacks", "training")._replace(scope="across rows")]


def _says_training(column: Column) -> bool:
    cells = [cell for cell in column.cells if not label_of(cell).names_attack]
    return mentions(_MODELS, column.lowest) or any(mentions(_TRAINING, cell) for cell in cells)


def _tops_columns(labels: Column, figures: list[Column]) -> bool:
    """Whether a clean row is mostly above the attacked ones. An undefended model's is below the trained ones."""
    families = [label_of(cell).family for cell in labels.cells]
    if "clean" not in families or any(column.is_clean and mentions(NO_ATTACK, column.title) for column in figures):
        return False
    votes = 0
    for column in figures:
        own = [figure_in(cell) for cell in column.cells]
        if (clean := own[families.index("clean")]) and not any(label.metric == "other" for label in column.labels):
            others = [figure for figure, family in zip(own, families, strict=True) if figure and family != "clean"]
            votes += sum(1 if clean.value >= other.value else -1 for other in others)
    return votes > 0 or any(mentions(r"(no|without) attack", cell) for cell in labels.cells)


def _doubt(column: Column, taken_for: str, other: str) -> Doubt:
    if not column.lowest:
        return Doubt(f'The rows were taken for {taken_for}. To settle it, head their column "Attack" or "Training".')
    own = "attack" if other == "training" else "training"
    return Doubt(
        f'The rows under "{column.title}" were taken for {taken_for}. '
        f'Confirm it with --read "{column.lowest} as {own}", or correct it with --read "{column.lowest} as {other}".'
    )
