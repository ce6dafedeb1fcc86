import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from exact import Calls, audit, r
from scipy import stats

import unmask
from unmask.checks.claim import _rows_to_tell, judged_claim
from unmask.checks.codes import finding
from unmask.report.pages.claim import paragraph

ROWS, STANDING = 40, 30
X = torch.tensor([[0.9, 0.9]] * STANDING + [[0.45, 0.45]] * (ROWS - STANDING))
Y = torch.zeros(ROWS, dtype=torch.long)


def claimed(claim, model=None, y=Y, **options):
    return audit(model or Calls(r), 0.1, X, y, claim=claim, **options)


@pytest.mark.parametrize("claim", [0, 0.5, 0.75, 0.8, 0.87, 0.88, 0.99, 1])
def test_a_claim_is_refuted_exactly_when_the_binomial_test_says_so(claim):
    judged = claimed(claim).claim
    chance = stats.binom.cdf(STANDING, ROWS, claim)
    assert (judged.standing, judged.rows, judged.chance) == (STANDING, ROWS, pytest.approx(chance, abs=1e-12))
    assert judged.refuted == (chance <= 0.025)
    assert (judged.rows_to_decide is not None) == (claim > STANDING / ROWS and not judged.refuted)


@pytest.mark.parametrize("seed", range(10))
def test_the_rows_that_would_decide_refute_about_four_times_in_five(seed):
    claim, gap = np.random.default_rng(seed).uniform((0.2, 0.005), (0.99, 0.15))
    share = claim - gap
    rows = _rows_to_tell(share, claim)
    most_standing = stats.binom.ppf(0.025, rows, claim) - 1
    assert 0.75 < stats.binom.cdf(most_standing, rows, share) < 0.97


@pytest.mark.parametrize(
    ("claim", "said"),
    [(0.99, "The claim is refuted."), (0.8, "rows would decide it"), (0.7, "but does not prove it")],
)
def test_the_top_says_what_became_of_the_claim(claim, said, tmp_path):
    (report := claimed(claim)).save(tmp_path)
    assert said in " ".join(str(report).split())[:500]
    assert said in (tmp_path / "report.html").read_text(encoding="utf-8")
    assert unmask.verify(tmp_path, Calls(r), X, Y)


def test_misread_labels_refute_nothing():
    assert not claimed(0.9, y=1 - Y).claim.refuted


def test_examples_that_do_not_replay_are_not_said_to_agree_with_the_claim():
    report = claimed(0.99)
    report.findings.append(finding("examples-do-not-replay", "A change got another answer."))
    report.claim = judged_claim(0.99, report)
    assert not report.claim.refuted
    assert "That decides nothing" in paragraph(report).text


def test_rows_that_were_not_searched_count_for_the_claim():
    report = claimed(0.99, max_queries=ROWS + 5, access="labels")
    assert report.counts.unevaluated
    assert report.claim.standing == ROWS - report.counts.broken


@pytest.mark.parametrize("claim", [93, -0.1, float("nan"), "high", True])
def test_a_claim_that_is_no_share_is_refused(claim):
    with pytest.raises(unmask.InputError, match="give a share from 0 to 1"):
        claimed(claim)


@pytest.mark.slow
def test_the_tutorial_ends_at_the_named_line(tmp_path, monkeypatch, command):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parents[2] / "examples" / "paper", tmp_path / "paper"))
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setattr("sys.argv", ["glue.py"])
    runpy.run_path("glue.py", run_name="__main__")
    words = "audit defence.py:trained test.npz --eps 0.1 --claim 95% --evaluation glue.py:evaluate --out out"
    said = " ".join(command(*words.split())[1].split())
    assert said.startswith("The claim is refuted.")
    assert "attack.py:13 (`adversarial = adversarial.detach() - eps / 4 * gradient.sign()`)" in said
    assert "run: unmask verify out defence.py:trained test.npz" in said
    assert str(tmp_path) not in Path("out/report.json").read_text(encoding="utf-8")
