"""Fill `${NAME}` in from the environment, and keep what was filled in out of messages and logs."""

import logging
import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from urllib.parse import quote

from unmask.errors import InputError

_VARIABLE = re.compile(r"\$\{(\w+)\}")
_CREDENTIAL = re.compile("auth|key|token|secret|pass|cookie|session|sig|cred", re.IGNORECASE)
_LOGGERS = ("httpx", "httpcore.connection", "httpcore.http11")  # they log each address, and headers


class Secrets:
    def __init__(self) -> None:
        self._names: dict[str, str] = {}

    def filled(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self.filled(entry) for key, entry in value.items()}
        if isinstance(value, list):
            return [self.filled(entry) for entry in value]
        return _VARIABLE.sub(self._look_up, value) if isinstance(value, str) else value

    def hidden(self, text: str, shortest: int = 1) -> str:
        for secret in sorted(self._names, key=len, reverse=True):
            text = text.replace(secret, self._names[secret]) if len(secret) >= shortest else text
        return text

    @contextmanager
    def out_of_logs(self) -> Iterator[None]:
        with ExitStack() as stack:
            for logger in map(logging.getLogger, _LOGGERS if self._names else ()):
                logger.addFilter(_drop_record)
                stack.callback(logger.removeFilter, _drop_record)
            yield

    def _look_up(self, match: re.Match[str]) -> str:
        if not (secret := os.environ.get(match[1], "").strip()):
            raise InputError(f"the endpoint file needs the environment variable {match[1]}: set it")
        self._names |= dict.fromkeys([secret, quote(secret), quote(secret, ""), repr(secret)[1:-1]], match[0])
        return secret


def is_credential(name: str) -> bool:
    return bool(_CREDENTIAL.search(name))


def without_credentials(text: str) -> str:
    """The text with every variable but the credentials filled in. Only hash it, as another may be secret too."""
    return _VARIABLE.sub(lambda found: found[0] if is_credential(found[1]) else os.environ.get(found[1], ""), text)


def _drop_record(record: logging.LogRecord) -> bool:
    return False
