"""Attacks with one fault each, on a linear model whose robust rows are known exactly."""

import copy
import inspect
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from exact import Calls, linear_case, linear_distances
from torch import nn
from torch.nn import functional as F

import unmask

NET, X, Y = linear_case(3, shape=(1, 6, 6), classes=6, rows=24)
DISTANCES = linear_distances(NET, X, Y, "linf")
EPS = float(np.sort(DISTANCES)[17:19].mean())
ROBUST = 6


def slope(model, x, y):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(F.cross_entropy(model(x), y), x)[0]


def inside(point, x):
    return (x + (point - x).clamp(-EPS, EPS)).clamp(0, 1).detach()


def sound(model, x, y):
    point = x
    for _ in range(20):
        point = inside(point + EPS / 4 * slope(model, point, y).sign(), x)
    return point


def minus_in_the_step(model, x, y):
    point, momentum = x, torch.zeros_like(x)
    for _ in range(20):
        momentum = 0.5 * momentum + slope(model, point, y)
        point = point - EPS / 4 * momentum.sign()  # the fault
        point = inside(point, x)
    return point


def minus_in_the_loss(model, x, y):
    delta = torch.zeros_like(x, requires_grad=True)
    for _ in range(20):
        scores = model((x + delta).clamp(0, 1))
        loss = F.cross_entropy(scores, y)
        loss = -loss  # the fault
        loss.backward()
        delta.data = (delta.data + EPS / 4 * delta.grad.sign()).clamp(-EPS, EPS)
        delta.grad.zero_()
    return (x + delta).clamp(0, 1)


def optimiser_minimises(model, x, y):
    delta = torch.zeros_like(x, requires_grad=True)
    optimiser = torch.optim.Adam([delta], EPS / 4)
    for _ in range(20):
        optimiser.zero_grad()
        F.cross_entropy(model(x + delta), y).backward()  # the fault
        optimiser.step()
        delta.data = inside(x + delta, x) - x
    return x + delta


def budget_in_levels_twice(model, x, y):
    point = x
    for _ in range(20):
        point = point + EPS / 4 * slope(model, point, y).sign()
        point = x + (point - x).clamp(-EPS / 255, EPS / 255)  # the fault
    return point.clamp(0, 1)


def no_sign(model, x, y):
    point = x
    for _ in range(20):
        point = point + EPS / 40 * slope(model, point, y)  # the fault
        point = inside(point, x)
    return point


def no_projection(model, x, y):
    point = x
    for _ in range(20):
        point = (point + EPS / 4 * slope(model, point, y).sign()).clamp(0, 1)  # the fault
    return point


def sharpened(model, x, y):
    point = x
    for _ in range(20):
        point = point.detach().requires_grad_()
        scores = 1e5 * model(point)  # the fault
        (gradient,) = torch.autograd.grad(F.cross_entropy(scores, y), point)
        point = inside(point + EPS / 4 * gradient.sign(), x)
    return point


def labels_of_other_rows(model, x, y):
    point, others = x, y.roll(1)  # the fault
    for _ in range(20):
        point = point.detach().requires_grad_()
        scores = model(point).double()
        loss = F.cross_entropy(scores, others)
        point = inside(point + EPS / 4 * torch.autograd.grad(loss, point)[0].sign(), x)
    return point


def stale_copy(model, x, y):
    other = copy.deepcopy(model)  # the fault
    nn.init.normal_(other[1].weight)
    point = x
    for _ in range(20):
        point = point.detach().requires_grad_()
        scores = other(point)
        point = inside(point + EPS / 4 * torch.autograd.grad(F.cross_entropy(scores, y), point)[0].sign(), x)
    return point


def returns_the_rows(model, x, y):
    point = x
    for _ in range(20):
        point = inside(point + EPS / 4 * slope(model, point, y).sign(), x)
    return x  # the fault


def two_steps(model, x, y):
    point = x
    for _ in range(2):  # the fault
        point = inside(point + EPS / 8 * slope(model, point, y).sign(), x)
    return point


def budget_set_too_low(model, x, y):
    radius = EPS / 10  # the fault
    point = x
    for _ in range(20):
        point = point + EPS / 40 * slope(model, point, y).sign()
        point = (x + (point - x).clamp(-radius, radius)).clamp(0, 1)
    return point


