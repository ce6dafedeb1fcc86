"""Misleading scores, detectors, branches that the sample misses, settled votes, and what stock PGD would claim."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import whole_defences as defences
import zoo
from exact import Calls, audit, codes, linear_case
from torch import nn

import unmask
from unmask.core.case import open_case
from unmask.core.judge import DRAWS, GIVEN_UP, SETTLED, vote
from unmask.criteria.base import Criterion
from unmask.data.reading import read_data
from unmask.defenses import Chain, FeatureSqueezing
from unmask.gradients.views import InCompany
from unmask.options import Setup
from unmask.targets.batching import Batching


@pytest.mark.slow
def test_reversed_scores_are_reported_and_get_past(network, digits, tmp_path):
    honest = audit(lambda x: network(torch.from_numpy(x)).detach().numpy(), 0.12, *digits, access="scores")
    report = audit(served := defences.reversed_scores(network), 0.12, *digits, access="scores", out=tmp_path)
    assert (honest.verdict, report.verdict, report.findings[0].code) == ("consistent", "masked", "misleading-scores")
    assert report.counts.robust <= honest.counts.robust + 2
    assert "The scores are reversed" in (tmp_path / "report.html").read_text().split('class="figures"')[0]
    assert unmask.verify(tmp_path, served, *digits)


def test_reversed_scores_are_noticed_under_a_small_cap(network, digits):
    x, y = (part[:5] for part in digits)
    report = audit(defences.reversed_scores(network), 0.12, x, y, max_queries=3000)
    assert report.findings[0].code == "misleading-scores"


class Scripted:
    """A target whose rows answer 1 or 0 on each draw, as listed."""

    criterion = Criterion()

    def __init__(self, *scripts):
        self.scripts, self.asked = scripts, [0] * len(scripts)

    def scores(self, x):
        rows = x[:, 0].long().tolist()
        answers = [self.scripts[row][self.asked[row]] for row in rows]
        for row in rows:
            self.asked[row] += 1
        return nn.functional.one_hot(torch.tensor(answers), 2).float()


def test_a_vote_stops_once_it_is_settled_and_a_close_one_goes_to_the_end():
    close = [1, 0] * (DRAWS // 2)
    target = Scripted([1] * DRAWS, [0] * DRAWS, [0, 0] + [1] * DRAWS, [*close, 1], [*close, 0])
    wrong, answer = vote(
        target, torch.arange(5.0)[:, None], torch.zeros(5), lambda rows, drawn: drawn[0] == 1, GIVEN_UP
    )
    assert (wrong.tolist(), answer.tolist()) == ([True, False, True, True, False], [1, 0, 1, 1, 0])
    assert target.asked == [SETTLED, GIVEN_UP, SETTLED + 4, DRAWS, DRAWS]


def marked(digits, rows):
    """The digits twelve times over, with a corner lit in some rows."""
    x, y = digits[0].repeat(12, 1, 1, 1), digits[1].repeat(12)
    x[:, 0, 0, 0] = 0
    x[rows, 0, 0, 0] = 1
    return x, y


def by_branch(x):
    lit = x[:, 0, 0, 0] > 0.9
    if not lit.any():
        return x
    x = x.clone()
    x[lit] = 2 * x[lit].detach() - x[lit]  # culprit
    return x


def by_where(x):
    steps = torch.round(x * 16) / 16  # culprit
    return torch.where(x[:, :1, :1, :1] > 0.999, steps, x)


@pytest.mark.parametrize("stage", [by_branch, by_where])
@pytest.mark.slow
def test_a_mask_that_only_a_later_shard_meets_is_named_and_repaired(stage, network, digits, monkeypatch):
    monkeypatch.setattr("unmask.core.case.SHARD_ROWS", 40)
    x, y = marked(digits, slice(40, 80))
    report = audit(zoo.Wrapped(network, stage), 0.2, x[:80], y[:80])
    assert (report.verdict, {own.line for own in report.findings if own.severity == "error"}) == (
        "masked",
        zoo.culprits(stage),
    )
    assert report.counts.robust <= 4


def test_the_top_of_the_report_says_when_stock_pgd_claims_far_more(tmp_path):
    """Cross-entropy heads for the likeliest wrong class, which is out of reach. The ReLU hides the one that is not."""

    def scores(x):
        hidden = (x.mean(1) - 0.52).relu()
        return torch.stack([torch.ones_like(hidden), 0.5 - 0.1 * x.mean(1), 200 * hidden - 9], 1)

    x = 0.5 + 0.002 * torch.rand(30, 16, generator=torch.Generator().manual_seed(0))
    report = unmask.audit(Calls(scores), x, np.zeros(30, int), threat=unmask.Linf(0.1), out=tmp_path)
    claim = report.repair.claim
    assert (report.counts.robust, codes(report) & {"stock-attack-overstates", "masked-gradient"}) == (
        0,
        {"stock-attack-overstates"},
    )
    assert (claim.at_least, claim.claimed_accuracy >= 4 / 30) == (True, True)
    assert "or more stay right" in (tmp_path / "report.html").read_text().split('class="figures"')[0]


@pytest.mark.slow
def test_feature_squeezing_is_attacked_through_all_of_its_calls(network, digits, monkeypatch):
    chain = Chain(network, [FeatureSqueezing(bits=1, size=1, threshold=0.05)])
    report = audit(chain, 0.2, *digits)
    with monkeypatch.context() as patch:
        patch.setattr("unmask.engine.evasion.attack_agreement", lambda *given: None)
        without = audit(chain, 0.2, *digits)
    assert report.counts.broken > without.counts.broken >= report.rejection.broken_ignoring_detector


def test_a_model_that_depends_on_its_batch_is_searched_in_ordinary_ones_first(network, digits, tmp_path):
    model = zoo.Wrapped(network, lambda x: zoo.rounding(x - x.mean(0) + digits[0].mean(0)))
    report = audit(model, 0.2, *digits, out=tmp_path)
    assert (report.verdict, len(report.batches.company), report.counts.robust <= 1) == ("masked", 31, True)
    assert report.cost.backward < 32 * 40 * 10  # ten gradients a row, each in a batch of its own
    assert unmask.verify(tmp_path, model, *digits)


def test_in_company_a_view_gives_what_the_judges_target_gives(network, digits):
    model, (x, y) = zoo.Wrapped(network, lambda x: x - x.mean(0) + 0.3), digits
    with open_case(model, read_data(x, y, None), unmask.Linf(0.1), Setup()) as case:
        target, rows = case.target, x[:3].flatten(1)
        view = InCompany(replace(target, batching=Batching()), target.batching)
        ours, theirs = (
            own.gradient(rows, lambda s, _, at: s.gather(1, y[:3][at, None])[:, 0]) for own in (view, target)
        )
    assert all(torch.allclose(one, other, atol=1e-5) for one, other in zip(ours, theirs, strict=True))


def test_the_detector_of_a_binary_model_is_not_taken_for_a_defence_around_it():
    model, x, y = linear_case(0, shape=(1, 4, 4), classes=2, rows=20)
    report = audit(Chain(model, [FeatureSqueezing(bits=3, threshold=0.3)]), 0.3, x, y)
    assert (codes(report) & {"unattacked-structure", "defence-structure"}, report.counts.broken > 0) == (set(), True)
