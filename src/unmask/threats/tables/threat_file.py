"""The TOML file that says what an attacker can do to a row."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import ConfigDict, Field, ValidationError, model_validator

from unmask.data.cells import folded
from unmask.data.settings import Section, explained, read_toml, unversioned
from unmask.errors import InputError
from unmask.text import quoted
from unmask.threats.base import budget
from unmask.threats.tables.expressions import CONDITIONS, Node, parse

Value = bool | int | float | str
NUMERIC = ("integer", "real")


class Feature(Section):
    model_config = ConfigDict(frozen=True)

    type: Literal["integer", "real", "category", "one-hot"]
    direction: Literal["both", "increase", "decrease"] = "both"
    cost: float | None = Field(default=None, ge=0, allow_inf_nan=False)  # of a unit, or of another category
    fixed_cost: float | None = Field(default=None, ge=0, allow_inf_nan=False)  # of any change at all
    min: float = -math.inf
    max: float = math.inf
    max_change: float = Field(default=math.inf, ge=0)
    values: list[Value] | None = Field(default=None, min_length=1)
    columns: list[str] = []

    @model_validator(mode="after")
    def _fitting(self) -> Self:
        odd = {"values", "columns"} if self.type in NUMERIC else {"direction", "min", "max", "max_change"}
        odd |= {"columns"} if self.type == "category" else set()
        if stray := sorted(odd & self.model_dump(exclude_defaults=True).keys()):
            raise ValueError(f"{stray[0]} does not go with type {self.type}")
        if not self.min <= self.max or self.min == math.inf or self.max == -math.inf:
            raise ValueError("min must be at most max")
        if self.type == "one-hot" and len(set(self.columns)) < 2:
            raise ValueError("a one-hot group needs two or more columns")
        return self


class ThreatFile(Section):
    model_config = ConfigDict(frozen=True)

    label: str | list[str] | None = None  # several for a model with several outputs
    evade: Value | list[Value] | None = None
    goal: Value | None = None
    ignore: list[str] = []
    text: list[str] = []
    missing: dict[str, list[str]] = {}  # the words that stand for a missing cell, by column
    decimal: Literal[".", ","] | None = None
    sheet: str | None = None
    columns: list[str] = []
    rules: list[str] = []
    default_cost: float = Field(default=1.0, ge=0, allow_inf_nan=False)
    feature_space: float = Field(default=0.5, gt=0, allow_inf_nan=False)
    features: dict[str, Feature] = {}
    derived: dict[str, str] = {}

    @classmethod
    def checked(cls, entries: Mapping[str, Any], source: str) -> "ThreatFile":
        try:
            file = cls.model_validate(dict(entries))
        except ValidationError as error:
            raise explained(error, cls, source) from None
        if not file.features:
            raise InputError(f"{source} lets nothing change: list the columns that can under [features]")
        file.parsed_rules(), file.parsed_derived()  # these refuse bad expressions
        return file

    @property
    def label_columns(self) -> list[str]:
        return [self.label] if isinstance(self.label, str) else self.label or []

    def parsed_rules(self) -> dict[str, Node]:
        trees = {text: parse(text, f"the rule {text[:80]!r}") for text in self.rules}
        for text, tree in trees.items():
            if tree.op not in CONDITIONS:
                raise InputError(f"the rule {text[:80]!r} is no condition: compare two things, as in a <= b")
        return trees

    def parsed_derived(self) -> dict[str, Node]:
        """The formula of each derived column, after those of the columns that it reads."""
        trees = {name: parse(text, f"the derived column {name!r}") for name, text in self.derived.items()}
        names = {folded(name): name for name in trees} | {name: name for name in trees}
        reads = {
            name: sorted({names.get(read, names.get(folded(read), "")) for read in tree.columns} - {""})
            for name, tree in trees.items()
        }
        try:
            return {name: trees[name] for name in TopologicalSorter(reads).static_order()}
        except CycleError as error:
            raise InputError(f"derived columns form a cycle, {' → '.join(error.args[1])}: break it") from None


@dataclass(frozen=True)
class TableThreat:
    """The changes that a threat file allows, at a total cost of at most `eps`.

    `file` is the path of the TOML file, or a dict with its contents.
    """

    file: str | os.PathLike[str] | Mapping[str, Any]
    eps: float
    _contents: ThreatFile = field(init=False, repr=False)

    name = "table"

    def __post_init__(self) -> None:
        if isinstance(self.file, Mapping):
            contents = ThreatFile.checked(unversioned(self.file, "the threat"), "the threat")
        elif isinstance(self.file, str | os.PathLike):
            contents = ThreatFile.checked(read_toml(Path(self.file)), str(self.file))
        else:
            raise InputError(f"file is {quoted(self.file)}: give the threat file's path, and then the budget")
        object.__setattr__(self, "_contents", contents)
        object.__setattr__(self, "eps", budget(self.eps))
