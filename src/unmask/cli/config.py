"""A TOML file with the same names as the options of `unmask audit`."""

import tomllib
from collections.abc import Collection
from pathlib import Path
from typing import Any

from unmask.data.grids import decoded
from unmask.errors import InputError, unknown

_SWITCHES = ("repair", "binarization", "keep_mode", "compile", "overwrite")
_TEXTS = ("model", "data", "threat", "effort", "attack", "surrogate", "output", "device", "precision", "out")


def read_config(path: Path, known: Collection[str]) -> dict[str, Any]:
    """Paths in the file are relative to its own folder."""
    try:
        entries = tomllib.loads(decoded(path.read_bytes()))
    except OSError as error:
        raise InputError(f"cannot read {path} ({error.strerror}): check the path") from error
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(
            f"{path} is not valid TOML ({error}): put fractions and ranges in quotes, and use / in paths"
        ) from error
    options = {}
    for key, value in entries.items():
        name = key.replace("-", "_")
        if name not in known:
            raise unknown(f"key in {path}:", key, known)
        if name in options:
            raise InputError(f"{path} sets {name} twice: keep one")
        if isinstance(value, bool) != (name in _SWITCHES) or (name in _TEXTS and not isinstance(value, str)):
            wanted = "true or false" if name in _SWITCHES else "text in quotes" if name in _TEXTS else "a value"
            raise InputError(f"{key} in {path} is {value!r}: give {wanted}")
        options[name] = str(path.parent / value) if _is_path(name, value) else value
    return options


def _is_path(name: str, value: Any) -> bool:
    if name in ("model", "surrogate"):
        return bool(value.rpartition(":")[0].endswith(".py"))
    return name in ("data", "out") or (name == "bounds" and isinstance(value, str) and value.lower().endswith(".npz"))
