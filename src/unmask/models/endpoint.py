"""An HTTP endpoint as a model: rows become requests, and replies become scores or labels."""

import base64
import json
import math
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from unmask.data.images import png
from unmask.data.npz import Array
from unmask.errors import InputError, ServiceError, ServiceInterrupted
from unmask.models.answers import AnswerBook, keys_of
from unmask.models.endpoint_file import EndpointFile
from unmask.models.secrets import Secrets, digest_without_credentials
from unmask.models.transport import Transport
from unmask.targets.base import Meter
from unmask.targets.outputs import Screened, screened_labels
from unmask.targets.traits import Traits

_NO_SCORES = "reply.scores does not lead to one number for each class: mend it"


class Endpoint:
    def __init__(self, file: EndpointFile, folder: Path) -> None:
        self.request, self.reply, self.secrets = file.request, file.reply, Secrets()
        self.transport, self.extra = Transport(file, self.secrets, folder), self.secrets.filled(file.request.extra)
        output = "labels" if file.reply.label is not None else None
        uploads, batch = file.request.format == "image", file.request.batch or 1
        self.traits = Traits(remote=True, uploads=uploads, batch=batch, output=output)  # type: ignore[arg-type]
        self.classes_, self.feature_names_in_ = file.reply.classes, file.request.columns or None
        self.width = 0  # the number of scores in a row, once a reply has shown it
        self.digest = digest_without_credentials(file)
        self.meter, self.bounds = Meter(), (0.0, 1.0)
        self.book: AnswerBook | None = None
        self.allowance = math.inf  # rows that may still be sent today
        self.keeps_batches: bool | None = None  # a batch must reach the service whole; None until that is known

    @classmethod
    def from_file(cls, path: Path) -> "Endpoint":
        return cls(EndpointFile.read(path), path.parent)

    def begin(self, daily_cap: int | None, book: AnswerBook | None) -> None:
        """Start a run, in which at most `daily_cap` rows are sent."""
        self.allowance, self.book = daily_cap or math.inf, book

    def count_on(self, meter: Meter, bounds: tuple[float, float] = (0.0, 1.0)) -> None:
        """Charge retries to this meter, and scale image files from these bounds."""
        self.meter, self.bounds = meter, bounds

    def keep_batches(self, whole: bool) -> None:
        self.keeps_batches = whole

    def keep_answers_in(self, book: AnswerBook) -> None:
        self.book = book

    def predict(self, x: Any) -> Any:
        if not isinstance(x, np.ndarray):  # a DataFrame, whose cells keep their own types
            x = x.astype(object).where(x.notna(), None).to_numpy()
            if not all(isinstance(cell, str | int | None) or np.isfinite(cell) for cell in x.ravel()):
                raise InputError("a row holds infinity, which JSON cannot carry: leave the row out")
        pairs = self._answers(x)
        answers, rejected = [answer for answer, _ in pairs], np.array([flag for _, flag in pairs])
        if self.reply.label is None:
            scores = self._scores(answers)
            return Screened(scores, rejected) if self.reply.rejects else scores
        screened = screened_labels(answers, self.reply.reject_label, rejected)
        return screened if self.reply.rejects else screened.output

    def _answers(self, x: Array) -> list[tuple[Any, bool]]:
        """Each row's answer, saved or newly requested. An earlier round's answers do not count against this cap."""
        book, pairs, size = self.book, dict[int, tuple[Any, bool]](), self.request.batch or 1
        together = self.keeps_batches is not False
        keys = [key for at in range(0, len(x), size) for key in keys_of(x[at : at + size], together)]
        for at, key in enumerate(keys):
            if book is not None and (kept := book.take(key, self._is_usable)) is not None:
                pairs[at] = kept.value, kept.rejected
                self.meter.charge(-(kept.round < book.round))
        waiting = [at for at in range(len(x)) if at not in pairs]
        while waiting:
            asked = waiting[: int(max(1, size if self.keeps_batches else min(size, self.allowance)))]
            self._spend(len(asked))
            answers = [(self._sanitized(answer, flag), flag) for answer, flag in self._ask(x[asked])]
            self._check_widths([answer for answer, _ in answers])
            if book is not None and all(self._is_usable(answer) for answer, _ in answers):
                book.add([keys[at] for at in asked], answers)
            pairs.update(zip(asked, answers, strict=True))
            waiting = waiting[len(asked) :]
        return [pairs[at] for at in range(len(x))]

    def _is_usable(self, answer: Any) -> bool:
        """Whether a saved answer can replace a request. A malformed one may have come from a transient failure."""
        return not isinstance(answer, list) or (self.width in (0, len(answer)) and not np.isnan(answer).any())

    def _check_widths(self, answers: list[Any]) -> None:
        """Refuse rows of scores of unequal length before they are saved, so that no later run replays them."""
        widths = {len(answer) for answer in answers if isinstance(answer, list)} | ({self.width} - {0})
        if len(widths) > 1 or 0 in widths:
            raise ServiceError(
                f"the endpoint gave {' and '.join(map(str, sorted(widths)))} scores for a row: if that was no passing "
                "fault, make reply.scores lead to one number for each class"
            )
        self.width = max(widths, default=0)

    def _spend(self, rows: int, *, again: bool = False) -> None:
        if rows > self.allowance:
            raise ServiceInterrupted("the daily cap is spent: the same command goes on from here")
        self.meter.charge(rows * again)
        self.allowance -= rows

    def _sanitized(self, answer: Any, rejected: bool) -> Any:
        """An answer as numbers or a label, with nothing else of the reply, which may echo a secret."""
        if self.reply.label is None:
            try:
                return None if answer is None else self._in_class_order(answer).tolist()
            except (TypeError, ValueError, KeyError):
                raise ServiceError(_NO_SCORES) from None
        if not isinstance(answer, str | int | float):
            if rejected:
                return None
            raise ServiceError("reply.label does not lead to a name or a number: mend it")
        # A short value from the environment, such as a version, may well be part of a class's name.
        return self.secrets.hidden(answer, shortest=8) if isinstance(answer, str) else answer

    def _ask(self, rows: Array) -> list[tuple[Any, bool]]:
        """Each row's answer, and whether it was rejected."""
        charge_retry = partial(self._spend, len(rows), again=True)
        contents = self.transport.post(self._body(rows), self.reply.reject_status, charge_retry)
        if contents is None:
            return [(None, True)]
        try:
            reply = json.loads(contents)
        except (ValueError, RecursionError):
            raise ServiceError("the endpoint's reply is not JSON: check the url") from None
        place = self.reply.label if self.reply.scores is None else self.reply.scores
        flag_place = self.reply.rejected
        flags = [None] * len(rows) if flag_place is None else self._column(reply, flag_place, len(rows))
        if any(flag not in (None, True, False) for flag in flags):
            raise ServiceError("reply.rejected does not lead to true or false: mend it")
        answers = [None] * len(rows) if all(flags) else self._column(reply, place or "", len(rows))
        if any(answer is None and not flag for answer, flag in zip(answers, flags, strict=True)):
            keys = self.secrets.hidden(str(list(reply)[:10])) if isinstance(reply, dict) else "none: it is no object"
            raise ServiceError(f"the reply has nothing at {place!r} (its keys are {keys}): mend [reply]")
        return [(answer, bool(flag)) for answer, flag in zip(answers, flags, strict=True)]

    def _column(self, reply: Any, place: str, rows: int) -> list[Any]:
        found = _value_at(reply, place.split(".") if place else [])
        if self.request.batch is None or found is None:
            return [found] * rows
        if not isinstance(found, list) or len(found) != rows:
            raise ServiceError(f"{place!r} in the reply is no list of {rows} answers: mend it, or request.batch")
        return found

    def _body(self, rows: Array) -> dict[str, Any]:
        request, entries = self.request, list[Any]()
        if request.format == "image":
            files = [png(row, self.bounds) for row in rows]
            if request.send == "raw":
                return {"content": files[0], "headers": {"Content-Type": "image/png"}}
            if request.send == "form":
                parts = [(request.field or "file", ("upload.png", file, "image/png")) for file in files]
                return {"files": parts, "data": self.extra}
            entries = [base64.b64encode(file).decode() for file in files]
        elif request.format == "records":
            if rows[0].size != len(request.columns):
                raise InputError(f"rows have {rows[0].size} features but request.columns names {len(request.columns)}")
            entries = [dict(zip(request.columns, row.ravel().tolist(), strict=True)) for row in rows]
        else:
            entries = rows.tolist()
        return {"json": _with_rows_at(self.extra, request.field, entries if request.batch else entries[0])}

    def _scores(self, answers: list[Any]) -> Array:
        try:
            rows = {index: np.array(answer, np.float32) for index, answer in enumerate(answers) if answer is not None}
            self.width = next((len(row) for row in rows.values()), self.width)
            if not (width := self.width or len(self.classes_ or ())):
                raise ServiceError("the endpoint rejects the first rows without scores: list reply.classes")
            undecided = np.full(width, 1 / max(2, width))
            return np.stack([rows.get(index, undecided) for index in range(len(answers))])
        except ValueError:
            raise ServiceError(_NO_SCORES) from None

    def _in_class_order(self, answer: Any) -> Array:
        """Scores from a list, an object by class name, or a list of {label, score}. A class left out scores 0."""
        if isinstance(answer, list) and answer and isinstance(answer[0], dict):
            answer = {str(entry["label"]): entry["score"] for entry in answer}
        if isinstance(answer, dict):
            if self.classes_ is None or set(answer) - set(map(str, self.classes_)):
                raise ServiceError("the reply names its scores: list every name in reply.classes")
            answer = [answer.get(str(name), 0) for name in self.classes_]
        return np.array(answer, np.float32).reshape(-1)


def _value_at(value: Any, path: list[str]) -> Any:
    """The value at a path in a JSON reply, or None if there is none. `*` takes every entry of a list."""
    if not path:
        return value
    if isinstance(value, list) and path[0] == "*":
        return [_value_at(entry, path[1:]) for entry in value]
    if isinstance(value, list) and path[0].isdecimal() and int(path[0]) < len(value):
        return _value_at(value[int(path[0])], path[1:])
    return _value_at(value.get(path[0]), path[1:]) if isinstance(value, dict) else None


def _with_rows_at(body: Any, field: str, rows: Any) -> Any:
    """A copy of `body` with the rows at a dotted path."""
    if not field:
        return {**body, **rows} if body else rows
    key, _, rest = field.partition(".")
    if isinstance(body, list):
        return [_with_rows_at(entry, rest, rows) if str(index) == key else entry for index, entry in enumerate(body)]
    return {**body, key: _with_rows_at(body.get(key, {}), rest, rows)}
