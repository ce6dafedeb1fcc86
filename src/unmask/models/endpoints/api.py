"""The API of a service: how its requests are spelt, and where its replies have the answers."""

import json
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, NamedTuple

from unmask.data.images import Bounds
from unmask.data.npz import Array
from unmask.data.uploads import ImageType


class Rows(NamedTuple):
    """The rows of one request."""

    values: Array  # a table's cells are objects, each of its own type
    columns: list[str] | None  # their names, if they have any
    bounds: Bounds  # which stand for 0 and 255 in an 8-bit image
    text_columns: tuple[str, ...] = ()  # also where these rows have only missing cells in one

    @property
    def flat(self) -> Array:
        return self.values.reshape(len(self.values), -1)

    def records(self) -> list[dict[str, Any]]:
        return [dict(zip(self.columns or (), row, strict=True)) for row in self.flat.tolist()]


class Received(NamedTuple):
    """A reply as it came."""

    contents: bytes
    headers: Mapping[str, str]


class Api(ABC):
    columns: list[str] | None = None  # those of a table that the service says it takes
    uploads: ImageType | None = None  # the service takes 8-bit images, and its examples are saved as such files
    half_precision: bool = False  # it takes an array of 16-bit floats
    batched: bool = True  # a reply lists an answer for each row, even where there is only one
    place: str = ""  # of the answers in a reply, unless the endpoint file says otherwise

    @abstractmethod
    def most_rows(self, shape: tuple[int, ...]) -> int:
        """How many rows of this shape go in one request."""

    @abstractmethod
    def bodies(self, rows: Rows, extra: dict[str, Any]) -> list[dict[str, Any]]:
        """The ways to ask about these rows, as arguments of HTTPX. `extra` holds constant fields to send as well.

        There are several where no metadata say what the service takes. The first that it accepts is kept to.
        All must put the same question to the model: none may drop the names of columns, for example.
        """

    def sends_names(self, rows: Rows) -> bool:
        """Whether it chooses, unasked, to send these rows by the names of their columns."""
        return False

    def parsed(self, received: Received) -> Any:
        """The JSON of a reply."""
        return json.loads(received.contents)

    def readable(self, reply: Any, received: Received, rows: int) -> Any:
        """The reply's JSON in the form that the paths of the endpoint file lead through."""
        return reply
