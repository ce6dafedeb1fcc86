"""Load a `torch.export` program, and call a graph that was exported for one shape with batches of any size."""

import io
import json
import math
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from unmask.errors import InputError, ShapeRefused
from unmask.targets.traits import Traits


class Exported(nn.Module):
    traits = Traits(movable=False)  # its operations may name their device

    def __init__(self, program: torch.export.ExportedProgram) -> None:
        super().__init__()
        names = program.graph_signature.user_inputs
        if len(names) != 1:
            raise InputError(f"the exported model takes {len(names)} inputs: export a module that takes one batch")
        batch, *sizes = next(node for node in program.graph.nodes if node.name == names[0]).meta["val"].shape
        self.most: int | None
        if isinstance(batch, int):
            self.least, self.most = batch, batch
        else:
            limits = program.range_constraints[batch.node.expr]
            self.least, self.most = int(limits.lower), int(limits.upper) if limits.upper < 1 << 31 else None
        self.graph, self.shape = program.module(), [size if isinstance(size, int) else None for size in sizes]

    def forward(self, x: Tensor) -> Any:
        return in_batches(self.graph, reshaped(x, self.shape), self.least, self.most)


def reshaped(x: Tensor, shape: Sequence[int | None]) -> Tensor:
    """Rows in the shape that a graph wants; None is any size. Axes are never swapped on a guess."""
    own = tuple(x.shape[1:])
    if len(own) == len(shape) and all(wanted in (None, size) for wanted, size in zip(shape, own, strict=True)):
        return x
    if None not in shape and math.prod(own) == math.prod(size or 0 for size in shape):
        ours, theirs = ([size for size in sizes if size != 1] for sizes in (own, shape))
        if ours == theirs or len(ours) == 1 or len(theirs) == 1:
            return x.reshape(len(x), *(size or 0 for size in shape))
    wanted = tuple("any" if size is None else size for size in shape)
    raise ShapeRefused(
        f"the model takes rows of shape {wanted} but the data have {own}: reshape them or move their axes"
    )


def in_batches(call: Callable[[Tensor], Any], x: Tensor, least: int, most: int | None) -> Any:
    """Call a graph on batches of `least` to `most` rows. A short batch is padded with copies of its last row."""

    def answer(part: Tensor) -> Any:
        if len(part) >= least:
            return call(part)
        output = call(torch.cat([part, part[-1:].expand(least - len(part), *part.shape[1:])]))
        return tree_map(lambda values: values[: len(part)], output)

    answers = [answer(part) for part in x.split(most or len(x))]
    return answers[0] if len(answers) == 1 else tree_map(_joined, *answers)


def _joined(*parts: Any) -> Any:
    return torch.cat(parts) if isinstance(parts[0], Tensor) else [row for part in parts for row in part]


def read_program(path: Path, allow_pickle: bool) -> torch.export.ExportedProgram:
    if not allow_pickle:
        with zipfile.ZipFile(path) as archive:
            if name := next((name for name in archive.namelist() if _needs_unpickling(archive, name)), None):
                raise InputError(
                    f"{path} holds a pickle in {name}, which can run code: add --allow-pickle if you trust it"
                )
    program: torch.export.ExportedProgram = torch.export.load(path)
    return program


def _needs_unpickling(archive: zipfile.ZipFile, name: str) -> bool:
    """Whether loading this member could run code: `torch.export.load` unpickles what its safe reader refuses."""
    if name.endswith("_config.json"):
        return any(entry.get("use_pickle") for entry in json.loads(archive.read(name))["config"].values())
    if name.endswith((".pt", ".pkl")) and (contents := archive.read(name)):
        try:
            torch.load(io.BytesIO(contents), "cpu", weights_only=True)
        except Exception:
            return True
    return "aotinductor" in name  # compiled code
