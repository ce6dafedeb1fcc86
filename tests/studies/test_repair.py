"""`unmask.repair`: the model's own answers, with a gradient that another library's attack can use."""

import copy

import pytest
import torch
import whole_defences as defences
import zoo
from exact import Calls, linear_case
from torch import nn
from torch.nn import functional as F

import unmask

EPS = 0.2
THREAT = unmask.Linf(EPS)


def slope(model, x, y, loss=F.cross_entropy):
    x = x.clone().requires_grad_()
    return torch.autograd.grad(loss(model(x), y).sum(), x)[0]


def margin(scores, y):
    return scores.scatter(1, y[:, None], -torch.inf).max(1).values - scores.gather(1, y[:, None])[:, 0]


def dlr(scores, y):
    best = scores.sort(1, descending=True).values
    return margin(scores, y) / (best[:, 0] - best[:, 2] + 1e-12)


def standing_after_pgd(attacked, judge, x, y, loss):
    point, stands = x, judge(x).argmax(1) == y
    for _ in range(20):
        point = (point + EPS / 4 * slope(attacked, point, y, loss).sign()).clamp(x - EPS, x + EPS).clamp(0, 1)
        stands &= judge(point).argmax(1) == y
    return int(stands.sum())


@pytest.mark.parametrize(
    "mask", [zoo.reversed_slope, zoo.function_bound_at_import, zoo.gradients_off, zoo.through_a_list]
)
def test_behind_a_mask_that_changes_no_value_the_gradient_is_the_networks_own(mask, network, digits):
    repaired = unmask.repair(zoo.Wrapped(network, mask), *digits, threat=THREAT)
    assert torch.equal(repaired(digits[0].clone().requires_grad_()), network(digits[0]))
    assert torch.allclose(slope(repaired, *digits), slope(network, *digits), atol=1e-6)
    assert {found.line for found in repaired.findings} == zoo.culprits(mask)


@pytest.mark.parametrize(
    "build",
    [
        lambda network, x, y: zoo.Wrapped(network, zoo.rounding, zoo.cold_softmax),
        lambda network, x, y: defences.AntiAdversary(network),
        lambda network, x, y: defences.KernelHead(network, x[300:700], y[300:700]),
    ],
    ids=["saturated", "loop", "head"],
)
@pytest.mark.slow
def test_a_textbook_attack_breaks_the_model_through_the_repair(build, network, digits, all_digits):
    repaired = unmask.repair(model := build(network, *all_digits), *digits, threat=THREAT)
    assert torch.equal(repaired(digits[0].clone().requires_grad_()), model(digits[0]))
    standing = [standing_after_pgd(repaired, model, *digits, loss) for loss in (F.cross_entropy, margin, dlr)]
    assert max(standing) <= 4, standing


@pytest.mark.parametrize(
    "after", [lambda scores: scores.softmax(1), lambda scores: (scores[:, :1] - scores[:, 1:2]).sigmoid()]
)
def test_probabilities_get_their_exact_gradient(after, network, digits):
    x, weights = digits[0], torch.rand(after(network(digits[0])).shape)
    plain, masked = (
        zoo.Wrapped(network, before, lambda scores: after(scores / 10))
        for before in (nn.Identity(), zoo.reversed_slope)
    )
    y = digits[1] if weights.shape[1] > 1 else (plain(x)[:, 0] > 0.5).long()
    leaf = x.clone().requires_grad_()
    ours, exact = (
        torch.autograd.grad(own(leaf), leaf, weights)[0] for own in (unmask.repair(masked, x, y, threat=THREAT), plain)
    )
    assert torch.allclose(ours, exact, atol=1e-5)


def test_it_trains_the_models_own_weights(network, digits):
    model = zoo.Wrapped(copy.deepcopy(network), zoo.rounding).eval()
    repaired, x = unmask.repair(model, *digits, threat=THREAT), digits[0].clone().requires_grad_()
    F.cross_entropy(repaired(x), digits[1]).backward()
    expected = torch.autograd.grad(F.cross_entropy(model(digits[0]), digits[1]), list(model.parameters()))
    assert all(torch.allclose(own.grad, other) for own, other in zip(repaired.parameters(), expected, strict=True))
    assert (bool(x.grad.any()), repaired.training) == (True, False)


