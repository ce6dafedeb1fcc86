"""Text for Rich, which would obey markup in a plain string and pass its escape codes on."""

from rich.text import Text

from unmask.text import printable


def styled(words: str, style: str = "") -> Text:
    return Text(printable(words), style)
