"""The API that an endpoint file describes under [request]."""

import base64
from typing import Any

from unmask.data.uploads import FILE_TYPES
from unmask.models.endpoints.api import Api, Rows
from unmask.models.endpoints.endpoint_file import Request


class Described(Api):
    def __init__(self, request: Request) -> None:
        self.request, self.batched = request, request.batch is not None
        self.uploads = request.image_type if request.format == "image" else None

    def most_rows(self, shape: tuple[int, ...]) -> int:
        return self.request.batch or 1

    def bodies(self, rows: Rows, extra: dict[str, Any]) -> list[dict[str, Any]]:
        request, entries = self.request, list[Any]()
        if request.format == "image":
            kind = FILE_TYPES[request.image_type]
            files = [kind.written(row, rows.bounds) for row in rows.values]
            if request.send == "raw":
                return [{"content": files[0], "headers": {"Content-Type": kind.media_type}}]
            if request.send == "form":
                parts = [(request.field or "file", (f"upload{kind.suffix}", file, kind.media_type)) for file in files]
                return [{"files": parts, "data": extra}]
            entries = [base64.b64encode(file).decode() for file in files]
        else:
            entries = rows.records() if request.format == "records" else rows.values.tolist()
        return [{"json": _with_rows_at(extra, request.field, entries if self.batched else entries[0])}]


def _with_rows_at(body: Any, field: str, rows: Any) -> Any:
    """A copy of `body` with the rows at a dotted path."""
    if not field:
        return {**body, **rows} if body else rows
    key, _, rest = field.partition(".")
    if isinstance(body, list):
        return [_with_rows_at(entry, rest, rows) if str(index) == key else entry for index, entry in enumerate(body)]
    return {**body, key: _with_rows_at(body.get(key, {}), rest, rows)}
