"""A TOML file with the same names as the options of `unmask audit`."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from unmask.cli.values import names_a_threat_file
from unmask.data.settings import read_toml
from unmask.errors import InputError, unknown
from unmask.text import quoted

_SWITCHES = (
    "repair",
    "binarization",
    "keep_mode",
    "compile",
    "overwrite",
    "uploads",
    "ablate",
    "allow_pickle",
    "relax",
)
_CALLED = {"epsilon": "eps", "budget": "eps", "norm": "threat", "dataset": "data"}
_MODELS = ("model", "surrogate", "served")
_TEXTS = (
    *_MODELS,
    "data",
    "weights",
    "threat",
    "effort",
    "attack",
    "access",
    "output",
    "device",
    "precision",
    "out",
    "ray",
    "training_data",
)


def read_config(path: Path, known: Collection[str]) -> dict[str, Any]:
    """Paths in the file are relative to its own folder."""
    entries = read_toml(path)
    options = {}
    for key, value in entries.items():
        name = key.replace("-", "_")
        if name not in known:
            if (meant := _CALLED.get(name)) in known:
                raise InputError(f"unknown key in {path}: {key!r}: did you mean {meant!r}?")
            raise unknown(f"key in {path}:", key, sorted(known))
        if name in options:
            raise InputError(f"{path} sets {name} twice: keep one")
        if isinstance(value, bool) != (name in _SWITCHES) or (name in _TEXTS and not isinstance(value, str)):
            wanted = "true or false" if name in _SWITCHES else "text in quotes" if name in _TEXTS else "a value"
            raise InputError(f"{key} in {path} is {quoted(value)}: give {wanted}")
        if name in _TEXTS and any(character < " " for character in value):
            raise InputError(f"{key} in {path} is {quoted(value)}, as a backslash starts an escape: use / in paths")
        if name == "defenses":
            value = read_stages(value, path)
        options[name] = str(path.parent / value) if _is_path(name, value) else value
    return options


def _is_path(name: str, value: Any) -> bool:
    if name in (*_MODELS, "function"):
        from unmask.models.loading import names_a_file

        return bool(value.rpartition(":")[0].endswith(".py")) or names_a_file(value)
    if name in ("labels", "classes"):
        return isinstance(value, str) and value.lower().endswith((".npy", ".csv", ".tsv", ".txt", ".xlsx"))
    if name == "threat":
        return names_a_threat_file(value)
    return name in ("data", "training_data", "out", "weights") or (
        name == "bounds" and str(value).lower().endswith(".npz")
    )


def read_stages(tables: Any, path: Path) -> list[Any]:
    """Each table has a `type` and that stage's settings. A `function` is named like a model, and `x` like the data."""
    from unmask.engine.sources import model_from
    from unmask.data.array_files import training_rows
    from unmask.defenses.parts import stage_from

    if not isinstance(tables, list) or not all(isinstance(table, dict) and "type" in table for table in tables):
        raise InputError(
            f'defenses in {path} must be tables: start each with [[defenses]] and a line like type = "jpeg"'
        )
    stages = []
    for table in tables:
        settings = {key.replace("-", "_"): value for key, value in table.items() if key != "type"}
        if isinstance(factory := settings.get("function"), str):
            factory = str(path.parent / factory) if _is_path("function", factory) else factory
            settings["function"] = model_from(factory)[0]
        if isinstance(settings.get("x"), str):
            settings["x"] = training_rows(path.parent / settings["x"])
        stages.append(stage_from(str(table["type"]).lower().replace("_", "-"), settings))
    return stages
