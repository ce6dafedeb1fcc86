"""ATA tables: for each distortion, six sizes and the best accuracy that training against it reaches at each."""

import os
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Self

from pydantic import Field, ValidationError, model_validator

from unmask.data.settings import FORMAT_VERSION, Section, explained, read_toml
from unmask.errors import InputError, unknown
from unmask.record.base import Part
from unmask.threats import SMOOTH_THREATS, ArrayThreat

SIZES = 6
SCORED = [name for name in SMOOTH_THREATS if name != "l0"]
PUBLISHED = {path.stem: path for path in sorted(Path(__file__).with_name("published").glob("*.toml"))}


class Reference(Section, Part):
    sizes: list[Annotated[float, Field(gt=0)]] = Field(min_length=SIZES, max_length=SIZES)
    ata: list[Annotated[float, Field(ge=0, le=100)]] = Field(min_length=SIZES, max_length=SIZES)  # in percent

    @model_validator(mode="after")
    def _usable(self) -> Self:
        if any(small >= large for small, large in pairwise(self.sizes)):
            raise ValueError("the sizes must rise")
        if max(self.ata) <= 1:
            raise ValueError("ata must be in percent, and not all 0")
        return self

    def uar(self, accuracies: Sequence[float]) -> float:
        """The UAR of six accuracies in percent. It is a ratio of sums, and can pass 100."""
        return 100 * sum(accuracies) / sum(self.ata)


class AtaTable(Section, Part):
    format_version: int = FORMAT_VERSION
    name: str
    shape: list[int] = Field(min_length=3, max_length=3)  # channels, height, width
    classes: int = Field(ge=2)
    steps: int = Field(ge=1)
    pixel_range: float = Field(default=1, gt=0)  # from black to white, in the sizes that are in pixel units
    distortions: dict[str, Reference] = Field(min_length=1)

    @classmethod
    def read(cls, source: str | os.PathLike[str]) -> "AtaTable":
        if not Path(source).suffix and str(source).lower().replace("-", "") not in PUBLISHED:
            raise unknown("table", source, PUBLISHED)
        entries = read_toml(path := PUBLISHED.get(str(source).lower().replace("-", ""), Path(source)))
        try:
            table = cls.model_validate({"name": path.name, **entries})
        except ValidationError as error:
            raise explained(error, cls, path) from None
        checked(list(table.distortions), SCORED)
        return table

    def threats(self, name: str, span: float) -> list[ArrayThreat]:
        """A distortion at its six sizes, for inputs whose range is `span`."""
        return [sized(name, size, span / self.pixel_range) for size in self.distortions[name].sizes]


def sized(name: str, size: float, pixel_scale: float) -> ArrayThreat:
    kind = SMOOTH_THREATS[name]
    return kind(size * (pixel_scale if kind.unit is None else 1))


def checked(names: Sequence[str], known: Sequence[str]) -> list[str]:
    if isinstance(names, str) or not names:
        raise InputError(f"distortions is {names!r}: give a list of names, such as {known[:2]}")
    for name in names:
        if name not in known and name in SCORED:
            raise InputError(f"the table has no sizes for {name}: calibrate it")
        if name not in known:
            raise unknown("distortion", name, known)
    return list(dict.fromkeys(names))
