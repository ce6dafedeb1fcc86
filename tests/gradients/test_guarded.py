"""An error in a repaired pass costs that trick, and never the audit."""

import pytest
import torch
from exact import Calls, X, Y, audit, codes, line, message

import unmask
from unmask.gradients.views import Repaired

ROUNDED = Calls(lambda x: line(0)((x * 200).round() / 200))


def failing(monkeypatch, condition):
    """Makes the repaired gradient fail on some batches, once the diagnosis has chosen it. Returns a listener."""
    gradient, phases = Repaired.gradient, []

    def flawed(view, x, objective):
        if "attacking" in phases and condition(x):
            raise RuntimeError("a view was changed in place")
        return gradient(view, x, objective)

    monkeypatch.setattr(Repaired, "gradient", flawed)
    return lambda done, total, activity: phases.append(activity.phase)


def test_a_repair_that_fails_on_a_single_row_is_given_more(monkeypatch, tmp_path):
    x, y = X[[2, 9]], Y[:2]
    whole = audit(ROUNDED, 0.05, x, y)
    report = audit(ROUNDED, 0.05, x, y, progress=failing(monkeypatch, lambda x: len(x) == 1), out=tmp_path)
    assert (report.verdict, report.counts, report.complete) == ("masked", whole.counts, True)
    assert [row.size for row in report.rows] == pytest.approx([row.size for row in whole.rows], rel=0.02)
    assert "on a batch of under 4 rows" in message(report, "trick-dropped")
    assert unmask.verify(tmp_path, ROUNDED, x, y)


@pytest.mark.parametrize("eps", [0.052, 0.3])
def test_without_its_repair_an_audit_goes_on_by_queries(eps, monkeypatch):
    whole = audit(ROUNDED, eps, X, Y)
    report = audit(ROUNDED, eps, X, Y, progress=failing(monkeypatch, lambda x: True))
    assert (report.complete, report.counts.broken) == (True, whole.counts.broken)
    assert ("search-failed" in codes(report)) == (report.counts.robust > 0)
    assert "the repaired gradient, with RuntimeError" in message(report, "search-failed") + message(
        report, "trick-dropped"
    )


def test_an_error_of_the_model_itself_still_ends_the_audit():
    phases = []

    def model(x):
        if "attacking" in phases:
            raise RuntimeError("the disk is gone")
        return ROUNDED(x)

    with pytest.raises(RuntimeError, match="the disk is gone"):
        audit(Calls(model), 0.05, X, Y, progress=lambda done, total, activity: phases.append(activity.phase))


def test_a_model_that_breaks_under_soft_slopes_is_searched_without():
    def model(x):
        hidden = torch.relu(x)
        if len(x) > 10 and "Soft" in type(hidden.grad_fn).__name__:
            raise RuntimeError("an unknown operation")
        return line(0)(hidden)

    report = audit(Calls(model), 0.05, X, Y)
    assert (report.verdict, report.counts.broken) == ("consistent", 5)
