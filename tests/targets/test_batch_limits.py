"""A model that takes only so many rows at once is audited like any other, wherever its limit lies."""

import pytest
from exact import Calls, X, Y, audit, r
from service import TENSORS, serving, tensors

import unmask

MANY = X.repeat(13, 1), Y * 13


def limited(most):
    def model(x):
        if len(x) > most:
            raise ValueError(f"at most {most} rows")
        return r(x)

    return Calls(model)


@pytest.mark.parametrize("most", [1, 10, 50, 64, 100, 127])
@pytest.mark.slow
def test_any_limit_is_found(most, tmp_path):
    rows = MANY if most > 10 else (X, Y)
    report = audit(limited(most), 0.05, *rows, out=tmp_path)
    assert (report.verdict, report.attack_success_rate) == ("consistent", 0.25)
    assert unmask.verify(tmp_path, limited(most), *rows)


@pytest.mark.slow
def test_a_service_with_a_limit_gets_no_more_than_the_cap(tmp_path):
    def answer(request):
        return (413, {}, b"too many rows") if len(request.json["instances"]) > 100 else tensors(request)

    with serving(answer, tmp_path, TENSORS.replace("64", "256")) as server:
        report = audit(server.file, 0.05, *MANY, attack=unmask.attacks.Square(queries=30), max_queries=60_000)
    assert (report.complete, report.counts.broken) == (True, 65)
    assert sum(len(request.json["instances"]) for request in server.seen) <= report.cost.queries <= 60_000
