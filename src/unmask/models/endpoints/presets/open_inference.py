"""The Open Inference Protocol over HTTP, which KServe, Triton and MLServer speak. It is also called KServe V2."""

import json
from typing import Any

import numpy as np

from unmask.data.npz import Array
from unmask.errors import InputError, ServiceError
from unmask.models.endpoints.api import Received, Rows
from unmask.models.endpoints.presets.base import Input, Preset
from unmask.models.endpoints.presets.tensors import HALVES, HEADER, outputs_of, with_binary_halves
from unmask.models.endpoints.transport import Transport

# MLServer declares no outputs for an estimator, and gives its probabilities only on request.
ESTIMATOR_OUTPUTS = ["predict", "predict_proba"]


class OpenInference(Preset):
    name, ending = "open-inference", "/v2/models/NAME/infer"

    def inspect(self, transport: Transport) -> None:
        path = transport.url.path.removesuffix("/infer")
        model = transport.metadata(path)
        self.inputs = [
            Input(str(entry["name"]), str(entry["datatype"]), tuple(map(int, entry["shape"])))
            for entry in model.get("inputs") or ()
        ]
        self.output_types = {str(entry["name"]): entry.get("datatype") for entry in model.get("outputs") or ()}
        if self.inputs:  # Triton alone has this extension, and gives 0 for a model without batches
            self.limit = int(transport.metadata(f"{path}/config").get("max_batch_size", 0)) or None
        if any(declared.datatype == "BF16" for declared in self.inputs):
            raise InputError(
                "the served model takes BF16, and rounding to that would carry examples past the budget: "
                "serve it with an input of FP32 or FP16, or audit a function that calls the service"
            )

    def with_tensor(self, tensor: Array) -> list[dict[str, Any]]:
        usual = Input("input-0", "FP32" if tensor.dtype == np.float32 else "FP64", None)
        return self._asking({"inputs": [_entry(self.inputs[0] if self.inputs else usual, tensor)]})

    def with_columns(self, rows: Rows) -> list[dict[str, Any]]:
        declared, inputs = {column.name: column for column in self.inputs}, []
        for name, cells in zip(rows.columns or (), rows.flat.T, strict=True):
            usual = Input(name, "BYTES" if name in rows.text_columns else _datatype(cells.tolist()), None)
            column = declared.get(name, usual)
            inputs.append(_entry(column, cells[:, None] if len(column.shape or ()) == 2 else cells))
        return self._asking({"inputs": inputs, "parameters": {"content_type": "pd"}})  # asks for a DataFrame

    def encodings(self, request: dict[str, Any]) -> list[dict[str, Any]]:
        """MLServer lacks the extension for binary data, and takes FP16 as JSON."""
        if any(entry["datatype"] == "FP16" for entry in request["inputs"]):
            return [with_binary_halves(request), {"json": request}]
        return [{"json": request}]

    def parsed(self, received: Received) -> Any:
        return json.loads(received.contents[: _json_length(received)])

    def readable(self, reply: Any, received: Received, rows: int) -> Any:
        """Each output by its name, as a list with an entry for each row. Its data may be flat or nested."""
        if not isinstance(reply, dict) or not reply.get("outputs"):
            return reply
        try:
            tensors = outputs_of(reply["outputs"], received.contents[_json_length(received) :])
        except (AttributeError, KeyError, OverflowError, TypeError, ValueError):
            tensors = {}
        if not tensors:
            raise ServiceError("the reply's outputs lack a name, or data that fit their shape: check the url")
        return {name: _by_row(tensor, rows) for name, tensor in tensors.items()}

    def _asking(self, body: dict[str, Any]) -> list[dict[str, Any]]:
        """The request for all the outputs that may help, and then for those that the server gives unasked."""
        paths = [*self.reply.places.values(), *filter(None, [self.reply.rejected])] if self.reply.places else []
        chosen = dict.fromkeys(path.partition(".")[0] for path in paths if path)
        ways = [body | {"outputs": [*map(self._wanted, chosen or self.output_types or ESTIMATOR_OUTPUTS)]}, body]
        if not self.output_types:  # they may be of half precision
            ways.append(body | {"parameters": body.get("parameters", {}) | {"binary_data_output": True}})
        return ways

    def _wanted(self, output: str) -> dict[str, Any]:
        if self.output_types.get(output) in HALVES:
            return {"name": output, "parameters": {"binary_data": True}}
        return {"name": output}


def _json_length(received: Received) -> int:
    return int(received.headers.get(HEADER, len(received.contents)))


def _entry(declared: Input, tensor: Array) -> dict[str, Any]:
    entry = {"name": declared.name, "shape": list(tensor.shape), "datatype": declared.datatype}
    parameters = {"parameters": {"content_type": "str"}} if declared.datatype == "BYTES" else {}
    return entry | {"data": tensor.ravel().tolist()} | parameters


def _datatype(cells: list[Any]) -> str:
    kinds = set(map(type, cells))
    if kinds == {bool}:
        return "BOOL"
    return "INT64" if kinds == {int} else "FP64"


def _by_row(tensor: Array, rows: int) -> Any:
    if rows == 1 and tensor.shape[:1] != (1,):  # the model has no axis for the batch
        tensor = tensor[None]
    return (tensor[:, 0] if tensor.shape[1:] == (1,) else tensor).tolist()
