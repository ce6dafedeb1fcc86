"""A classifier of images by their tint, whose distances are known, for the files in examples/endpoints."""

from pathlib import Path

import numpy as np

EXAMPLES = Path(__file__).parents[2] / "examples" / "endpoints"
CLASSES = ["red", "green", "blue", "cyan", "magenta", "yellow"]  # more than a top-five list holds
WEIGHTS = 20 * np.array([[1, 0, 0], [0, 1, 0], [0, 0, 1], [-1, 0, 0], [0, -1, 0], [0, 0, -1]], np.float32)

# At 8/255 the first row can be broken and the second cannot. The third is wrong as it is.
COLOURS, LABELS = [(200, 197, 128), (128, 128, 240), (128, 240, 128)], ["red", "blue", "red"]
IMAGES = np.array(COLOURS, np.uint8)[:, :, None, None].repeat(2, 2).repeat(2, 3)


def ranking(image):
    """Each class with its probability, the likeliest first."""
    odds = np.exp(WEIGHTS @ (np.asarray(image).mean((0, 1)) / 255 - 0.5))
    return sorted(zip(CLASSES, (odds / odds.sum()).tolist(), strict=True), key=lambda pair: -pair[1])


def check_report(report):
    assert report.access == "scores"
    assert [row.status for row in report.rows] == ["broken", "robust", "clean_wrong"]
