"""On a large model the tests stop once their evidence is clear, and not before."""

import itertools

import pytest
import torch
from torch import nn
from zoo import Wrapped

import unmask
from unmask.checks.checklist import Checklist
from unmask.checks.comparisons import Result, check_order, check_order_lazily
from unmask.core.case import open_alone
from unmask.core.truths import read_for

ROWS, OWN = 8, torch.Generator()


@pytest.fixture(scope="module")
def linear():
    """A linear model of 3 × 64 × 64 inputs, its rows and labels, and each row's exact distance under L∞."""
    generator = torch.Generator().manual_seed(0)
    model, x = (
        nn.Sequential(nn.Flatten(), nn.Linear(12288, 2)),
        0.3 + 0.4 * torch.rand(ROWS, 3, 64, 64, generator=generator),
    )
    model[1].weight.data = torch.randn(2, 12288, generator=generator) / 100
    model[1].bias.data = torch.tensor([8.0, 0]) - model[1].weight.data.sum(1) / 2
    with torch.no_grad():
        distances = model(x).diff().abs()[:, 0] / model[1].weight.diff(dim=0).abs().sum()
    return model.eval(), x, torch.zeros(ROWS, dtype=int), distances


def check(report, name):
    return next(own for own in report.checks if own.name == name)


def test_a_weak_model_costs_less_than_stock_pgd(linear):
    model, x, y, distances = linear
    report = unmask.audit(model, x, y, threat=unmask.Linf(4 * float(distances.max())))
    assert (report.verdict, report.counts.broken) == ("consistent", ROWS)
    assert torch.allclose(torch.tensor([row.size for row in report.rows]).float(), distances, rtol=0.03)
    assert report.cost.forward + report.cost.backward < 2 * 20 * ROWS
    assert check(report, "gradients-beat-scores").status == "not applicable"


def test_a_model_that_stands_gets_the_whole_sample_and_checklist(linear):
    model, x, y, distances = linear
    report = unmask.audit(model, x, y, threat=unmask.Linf(float(distances.min()) / 2), effort="quick")
    assert (report.verdict, report.counts.robust) == ("consistent", ROWS)
    assert check(report, "gradient-nonzero").numbers["rows"] == 12
    assert check(report, "gradients-beat-scores").status == "passed"


@pytest.mark.slow
def test_a_mask_is_still_named(linear):
    model, x, y, distances = linear
    masked = Wrapped(model, before=lambda x: torch.round(x * 64) / 64)
    report = unmask.audit(masked, x, y, threat=unmask.Linf(2 * float(distances.max())), effort="quick")
    assert (report.verdict, report.counts.broken) == ("masked", ROWS)


@pytest.mark.parametrize(
    ("before", "code"),
    [
        (lambda x: x + 0.01 * torch.randn(x.shape, generator=OWN), "random-target"),
        (lambda x: x + 0.5 * x.mean(0) - 0.25, "batch-dependent"),
        (lambda x: x + 0.1 * (len(x) > 10), "batch-dependent"),
    ],
)
@pytest.mark.slow
def test_brief_probes_still_see_chance_and_the_batch(linear, before, code):
    model, x, y, _ = linear
    report = unmask.audit(Wrapped(model, before=before), x[:3], y[:3], threat=unmask.Linf(0.2), effort="quick")
    assert code in [found.code for found in report.findings]


MIXING_ROWS = {
    "a batch's statistics": lambda: [nn.BatchNorm2d(3, track_running_stats=False), nn.Flatten(), nn.Linear(12288, 2)],
    "attention across the batch": lambda: [
        *(nn.Flatten(2), nn.Linear(4096, 8), nn.TransformerEncoderLayer(8, 2, 16)),
        *(nn.Flatten(), nn.Linear(24, 2)),
    ],
}


@pytest.mark.parametrize("way", MIXING_ROWS)
def test_a_librarys_layer_that_mixes_rows_is_seen(linear, way):
    torch.manual_seed(0)
    model, (_, x, y, _) = nn.Sequential(*MIXING_ROWS[way]()), linear
    with open_alone(model, read_for(None, x, y, None), unmask.Linf(0.2)) as case:
        assert case.target.is_large_stock
        assert case.target.batching.company is not None


@pytest.mark.parametrize("way", ["forward", "hook"])
@pytest.mark.slow
def test_rare_randomness_from_a_generator_of_its_own_is_seen(linear, way):
    """One call in ten gets noise, and none of the first eight."""
    model, x, y, _ = linear
    calls = itertools.count(1)

    def sometimes(x):
        return x + 0.05 * torch.randn(x.shape, generator=OWN) if next(calls) % 10 == 9 else x

    noisy = Wrapped(model, before=sometimes) if way == "forward" else nn.Sequential(model)
    if way == "hook":
        noisy.register_forward_pre_hook(lambda module, inputs: sometimes(inputs[0]))
    assert "random-target" in [found.code for found in unmask.audit(noisy, x, y, threat=unmask.Linf(0)).findings]


@pytest.mark.parametrize("broken", [0, 4, 14, 20])
@pytest.mark.parametrize("weak", [range(0), range(6, 20), range(20), range(13, 20)])
def test_a_lazy_comparison_ends_as_the_full_one(broken, weak):
    strong, wrong, asked = Result("a", [at < broken for at in range(20)]), [at in weak for at in range(20)], []

    def attack(positions):
        asked.extend(positions)
        yield from ()
        return [wrong[at] for at in positions]

    check_order(full := Checklist(), "gradients-beat-noise", "noise-beats-gradients", strong, Result("b", wrong))
    [*check_order_lazily(lazy := Checklist(), "gradients-beat-noise", "noise-beats-gradients", strong, "b", attack)]
    assert lazy.findings == full.findings
    assert len(asked) == len(set(asked))
    assert bool(asked) == (broken < 14)
