"""Group the cells of a results table by accuracy, whether the table is long, wide or transposed."""

import re
from collections.abc import Iterator
from itertools import chain, pairwise, zip_longest
from statistics import multimode

from unmask.claims.vocabulary import column_role, dataset_in, mentions, settings_in
from unmask.data.cells import Grid, Line
from unmask.errors import InputError

BLANK = re.compile(r"[-–—−/?.×x*]*|n/?a|n\.a\.|nan|null|none|oom|tbd|#n/a", re.IGNORECASE)
VALUE = re.compile(
    r"[<>~≈≤≥' ]*\+?(\d+(?:[.,]\d*)?(?:e[-+]?\d+)?|[.,]\d+) ?(%?) ?(?:(?:±|\+/?-|pm).*|[(\[].*|[*†‡§]*)", re.IGNORECASE
)
_NOT_ACCURACY = r"success|asr|error|err|time|params?|flops|drop|gap|avg|average|mean|queries|distortion"
_RATES = r"(success|error) rates?|asr"

Record = tuple[int, dict[str, str]]  # an accuracy's line in the file, and the cells that describe it, by their role


def records_of(grid: Grid) -> tuple[list[Record], str, list[str]]:
    """A record for each accuracy in a table, its title, and the headings of columns that were passed over."""
    lines = [(number, cells) for number, cells in grid.lines if any(cells)]
    margin = min((next(at for at, cell in enumerate(cells) if cell) for _, cells in lines), default=0)
    rows = _prose_joined([cells[margin:] for _, cells in lines])
    start = next((index for index, pair in enumerate(pairwise(rows)) if _is_heading(*pair)), None)
    if start is None:
        return [], "", []
    above, headings = rows[:start], rows[start]
    body = [(number, row) for (number, _), row in zip(lines, rows, strict=True)][start + 1 :]
    if above and any(above[-1][1:]) and len(set(above[-1])) > 1:  # it names data sets or budgets, and is no title
        headings = _stacked(above.pop(), headings)
    named = sum(bool(settings.family or settings.eps) for settings in map(settings_in, rows[start + 1]))
    if named > 1 and not any(map(VALUE.fullmatch, rows[start + 1])):
        headings = _stacked(headings, body.pop(0)[1])
    title = " ".join([grid.title, *chain.from_iterable(above)])
    if line := next((number for number, row in body if any(row[len(headings) :])), None):
        raise InputError(
            f'line {line} has more cells than the heading: quote cells that hold the separator, such as "93,1"'
        )
    if mentions(_RATES, title) and not mentions(r"acc\w*", " ".join([title, *headings])):
        return [], title, [heading for heading in headings if heading and not column_role(heading)]
    records, skipped = _records(headings, body)
    return records, title, skipped if records else []


def _prose_joined(rows: list[list[str]]) -> list[list[str]]:
    """The rows, with each title or footnote that its commas cut up joined into one cell again."""
    width, joined = max(multimode(map(len, rows)), default=0), []
    for row, below in zip_longest(rows, rows[1:]):
        texts = [text for text in row if text]
        apart = len(row) < width or (below is not None and column_role(below[0]) is not None)
        unbroken = all(row[: len(texts)]) and not any(map(VALUE.fullmatch, row))
        wordy = not column_role(texts[0]) and any(len(text.split()) > 2 for text in texts)
        is_prose = (apart and unbroken and wordy) or (texts[0].endswith(":") and len(texts) == 2 < width)
        joined.append([" ".join(texts)] if is_prose else row)
    return joined


def _is_heading(row: list[str], below: list[str]) -> bool:
    recognised = any(len(text) < 60 and (column_role(text) or settings_in(text).family) for text in row)
    corner = not row[0] and settings_in(below[0]).family and any(map(VALUE.fullmatch, below))
    return bool(corner or (len(set(row) - {""}) > 1 and recognised)) and not any(map(VALUE.fullmatch, row))


