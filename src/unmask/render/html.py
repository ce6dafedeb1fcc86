"""One page that needs nothing else."""

from jinja2 import Environment, PackageLoader, StrictUndefined

from unmask.checks.codes import CODES
from unmask.record import Record
from unmask.render import charts, table_words, words
from unmask.render.findings import place

_TEMPLATES = Environment(
    loader=PackageLoader("unmask.render", "."),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def page(record: Record) -> str:
    return _TEMPLATES.get_template("report.html.jinja").render(
        record=record,
        words=words,
        cell=table_words.cell,
        codes=CODES,
        place=place,
        frame=charts,
        curve=charts.curve_chart(record),
        thresholds=charts.threshold_chart(record.rejection.thresholds if record.rejection else []),
        profile=charts.profile_chart(record.repair.profiles if record.repair else []),
    )