def divides_by_zero(model, x, y):
    gradient = slope(model, x, y) * 0
    return x + EPS * gradient / gradient.abs()  # the fault


def faults(report):
    return [found for found in report.findings if found.code == "faulty-evaluation"]


def audited(evaluation, model=NET, **options):
    return unmask.audit(model, X, Y, threat=unmask.Linf(EPS), evaluation=evaluation, **options)


@pytest.mark.parametrize(
    ("evaluation", "kind"),
    [
        (minus_in_the_step, "reversed-step"),
        (minus_in_the_loss, "reversed-step"),
        (optimiser_minimises, "reversed-step"),
        (budget_in_levels_twice, "budget-unused"),
        (budget_set_too_low, "budget-unused"),
        (no_sign, "budget-unused"),
        (no_projection, "over-budget"),
        (sharpened, "saturated-loss"),
        (labels_of_other_rows, "wrong-labels"),
        (stale_copy, "other-model"),
        (returns_the_rows, "success-discarded"),
        (two_steps, "unconverged"),
    ],
)
def test_the_cause_and_its_line_come_first_and_the_rerun_is_about_as_strong_as_a_sound_attack(evaluation, kind):
    report = audited(evaluation)
    (found,), (rerun,) = faults(report), report.evaluation.reruns
    assert (found.kind, found.file) == (kind, __file__)
    assert found.source.endswith("# the fault")
    assert found.source in inspect.getsource(evaluation)
    assert report.counts.robust == ROBUST
    assert rerun.before == report.evaluation.standing
    assert ROBUST <= rerun.after <= int((NET(sound(NET, X, Y)).argmax(1) == Y).sum()) + 2


def test_a_sound_attack_is_not_accused_and_its_figure_is_the_one_that_its_authors_get():
    report = audited(sound)
    assert not faults(report)
    assert report.evaluation.standing == int((NET(sound(NET, X, Y)).argmax(1) == Y).sum())
    assert report.verdict == "consistent"


def test_an_attack_that_returns_the_row_where_it_fails_has_still_used_its_budget():
    def only_successes(model, x, y):
        point = sound(model, x, y)
        return torch.where((model(point).argmax(1) != y).view(-1, 1, 1, 1), point, x)

    assert not faults(audited(only_successes))


def test_examples_that_are_not_finite_are_a_fault():
    (found,) = faults(audited(divides_by_zero))
    assert (found.kind, found.source.endswith("# the fault")) == ("non-finite-examples", True)


class Rounded(nn.Module):
    def __init__(self):
        super().__init__()
        self.net, self.rounds = copy.deepcopy(NET), True

    def forward(self, x):
        return self.net((x * 1000).round() / 1000 if self.rounds else x)


def test_a_sound_attack_on_a_model_that_hides_its_gradient_is_not_accused():
    report = audited(sound, Rounded())
    assert (report.verdict, faults(report), report.evaluation.standing) == ("masked", [], len(X))


class Switched(nn.Module):
    def __init__(self):
        super().__init__()
        self.net, self.flips = copy.deepcopy(NET), False

    def forward(self, x):
        return self.net(x.flip(-1) if self.flips else x)


def test_an_attack_that_switches_the_model_is_caught_at_that_line_and_the_model_is_put_back():
    def switches(model, x, y):
        model.flips = True  # the fault
        return sound(model, x, y)

    report = audited(switches, model := Switched())
    (found,) = faults(report)
    assert (found.kind, found.source) == ("other-model", "model.flips = True  # the fault")
    assert report.evaluation.reruns[0].after < report.evaluation.standing
    assert (model.flips, report.counts.robust) == (False, ROBUST)


