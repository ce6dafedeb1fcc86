"""Recognise credentials by their names and their looks, in a text or in a URL that names a model."""

import re
from urllib.parse import parse_qsl

HIDDEN = "[hidden]"

_NAME = re.compile("auth|key|token|secret|pass|cookie|session|sig|cred", re.IGNORECASE)
_CHOOSES_MODEL = re.compile("model|version|variant", re.IGNORECASE)
# Any scheme, or a host and a path with none, so that a mistyped URL is never quoted as the name of a factory.
_URL = re.compile(r"\s*(?:[a-z][a-z0-9+.-]+://|(?:\S+@)?[\w.-]+:\d+/|[^\s/\\:]{2,}:\S+@[\w.-]+/)", re.IGNORECASE)
_LOGIN = re.compile(r"(?<=://)[^\s?#]{1,2000}@")  # up to the last @, since a password may hold a slash
_ANNOUNCED = re.compile(
    r"""(
        (?:key|token|secret|password|passwd|pwd|cookie|credentials?|authorization|[?&]sig(?:nature)?)
        ["']?\ ?[:=]\ ?["']?(?:(?:bearer|basic|token)\ )?
        | \b(?:bearer|basic|token)\ (?=[a-z._-]*[\d=]|\S{20})
    )[^\s"'&,;]+""",
    re.IGNORECASE | re.VERBOSE,
)
_WELL_KNOWN = re.compile(
    r"""\b(?:
        eyJ[\w-]{5,}(?:\.[\w-]*){1,4}  # a JSON Web Token
        | (?:[spr]k[-_]|hf_|gh[opsu]_|glpat-|xox[a-z]-|A[KS]IA|AIza)[\w-]{12,}
        | [0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}
    )""",
    re.VERBOSE,
)
_LONG_WORD = re.compile(r"[\w+-]{16,}=*", re.ASCII)


def is_credential(name: str) -> bool:
    """Whether the name of a header, a parameter or a variable suggests that its value is secret."""
    return bool(_NAME.search(name))


def without_keys(text: str) -> str:
    """The text without whatever looks like a password, a key or a token."""
    text = _ANNOUNCED.sub(rf"\1{HIDDEN}", _LOGIN.sub("", _WELL_KNOWN.sub(HIDDEN, text)))
    return _LONG_WORD.sub(lambda word: HIDDEN if _looks_random(word[0]) else word[0], text)


def is_url(name: str) -> bool:
    return bool(_URL.match(name))


def public_name(name: str) -> str:
    """A model's name as a report may give it. A URL keeps only those parameters that choose a model."""
    if not is_url(name):
        return name
    address, _, query = name.strip().partition("#")[0].partition("?")
    address = re.sub("://.*@", "://", address, count=1)  # here a password may hold a space too
    pairs = [f"{key}={value}" for key, value in parse_qsl(query) if _CHOOSES_MODEL.search(key)]
    return without_keys(f"{address}?{'&'.join(pairs)}" if pairs else address)


def _looks_random(word: str) -> bool:
    """Whether a word mixes letters and digits as a key does, and as names like resnet50_v2 and numbers do not."""
    mixed_case = len(word) >= 32 and word not in (word.lower(), word.upper())
    return any(
        len(part) >= 16 and 2 <= sum(map(str.isdigit, part)) <= len(part) - 2
        for part in ([word] if mixed_case else re.split("[_+-]", word))
    )
