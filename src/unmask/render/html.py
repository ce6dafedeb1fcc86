"""Render self-contained HTML pages from the templates."""

from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from pydantic import BaseModel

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


def rendered(name: str, record: BaseModel, **values: Any) -> str:
    template = _TEMPLATES.get_template(f"{name}.html.jinja")
    return template.render(record=record, codes=CODES, place=place, charts=charts, words=words, **values)


def page(record: Record) -> str:
    return rendered("report", record, brief=brief.of_audit(record), cell=table_words.cell)
