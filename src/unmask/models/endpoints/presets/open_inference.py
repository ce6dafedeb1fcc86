"""The Open Inference Protocol over HTTP, which KServe, Triton and MLServer speak. It is also called KServe V2."""

from typing import Any

import numpy as np

from unmask.data.npz import Array
from unmask.errors import ServiceError
from unmask.models.endpoints.api import Rows
from unmask.models.endpoints.presets.base import Input, Preset
from unmask.models.endpoints.transport import Transport

# MLServer declares no outputs for an estimator, and gives its probabilities only on request.
ESTIMATOR_OUTPUTS = ["predict", "predict_proba"]


class OpenInference(Preset):
    name, ending = "open-inference", "/v2/models/NAME/infer"

    def inspect(self, transport: Transport) -> None:
        path = transport.url.path.removesuffix("/infer")
        model = transport.metadata(path)
        self.inputs = [
            Input(str(own["name"]), str(own["datatype"]), tuple(map(int, own["shape"])))
            for own in model.get("inputs") or ()
        ]
        self.outputs = [str(own["name"]) for own in model.get("outputs") or ()]
        if self.inputs:  # Triton alone has this extension, and gives 0 for a model without batches
            self.limit = int(transport.metadata(f"{path}/config").get("max_batch_size", 0)) or None

    def with_tensor(self, tensor: Array) -> list[dict[str, Any]]:
        usual = Input("input-0", "FP32" if tensor.dtype == np.float32 else "FP64", None)
        return self._asking({"inputs": [_entry(self.inputs[0] if self.inputs else usual, tensor)]})

    def with_columns(self, rows: Rows) -> list[dict[str, Any]]:
        declared, inputs = {own.name: own for own in self.inputs}, []
        for name, cells in zip(rows.columns or (), rows.flat.T, strict=True):
            own = declared.get(name) or Input(name, _datatype(cells.tolist()), None)
            inputs.append(_entry(own, cells[:, None] if len(own.shape or ()) == 2 else cells))
        return self._asking({"inputs": inputs, "parameters": {"content_type": "pd"}})  # asks for a DataFrame

    def readable(self, reply: Any, rows: int) -> Any:
        """Each output by its name, as a list with an entry for each row. Its data may be flat or nested."""
        if not isinstance(reply, dict) or not reply.get("outputs"):
            return reply
        try:
            tensors = {own["name"]: np.array(own["data"], object).reshape(own["shape"]) for own in reply["outputs"]}
        except (KeyError, TypeError, ValueError):
            raise ServiceError("the reply's outputs lack a name, or data that fit their shape: check the url") from None
        return {name: _by_row(tensor, rows) for name, tensor in tensors.items()}

    def _asking(self, body: dict[str, Any]) -> list[dict[str, Any]]:
        """The request for all the outputs that may help, and then for those that the server gives unasked."""
        paths = [*self.reply.places.values(), *filter(None, [self.reply.rejected])] if self.reply.places else []
        names = dict.fromkeys(path.partition(".")[0] for path in paths if path) or self.outputs or ESTIMATOR_OUTPUTS
        return [body | {"outputs": [{"name": name} for name in names]}, body]


def _entry(own: Input, tensor: Array) -> dict[str, Any]:
    entry = {"name": own.name, "shape": list(tensor.shape), "datatype": own.datatype, "data": tensor.ravel().tolist()}
    return entry | ({"parameters": {"content_type": "str"}} if own.datatype == "BYTES" else {})


def _datatype(cells: list[Any]) -> str:
    kinds = set(map(type, cells))
    return "BYTES" if str in kinds else "BOOL" if kinds == {bool} else "INT64" if kinds == {int} else "FP64"


def _by_row(tensor: Array, rows: int) -> Any:
    if rows == 1 and tensor.shape[:1] != (1,):  # the model has no axis for the batch
        tensor = tensor[None]
    return (tensor[:, 0] if tensor.shape[1:] == (1,) else tensor).tolist()