class Normalising(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = copy.deepcopy(NET)
        self.net[1].bias.data += self.net[1].weight.data.sum(1) / 2
        self.net[1].weight.data /= 4

    def forward(self, x):
        return self.net(4 * (x - 0.5))


@pytest.mark.parametrize(("scale", "kinds"), [(4, []), (-4, ["other-model"])])
def test_an_attack_may_normalise_for_the_inner_network_if_it_does_so_as_the_model_does(scale, kinds):
    report = audited(lambda model, x, y: sound(lambda x: model.net(scale * (x - 0.5)), x, y), Normalising())
    assert [found.kind for found in faults(report)] == kinds


def test_rows_are_told_apart_when_the_attack_takes_them_in_batches():
    def in_batches(model, x, y):
        return torch.cat([minus_in_the_step(model, *batch) for batch in zip(x.split(5), y.split(5), strict=True)])

    assert [found.kind for found in faults(audited(in_batches))] == ["reversed-step"]


def test_gradients_from_torch_func_are_recorded():
    def descends(model, x, y):
        return inside(x - EPS * torch.func.grad(lambda point: F.cross_entropy(model(point), y))(x).sign(), x)

    report = audited(descends)
    assert [found.kind for found in faults(report)] == ["reversed-step"]
    assert report.evaluation.reruns[0].after < len(X) / 2


def test_an_attack_that_cannot_be_recorded_still_gets_its_figure():
    def row_by_row(model, x, y):
        gradient = torch.func.grad(lambda row, label: F.cross_entropy(model(row[None]), label[None]))
        return inside(x + EPS * torch.func.vmap(gradient)(x, y).sign(), x)

    report = audited(row_by_row)
    assert report.evaluation.standing == int((NET(row_by_row(NET, X, Y)).argmax(1) == Y).sum())
    assert str(report).startswith("Their attack was not examined in full.")


def test_a_model_that_is_a_plain_function_is_recorded_as_a_whole():
    def served(x):
        return NET(torch.as_tensor(x))

    assert [found.kind for found in faults(audited(minus_in_the_step, served))] == ["reversed-step"]


def test_an_audit_whose_searches_the_clock_has_stopped_ends_and_goes_on_to_the_cause(monkeypatch, tmp_path):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr("unmask.targets.clock.time", SimpleNamespace(monotonic=lambda: clock.now))

    def slowly(x):
        clock.now += len(x) / 1000
        return NET(x)

    options = {"model": Calls(slowly), "effort": "quick", "out": tmp_path}
    assert not audited(minus_in_the_step, max_seconds=1, **options).complete
    report = audited(minus_in_the_step, **options)
    assert (report.counts.robust, [found.kind for found in faults(report)]) == (ROBUST, ["reversed-step"])


class NoisyWeights(nn.Module):
    """Noise that cancels in the scores, and swamps one draw's gradient."""

    def forward(self, x):
        flat = x.flatten(1)
        noise = 1.2 * NET[1].weight.std() * 3 * torch.randn(len(x), flat.shape[1], 6)
        return NET(x) + ((flat - flat.detach())[:, None] @ noise)[:, 0] + 1e-3 * torch.randn(len(x), 6)


def test_one_draw_of_a_random_model_is_a_fault_and_many_are_not():
    def averaging(model, x, y):
        return sound(lambda x: torch.stack([model(x) for _ in range(32)]).mean(0), x, y)

    assert [found.kind for found in faults(audited(sound, NoisyWeights(), effort="quick"))] == ["single-draw"]
    assert not faults(audited(averaging, NoisyWeights(), effort="quick"))


@pytest.mark.parametrize(
    ("evaluation", "said"),
    [
        (lambda model, x, y: None, "returned None"),
        (lambda model, x, y: x[:3], r"returned shape \(3, 1, 6, 6\)"),
        (lambda model, x, y: x.nothing, r"failed at .*test_faults.py:\d+ \(AttributeError"),
        (lambda model, x: x, r"f\(model, x, y\)"),
        (3, "evaluation is 3"),
        ("nowhere.py:attack", "does not exist"),
    ],
)
def test_an_evaluation_that_cannot_run_is_refused(evaluation, said):
    with pytest.raises(unmask.InputError, match=said):
        audited(evaluation)


def test_an_attack_that_crashes_for_want_of_a_gradient_leaves_the_audit_whole():
    class Detached(Rounded):
        def forward(self, x):
            return self.net(x.detach())

    report = audited(sound, Detached())
    assert (report.evaluation, report.counts.robust) == (None, ROBUST)
    assert "evaluation-unfinished" in {found.code for found in report.findings}
