"""What an endpoint has answered, kept as each reply arrives, so that no query is paid for twice."""

import hashlib
import json
from collections import defaultdict, deque
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from unmask.data.npz import Array


class Answer(NamedTuple):
    value: Any  # scores or a label
    rejected: bool
    round: int


class AnswerBook:
    """A file of an endpoint's answers. Each is replayed once, since a row that is sent twice may get two answers."""

    def __init__(self, path: Path, round: int) -> None:
        self.path, self.round, self.kept = path, round, defaultdict[str, deque[Answer]](deque)
        contents = path.read_bytes() if path.exists() else b""
        for line in contents.splitlines():
            try:
                key, *answer = json.loads(line)
                self.kept[key].append(Answer(*answer))
            except (ValueError, TypeError):
                continue  # a killed run cut this line short
        self.lead = "\n" * (not contents.endswith(b"\n") and bool(contents))

    def take(self, key: str, is_usable: Callable[[Any], bool]) -> Answer | None:
        answers = self.kept.get(key)
        while answers:
            if is_usable((answer := answers.popleft()).value):
                return answer
        return None

    def add(self, keys: list[str], pairs: list[tuple[Any, bool]]) -> None:
        lines = [json.dumps([key, *pair, self.round]) + "\n" for key, pair in zip(keys, pairs, strict=True)]
        with self.path.open("a", encoding="utf-8") as file:
            file.write(self.lead + "".join(lines))
        self.lead = ""


def keys_of(rows: Array, together: bool) -> list[str]:
    """The cache key of each row in a request. If `together`, the keys hold only for this very batch."""
    if together and len(rows) > 1:
        whole = _key(rows)
        return [f"{whole}-{at}" for at in range(len(rows))]
    return [*map(_key, rows)]


def _key(row: Array) -> str:
    return hashlib.sha256(repr(row.tolist()).encode() if row.dtype == object else row.tobytes()).hexdigest()[:24]
