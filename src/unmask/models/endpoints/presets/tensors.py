"""The tensors of the Open Inference Protocol: as JSON, or after the JSON by its extension for binary data."""

import io
import json
from typing import Any

import numpy as np

from unmask.data.npz import Array

HEADER = "Inference-Header-Content-Length"  # how much of a body is JSON
HALVES = ("FP16", "BF16")  # Triton and KServe have no JSON for these
MOST_OUTPUT_AXES = 8  # each axis may cost a list for every value

_NUMPY_TYPES = {
    "BOOL": "?",
    **{f"UINT{bits}": f"<u{bits // 8}" for bits in (8, 16, 32, 64)},
    **{f"INT{bits}": f"<i{bits // 8}" for bits in (8, 16, 32, 64)},
    **{f"FP{bits}": f"<f{bits // 8}" for bits in (16, 32, 64)},
}


def with_binary_halves(request: dict[str, Any]) -> dict[str, Any]:
    """A request as arguments of HTTPX, with the data of its FP16 inputs after the JSON."""
    inputs, tail = [], b""
    for entry in request["inputs"]:
        if entry["datatype"] == "FP16":
            raw = np.array(entry["data"], np.float64).astype("<f2").tobytes()  # None becomes NaN
            entry = {key: value for key, value in entry.items() if key != "data"}
            entry["parameters"] = {"binary_data_size": len(raw)}
            tail += raw
        inputs.append(entry)
    head = json.dumps(request | {"inputs": inputs}).encode()
    return {"content": head + tail, "headers": {HEADER: str(len(head)), "Content-Type": "application/octet-stream"}}


def outputs_of(entries: list[dict[str, Any]], tail: bytes) -> dict[str, Array]:
    """A reply's outputs by name. `tail` follows its JSON. Empty ones are left out, since any shape fits those."""
    binary, tensors = io.BytesIO(tail), {}
    for entry in entries:
        if len(entry["shape"]) > MOST_OUTPUT_AXES:
            raise ValueError(f"an output has more than {MOST_OUTPUT_AXES} axes")
        size = (entry.get("parameters") or {}).get("binary_data_size")
        if size is None or "data" in entry:
            values = np.array(entry["data"], object)
        else:
            values = _decoded(binary.read(size), entry["datatype"])
        if values.size:
            tensors[entry["name"]] = values.reshape(entry["shape"])
    return tensors


def _decoded(raw: bytes, datatype: str) -> Array:
    if datatype == "BF16":  # the upper half of a 32-bit float
        return (np.frombuffer(raw, "<u2").astype(np.uint32) << 16).view(np.float32)
    if datatype != "BYTES":
        return np.frombuffer(raw, _NUMPY_TYPES[datatype])
    file, texts = io.BytesIO(raw), []
    while file.tell() < len(raw):
        length = int.from_bytes(file.read(4), "little")
        texts.append(file.read(length).decode())
    return np.array(texts, object)
