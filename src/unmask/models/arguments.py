"""Tell the credentials among the arguments that a model is built with, which no stored file may hold."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from unmask.models.endpoints.credentials import HIDDEN, without_keys

# Whole words, since a model's own arguments have such names as sigma, num_tokens and lowpass.
_ALWAYS_SECRET = re.compile(r"\b(?:\w*secrets?|\w*passw(?:or)?d|passphrase|pwd|credentials?|creds)\b")
_SECRET_TEXT = re.compile(
    r"\b(?:\w*token|(?:api|access|license|licence|private)?keys?|o?auth|authori[sz]ation|bearer|cookies?|jwt|pass|pat"
    r"|sas|session|sig|signature)\b"
)
_VERSION = re.compile(r"\b(?:revision|commit|sha\d*|hash|checksum)\b")  # these look as random as a key


def without_secrets(value: Any, name: str = "") -> Any:
    """The value with a mark in place of each credential, at any depth. `name` is what it was given as."""
    if isinstance(value, Mapping):
        return {key: without_secrets(entry, f"{name} {key}") for key, entry in value.items()}
    if isinstance(value, list | tuple):
        return [without_secrets(entry, name) for entry in value]
    return HIDDEN if is_secret(name, value) else value


def secrets_in(value: Any, name: str = "") -> Iterator[str]:
    if isinstance(value, Mapping):
        for key, entry in value.items():
            yield from secrets_in(entry, f"{name} {key}")
    elif isinstance(value, list | tuple):
        for entry in value:
            yield from secrets_in(entry, name)
    elif is_secret(name, value):
        yield str(value)


def secret_arguments(arguments: Mapping[str, Any]) -> list[str]:
    """The names of the arguments that hold a credential."""
    return [name for name, value in arguments.items() if any(secrets_in(value, name))]


def is_secret(name: str, value: Any) -> bool:
    if value is None or isinstance(value, bool) or value == "":
        return False
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[\W_]+", " ", name).lower()
    if _ALWAYS_SECRET.search(words):
        return True
    if not isinstance(value, str):
        return False
    return bool(_SECRET_TEXT.search(words)) or (without_keys(value) != value and not _VERSION.search(words))
