"""Fill `${NAME}` in from the environment, and keep what was filled in out of messages and logs."""

import hashlib
import json
import logging
import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from urllib.parse import quote

from torch.utils._pytree import tree_map_only

from unmask.errors import InputError
from unmask.models.endpoint_file import EndpointFile

_VARIABLE = re.compile(r"\$\{(\w+)\}")
_CREDENTIAL = re.compile("auth|key|token|secret|pass|cookie|session|sig|cred", re.IGNORECASE)
_LOGGERS = ("httpx", "httpcore.connection", "httpcore.http11")  # they log each address, and headers


class Secrets:
    def __init__(self) -> None:
        self._names: dict[str, str] = {}

    def filled(self, value: Any) -> Any:
        return tree_map_only(str, lambda text: _VARIABLE.sub(self._look_up, text), value)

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


def digest_without_credentials(file: EndpointFile) -> str:
    """A hash of the settings that may choose the model. It leaves out credentials, which may change between runs."""
    headers = {name: value for name, value in file.headers.items() if not _CREDENTIAL.search(name)}
    text = json.dumps(file.model_dump(include={"url", "request", "reply"}) | {"headers": headers}, default=str)
    filled = _VARIABLE.sub(lambda found: found[0] if _CREDENTIAL.search(found[1]) else os.getenv(found[1], ""), text)
    return hashlib.sha256(filled.encode()).hexdigest()


def _drop_record(record: logging.LogRecord) -> bool:
    return False
