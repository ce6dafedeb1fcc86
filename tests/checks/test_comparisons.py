"""The checks as pure functions: each can fail, and none fails on noise."""

import math

import pytest

from unmask.checks import comparisons
from unmask.checks.checklist import Checklist
from unmask.checks.codes import finding, verdict
from unmask.checks.comparisons import Result
from unmask.checks.statistics import chance_of_a_miss


def outcome(check, *args):
    check(sheet := Checklist(), *args)
    return [found.code for found in sheet.findings]


@pytest.mark.parametrize(
    ("only_strong", "only_weak", "fails"), [(0, 7, True), (0, 6, False), (9, 12, False), (20, 0, False)]
)
def test_an_upset_must_be_beyond_chance(only_strong, only_weak, fails):
    strong = Result("PGD", [True] * only_strong + [False] * only_weak + [True, False])
    weak = Result("FGSM", [False] * only_strong + [True] * only_weak + [True, False])
    code = "iterative-weaker-than-single-step"
    assert outcome(comparisons.check_order, "many-steps-beat-one", code, strong, weak) == [code] * fails


@pytest.mark.parametrize(("right", "fails"), [(4, False), (20, True)])
def test_the_grey_bound(right, fails):
    result = Result("PGD", [False] * right + [True] * (30 - right))
    assert outcome(comparisons.check_grey_bound, result, 0.1) == ["impossible-robustness"] * fails


def test_an_unbounded_attack_must_nearly_always_succeed():
    assert outcome(comparisons.check_unbounded, 100, 2) == []
    assert outcome(comparisons.check_unbounded, 100, 30) == ["unbounded-attack-fails"]


def test_square_adding_some_rows_is_a_warning_and_adding_most_an_error():
    assert outcome(comparisons.check_roughness, 500, 70, 1, 0) == []
    assert outcome(comparisons.check_roughness, 500, 70, 19, 0) == ["rough-loss"]
    assert outcome(comparisons.check_roughness, 500, 20, 300, 0) == ["rough-loss", "gradients-outdone"]


@pytest.mark.parametrize(
    ("codes", "expected"),
    [
        ([], "consistent"),
        (["rough-loss"], "consistent"),
        (["masked-gradient"], "masked"),
        (["masked-gradient", "low-effort"], "inconclusive"),
    ],
)
def test_verdicts(codes, expected):
    assert verdict([finding(code, "") for code in codes]) == expected


@pytest.mark.parametrize("share", [0.0, 0.5, 0.97, 1.0])
def test_the_chance_of_a_miss_in_ten_sends_is_right_on_average(share):
    weights = [math.comb(16, right) * share**right * (1 - share) ** (16 - right) for right in range(17)]
    mean = sum(weight * chance_of_a_miss(right, 16, 10) for right, weight in enumerate(weights))
    assert mean == pytest.approx(1 - share**10)
