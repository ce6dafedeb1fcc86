"""Group the cells of a results table by accuracy, whether the table is long, wide or transposed."""

import re
from collections.abc import Iterator
from itertools import pairwise, zip_longest
from statistics import multimode

from unmask.claims.vocabulary import column_role, dataset_in, mentions, settings_in
from unmask.data.cells import Grid
from unmask.errors import InputError

BLANK = re.compile(r"[-–—−/?.×x*]*|n/?a|n\.a\.|nan|null|none|oom|tbd|#n/a", re.IGNORECASE)
VALUE = re.compile(
    r"[<>~≈≤≥' ]*\+?(\d+(?:[.,]\d*)?(?:e[-+]?\d+)?|[.,]\d+) ?(%?) ?(?:(?:±|\+/?-|pm).*|[(\[].*|[*†‡§]*)", re.IGNORECASE
)
_NOT_ACCURACY = r"success|asr|error|err|time|params?|flops|drop|gap|avg|average|mean|queries|distortion"
_RATES = r"(success|error) rates?|asr"

Cell = tuple[int, str]  # its line in the file, and its text


def records_of(grid: Grid) -> tuple[list[dict[str, Cell]], str, list[str]]:
    """The cells of each accuracy by their role, the title, and the headings of columns that were passed over."""
    lines = [(number, cells) for number, cells in grid.lines if any(cells)]
    margin = min((next(at for at, cell in enumerate(cells) if cell) for _, cells in lines), default=0)
    rows = _prose_joined([[(number, cell) for cell in cells[margin:]] for number, cells in lines])
    start = next((index for index, pair in enumerate(pairwise(rows)) if _is_heading(*pair)), None)
    if start is None:
        return [], "", []
    above, body = rows[:start], rows[start + 1 :]
    headings = [text for _, text in rows[start]]
    if above and _spans_columns(above[-1]):
        headings = _stacked([text for _, text in above.pop()], headings)
    if (
        body
        and not any(VALUE.fullmatch(text) for _, text in body[0])
        and sum(bool(settings_in(text).family or settings_in(text).eps) for _, text in body[0]) > 1
    ):
        headings = _stacked(headings, [text for _, text in body.pop(0)])
    title = " ".join([grid.title, *(text for row in above for _, text in row)])
    if line := next((row[0][0] for row in body if any(text for _, text in row[len(headings) :])), None):
        raise InputError(
            f'line {line} has more cells than the heading: quote cells that hold the separator, such as "93,1"'
        )
    if mentions(_RATES, title) and not mentions(r"acc\w*", " ".join([title, *headings])):
        return [], title, [heading for heading in headings if heading and not column_role(heading)]
    records, skipped = _records(headings, body)
    return records, title, skipped if records else []


def _prose_joined(rows: list[list[Cell]]) -> list[list[Cell]]:
    """The rows, with each title or footnote that its commas cut up joined into one cell again."""
    width, joined = max(multimode(map(len, rows)), default=0), []
    for row, below in zip_longest(rows, rows[1:]):
        texts = [text for _, text in row if text]
        apart = len(row) < width or (below is not None and column_role(below[0][1]) is not None)
        unbroken = all(text for _, text in row[: len(texts)]) and not any(map(VALUE.fullmatch, texts))
        wordy = not column_role(texts[0]) and any(len(text.split()) > 2 for text in texts)
        is_prose = (apart and unbroken and wordy) or (texts[0].endswith(":") and len(texts) == 2 < width)
        joined.append([(row[0][0], " ".join(texts))] if is_prose else row)
    return joined


def _is_heading(row: list[Cell], below: list[Cell]) -> bool:
    texts = [text for _, text in row if text]
    recognised = [text for text in texts if len(text) < 60 and (column_role(text) or settings_in(text).family)]
    corner = not row[0][1] and settings_in(below[0][1]).family and any(VALUE.fullmatch(text) for _, text in below)
    return bool(corner or (len(set(texts)) > 1 and recognised)) and not any(VALUE.fullmatch(text) for text in texts)


