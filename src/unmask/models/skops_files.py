"""Load an estimator from a skops file, which runs no code as long as it holds only known types."""

from pathlib import Path
from typing import Any

from unmask.errors import InputError, imported


def read_skops(path: Path, allow_pickle: bool) -> Any:
    skops = imported("skops.io", "skops")
    if (unknown := skops.get_untrusted_types(file=path)) and not allow_pickle:
        raise InputError(
            f"{path} holds {', '.join(unknown[:5])}, which skops does not know to be safe to load: "
            "add --allow-pickle if you trust the file"
        )
    return skops.load(path, trusted=unknown)
