"""One page that needs nothing else."""

from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from unmask.checks.codes import CODES
from unmask.record import Record
from unmask.render import brief, charts, table_words, words
from unmask.render.findings import place

_TEMPLATES = Environment(
    loader=PackageLoader("unmask.render", "templates"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def rendered(template: str, **values: Any) -> str:
    return _TEMPLATES.get_template(template).render(codes=CODES, place=place, frame=charts, **values)


def page(record: Record) -> str:
    return rendered(
        "report.html.jinja",
        record=record,
        words=words,
        brief=brief.of_audit(record),
        cell=table_words.cell,
        curve=charts.curve_chart(record),
        thresholds=charts.threshold_chart(record.rejection.thresholds if record.rejection else []),
        profile=charts.profile_chart(record.repair.profiles if record.repair else []),
    )