def _spans_columns(row: list[Cell]) -> bool:
    """Whether a row above the headings names data sets or budgets, and is no title."""
    return any(text for _, text in row[1:]) and len({text for _, text in row}) > 1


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


def _records(headings: list[str], body: list[list[Cell]]) -> tuple[list[dict[str, Cell]], list[str]]:
    """A record for each accuracy in the body, and the headings of the columns that hold none."""
    roles = [column_role(heading) for heading in headings]
    free = [index for index, role in enumerate(roles) if role in (None, "accuracy")]
    first_column = [row[0][1] for row in body if row[0][1]]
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
            return any(VALUE.fullmatch(row[index][1]) for row in body if index < len(row))
        names_a_setting = settings.family or settings.eps or settings.dataset
        return bool(roles[index] or names_a_setting or mentions("attack|robust|adv", heading))

    columns = [index for index in free if holds_accuracy(index)]
    families = {settings_in(headings[index]).family for index in columns} - {None}
    plain = [index for index in columns if roles[index] and not mentions("robust|adv\\w*|attack", headings[index])]
    clean = plain[0] if len(plain) == 1 and families and "clean" not in families and "attack" not in roles else None
    records = []
    for labels, row in _labelled_rows(roles, body):
        for index in (index for index in columns if index < len(row)):
            heading, record = (row[index][0], headings[index]), {**labels, "accuracy": row[index]}
            if index == clean:  # "Accuracy" beside columns of attacks
                record["attack"] = heading[0], f"{heading[1]}, no attack"
            elif "attack" in roles and not long and not (dataset_in(heading[1]) or settings_in(heading[1]).eps):
                record["defence"] = heading
            elif "attack" not in roles or settings_in(heading[1]).family:
                record["attack"] = heading
            else:
                record["heading"] = heading
            records.append(record)
    return records, [headings[index] for index in free if index not in columns]


def _labelled_rows(roles: list[str | None], body: list[list[Cell]]) -> Iterator[tuple[dict[str, Cell], list[Cell]]]:
    """Each row with its labels by role. A blank defence or data set repeats the one above; a lone text is a section."""
    carried: dict[str, Cell] = {}
    above: dict[str, Cell] = {}
    for row in body:
        texts = {text for _, text in row if text}
        if len(texts) == 1 and not VALUE.fullmatch(text := texts.pop()):
            if dataset_in(text) or settings_in(text).eps:
                carried["section"] = row[0][0], text
            continue
        labels: dict[str, Cell] = {}
        for role, (line, text) in zip(roles, row, strict=False):
            is_blank = not text or (BLANK.fullmatch(text) and role not in ("attack", "defence"))
            if role and role != "accuracy" and not is_blank:
                continues = role in labels and role in ("defence", "variant")
                labels[role] = line, f"{labels[role][1]} {text}" if continues else text
        if any(column_role(text) == role for role, (_, text) in labels.items() if role in ("defence", "attack")):
            continue  # the heading again
        carried |= {role: labels[role] for role in ("defence", "variant", "dataset") if role in labels}
        labels = carried | labels
        if {"attack", "accuracy"} <= {*roles} and "attack" not in labels:
            labels |= _blank_attack(labels, above, row[0][0])
        yield (above := labels), row


def _blank_attack(labels: dict[str, Cell], above: dict[str, Cell], line: int) -> dict[str, Cell]:
    """The label for a blank attack cell: the attack above if the row has settings, and otherwise no attack."""
    if not labels.keys() & {"eps", "steps", "norm"}:
        return {"attack": (line, "no attack")}
    defence, earlier = (own.get("defence", (0, ""))[1] for own in (labels, above))
    attack = above.get("attack", (0, "none"))[1]
    return {"attack": (line, attack)} if defence == earlier and settings_in(attack).family != "clean" else {}
