"""The typed, versioned contents of uar.json. Accuracies and scores are in percent, as they are published."""

from unmask.record import SCHEMA_VERSION, Finding
from unmask.record.base import Part


class Scale(Part):
    """One distortion's line of the table."""

    symbol: str
    sizes: list[float]  # in the model's units
    ata: list[float]
    pictures: list[str]  # of the first row at each size, against the first model; PNG files in base 64


class Score(Part):
    uar: float
    interval: tuple[float, float]  # 95%, over rows; the table is taken as exact
    accuracies: list[float]
    right: list[str]  # at each size, a 0 or 1 for each row


class ScoredModel(Part):
    name: str
    trained_against: str | None  # "nothing" for an undefended model; None where it is not known
    weights: str | None
    clean_accuracy: float
    scores: dict[str, Score]
    mean_uar: float
    worst_case: list[float]  # at each of the six ranks of size, the rows that are right under every distortion


class UarRecord(Part):
    schema_version: int = SCHEMA_VERSION
    table: str
    comparable: bool  # the table fits the data and the protocol
    recipe: str
    steps: int
    rows: int
    data: str | None
    data_hash: str
    seed: int
    picture: str  # of the first row, untouched
    scales: dict[str, Scale]
    models: list[ScoredModel]
    findings: list[Finding]
    versions: dict[str, str]
