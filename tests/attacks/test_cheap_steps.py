"""What makes a step cheap must not change its result."""

import subprocess
import sys
import tracemalloc

import pytest
import torch

import unmask
from unmask.attacks import losses
from unmask.attacks.batch import Aim
from unmask.attacks.square import Square, WideSquare
from unmask.core.case import open_alone
from unmask.core.truths import read_for
from unmask.heap import keep_freed_memory
from unmask.picking import overwrite
from unmask.threats import breakpoints, solvers


def bisected(falling, high):
    low = torch.zeros_like(high)
    for _ in range(200):
        middle = (low + high) / 2
        low, high = middle.where(falling(middle) > 0, low), high.where(falling(middle) > 0, middle)
    return high


def problem(seed):
    torch.manual_seed(seed)
    shape = 20, (3, 30, 200, 1000)[seed % 4]
    size, cap = (torch.rand(shape) * (torch.rand(shape) < share) for share in ((0.05, 1, 1)[seed % 3], 0.8))
    return (size * 4).round() / 4 if seed % 5 == 0 else size, cap, 10 ** (4 * torch.rand(20, 1) - 2)


@pytest.mark.parametrize("seed", range(24))
def test_both_ways_to_a_soft_threshold_match_bisection(seed):
    size, cap, total = problem(seed)

    def kept(cut):
        return (size.double() - cut).clamp(min=0).minimum(cap)

    expected = kept(bisected(lambda cut: kept(cut).sum(1, True) - total, torch.ones(20, 1).double()))
    assert (solvers.soft_threshold(size, cap, total) - expected).abs().max() < 1e-5
    assert (kept(breakpoints.cut_by_sorting(size, cap, total)) - expected).abs().max() < 1e-5


@pytest.mark.parametrize("seed", range(24))
@pytest.mark.parametrize("solver", [solvers.water_level, breakpoints.level_by_sorting])
def test_both_ways_to_a_water_level_match_bisection(solver, seed):
    rate, cap, total = problem(seed)

    def filled(level):
        return (level * rate.double()).minimum(cap)

    expected = filled(bisected(lambda level: total - filled(level).sum(1, True), torch.full((20, 1), 1e12).double()))
    assert (filled(solver(rate, cap, total)) - expected).abs().max() < 1e-3


def test_rivals_share_a_forward_pass(network, digits):
    objectives = [lambda scores, x, part, column=column: scores[:, column] for column in range(3)]
    with open_alone(network, read_for(None, *digits, None), unmask.Linf(0.1)) as case:
        target, x = case.target, digits[0].flatten(1)
        before = target.meter.forward, target.meter.backward
        together = target.gradients(x, objectives)[2]
        assert (target.meter.forward - before[0], target.meter.backward - before[1]) == (len(x), 3 * len(x))
        assert torch.equal(together, torch.stack([target.gradient(x, each)[2] for each in objectives], 1))


def test_a_wide_square_asks_as_much_in_a_quarter_of_the_calls(network, digits):
    sizes = {Square: [], WideSquare: []}
    for search, seen in sizes.items():
        with network.register_forward_pre_hook(lambda _, given, seen=seen: seen.append(len(given[0]))):
            search(queries=201)(network, digits[0][:5], network(digits[0][:5]).argmax(1), unmask.Linf(1e-4))
    assert sum(sizes[Square]) == sum(sizes[WideSquare])
    assert len(sizes[Square]) - len(sizes[WideSquare]) == 150
    found = [search(queries=400)(network, *digits, unmask.Linf(0.12), batch_size=512).success.sum() for search in sizes]
    assert found[1] >= found[0] - 2 > 10


@pytest.mark.slow
def test_a_first_audit_of_a_network_leaves_out_what_it_does_not_need_and_restores_the_collector():
    program = (
        "import gc, sys, torch, unmask\n"
        "model, x = torch.nn.Linear(4, 3), torch.rand(9, 4)\n"
        "unmask.audit(model, x, model(x).argmax(1), threat=unmask.Linf(0.1), device='cpu')\n"
        "heavy = {'scipy.special', 'scipy.optimize', 'scipy.fft', 'chardet', 'pandas', 'sklearn', 'torch._dynamo'}\n"
        "print(heavy & set(sys.modules), gc.isenabled(), gc.get_freeze_count())"
    )
    run = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=False)
    assert run.stdout == "set() True 0\n", run.stderr


@pytest.mark.parametrize("seed", range(24))
def test_greedy_shares_are_those_of_a_full_sort(seed):
    priority, amount, total = problem(seed)
    priority = priority + torch.rand(priority.shape) / 8  # without ties, which may fall either way
    taken = amount.gather(1, order := priority.argsort(dim=1, descending=True)).double()
    used = (total - (taken.cumsum(1) - taken)).clamp(min=0).minimum(taken)
    found = solvers.greedy_share(priority, amount, total) * amount
    assert (found.gather(1, order) - used).abs().max() < 1e-4


@pytest.mark.parametrize("loss", [losses.margin_loss, losses.soft_margin])
@pytest.mark.parametrize("aimed_at", [None, "goals", "rivals"])
@pytest.mark.parametrize("classes", [2, 3, 40])
def test_a_loss_in_closed_form_has_autograds_gradient(loss, aimed_at, classes):
    torch.manual_seed(classes)
    scores, labels = 5 * torch.randn(30, classes), torch.randint(classes, (30,))
    if classes > 3:  # a class that is ruled out
        scores[torch.arange(30), (labels + 2) % classes] = -torch.inf
    scores[0, (labels[0] + 1) % classes] = -torch.inf  # with two classes, the only other
    goals, rivals = ((labels + 1) % classes if aimed_at == name else None for name in ("goals", "rivals"))
    values = loss(leaf := scores.clone().requires_grad_(), Aim(labels, goals, rivals, scores, scores, slice(0, 30)))
    found, slopes = loss.differentiated(scores, labels, goals, rivals)
    assert torch.allclose(*(each.nan_to_num(-1e30, neginf=-1e30) for each in (found, values)), atol=1e-5)
    usable = values.isfinite()
    assert torch.allclose(slopes[usable], torch.autograd.grad(values.sum(), leaf)[0][usable], atol=1e-5)


@pytest.mark.parametrize("share", [0, 0.5, 1])
def test_overwriting_rows_is_where(share):
    old, new, chosen = torch.rand(20, 7), torch.rand(20, 7), torch.rand(20) < share
    expected = torch.where(chosen[:, None], new, old)
    overwrite(old, new, chosen)
    assert torch.equal(old, expected)


def test_keeping_freed_memory_takes_none_of_pythons():
    tracemalloc.start()
    try:
        keep_freed_memory()
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 1 << 20
