"""Tell from their names which of a folder's files are for training, and which for testing."""

import re
from collections.abc import Iterable
from pathlib import Path

from unmask.errors import InputError

_PREFERRED = {"test": ("test", "validation", None), "train": ("train", None, "validation", "test")}
# Whole words come first, since "latest-train" and "pretrained-test" each hold both.
_SIGNS = (
    ("train", r"(?<![a-z])train(ing|val|set)?(?![a-z])"),
    ("test", r"(?<![a-z])(test(ing|set)?|t10k)(?![a-z])"),
    ("validation", r"(?<![a-z])e?val(id|idation|uation)?(?![a-z])"),
    ("train", "train"),
    ("test", "test"),
    ("validation", "val"),
)


def split_of(name: str) -> str | None:
    return next((split for split, sign in _SIGNS if re.search(sign, name.lower())), None)


def files_for(split: str, files: Iterable[Path], folder: Path) -> list[Path]:
    """The files of this split, or else of the next best. Training files never stand in for test files."""
    splits = {file: split_of(file.name) for file in files}
    for wanted in _PREFERRED[split]:
        if chosen := [file for file in splits if splits[file] == wanted]:
            return chosen
    raise InputError(
        f"{folder} has only training files, on which a model looks better than it is: add the test files, "
        f"or to audit the training rows, name their file, such as {next(iter(splits))}"
    )
