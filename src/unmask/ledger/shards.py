"""What one shard comes to, as plain values that can be stored or sent."""

import io
from typing import Literal, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, PrivateAttr

from unmask.data.npz import Array
from unmask.ledger.results import Row
from unmask.record import AttackRun


class ShardResult(BaseModel):
    model_config = ConfigDict(ser_json_inf_nan="constants")

    ending: Literal["finished", "capped", "stopped"] = "stopped"
    searched: bool = False  # at the budget, to the end
    starved: bool = False  # a cap on queries cut some search to a fraction
    rows: list[Row] = Field(default_factory=list)
    unusable: list[int] = Field(default_factory=list)
    narrow: list[int] = Field(default_factory=list)
    runs: list[AttackRun] = Field(default_factory=list)
    forward: int = 0
    backward: int = 0
    queries: int = 0  # of the model that judges
    most_rows: int | None = None  # in a batch, once memory had run out
    _arrays: dict[str, Array] = PrivateAttr(default_factory=dict)

    @property
    def arrays(self) -> dict[str, Array]:
        return self._arrays

    def take_over(self, earlier: Self) -> None:
        """Where this round did not even get to the clean rows, what was known before still holds."""
        self.rows, self.searched, self._arrays = earlier.rows, earlier.searched, earlier.arrays
        self.unusable, self.narrow = earlier.unusable, earlier.narrow

    def packed(self) -> bytes:
        record = np.frombuffer(self.model_dump_json().encode(), np.uint8)
        np.savez(file := io.BytesIO(), record=record, **self._arrays)  # type: ignore[arg-type]
        return file.getvalue()

    @classmethod
    def unpacked(cls, contents: bytes) -> Self:
        with np.load(io.BytesIO(contents), allow_pickle=False) as arrays:
            result = cls.model_validate_json(arrays["record"].tobytes())
            result._arrays = {name: arrays[name] for name in arrays.files if name != "record"}
        return result