def test_a_sound_model_is_left_as_it_is(network, digits):
    repaired = unmask.repair(network, *digits, threat=THREAT)
    assert (repaired.findings, torch.equal(slope(repaired, *digits), slope(network, *digits))) == ([], True)


def test_a_gradient_that_cannot_be_repaired_is_reported(network, digits):
    repaired = unmask.repair(zoo.wholly_outside(network), *digits, threat=THREAT)
    assert "missing-gradient" in {found.code for found in repaired.findings}


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda network: lambda x: x, "give a torch module"),
        (lambda network: zoo.Wrapped(network, after=zoo.label_only), "return a tensor of scores"),
        (lambda network: Calls(lambda x: -network(x)), "every row wrong"),
    ],
)
def test_what_cannot_be_repaired_is_refused(build, message, network, digits):
    with pytest.raises(unmask.InputError, match=message):
        unmask.repair(build(network), *digits, threat=THREAT)


@pytest.mark.parametrize("form", ["logits", "probabilities"])
@pytest.mark.parametrize(
    ("criterion", "outputs"),
    [(unmask.LowestScore(), 10), (unmask.LowestScore(), 1), (unmask.Threshold(0.8), 2), (unmask.Threshold(0.3), 1)],
    ids=repr,
)
def test_each_score_keeps_its_own_gradient_under_any_criterion(criterion, outputs, form, network, digits):
    def after(scores):
        logits = scores[:, :outputs] / 10
        if form == "logits":
            return logits
        return logits.sigmoid() if outputs == 1 else logits.softmax(1)

    plain, masked = (zoo.Wrapped(network, before, after) for before in (nn.Identity(), zoo.reversed_slope))
    x, weights = digits[0], torch.randn(40, outputs, generator=torch.Generator().manual_seed(0))
    logits = F.pad(network(x)[:, :outputs] / 10, (int(outputs == 1), 0))
    y = criterion.answer(criterion.decision_scores(logits))
    repaired, leaf = unmask.repair(masked, x, y, threat=THREAT, criterion=criterion, output=form), x.clone()
    ours, exact = (torch.autograd.grad(model(leaf.requires_grad_()), leaf, weights)[0] for model in (repaired, plain))
    assert torch.allclose(ours, exact, atol=1e-5)


@pytest.mark.parametrize(
    "build",
    [
        lambda network, x, y: defences.AntiAdversary(network),
        lambda network, x, y: defences.KernelHead(network, x[300:700], y[300:700]),
    ],
    ids=["loop", "head"],
)
@pytest.mark.slow
def test_scores_that_stand_in_for_costs_keep_their_sign(build, network, digits, all_digits):
    model = zoo.Wrapped(build(network, *all_digits), after=torch.neg)
    repaired = unmask.repair(model, *digits, threat=THREAT, criterion=unmask.LowestScore())
    attacked, judge = (Calls(lambda x, costs=costs: -costs(x)) for costs in (repaired, model))
    assert max(standing_after_pgd(attacked, judge, *digits, loss) for loss in (F.cross_entropy, margin, dlr)) <= 4


def test_mean_and_std_describe_the_model_of_a_repair_and_of_a_lone_attack():
    inner, x, _ = linear_case(3, rows=20)
    y = (scores := inner((x - 0.1) / 0.3)).argmax(1)
    assert torch.allclose(unmask.repair(inner, x, y, threat=THREAT, mean=0.1, std=0.3)(x), scores, atol=1e-5)
    given = unmask.attacks.PGD()(inner, x, y, THREAT, mean=0.1, std=0.3)
    inside = unmask.attacks.PGD()(Calls(lambda x: inner((x - 0.1) / 0.3)), x, y, THREAT)
    assert given.success.any() and (given.success == inside.success).all()
    with pytest.raises(unmask.InputError, match="unknown option 'effort'"):
        unmask.repair(inner, x, y, threat=THREAT, effort="quick")
