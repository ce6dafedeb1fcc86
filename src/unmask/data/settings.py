"""TOML files, however an editor saved them."""

import tomllib
from pathlib import Path
from typing import Any

from unmask.data.grids import decoded
from unmask.errors import InputError


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(decoded(path.read_bytes()))
    except OSError as error:
        raise InputError(f"cannot read {path} ({error.strerror}): check the path") from error
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(
            f"{path} is not valid TOML ({error}): put fractions and ranges in quotes, and use / in paths"
        ) from None
