"""The scoring server of MLflow 2 and later. It has no metadata, so its own errors say what does not fit."""

from typing import Any

from unmask.data.npz import Array
from unmask.models.endpoints.api import Rows
from unmask.models.endpoints.presets.base import Preset


class MLflow(Preset):
    name, ending, place = "mlflow", "/invocations", "predictions"

    def with_tensor(self, tensor: Array) -> list[dict[str, Any]]:
        return [{"inputs": tensor.tolist()}]

    def with_columns(self, rows: Rows) -> list[dict[str, Any]]:
        return [{"dataframe_split": {"columns": rows.columns, "data": rows.flat.tolist()}}]
