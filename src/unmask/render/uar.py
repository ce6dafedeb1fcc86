"""UAR scores in the terminal, as a page, and as a contact sheet."""

import base64
import io
from collections.abc import Mapping, Sequence

from PIL import Image, ImageDraw
from rich.console import Group, RenderableType
from rich.padding import Padding

from unmask.record.uar import UarRecord
from unmask.render.brief import of_uar
from unmask.render.findings import finding_text
from unmask.render.html import rendered
from unmask.render.phrases import Table, number
from unmask.render.styled import styled
from unmask.render.terminal import grid

ContactSheet = Mapping[str, Sequence[tuple[str, str]]]  # for each line, its captions and PNG files in base 64

LEAST_SIDE, GAP, CAPTION = 112, 6, 16
CAVEAT = "UAR compares models under one fixed attack. It is no audit: a stronger attack leaves less."


def about(record: UarRecord) -> str:
    fit = "" if record.comparable else ", which does not fit"
    return f"Against the table {record.table}{fit}; {record.rows} rows; {record.steps} steps towards random targets"


def tables(record: UarRecord) -> list[Table]:
    """One for each model."""
    found = []
    for model in record.models:
        rows = [
            [
                record.scales[name].symbol,
                *(f"{value:.1f}" for value in score.accuracies),
                f"{score.uar:.1f}",
                "{:.1f} to {:.1f}".format(*score.interval),
            ]
            for name, score in model.scores.items()
        ]
        rows += [["Worst case", *(f"{value:.1f}" for value in model.worst_case), "", ""]] * (len(rows) > 1)
        note = f"Clean accuracy {model.clean_accuracy:.1f}%; mean UAR {model.mean_uar:.1f}."
        found.append(Table(model.name, ["Accuracy at size", *"123456", "UAR", "95% interval"], rows, note))
    return found


def summary(record: UarRecord) -> RenderableType:
    shown = tables(record)[0]
    if len(record.models) > 1:
        rows = [
            [
                model.name,
                *(
                    f"{value:.1f}"
                    for value in (model.clean_accuracy, *(s.uar for s in model.scores.values()), model.mean_uar)
                ),
            ]
            for model in record.models
        ]
        shown = Table("", ["UAR", "Clean", *(scale.symbol for scale in record.scales.values()), "Mean"], rows, "")
    return Group(
        styled(about(record), "dim"),
        Padding(grid(shown), (1, 0), expand=False),
        *[styled(shown.note, "bold").append("\n")] * bool(shown.note),
        *map(finding_text, record.findings),
        styled(CAVEAT, "dim"),
    )


def page(record: UarRecord) -> str:
    return rendered(
        "uar.html.jinja",
        record=record,
        about=about(record),
        tables=tables(record),
        caveat=CAVEAT,
        heat=_heat,
        brief=of_uar(record),
        number=number,
    )


def _heat(uar: float) -> str:
    share = min(1, uar / 100)
    channels = (round(255 + share * (end - 255)) for end in (11, 92, 173))
    return f"background: rgb({', '.join(map(str, channels))}); color: {'#fff' if share > 0.7 else '#000'}"


def sheet_of(record: UarRecord) -> ContactSheet:
    return {
        name: [
            ("untouched", record.picture),
            *((number(size), png) for size, png in zip(scale.sizes, scale.pictures, strict=True)),
        ]
        for name, scale in record.scales.items()
    }


def contact_sheet(lines: ContactSheet) -> bytes:
    """A PNG file. Small images are enlarged by whole pixels."""
    images = [[Image.open(io.BytesIO(base64.b64decode(png))) for _, png in line] for line in lines.values()]
    zoom = -(-LEAST_SIDE // images[0][0].width)
    width, height = (zoom * side for side in images[0][0].size)
    sheet = Image.new("RGB", (GAP + len(images[0]) * (width + GAP), len(images) * (height + CAPTION + GAP)), "white")
    for down, (name, line) in enumerate(lines.items()):
        for across, (caption, _) in enumerate(line):
            left, top = GAP + across * (width + GAP), down * (height + CAPTION + GAP)
            ImageDraw.Draw(sheet).text(
                (left, top + 2), caption if caption == "untouched" else f"{name} {caption}", "black"
            )
            sheet.paste(images[down][across].resize((width, height), Image.Resampling.NEAREST), (left, top + CAPTION))
    sheet.save(file := io.BytesIO(), "PNG")
    return file.getvalue()
