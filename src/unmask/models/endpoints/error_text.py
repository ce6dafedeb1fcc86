"""A service's own words about an error, made short and safe to print."""

import json
import re
from typing import Any

from unmask.models.endpoints.secrets import Secrets
from unmask.text import printable

HEAD, TAIL = 150, 250  # characters that are shown; a traceback ends with its cause
LONGEST_READ = 20_000  # characters from each end

_ERROR_KEYS = ("error", "errors")
_WORDS_KEYS = (*_ERROR_KEYS, "error_description", "title", "loc", "message", "msg", "detail", "reason", "stack_trace")
_NO_ERROR = ("", "0", "false", "no", "no error", "none", "null", "ok", "success")
_MARKUP = re.compile(r"<(script|style|title)\b.*?(?:</\1>|$)|<[^<>]*>", re.DOTALL | re.IGNORECASE)


def quoted_body(contents: bytes, secrets: Secrets) -> str:
    """A reply's body as a remark in brackets, or nothing if it has no words."""
    try:
        return quoted_json(json.loads(contents), secrets)
    except (ValueError, RecursionError):
        text = _ends(contents.decode(errors="replace"), LONGEST_READ, LONGEST_READ)
    if "\0" in text:  # no text, or else in an encoding in which a secret would not be found
        return ""
    return _remark(_MARKUP.sub(" ", text) if text.lstrip().startswith("<") else text, secrets)


def quoted_json(value: Any, secrets: Secrets) -> str:
    """The message within a reply, or else all of it, as a remark in brackets."""
    return _remark(": ".join(_words(value)) or json.dumps(value, ensure_ascii=False), secrets)


def reported_error(reply: Any) -> Any:
    """The object within a reply that says that something failed, or None."""
    if isinstance(reply, dict):
        said = [_words(reply[key]) or _words(reply) * (reply[key] is True) for key in _ERROR_KEYS if key in reply]
        if reply.get("status") == "error" or any(own.lower() not in _NO_ERROR for words in said for own in words):
            return reply
        reply = list(reply.values())
    elif not isinstance(reply, list) or not reply or not isinstance(reply[0], dict):  # numbers are not searched
        return None
    return next(filter(None, map(reported_error, reply)), None)


def _words(value: Any) -> list[str]:
    """The texts in the fields where servers put their messages."""
    if isinstance(value, dict):
        value = [entry for key, entry in value.items() if key.lower() in _WORDS_KEYS]
    if isinstance(value, list):
        return [words for entry in value for words in _words(entry)]
    return [value.strip()] if isinstance(value, str) and value.strip() else []


def _remark(text: str, secrets: Secrets) -> str:
    """Secrets go before the text is shortened, so that none is cut into pieces too short to be found."""
    text = " ".join(secrets.out_of_message(_ends(text, LONGEST_READ, LONGEST_READ)).split())
    return f' (it says "{printable(_ends(text, HEAD, TAIL))}")' if text else ""


def _ends(text: str, head: int, tail: int) -> str:
    return text if len(text) <= head + tail else f"{text[:head]} ... {text[-tail:]}"
