"""The Predict API of TensorFlow Serving in its row format, which is also KServe's V1 protocol."""

from collections.abc import Container
from typing import Any

from unmask.data.npz import Array
from unmask.errors import unknown
from unmask.models.endpoints.api import Rows
from unmask.models.endpoints.presets.base import Input, Preset
from unmask.models.endpoints.transport import Transport

_DATATYPES = {"FLOAT": "FP32", "DOUBLE": "FP64", "HALF": "FP16", "BFLOAT16": "BF16", "STRING": "BYTES"}


class TensorFlowServing(Preset):
    name, ending, place = "tensorflow-serving", "/v1/models/NAME:predict", "predictions"

    def inspect(self, transport: Transport) -> None:
        if "metadata" not in (model := transport.metadata(transport.url.path.removesuffix(":predict") + "/metadata")):
            return
        signatures = model["metadata"]["signature_def"]["signature_def"]
        if (wanted := transport.extra.get("signature_name", "serving_default")) not in signatures:
            raise unknown(
                "signature_name under [request.extra]:", wanted, (own for own in signatures if own[:2] != "__")
            )
        self.inputs = [_input(name, own) for name, own in signatures[wanted]["inputs"].items()]

    def with_tensor(self, tensor: Array) -> list[dict[str, Any]]:
        return [{"instances": tensor.tolist()}]

    def with_columns(self, rows: Rows) -> list[dict[str, Any]]:
        records = rows.records()
        nested = {declared.name for declared in self.inputs if len(declared.shape or ()) == 2}
        ways = [{"instances": [_with_lists(record, nested) for record in records]}]
        if not self.inputs:  # KServe's own servers make a DataFrame of each instance, for which a cell must be a list
            ways.append({"instances": [_with_lists(record, record) for record in records]})
        return ways


def _with_lists(record: dict[str, Any], nested: Container[str]) -> dict[str, Any]:
    return {name: [cell] if name in nested else cell for name, cell in record.items()}


def _input(name: str, tensor: dict[str, Any]) -> Input:
    datatype, shape = tensor["dtype"].removeprefix("DT_"), tensor["tensor_shape"]
    sizes = None if shape.get("unknown_rank") else tuple(int(axis["size"]) for axis in shape.get("dim", ()))
    return Input(name, _DATATYPES.get(datatype, datatype), sizes)
