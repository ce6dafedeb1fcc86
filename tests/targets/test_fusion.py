"""Fused layers give the values and gradients of the model's own code, and stand aside wherever they could not."""

import random
from contextlib import contextmanager

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import unmask
from unmask.attacks.softening import Slopes, Softened
from unmask.core.shard import Layer
from unmask.targets.fusion.kernels import ByAutograd
from unmask.targets.fusion.parts import Fusion
from unmask.targets.slopes import in_forward_passes

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="fused layers need oneDNN")

SHAPE = 3, 10, 12
CALLS = []


def fused(model, x, precision=torch.float32):
    fusion = Fusion(model.eval(), precision, channels_last=True)
    with fusion.installed():
        model(x[:2])
    fusion.stop_learning()
    return fusion


def values_and_gradient(model, x):
    values = model(leaf := x.clone().requires_grad_())
    weights = torch.randn(values.shape, generator=torch.Generator().manual_seed(0))
    return values.detach(), torch.autograd.grad(values, leaf, weights)[0]


def assert_close(found, expected, share=1e-4):
    for one, other in zip(found, expected, strict=True):
        assert one.shape == other.shape
        assert (one - other).norm() <= share * other.norm() + 1e-6


def assert_same(fusion, x):
    expected = values_and_gradient(fusion.model, x)
    with fusion.installed():
        assert_close(values_and_gradient(fusion.model, x), expected)
        with torch.no_grad():
            assert_close([fusion.model(x)], expected[:1])


def parts_of(fusion):
    names = {part: name for name, part in fusion.model.named_modules()}
    return sorted({names[part] for part, _ in fusion.programs})


@pytest.mark.parametrize("seed", range(120))
def test_any_convolution_has_torchs_values_and_gradient(seed):
    torch.manual_seed(seed)
    pick = random.Random(seed).choice
    groups = pick([1, 1, 1, 2, 3])
    sides, padding = ([pick(range(*span)) for _ in range(2)] for span in [(1, 8), (0, 5)])
    if seed % 10 == 1:  # a shortcut
        sides, padding = [1, 1], [0, 0]
    stride = [pick([1, 2, 3, 4])] * 2 if seed % 4 else [pick([1, 2]), pick([1, 3])]
    channels = [groups * pick([1, 1, 2, 3, 4, 7, 16, 20]) for _ in range(2)]
    layer = nn.Conv2d(*channels, sides, stride, padding, pick([1, 1, 1, 2]), groups, bias=seed % 2 == 0)
    x = torch.rand(pick([2, 3, 8, 21]), channels[0], pick(range(13, 30)), pick(range(13, 30)))
    fusion = fused(layer, x)
    assert parts_of(fusion) == [""]
    assert_same(fusion, x)


def normed(channels, kind=nn.BatchNorm2d):
    layer = kind(channels)
    for values in (layer.weight, layer.bias, layer.running_mean, layer.running_var):
        values.data.uniform_(0.5, 1.5)
    return layer


class Residual(nn.Module):
    def __init__(self, channels, *, projects=False):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(channels, 8, 3, padding=1), normed(8), nn.ReLU(inplace=True))
        self.last = nn.Conv2d(8, channels, 3, padding=1, bias=False)
        self.shortcut = nn.Conv2d(channels, channels, 1) if projects else nn.Identity()

    def forward(self, x):
        out = self.last(self.body(x))
        out += self.shortcut(x)
        return F.relu(out)


