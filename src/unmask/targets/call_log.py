"""The model's answers during one shard, kept so that a long shard can be resumed.

An audit repeats exactly, so after a break it asks the same questions in the same order. It then reads the answers from
here, and only redoes the arithmetic between them. A shard that ends soon is never logged, and neither is an
answer that the model gives again about as fast as a disk could take it.
"""

import json
import struct
import time
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor

from unmask.errors import imported

UNLOGGED_SECONDS = 20.0
LARGEST_LOG = 1 << 33  # bytes
SMALL_ANSWER, BYTES_A_SECOND = 1 << 16, 20e6  # a larger answer is logged if the model gives it no faster than this
_LENGTHS = struct.Struct("<QQ")  # the lengths of a record's notes and tensors

Answer = tuple[Tensor, ...]


class CallLog:
    def __init__(self, path: Path | None, reseed: Callable[[int], None]) -> None:
        self.path, self.reseed, self.calls, self.busy, self.began = path, reseed, 0, False, time.monotonic()
        self.file: IO[bytes] | None = path.open("r+b") if path is not None and path.exists() else None
        self.next = self._read()

    def close(self) -> None:
        if self.file is not None:
            self.file.close()

    def answer(self, question: Tensor, ask: Callable[[], Answer], meter: Any, *, random: bool) -> Answer:
        if self.busy:  # a call within a call is part of its answer
            return ask()
        self.calls += 1
        if self.next is not None and self.next[1]["call"] == self.calls:
            start, notes, tensors = self.next
            if notes["question"] == _checksum(question):
                meter.charge(notes["forward"], notes["backward"])
                self.next = self._read()
                return tuple(tensors[str(at)].to(question.device) for at in range(len(tensors)))
            self._cut(start)  # the run has diverged from the log, so the rest is of no use
        if random:  # so that its draws do not depend on the calls that were read instead of made
            self.reseed(self.calls)
        forward, backward, asked, self.busy = meter.forward, meter.backward, time.monotonic(), True
        try:
            answer = ask()
        finally:
            self.busy = False
        due = self.file is not None or time.monotonic() - self.began >= UNLOGGED_SECONDS
        dear = sum(part.nbytes for part in answer) <= max(SMALL_ANSWER, BYTES_A_SECOND * (time.monotonic() - asked))
        if self.path is not None and self.next is None and due and dear:
            passes = {"forward": meter.forward - forward, "backward": meter.backward - backward}
            self._write({"call": self.calls, "question": _checksum(question), **passes}, answer)
        return answer

    def _read(self) -> tuple[int, dict[str, int], dict[str, Tensor]] | None:
        if self.file is None:
            return None
        start = self.file.tell()
        try:
            lengths = _LENGTHS.unpack(self.file.read(_LENGTHS.size))
            notes, contents = (self.file.read(min(length, 1 << 31)) for length in lengths)
            if (entry := json.loads(notes))["answer"] == zlib.crc32(contents):
                return start, entry, imported("safetensors.torch").load(contents)
        except (struct.error, ValueError, KeyError, TypeError):
            pass  # the end, or a record that a kill cut short
        self._cut(start)
        return None

    def _cut(self, start: int) -> None:
        assert self.file is not None
        self.file.seek(start)
        self.file.truncate()
        self.next = None

    def _write(self, entry: dict[str, int], answer: Answer) -> None:
        assert self.path is not None
        self.file = self.file or self.path.open("w+b")
        if self.file.tell() < LARGEST_LOG:
            copies = {str(at): part.detach().to("cpu", copy=True).contiguous() for at, part in enumerate(answer)}
            contents = imported("safetensors.torch").save(copies)
            notes = json.dumps({**entry, "answer": zlib.crc32(contents)}).encode()
            self.file.write(_LENGTHS.pack(len(notes), len(contents)) + notes + contents)
            self.file.flush()


def _checksum(question: Tensor) -> int:
    return zlib.crc32(question.detach().cpu().contiguous().view(torch.uint8).numpy().data)
