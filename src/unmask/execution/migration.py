"""Read the progress of unmask 0.1 and 0.2, whose `keys` list some options and fingerprints as its identity."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from unmask.execution.identity import digests
from unmask.record import Identity


def from_version_1_progress(
    keys: Mapping[str, Any], measured: Collection[str], answers: list[float], current: Identity
) -> Identity:
    """Its identity, apart from the `measured` fields of the record. What it does not list is taken to agree."""
    passed_over = {*measured, "given examples"}  # `adaptive` now covers those
    listed = {name: value for name, value in keys.items() if name not in passed_over}
    unlisted = {name: text for name, text in current.audit.items() if name not in listed}
    if (keys.get("criterion") or {}).get("name") == "regression":
        answers = _in_units_of(current.answers, answers)
    return Identity(audit=unlisted | digests(listed), answers=answers)


def version_1_proofs_hold(keys: Mapping[str, Any], current: Identity) -> bool:
    """Those releases could misread a model's weights, its arguments and a table's missing cells."""
    shows_weights = (keys.get("hashes") or {}).get("weights") is not None
    return not shows_weights and not {"model_args", "missing cells"} & current.audit.keys()


def _in_units_of(scaled: list[float], raw: list[float]) -> list[float]:
    """A regression's outputs were kept as they came, and are now divided by a power of two near their tolerance."""
    count = min(len(scaled), len(raw))
    with np.errstate(all="ignore"):
        powers = np.log2(np.divide(scaled[:count], raw[:count])).round()
    converted: list[float] = (raw[:count] * 2 ** np.nan_to_num(powers, posinf=0, neginf=0)).tolist()
    return converted
