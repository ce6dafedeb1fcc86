"""The classifier of tints as a service. It runs in BentoML's own environment, with its weights in the folder."""

import json
from pathlib import Path

import bentoml
import numpy as np
from PIL.Image import Image

WEIGHTS = json.loads(Path("weights.json").read_text())


def probabilities(colour):
    odds = np.exp(np.array([*WEIGHTS.values()]) @ (colour - 0.5))
    return odds / odds.sum()


def by_name(image):
    return dict(zip(WEIGHTS, probabilities(np.asarray(image).mean((0, 1)) / 255).tolist(), strict=True))


@bentoml.service(metrics={"enabled": False})
class Tints:
    @bentoml.api(batchable=True)
    def classify(self, images: list[Image]) -> list[dict[str, float]]:
        return [*map(by_name, images)]

    @bentoml.api
    def one(self, images: Image) -> dict[str, float]:
        return by_name(images)

    @bentoml.api
    def array(self, images: np.ndarray) -> np.ndarray:
        return np.array([*map(probabilities, images.mean((2, 3)))])
