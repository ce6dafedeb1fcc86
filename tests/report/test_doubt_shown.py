"""How the rows in doubt reach a reader: the top of a report, its curve, the gate and a comparison."""

import pytest
import torch
from exact import X, Y, audit, line
from released import STORED

import unmask
from unmask.core.rows import Row
from unmask.report.figures import doubt_at

NEAR = 0.5 + torch.linspace(0.001, 0.005, 20)[:, None].expand(-1, 2)  # all lie within 5% beyond a budget of 0.1


def words(report):
    return " ".join(str(report).split())


@pytest.fixture(scope="module")
def few():
    """Five rows are broken, and of the fifteen that stand one is in doubt."""
    return audit(line(0), 0.05, X, Y)


@pytest.fixture(scope="module")
def most():
    return audit(line(0), 0.1, NEAR, Y)


def test_a_little_doubt_is_counted_and_raises_no_alarm(few):
    text = words(few)
    assert "# 5 fooled by the attacker ~ 1 in doubt = 14 not fooled, but not proved safe" in text
    assert "succeeds on 25.0% or more of inputs. If those in doubt fall, it is 30.0% or more." in text
    assert "The test worked, but it leaves 1 input in doubt." in text
    assert "audit the 1 row that rows.csv marks as doubtful with --effort standard, which takes about" in text
    assert "Do not ship" not in text


def test_without_doubt_the_estimate_is_called_no_proof():
    text = words(audit(line(0), 0.002, X, Y))
    assert "The measurement is sound." in text
    assert "No row that stands is in doubt. That is an estimate, and no proof." in text


def test_grave_doubt_gives_no_comfort(most, tmp_path):
    most.save(tmp_path)
    for text in (words(most), (tmp_path / "report.html").read_text(encoding="utf-8")):
        assert "No answer: no attack succeeded, but 20 of 20 inputs are in doubt." in text
        assert "much is in doubt, though consistent" in text.lower()
        assert "Do not ship on the strength of this report." in text
        assert "sound" not in text.replace("sounds", "")


def test_the_curve_has_the_doubt_of_the_counts_at_the_budget(few, tmp_path):
    assert next(point.doubtful for point in few.curve if point.eps == 0.05) == 1 / 20
    assert all(0 <= point.doubtful <= point.robust_accuracy for point in few.curve)
    few.save(tmp_path)
    assert '<polygon class="band"' in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_the_band_lets_every_example_shrink_as_far_as_the_doubtful_ones_must():
    rows = [
        Row(0, "a", "broken", 0.6, doubtful=False),
        Row(1, "a", "robust", 2.0, doubtful=True),
        Row(2, "a", "robust", 1.5, doubtful=False),
        Row(3, "a", "robust", 6.0, doubtful=False),
    ]
    assert doubt_at(rows, [0, 0.4, 1, 1.2, 3, 6], 1) == [0, 0.25, 0.25, 0.5, 0.25, 0]


def test_the_gate_gives_three_parts_and_says_when_a_pass_rests_on_doubt(few):
    assert "5 of 20 rows broken (25.00%); 95% interval 11.2 to 46.9; 1 in doubt, and 14 others" in str(
        unmask.gate(few, max_success_rate=0.5)
    )
    assert unmask.gate(few, max_success_rate=0.5).remarks == []
    barely = unmask.gate(few, max_success_rate=0.27)
    assert barely.passed
    assert "If the rows in doubt fell, the rate would be 30.00%." in barely.remarks[0]
    assert not unmask.gate(few, max_success_rate=0.27, count_doubtful=True)
    assert unmask.gate(few, max_success_rate=0.3, count_doubtful=True)


def test_grave_doubt_fails_the_gate_unless_it_is_told_not_to_count(most, command):
    most.save("out")
    status, printed, _ = command("gate", "out", "--max-success-rate", "0.2")
    assert (status, "FAILED  within the limit with the rows in doubt" in printed) == (1, True)
    assert command("gate", "out", "--max-success-rate", "0.2", "--no-count-doubtful")[0] == 0


def test_the_gate_refuses_to_count_doubt_that_was_never_estimated_or_has_no_limit(few):
    assert "no estimate of doubt" in str(unmask.gate(STORED / "linf", max_success_rate=1, count_doubtful=True))
    with pytest.raises(unmask.InputError, match="give --max-success-rate"):
        unmask.gate(few, baseline=few, count_doubtful=True)


def test_a_comparison_says_when_a_lead_rests_on_doubt(few):
    weaker, much_weaker = audit(line(0.02), 0.05, X, Y), audit(line(0.08), 0.05, X, Y)
    close = unmask.compare({"old": weaker, "new": few})
    assert close.cautions == ["The lead of new rests on rows in doubt: 1 of the 1 that stand only there."]
    assert "new 5 1 14" in words(close)
    assert unmask.compare({"old": much_weaker, "new": few}).cautions == []
