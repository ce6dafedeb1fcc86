import re

import pytest

import unmask


@pytest.fixture
def lint(tmp_path):
    def run(text, name="table.csv", encoding="utf-8", **options):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return unmask.lint(tmp_path / name, **options)

    return run


@pytest.fixture
def accused():
    """The offending figure of each row that the errors list, or that the finding with `code` does."""

    def figures(findings, code=None):
        chosen = [own for own in findings if (own.code == code if code else own.severity == "error")]
        rows = re.findall(r'^[^"\n]*: "([\d.]+)[^"]*" \(', "\n".join(own.message for own in chosen), re.MULTILINE)
        return sorted(set(rows))

    return figures