def _stacked(upper: list[str], lower: list[str]) -> list[str]:
    """Merge two lines of headings. One that spans several columns stands in the first of them."""
    merged, carried = [], ""
    for top, bottom in zip_longest(upper, lower, fillvalue=""):
        carried = top or (carried if bottom else "")
        only_lower = bottom and (
            column_role(bottom) not in (None, "accuracy") or column_role(carried) or carried == bottom
        )
        merged.append(bottom if only_lower else f"{carried} {bottom}".strip())
    return merged


def _records(headings: list[str], body: list[Line]) -> tuple[list[Record], list[str]]:
    """A record for each accuracy in the body, and the headings of the columns that hold none."""
    roles = [column_role(heading) for heading in headings]
    free = [index for index, role in enumerate(roles) if role in (None, "accuracy")]
    first_column = [row[0] for _, row in body if row[0]]
    transposed = "attack" not in roles and not any(settings_in(headings[index]).family for index in free)
    if transposed and 2 * sum(settings_in(text).family is not None for text in first_column) > len(first_column):
        roles[0] = "attack"
    elif "defence" not in roles and "attack" not in roles and roles[0] is None and not settings_in(headings[0]).family:
        roles[0] = "defence"
    free = [index for index in free if roles[index] in (None, "accuracy") and headings[index]]
    long = "attack" in roles and ("accuracy" in roles or "defence" in roles)

    def holds_accuracy(index: int) -> bool:
        heading, settings = headings[index], settings_in(headings[index])
        if mentions(_NOT_ACCURACY, re.sub(r"(?i)\(mean\b", "", heading)):
            return False
        if "attack" in roles and not long:
            return any(VALUE.fullmatch(row[index]) for _, row in body if index < len(row))
        names_a_setting = settings.family or settings.eps or settings.dataset
        return bool(roles[index] or names_a_setting or mentions("attack|robust|adv", heading))

    columns = [index for index in free if holds_accuracy(index)]
    families = {settings_in(headings[index]).family for index in columns} - {None}
    plain = [index for index in columns if roles[index] and not mentions("robust|adv\\w*|attack", headings[index])]
    clean = plain[0] if len(plain) == 1 and families and "clean" not in families and "attack" not in roles else None
    records = []
    for line, labels, row in _labelled_rows(roles, body):
        for index in (index for index in columns if index < len(row)):
            heading, settings = headings[index], settings_in(headings[index])
            if index == clean:  # "Accuracy" beside columns of attacks
                role, heading = "attack", f"{heading}, no attack"
            elif "attack" in roles and not long and not (settings.dataset or settings.eps):
                role = "defence"
            else:
                role = "attack" if "attack" not in roles or settings.family else "heading"
            records.append((line, labels | {role: heading, "accuracy": row[index]}))
    return records, [headings[index] for index in free if index not in columns]


def _labelled_rows(roles: list[str | None], body: list[Line]) -> Iterator[tuple[int, dict[str, str], list[str]]]:
    """Each row with its labels by role. A blank defence or data set repeats the one above; a lone text is a section."""
    carried, above = dict[str, str](), dict[str, str]()
    for line, row in body:
        texts = set(row) - {""}
        if len(texts) == 1 and not VALUE.fullmatch(text := texts.pop()):
            if dataset_in(text) or settings_in(text).eps:
                carried["section"] = text
            continue
        labels: dict[str, str] = {}
        for role, text in zip(roles, row, strict=False):
            is_blank = not text or (BLANK.fullmatch(text) and role not in ("attack", "defence"))
            if role and role != "accuracy" and not is_blank:
                continues = role in labels and role in ("defence", "variant")
                labels[role] = f"{labels[role]} {text}" if continues else text
        if any(column_role(labels.get(role, "")) == role for role in ("defence", "attack")):
            continue  # the heading again
        carried |= {role: labels[role] for role in ("defence", "variant", "dataset") if role in labels}
        labels = carried | labels
        if {"attack", "accuracy"} <= {*roles} and "attack" not in labels:
            # A blank attack is none in a row without settings, and otherwise this defence's attack above.
            attack = above.get("attack", "none")
            if not labels.keys() & {"eps", "steps", "norm"}:
                labels["attack"] = "no attack"
            elif labels.get("defence") == above.get("defence") and settings_in(attack).family != "clean":
                labels["attack"] = attack
        yield line, (above := labels), row
