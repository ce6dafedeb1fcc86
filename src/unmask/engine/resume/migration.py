"""The one migration of an unfinished audit from format 1, which unmask 0.1 and 0.2 wrote.

It carries over each row's confirmed examples and the count of queries. No row stays robust and no proof stands, so the
open rows are searched anew. Nothing else knows that format's names.
"""

import json
import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from pydantic import BaseModel

from unmask.core.case import Case
from unmask.core.results import DAMAGED, ShardResult
from unmask.core.rows import Row
from unmask.core.shard_arrays import Found, ShardArrays
from unmask.core.table_case import TableCase
from unmask.data.files import write_whole
from unmask.engine.resume.identity import digests
from unmask.record import Identity
from unmask.record.recipes import current

VERSION = 1
CARRIED = "carried"  # in place of a round, in the name of a shard's file


class Spent(BaseModel):
    forward: int = 0
    backward: int = 0
    queries: int = 0

    def plus(self, other: "Spent | ShardResult") -> "Spent":
        return Spent(
            forward=self.forward + other.forward,
            backward=self.backward + other.backward,
            queries=self.queries + other.queries,
        )


class OldShard(NamedTuple):
    number: int
    round: int
    record: dict[str, Any]
    path: Path


class OldProgress:
    """`fields` are those of the folder's state.json."""

    def __init__(self, folder: Path, fields: Mapping[str, Any]) -> None:
        self.folder = folder
        self.fields = fields
        self.keys: Mapping[str, Any] = fields.get("identity") or {}  # some options and fingerprints
        self.round: int = fields["round"]
        self.shards = sorted(filter(None, map(_read_shard, folder.glob("shard-*.npz"))))

    def state(self) -> dict[str, Any]:
        """The state of a new round, which starts from the examples of the old one and has what is left of its cap."""
        fields = self.fields
        earlier = Spent(**fields["earlier"])
        spent = earlier
        for shard in self.shards:
            if shard.round == self.round:
                spent = spent.plus(Spent.model_validate(shard.record))
        # A run that was killed has noted no total, and one that saved a report has its probes in that.
        spent = max(spent, Spent(**fields["spent"]), key=lambda each: each.queries)
        return {
            "token": fields["token"],
            "audit": fields.get("audit"),
            "began_under": (fields.get("measured") or self.keys).get("recipe"),
            "shard_values": fields.get("shard_values"),
            "round": self.round + 1,
            "first_round": self.round + 1,
            "cap": fields["cap"],
            "carried": 0 if fields["capped"] else spent.queries - earlier.queries,
            "earlier": spent,
            "spent": spent,
            "has_report": bool(fields["spent"]),
        }

    def measured(self, now: Mapping[str, Any]) -> dict[str, Any]:
        """The stored fields of the record that say which audit it is, as this release would write them."""
        stored = dict(self.fields.get("measured") or {name: self.keys.get(name) for name in now})
        for name, part in now.items():  # fields that were added since have their defaults
            if isinstance(part, BaseModel) and isinstance(stored.get(name), dict):
                stored[name] = part.model_construct().model_dump(mode="json") | stored[name]
        return stored | {"recipe": current(stored.get("recipe") or "")}

    def identity(self, measured: Collection[str], now: Identity) -> Identity:
        """Its identity, apart from the `measured` fields. What it does not list is taken to agree."""
        if self.fields.get("audit"):
            return Identity.model_validate(self.fields["audit"])
        passed_over = {*measured, "given examples"}  # `adaptive` now covers those
        listed = {name: value for name, value in self.keys.items() if name not in passed_over}
        unlisted = {name: text for name, text in now.audit.items() if name not in listed}
        answers = self.fields["probes"]
        if (self.keys.get("criterion") or {}).get("name") == "regression":
            answers = _in_units_of(now.answers, answers)
        return Identity(audit=unlisted | digests(listed), answers=answers)

    def carry_over(self, case: Case[Any]) -> None:
        """Writes each shard's latest examples to a file of their own. The old ones stay, so a break loses nothing."""
        latest = {shard.number: shard for shard in self.shards}
        for shard in latest.values():
            write_whole(self.folder / f"shard-{shard.number}-{CARRIED}.npz", _examples_of(shard, case).packed())
        for log in self.folder.glob("calls-*"):
            log.unlink()


def _read_shard(path: Path) -> OldShard | None:
    numbers = re.fullmatch(r"shard-(\d+)-(\d+)\.npz", path.name)
    try:
        with np.load(path, allow_pickle=False) as arrays:
            record = json.loads(arrays["record"].tobytes())
    except DAMAGED:
        return None  # so the shard is run again
    return numbers and OldShard(int(numbers[1]), int(numbers[2]), record, path)


def _examples_of(shard: OldShard, case: Case[Any]) -> ShardResult:
    rows = [Row(**row | {"proof": "", "doubtful": False}) for row in shard.record["rows"]]
    unfinished = [row.row for row in rows if row.status == "robust"] + shard.record.get("unfinished", [])
    rows = [replace(row, status="unevaluated") if row.status == "robust" else row for row in rows]
    with np.load(shard.path, allow_pickle=False) as arrays:
        within, beyond = (
            Found(arrays[f"{name} rows"], arrays[name], arrays.get(f"{name} hidden")) if name in arrays else None
            for name in ("examples", "curve examples")
        )
        by_gradients = arrays.get("by gradients")
    texts = {int(row): cells for row, cells in shard.record.get("examples", {}).items()}
    if texts and isinstance(case, TableCase):  # 0.1 kept a table's examples as text
        broken = {row.row for row in rows if row.status == "broken"}
        within = _parsed(case, {row: cells for row, cells in texts.items() if row in broken})
        beyond = _parsed(case, {row: cells for row, cells in texts.items() if row not in broken})
    result = ShardResult(rows=rows, unusable=shard.record["unusable"], unfinished=sorted(unfinished))
    return result.with_arrays(ShardArrays(within, beyond, by_gradients=by_gradients))


def _parsed(case: TableCase, texts: dict[int, list[str]]) -> Found:
    return Found(np.array([*texts], np.int64), case.parsed(texts))


def _in_units_of(scaled: list[float], raw: list[float]) -> list[float]:
    """A regression's outputs were kept as they came, and are now divided by a power of two near their tolerance."""
    count = min(len(scaled), len(raw))
    with np.errstate(all="ignore"):
        powers = np.log2(np.divide(scaled[:count], raw[:count])).round()
    converted: list[float] = (raw[:count] * 2 ** np.nan_to_num(powers, posinf=0, neginf=0)).tolist()
    return converted
