"""Searches that share the model's calls each get what they would have got alone."""

from contextlib import contextmanager

import pytest
import torch
from exact import Calls, X, Y, line

import unmask
from unmask.attacks import APGD, Square
from unmask.attacks.calls import SharedCalls, run_alone
from unmask.attacks.smoothed_ascent import MinimumNormAscent, SmoothedAscent
from unmask.attacks.softening import Slopes, Softened
from unmask.core.case import open_case
from unmask.core.ledger import Ledger
from unmask.core.shard import Layer, Shard
from unmask.data.reading import read_data
from unmask.errors import OutOfQueries
from unmask.options import Setup


@contextmanager
def opened(model, x, y, eps, **options):
    with open_case(model, read_data(x, y, None), unmask.Linf(eps), Setup(**options)) as case:
        yield lambda: Shard(Ledger.opened(case, slice(0, len(x))), case.target)


def searches(shard):
    """Other losses, budgets, slopes and lengths, on rows that overlap."""
    rows = shard.ledger.standing(0)
    start = torch.zeros_like(shard.ledger.x[rows[:5]])
    return [
        SmoothedAscent(steps=9, soften=0.7, loss="soft").stepwise(shard, rows[:10], 0.04, stop_early=False),
        APGD(steps=12, loss="dlr").stepwise(shard, rows[5:12], 0.08, stop_early=False),
        MinimumNormAscent(steps=6, soften=3).stepwise(shard, rows[:5], 0, start=start),
        Square(queries=15).stepwise(shard, rows[8:20], 0.02, stop_early=False),
    ]


def together(steps):
    trials = {}
    with SharedCalls() as calls:
        for number, each in enumerate(steps):
            calls.start(number, each)
        while ended := calls.until_one_ends():
            assert [end.error for end in ended] == [None] * len(ended)
            trials |= {end.key: end.result for end in ended}
    return [trials[number] for number in sorted(trials)]


@pytest.mark.parametrize("batch_size", [64, 16, 6])
def test_each_search_gets_its_own_answers_and_its_share_of_the_passes(batch_size, network, digits):
    model, (x, y) = Calls(lambda x: network(x.float()).double()), digits
    with opened(model, x.double(), y, 0.04, batch_size=batch_size) as blank_shard:
        alone = [run_alone(steps) for steps in searches(blank_shard())]
        shard = blank_shard()
        meter = shard.oracle.meter
        forward, backward = meter.forward, meter.backward
        shared = together(searches(shard))
    for one, other in zip(alone, shared, strict=True):
        assert torch.allclose(one.margin, other.margin, atol=1e-3)
        assert torch.equal(one.forward, other.forward)
    runs = shard.log.runs.values()
    assert sum(run.forward for run in runs) == meter.forward - forward
    assert sum(run.backward for run in runs) == meter.backward - backward


def test_four_searches_take_the_calls_of_two(network, digits):
    sizes = []

    def counted(x):
        sizes.append(len(x))
        return network(x)

    with opened(Calls(counted), *digits, 0.001) as blank_shard:
        shard = blank_shard()
        rows = shard.ledger.standing(0)
        ascents = [SmoothedAscent(steps=10).stepwise(shard, rows[:8], eps) for eps in (1e-3, 2e-3, 3e-3)]
        sizes.clear()
        together([*ascents, Square(queries=10).stepwise(shard, rows[:5], 1e-3)])
    assert sizes == [24, 5] * 10 + [24]


def test_each_lane_gets_its_own_slope():
    x = torch.tensor([[-1.0, 2.0]]).repeat(4, 1).requires_grad_()
    layer = Layer("relu", (2,))
    with Softened([(1, Slopes({layer: [0.5]}, 4)), (2, None), (1, Slopes({layer: [1.0]}, 1))]):
        torch.relu(x * 1).sum().backward()
    exact = torch.tensor([0.0, 1.0])
    assert torch.allclose(x.grad, torch.stack([(x[0] / 2).sigmoid(), exact, exact, x[3].sigmoid()]))


def test_when_the_queries_run_out_every_search_hands_over_what_it_has():
    with opened(line(0), X, Y, 0.2) as blank_shard:
        shard = blank_shard()
        shard.oracle.meter.limit = shard.oracle.meter.forward + 150
        steps = [
            SmoothedAscent(steps=50, first_step=1).stepwise(shard, rows, 0.2, stop_early=False)
            for rows in (torch.arange(0, 4), torch.arange(4, 8))
        ]
        with pytest.raises(OutOfQueries):
            together(steps)
    assert shard.ledger.broken().tolist() == [True] * 8 + [False] * 12