class Gated(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.gate = nn.Conv2d(channels, channels, 1)

    def forward(self, x):
        return x * self.gate(x.mean((2, 3), keepdim=True)).sigmoid() + torch.cat([x, x], 1)[:, 1 : 1 + x.size(1)]


class Scaled(nn.Module):
    def __init__(self, *shape):
        super().__init__()
        self.register_buffer("factor", torch.rand(shape) + 0.5)

    def forward(self, x):
        return 1 - (x - self.factor) / self.factor.view(1, *self.factor.shape) * 2 + 0.5


class Flat(nn.Module):
    def forward(self, x):
        return x.view(x.size(0), -1)


def random_network(seed):
    torch.manual_seed(seed)
    pick, layers, x = random.Random(seed).choice, [], torch.rand(2, *SHAPE)
    for _ in range(6):
        channels = x.shape[1]
        choices = [
            nn.Conv2d(channels, pick([1, 4, 16, 24]), 3, pick([1, 2]), 1),
            *(Residual(channels), Residual(channels, projects=True), Gated(channels), normed(channels)),
            *(Scaled(channels, 1, 1), Scaled(*x.shape[1:]), nn.Dropout(), nn.ReLU(), nn.SiLU(), nn.AvgPool2d(2, 1, 1)),
            nn.MaxPool2d(3, 1, 1),
        ]
        layers.append(pick(choices).eval())
        x = layers[-1](x)
    layers += [nn.Conv2d(x.shape[1], 12, 1), nn.LeakyReLU(inplace=True), Flat()]
    head = [nn.Linear(12 * x[0, 0].numel(), 40), normed(40, nn.BatchNorm1d), nn.ReLU(), nn.Linear(40, 5)]
    return nn.Sequential(*layers, *head).eval()


@pytest.mark.parametrize("seed", range(60))
def test_a_random_network_is_one_program_with_the_same_values_and_gradient(seed):
    model = random_network(seed)
    fusion = fused(model, x := torch.rand(1 + seed % 11 * 3, *SHAPE))
    assert parts_of(fusion) == [""]
    assert_same(fusion, x)


def small_network():
    torch.manual_seed(0)
    layers = Scaled(3, 1, 1), nn.Conv2d(3, 16, 3, 2, 1), nn.ReLU(), Residual(16, projects=True), Residual(16)
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(480, 40), nn.ReLU(), nn.Linear(40, 4)).eval()


def test_normalisation_shortcuts_and_relus_join_their_convolutions():
    model = small_network()[1:]
    [(program, _)] = fused(model, torch.rand(2, *SHAPE)).programs.values()
    assert [type(kernel).__name__ for kernel in program.kernels] == ["Convolution"] * 6 + ["Dense"] * 2
    assert not any(isinstance(kernel, ByAutograd) for kernel in program.kernels)


def test_in_bfloat16_the_scores_stay_exact_and_the_gradient_close():
    model, x = small_network(), torch.rand(9, *SHAPE)
    expected = values_and_gradient(model, x)
    with fused(model, x, torch.bfloat16).installed():
        found = values_and_gradient(model, x)
    assert_close(found[:1], expected[:1])
    assert_close(found[1:], expected[1:], 0.03)
    assert not torch.allclose(found[1], expected[1], 1e-4, 1e-7)


def test_each_search_in_a_call_gets_the_soft_slopes_that_it_gets_from_the_models_own_code():
    model, x = small_network(), torch.rand(7, *SHAPE)
    widths = {Layer("relu", (16, 5, 6)): [0.3, 0.6, 0.2], Layer("relu", (8, 5, 6)): [0.5, 1], Layer("relu", (40,)): [1]}
    searches = [(2, Slopes(widths, 1)), (4, None), (1, Slopes(widths, 3))]
    fusion, plain = fused(model, x), values_and_gradient(model, x)
    with Softened(searches):
        expected = values_and_gradient(model, x)
    with fusion.installed(), in_forward_passes(softening := Softened(searches)), softening:
        assert_close(values_and_gradient(model, x), expected)
    assert (expected[1] - plain[1]).flatten(1).any(1).tolist() == [True] * 2 + [False] * 4 + [True]


