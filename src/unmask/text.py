"""Users' text made safe and short enough to print."""

import re

# C0 controls but the tab, DEL, C1 controls, line separators, bidirectional controls, and bytes of undecodable paths.
_CONTROL = re.compile(r"[\x00-\x08\x0a-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
LONGEST_QUOTE = 200
LONGEST_WORD = 1000


def printable(text: str) -> str:
    """One line, with each character that a terminal would obey written as the escape that TOML and JSON read."""
    return _CONTROL.sub(lambda control: f"\\u{ord(control[0]):04x}", text)


def printable_lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))


def abridged(message: str) -> str:
    """The message without the middle of any word that would fill the screen."""
    return re.sub(r"\S+", lambda word: _cut(word[0], LONGEST_WORD), message)


def quoted(value: object) -> str:
    """A short `repr` of a value for a message."""
    try:
        return _cut(repr(value), LONGEST_QUOTE)
    except ValueError:  # Python refuses to write out a whole number of thousands of digits
        return "a number of thousands of digits"


def _cut(text: str, longest: int) -> str:
    return text if len(text) <= longest else f"{text[:40]}...{text[-20:]}"
