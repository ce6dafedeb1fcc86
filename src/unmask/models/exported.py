"""Load a `torch.export` program as a module that takes batches of any size."""

import io
import json
import zipfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from unmask.errors import InputError
from unmask.models.batches import fitted, in_batches
from unmask.targets.traits import Traits


class Exported(nn.Module):
    traits = Traits(movable=False)  # its operations may name their device

    def __init__(self, graph: nn.Module, shape: list[int | None], least: int, most: int | None) -> None:
        super().__init__()
        self.graph, self.shape, self.least, self.most = graph, shape, least, most

    def forward(self, x: Tensor) -> Any:
        return in_batches(self.graph, fitted(x, self.shape), self.least, self.most)


def from_program(program: torch.export.ExportedProgram) -> Exported:
    names = program.graph_signature.user_inputs
    if len(names) != 1:
        raise InputError(f"the exported model takes {len(names)} inputs: export a module that takes one batch")
    batch, *sizes = next(node for node in program.graph.nodes if node.name == names[0]).meta["val"].shape
    most: int | None
    if isinstance(batch, int):
        least, most = batch, batch
    else:
        limits = program.range_constraints[batch.node.expr]
        least, most = int(limits.lower), int(limits.upper) if limits.upper < 1 << 31 else None
    return Exported(program.module(), [size if isinstance(size, int) else None for size in sizes], least, most)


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
