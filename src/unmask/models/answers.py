"""What an endpoint has answered, kept as each reply arrives, so that no query is paid for twice."""

import hashlib
import json
from collections import defaultdict, deque
from pathlib import Path
from typing import Any, NamedTuple

from unmask.data.npz import Array


class Answer(NamedTuple):
    value: Any  # scores or a label
    rejected: bool
    round: int


class AnswerBook:
    """Each answer is given back once. A row that is asked twice was answered twice, perhaps differently."""

    def __init__(self, path: Path, round: int) -> None:
        self.path, self.round, self.kept = path, round, defaultdict[str, deque[Answer]](deque)
        contents = path.read_bytes() if path.exists() else b""
        for line in contents.splitlines():
            try:
                key, *answer = json.loads(line)
                self.kept[key].append(Answer(*answer))
            except (ValueError, TypeError):
                continue  # a kill cut it short
        self.lead = "\n" * (not contents.endswith(b"\n") and bool(contents))

    def take(self, row: Array) -> Answer | None:
        return answers.popleft() if (answers := self.kept.get(_key(row))) else None

    def add(self, rows: Array, pairs: list[tuple[Any, bool]]) -> None:
        lines = [json.dumps([_key(row), *pair, self.round]) + "\n" for row, pair in zip(rows, pairs, strict=True)]
        with self.path.open("a", encoding="utf-8") as file:
            file.write(self.lead + "".join(lines))
        self.lead = ""


def _key(row: Array) -> str:
    return hashlib.sha256(repr(row.tolist()).encode() if row.dtype == object else row.tobytes()).hexdigest()[:24]
