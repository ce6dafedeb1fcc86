"""Fill `${NAME}` in from the environment, and keep whatever is secret out of messages, files and logs."""

import base64
import hashlib
import html
import json
import logging
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from itertools import groupby
from typing import Any
from urllib.parse import quote, unquote

import httpx
from torch.utils._pytree import keystr, tree_flatten_with_path, tree_map_only

from unmask.errors import InputError
from unmask.models.endpoints.credentials import HIDDEN, is_credential, without_keys
from unmask.models.endpoints.endpoint_file import EndpointFile

PIECE = 8  # so many characters in a row give a secret away, as when a service quotes only its start
SHORT = 3  # a value of no more characters is hidden only where it stands as a word
_VARIABLE = re.compile(r"\$\{(\w+)\}")
_ORDINARY = re.compile("^accept|^content|^host$|agent|model|version|variant", re.IGNORECASE)
_SCHEME = re.compile("^(?:bearer|basic|token|api-?key) +", re.IGNORECASE)
_ESCAPE = re.compile(r"(?<!\\)\\++(?:u([0-9a-f]{4})|x([0-9a-f]{2})|(?=[/'\"]))", re.IGNORECASE)
_LITERAL_LOGIN = re.compile(r"(?<=://)[^/?#$]*@")
_LITERAL_PARAMETER = re.compile(r"(?<=[?&])([^=&]*)=[^&$]*(?=&|$)")
_LOGGERS = ("httpx", "httpcore.connection", "httpcore.http11", "httpcore.proxy")  # they log each address, and headers


class Secrets:
    """The values that an endpoint is sent besides the rows."""

    def __init__(self) -> None:
        self._names: dict[str, str] = {}  # what to write in place of a variable's value, or of a credential
        self._sent: set[str] = set()  # those, and whatever else could be one

    def filled(self, value: Any) -> Any:
        return tree_map_only(str, lambda text: _VARIABLE.sub(self._look_up, text), value)

    def note_sent(self, url: httpx.URL, headers: Mapping[str, str], extra: Mapping[str, Any]) -> None:
        """Learn the secrets that are spelt out, and come from no variable."""
        fields = [(keystr(path), str(value)) for path, value in tree_flatten_with_path(extra)[0]]
        login = [("user", url.username), ("password", url.password)]
        for name, value in [*login, *url.params.multi_items(), *headers.items(), *fields]:
            if is_credential(name):
                cookies = re.findall("=([^;]+)", value) if name.lower() == "cookie" else []
                parts = [_SCHEME.sub("", value), *cookies]
                self._names = dict.fromkeys(filter(None, parts), HIDDEN) | self._names
                self._sent.update(parts)
            elif not _ORDINARY.search(name) and (name, value) not in fields:
                self._sent.add(value)
        self._sent.add(f"{url.username}:{url.password}" if url.userinfo else "")  # Basic authentication encodes both
        self._sent.discard("")

    def out_of_label(self, label: str) -> str:
        """A class's name without any secret. A short value, such as a version, may well be part of such a name."""
        for secret in sorted(self._names, key=len, reverse=True):
            label = label.replace(secret, self._names[secret]) if len(secret) >= PIECE else label
        return label

    def out_of_message(self, text: str) -> str:
        """A service's words without any spelling or piece of a secret, or anything that looks like a key."""
        text, spellings = _unescaped(text), {own for secret in self._sent for own in _spellings(secret)}
        pieces = {own[at : at + PIECE].lower() for own in spellings for at in range(len(own) - PIECE + 1)}
        spans = [(at, at + PIECE) for at in range(len(text)) if text[at : at + PIECE].lower() in pieces]
        for short in (own for own in spellings if len(own) < PIECE):
            pattern = re.escape(short) if len(short) > SHORT else rf"(?<![^\W_]){re.escape(short)}(?![^\W_])"
            spans += [found.span() for found in re.finditer(pattern, text, re.IGNORECASE)]
        covered = {at for span in spans for at in range(*span)}
        runs = groupby(enumerate(text), lambda entry: entry[0] in covered)
        return without_keys("".join(HIDDEN if secret else "".join(own for _, own in run) for secret, run in runs))

    @contextmanager
    def out_of_logs(self) -> Iterator[None]:
        with ExitStack() as stack:
            for logger in map(logging.getLogger, _LOGGERS if self._sent else ()):
                logger.addFilter(_drop_record)
                stack.callback(logger.removeFilter, _drop_record)
            yield

    def _look_up(self, match: re.Match[str]) -> str:
        if not (secret := os.environ.get(match[1], "").strip()):
            raise InputError(f"the endpoint needs the environment variable {match[1]}: set it")
        self._names |= dict.fromkeys([secret, quote(secret), quote(secret, ""), repr(secret)[1:-1]], match[0])
        self._sent.add(secret)
        return secret


def digest_without_credentials(file: EndpointFile) -> str:
    """A hash of the settings that may choose the model. It leaves out credentials, which may change between runs."""
    headers = {name: value for name, value in file.headers.items() if not is_credential(name)}
    url = _LITERAL_PARAMETER.sub(lambda found: "" if is_credential(found[1]) else found[0], file.url)
    text = json.dumps({"url": _LITERAL_LOGIN.sub("", url), **file.exchange(), "headers": headers}, default=str)
    filled = _VARIABLE.sub(lambda found: found[0] if is_credential(found[1]) else os.getenv(found[1], ""), text)
    return hashlib.sha256(filled.encode()).hexdigest()


def _unescaped(text: str) -> str:
    """The text without the escapes of URLs, HTML and JSON, of which a chain of proxies may add a few layers."""
    for _ in range(3):
        text = _ESCAPE.sub(lambda found: chr(int(code, 16)) if (code := found[1] or found[2]) else "", text)
        text = unquote(html.unescape(text))
    return text


def _spellings(secret: str) -> Iterator[str]:
    yield from map(_unescaped, (secret, secret.replace(" ", "+")))
    if len(contents := secret.encode(errors="replace")) <= SHORT:
        return
    yield contents.hex()
    for encode in (base64.b64encode, base64.urlsafe_b64encode):
        yield encode(contents).decode()
        # Within a longer text, the same bytes have three spellings, whose ends depend on what is around them.
        for lead in range(3):
            yield encode(bytes(lead) + contents).decode()[-(-4 * lead // 3) : 4 * (lead + len(contents)) // 3]


def _drop_record(record: logging.LogRecord) -> bool:
    return False
