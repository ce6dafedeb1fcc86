"""What a report says about a table, beyond the figures that every audit has."""

from typing import Any

from unmask.record.base import Part


class Relaxation(Part):
    """The evasions of the detected rows when one kind of constraint is lifted. The attacker cannot send these."""

    name: str
    evaded: int | None  # None where it was not searched
    rate: float | None
    note: str = ""


class FeatureSpace(Part):
    """The evasions when every number may move by a share of its standard deviation. They are not achievable."""

    deviations: float
    evaded: int
    rate: float | None
    factor: float | None  # over the real rate; None if that is 0


class FeatureUse(Part):
    name: str
    examples: int  # that change it
    cost_share: float | None  # of all examples' cost
    median_change: float | None  # None for a category


class Change(Part):
    column: str
    before: str
    after: str
    derived: bool


class SampleRow(Part):
    row: int
    label: str
    answer: str
    cost: float
    changes: list[Change]


class Proofs(Part):
    """How many of the detected rows were evaded or proved safe within the budget."""

    evaded: int
    proved_safe: int
    undecided: int
    proved_cheapest: int  # among the evaded


class TableFigures(Part):
    threat: dict[str, Any]  # the threat file, with the defaults that the data gave
    columns: dict[str, str]  # the kind of each
    other_rows: int  # selected, but not of a class to attack
    proofs: Proofs
    breaches: dict[str, int]  # real rows that break each rule before any change
    relaxations: list[Relaxation] = []
    feature_space: FeatureSpace | None = None
    features_used: list[FeatureUse] = []
    samples: list[SampleRow] = []
