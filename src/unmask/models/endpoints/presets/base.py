"""What all presets share: the inputs that a server declares, and how rows are fitted to them."""

import math
from abc import abstractmethod
from typing import Any, ClassVar, NamedTuple

import numpy as np

from unmask.data.images import levels
from unmask.data.npz import MOST_AXES, Array
from unmask.errors import InputError, ShapeRefused
from unmask.models.endpoints.api import Api, Rows
from unmask.models.endpoints.endpoint_file import EndpointFile
from unmask.models.endpoints.transport import Transport

MOST_ROWS, MOST_VALUES = 256, 1 << 17  # in a request, unless the file says otherwise; that is about 2.5 MB of JSON
ANY = -1  # the size of an axis that may vary


class Input(NamedTuple):
    """One input of a served model."""

    name: str
    datatype: str  # as the Open Inference Protocol spells it
    shape: tuple[int, ...] | None  # None where it is not declared

    @property
    def is_column(self) -> bool:
        return self.shape in (None, (ANY,), (ANY, 1))

    @property
    def is_image(self) -> bool:
        return self.datatype == "UINT8" and len(self.shape or ()) >= 3


class Preset(Api):
    """A subclass sets `name` and `ending`, and spells the requests. If its server has metadata, it gives `inspect`."""

    name: ClassVar[str]
    ending: ClassVar[str]  # of the URL's path

    def __init__(self, file: EndpointFile, transport: Transport) -> None:
        self.reply, self.batch = file.reply, 1 if file.reply.reject_status else file.request.batch
        self.inputs: list[Input] = []
        self.limit: int | None = None  # the most rows that the server takes at once
        try:
            self.inspect(transport)
            self._check_sizes()
        except InputError:
            raise
        except (AttributeError, KeyError, OverflowError, TypeError, ValueError):
            raise InputError(
                f"the server's metadata are not those of {self.name}: check the url, or describe the endpoint with "
                "request.format in an endpoint .toml file"
            ) from None
        several = len(self.inputs) > 1
        if several and not all(own.is_column for own in self.inputs):
            raise self._several_inputs()
        self.columns = [own.name for own in self.inputs] if several else None
        self.uploads = "png" if any(own.is_image for own in self.inputs) else None
        self.half_precision = [declared.datatype for declared in self.inputs] == ["FP16"]

    def inspect(self, transport: Transport) -> None:
        """Set `inputs` and `limit` from the server's metadata."""

    @abstractmethod
    def with_tensor(self, tensor: Array) -> list[dict[str, Any]]:
        """The JSON of each way to send the rows as the model's only input."""

    @abstractmethod
    def with_columns(self, rows: Rows) -> list[dict[str, Any]]:
        """The JSON of each way to send the rows by the names of their columns."""

    def encodings(self, request: dict[str, Any]) -> list[dict[str, Any]]:
        """The ways to put one request's JSON on the wire, as arguments of HTTPX."""
        return [{"json": request}]

    def most_rows(self, shape: tuple[int, ...]) -> int:
        if (declared := self._declared_shape()) and declared[0] != ANY:
            return declared[0] if _fitted(shape, declared[1:]) else 1
        usual = max(1, min(MOST_ROWS, MOST_VALUES // math.prod(shape)))
        return min(self.batch or usual, self.limit or self.batch or usual)

    def sends_names(self, rows: Rows) -> bool:
        return rows.columns is not None and (len(self.inputs) != 1 or rows.columns == [self.inputs[0].name])

    def bodies(self, rows: Rows, extra: dict[str, Any]) -> list[dict[str, Any]]:
        if len(self.inputs) > 1 and rows.columns is None:
            raise self._several_inputs()
        by_name = self.sends_names(rows)
        ways = self.with_columns(self._as_declared(rows)) if by_name else self.with_tensor(self._tensor(rows))
        if not self.inputs and not by_name and rows.values.ndim > 2:  # it may take flat rows, as an estimator does
            ways += self.with_tensor(self._tensor(rows._replace(values=rows.flat)))
        return [body for way in ways for body in self.encodings(extra | way)]

    def _check_sizes(self) -> None:
        shapes = [declared.shape or () for declared in self.inputs]
        sizes = [size for shape in shapes for size in shape if size != ANY]
        if min([*sizes, self.limit or 1]) < 1 or any(len(shape) > MOST_AXES for shape in shapes):
            raise ValueError("no tensor has such a shape")

    def _as_declared(self, rows: Rows) -> Rows:
        """The rows with each column's cells in its declared type. MLServer would read a number as empty text."""
        datatypes, cells = {declared.name: declared.datatype for declared in self.inputs}, rows.flat.astype(object)
        for at, name in enumerate(rows.columns or ()):
            if name in datatypes:
                cells[:, at] = [_typed_cell(cell, datatypes[name]) for cell in cells[:, at]]
        return rows._replace(values=cells)

    def _declared_shape(self) -> tuple[int, ...] | None:
        """That of the only input. A lone axis of any size says nothing about the rows."""
        return self.inputs[0].shape if len(self.inputs) == 1 and self.inputs[0].shape != (ANY,) else None

    def _tensor(self, rows: Rows) -> Array:
        """The rows in the type and shape of the only input."""
        values, declared = self._typed(rows), self._declared_shape()
        if declared is None:
            return values
        if shape := _fitted(values.shape[1:], declared[1:]):
            if declared[0] not in (ANY, len(values)):  # the probes then fill each batch, as for a local model
                raise ValueError(f"the served model takes exactly {declared[0]} rows at once")
            return values.reshape(len(values), *shape)
        if declared[:1] != (ANY,) and (shape := _fitted(values.shape[1:], declared)):  # it has no axis for the batch
            return values.reshape(shape)
        raise ShapeRefused(
            f"the served model takes {self.inputs[0].name!r} of shape {list(declared)}, but the rows have shape "
            f"{list(values.shape[1:])}: give rows of that shape, or resize images with size (--size)"
        )

    def _typed(self, rows: Rows) -> Array:
        name, datatype, _ = own = self.inputs[0] if self.inputs else Input("", "FP64", None)
        if datatype == "BYTES":
            raise InputError(
                f"the served model takes text or files as {name!r}, and unmask cannot attack text. If it takes image "
                'files, describe it with format = "image" in an endpoint .toml file'
            )
        if rows.text_columns:
            raise InputError(
                f"the served model takes one array of numbers, but column {rows.text_columns[0]!r} holds text: "
                "ignore that column in the threat, or encode it as the model expects"
            )
        if own.is_image:
            return levels(rows.values, rows.bounds)
        is_table, values = rows.values.dtype == object, rows.values.astype(np.float64)
        if datatype.startswith(("FP", "BF")):  # a missing cell stays None, since JSON has no NaN
            return np.where(np.isnan(values), rows.values, values) if is_table else rows.values
        if not is_table or (values != values.round()).any():
            raise InputError(
                f"the served model takes whole numbers ({datatype}) as {name!r}. unmask cannot attack token numbers; "
                "for counts or codes, give a table of whole numbers with a threat file"
            )
        return values.astype(bool if datatype == "BOOL" else np.int64)

    def _several_inputs(self) -> InputError:
        names = ", ".join(repr(own.name) for own in self.inputs[:10])
        mend = (
            "give a table with these columns and a threat file, or name the array's columns in request.columns"
            if all(own.is_column for own in self.inputs)
            else "unless they are text or tokens, audit a function that calls the service with the others fixed"
        )
        return InputError(f"the served model takes {len(self.inputs)} inputs ({names}), but unmask changes one: {mend}")


def _typed_cell(cell: Any, datatype: str) -> Any:
    """A cell as text, a whole number or a truth value, where the type calls for that and nothing is lost."""
    if cell is None or isinstance(cell, str):
        return cell
    if datatype == "BOOL" and cell in (0, 1):
        return bool(cell)
    if datatype == "BYTES":
        is_whole = isinstance(cell, float) and cell.is_integer()
        return str(int(cell) if is_whole else cell)
    return int(cell) if "INT" in datatype and cell % 1 == 0 else cell


def _fitted(shape: tuple[int, ...], declared: tuple[int, ...]) -> tuple[int, ...] | None:
    """The shape in which a row is sent, if it fits as it is, flattened, or with other axes of size 1."""
    if len(shape) == len(declared) and all(wanted in (ANY, size) for size, wanted in zip(shape, declared, strict=True)):
        return shape
    same_axes = [size for size in shape if size != 1] == [size for size in declared if size != 1]
    return declared if same_axes or declared == (math.prod(shape),) else None
