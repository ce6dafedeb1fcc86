"""The APIs of well-known model servers, for which a URL is enough. A new one is a file here and a name in `PRESETS`."""

import re

from unmask.errors import InputError, unknown
from unmask.models.endpoints.endpoint_file import EndpointFile
from unmask.models.endpoints.presets.base import Preset
from unmask.models.endpoints.presets.mlflow import MLflow
from unmask.models.endpoints.presets.open_inference import OpenInference
from unmask.models.endpoints.presets.tensorflow_serving import TensorFlowServing
from unmask.models.endpoints.transport import Transport

PRESETS: dict[str, type[Preset]] = {preset.name: preset for preset in (OpenInference, TensorFlowServing, MLflow)}


def preset_for(file: EndpointFile, transport: Transport) -> Preset:
    """The preset that the file names, or else the one that its URL shows."""
    if file.preset is not None:
        if file.preset not in PRESETS:
            raise unknown("preset", file.preset, PRESETS)
        return PRESETS[file.preset](file, transport)
    for preset in PRESETS.values():
        if re.search(preset.ending.replace("NAME", ".+") + "$", transport.url.path):
            return preset(file, transport)
    endings = ", ".join(f"{preset.ending} ({preset.name})" for preset in PRESETS.values())
    raise InputError(
        f"the URL does not end as that of a known model server does, which is one of {endings}: mend it, or write an "
        "endpoint .toml file that gives a preset or request.format. If it leads to a model file, download that"
    )
