"""The TOML file that describes an HTTP endpoint."""

from pathlib import Path
from typing import Any, Literal, Self

from pydantic import ConfigDict, Field, ValidationError, field_validator, model_validator

from unmask.data.classes import LONGEST_NAME
from unmask.data.settings import Section, explained, read_toml
from unmask.errors import LARGEST_COUNT

LONGEST_WAIT = 1e9  # seconds; sockets and sleep overflow not far above


class Request(Section):
    format: Literal["tensor", "records", "image"]
    field: str = ""  # where the rows go: a dotted path in the JSON, or the name of the form's file
    batch: int | None = Field(default=None, ge=1, le=LARGEST_COUNT)  # rows in a list; None sends one row, in no list
    columns: list[str] = []
    send: Literal["form", "raw", "base64"] = "form"
    extra: dict[str, Any] = {}

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if (self.format == "records") != bool(self.columns):
            raise ValueError('columns go with format = "records", which needs them')
        if self.format == "image" and self.send == "raw" and (self.batch or self.extra):
            raise ValueError("a raw upload is one image and nothing else")
        if self.extra and not self.field and not (self.format == "records" and self.batch is None):
            raise ValueError("extra needs a field for the rows")
        return self


class Reply(Section):
    scores: str | None = None
    label: str | None = None
    classes: list[int] | list[str] | None = None
    rejected: str | None = None  # the place of a flag
    reject_label: int | str | None = None
    reject_status: list[int] = []

    @field_validator("classes")
    @classmethod
    def _named_once(cls, classes: list[int] | list[str]) -> list[int] | list[str]:
        names = [*map(str, classes)]
        if not "".join(names).strip() or len(set(names)) < len(names):
            raise ValueError("list each class once, or leave classes out")
        if max(map(len, names)) > LONGEST_NAME:
            raise ValueError(f"shorten the names of more than {LONGEST_NAME:,} characters")
        return classes

    @model_validator(mode="after")
    def _one_answer(self) -> Self:
        if (self.scores is None) == (self.label is None):
            raise ValueError("give the place of either scores or label")
        if self.reject_label is not None and self.label is None:
            raise ValueError("reject_label goes with label")
        return self

    @property
    def rejects(self) -> bool:
        return self.rejected is not None or self.reject_label is not None or bool(self.reject_status)


class Limits(Section):
    model_config = ConfigDict(allow_inf_nan=False)

    timeout: float = Field(default=30, gt=0, le=LONGEST_WAIT)  # seconds for a whole request
    retries: int = Field(default=5, ge=0)
    backoff: float = Field(default=0.5, ge=0)  # seconds before the first retry; it then doubles
    longest_wait: float = Field(default=300, gt=0, le=LONGEST_WAIT)
    rate: float | None = Field(default=None, ge=1 / LONGEST_WAIT)  # requests a second
    reply_megabytes: float = Field(default=64, gt=0)


class EndpointFile(Section):
    url: str
    headers: dict[str, str] = {}
    ca_file: str | None = None
    request: Request
    reply: Reply
    limits: Limits = Limits()

    @model_validator(mode="after")
    def _one_row_a_status(self) -> Self:
        if self.reply.reject_status and (self.request.batch or 1) > 1:
            raise ValueError("reject_status needs one row a request, since a status does not say which was rejected")
        return self

    @classmethod
    def read(cls, path: Path) -> "EndpointFile":
        try:
            return cls.model_validate(read_toml(path))
        except ValidationError as error:
            refusal = explained(error, cls, path)
        raise refusal  # out here, so that it does not hold on to the file's values