class Around(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.calls, self.seen = small_network(), 0, []
        self.register_buffer("count", torch.zeros(()))


class CountsInAnAttribute(Around):
    def forward(self, x):
        self.calls += 1
        return self.inner(x)


class CountsInAList(Around):
    def forward(self, x):
        self.seen.append(len(x))
        return self.inner(x)


class CountsInAGlobal(Around):
    def forward(self, x):
        return self.inner(self.noted(x))

    def noted(self, x):
        CALLS.append(1)
        return x


class CountsInABuffer(Around):
    def forward(self, x):
        self.count.add_(1)
        return self.inner(x)


class Branches(Around):
    def forward(self, x):
        return -self.inner(x) if x.max() > 2 else self.inner(x)


class DividesByTheRows(Around):
    def forward(self, x):
        return self.inner(x) / len(x)


class KnowsOfGradients(Around):
    def forward(self, x):
        return self.inner(x) * (2 if torch.is_grad_enabled() else 1)


class DrawsInPython(Around):
    def forward(self, x):
        return self.inner(x) * (1 if random.random() < 2 else 0)


class WritesThroughAView(Around):
    def forward(self, x):
        copy = x + 0
        copy[:, 0].mul_(2)
        return self.inner(copy)


class WritesToItsInput(Around):
    def forward(self, x):
        return self.inner(x.mul_(2))


AROUND = CountsInAnAttribute, CountsInAList, CountsInAGlobal, CountsInABuffer, Branches, DividesByTheRows
AROUND += KnowsOfGradients, DrawsInPython, WritesThroughAView, WritesToItsInput


@pytest.mark.parametrize("kind", AROUND)
def test_code_that_does_more_than_call_torch_still_runs_around_the_fused_part(kind):
    model, x = kind(), torch.rand(5, *SHAPE)
    fusion = fused(model, x)
    assert parts_of(fusion) == ["inner"]
    expected = model(3 * x)
    with fusion.installed():
        assert_close([model(3 * x)], [expected])


def test_recording_changes_no_state():
    fused(model := CountsInABuffer(), torch.rand(2, *SHAPE))
    assert model.count == 1


def test_a_hook_keeps_seeing_every_call():
    model, x, seen = small_network(), torch.rand(5, *SHAPE), []
    model[3].last.register_forward_hook(lambda _, args, out: seen.append(len(out)))
    fusion = fused(model, x)
    assert parts_of(fusion) == ["1", "3.body", "3.last", "3.shortcut", "4"]
    with fusion.installed():
        model(x)
    assert seen == [2, 5]


@contextmanager
def no_longer(change, model):
    with torch.no_grad():
        handle = change(model)
    yield
    if isinstance(handle, torch.utils.hooks.RemovableHandle):
        handle.remove()


CHANGES = {
    "a weight": lambda model: model[1].weight.mul_(2),
    "its data": lambda model: setattr(model[1].weight, "data", 2 * model[1].weight),
    "a parameter": lambda model: setattr(model[1], "bias", nn.Parameter(model[1].bias + 1)),
    "a buffer": lambda model: setattr(model[0], "factor", 2 * model[0].factor),
    "a setting": lambda model: setattr(model[3].body[1], "eps", 1.0),
    "the mode": lambda model: model[4].train(),
    "a layer": lambda model: model.__setitem__(2, nn.Tanh()),
    "a hook": lambda model: model[2].register_forward_hook(lambda _, args, out: 2 * out),
    "a hook on all": lambda model: nn.modules.module.register_module_forward_hook(lambda _, args, out: 1.1 * out),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_part_that_has_changed_runs_its_own_code(change):
    model, x = small_network(), torch.rand(5, *SHAPE)
    fusion, before = fused(model, x), model(x)
    assert fusion.in_place_of_model(SHAPE) is not None
    with no_longer(CHANGES[change], model):
        assert not torch.allclose(model(x), before)
        assert fusion.in_place_of_model(SHAPE) is None
        assert_same(fusion, x)


@pytest.fixture
def rows():
    model = small_network()
    x = torch.rand(40, *SHAPE, generator=torch.Generator().manual_seed(1))
    with torch.no_grad():
        model[-1].bias -= model(x).mean(0)
        model[-1].weight *= 50
        model[-1].bias *= 50
    return model, x, model(x).argmax(1)


def test_an_audit_finds_the_same_with_and_without_and_leaves_the_model_as_it_was(rows, tmp_path):
    model, x, y = rows
    threat, attributes = unmask.Linf(0.004), [set(vars(part)) for part in model.modules()]
    fast = unmask.audit(model, x, y, threat=threat, device="cpu", out=tmp_path)
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        plain = unmask.audit(model, x, y, threat=threat, device="cpu")
    assert (fast.arithmetic.fused, plain.arithmetic.fused) == (True, False)
    assert 0 < fast.counts.broken == plain.counts.broken < 40
    assert fast.sizes.median == pytest.approx(plain.sizes.median, rel=0.01)
    assert unmask.verify(tmp_path, model, x, y)
    assert [set(vars(part)) for part in model.modules()] == attributes


@pytest.mark.parametrize("counts_by", ["a hook", "a wrapper"])
def test_a_user_who_counts_the_models_rows_gets_the_reports_figure(rows, counts_by):
    network, x, y = rows
    model = CountsInAList()
    model.inner, seen = network, model.seen
    if counts_by == "a hook":
        (model := network).register_forward_pre_hook(lambda _, args: seen.append(len(args[0])))
    report = unmask.audit(model, x, y, threat=unmask.Linf(0.004), device="cpu", effort="quick")
    assert report.arithmetic.fused
    assert sum(seen) == report.cost.forward
