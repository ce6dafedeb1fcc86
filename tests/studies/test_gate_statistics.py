"""What the gate makes of few rows, of a model that is worse in every way, and of chance."""

import pytest
from exact import X, Y, audit, line

import unmask


def failures(decision):
    return [condition.name for condition in decision.conditions if not condition.passed]


@pytest.mark.parametrize(("limit", "needed"), [(0, 22), (0.01, 100), (0.05, 20), (0.1, 12), (0.25, 6), (0.5, 3)])
def test_a_limit_needs_enough_rows(limit, needed):
    enough, too_few = (audit(line(0), 0.001, X[10:11].repeat(rows, 1), [0] * rows) for rows in (needed, needed - 1))
    assert unmask.gate(enough, max_success_rate=limit)
    decision = unmask.gate(too_few, max_success_rate=limit)
    assert (failures(decision), f"audit {needed} or more" in repr(decision)) == (["enough rows"], True)


@pytest.mark.parametrize("limits", [{"max_success_rate": 0.3}, {"max_success_rate": 0.1}, {"min_proved_accuracy": 0}])
def test_the_interval_is_always_printed(limits):
    assert "95% interval 11.2 to 46.9" in repr(unmask.gate(audit(line(0), 0.05, X, Y), **limits))


def test_a_model_cannot_pass_by_getting_its_weak_rows_wrong():
    x = X[[0, 1, 2, 6, *[19] * 16]]
    before, after = audit(line(0), 0.05, x, Y), audit(line(0.14), 0.05, x, Y)
    assert (before.attack_success_rate, after.attack_success_rate) == (0.15, 0)
    assert (before.robust_accuracy, after.robust_accuracy) == (0.85, 0.8)
    assert failures(unmask.gate(after, baseline=before)) == ["no worse than the baseline"]
    assert unmask.gate(after, baseline=before, max_increase=0.05)


@pytest.mark.parametrize(("shift", "words"), [(0.04, "since chance can explain"), (0.14, "beyond what chance can")])
def test_the_gate_says_of_chance_what_compare_says(shift, words, tmp_path):
    before, after = audit(line(0), 0.05, X, Y, out=tmp_path), audit(line(shift), 0.05, X, Y)
    comparison, decision = unmask.compare([before, after]), unmask.gate(after, baseline=tmp_path)
    for text in (" ".join(str(comparison).split()), repr(decision)):
        assert words in text and f"(p = {comparison.pairs[0].p_value:.2g})" in text
    (tmp_path / "rows.csv").unlink()
    assert not decision and not unmask.gate(after, baseline=tmp_path)


def test_compare_counts_the_rows_that_a_named_attack_missed_as_the_gate_does():
    weak = unmask.attacks.PGD(steps=1, step_size=1e-4, random_start=False)
    before, after = (audit(line(shift), 0.05, X, Y, attack=weak) for shift in (0, 0.04))
    assert unmask.compare([before, after]).pairs[0].lost == [5, 6]
