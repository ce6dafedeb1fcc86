"""Ways to hide a gradient, and look-alikes that hide nothing. A line to be blamed ends in `# culprit`."""

import inspect
import io

import numpy as np
import torch
from PIL import Image
from scipy import ndimage
from torch import nn
from torch.nn import functional as F

BEFORE, AFTER, HONEST = {}, {}, {}


class Wrapped(nn.Module):
    def __init__(self, network, before=nn.Identity(), after=nn.Identity()):  # noqa: B008
        super().__init__()
        self.network, self.before, self.after = network, before, after

    def forward(self, x):
        return self.after(self.network(self.before(x)))


def culprits(*functions):
    sources = [inspect.getsourcelines(function) for function in functions]
    return {first + offset for lines, first in sources for offset, text in enumerate(lines) if "# culprit" in text}


def into(registry):
    return lambda function: registry.setdefault(function.__name__, function)


@into(BEFORE)
def rounding(x):
    return torch.round(x * 16) / 16  # culprit


@into(BEFORE)
def rounding_in_place(x):
    y = x * 16
    y.add_(0.5).floor_()  # culprit
    return y.div_(16)


@into(BEFORE)
def downhill(x):
    scaled = 16 * x
    rest = 1.001 * scaled - scaled.floor()  # culprit
    return (scaled - rest) / 16 + 1 / 32


@into(BEFORE)
def sawtooth(x):
    return x - x % (1 / 32)  # culprit


@into(BEFORE)
def floor_division(x):
    return (x * 255 // 8) / 32  # culprit


@into(BEFORE)
def cast(x):
    levels = (x * 255).to(torch.uint8)  # culprit
    levels = (levels >> 3) << 3
    return levels.float() / 248


@into(BEFORE)
def look_up(x):
    table = torch.linspace(0, 1, 64) ** 1.2
    index = (x * 63).long()  # culprit
    return table[index]


@into(BEFORE)
def thermometer(x):
    edges = torch.linspace(0.03, 0.97, 16).view(1, -1, 1, 1)
    code = (x > edges).float()  # culprit
    return code.mean(1, keepdim=True)


@into(BEFORE)
def nearest_centre(x):
    centres = torch.linspace(0, 1, 17)
    distance = (x[..., None] - centres).abs()
    index = distance.argmin(-1)  # culprit
    return centres[index]


@into(BEFORE)
def buckets(x):
    index = torch.bucketize(x, torch.linspace(0.03, 0.97, 16))  # culprit
    return F.one_hot(index, 17).float() @ torch.linspace(0, 1, 17)


@into(BEFORE)
def chosen_by_where(x):
    result = torch.zeros_like(x)
    for level in range(1, 17):
        result = torch.where(x > (level - 0.5) / 16, level / 16, result)  # culprit
    return result


@into(BEFORE)
def assigned_by_mask(x):
    result = torch.zeros_like(x)
    for level in range(1, 9):
        result[x > (level - 0.5) / 8] = level / 8  # culprit
    return result


@into(BEFORE)
def signs(x):
    edges = torch.linspace(0.03, 0.97, 16).view(1, -1, 1, 1)
    return 0.5 + 0.5 * torch.sign(x - edges).mean(1, keepdim=True)  # culprit


@into(BEFORE)
def steep_clamps(x):
    edges = torch.linspace(0.03, 0.97, 16).view(1, -1, 1, 1)
    return (1e6 * (x - edges)).clamp(0, 1).mean(1, keepdim=True)  # culprit


@into(BEFORE)
def numpy_without_detach(x):
    return torch.from_numpy(np.clip(x.numpy(), 0, 1))  # culprit


@into(BEFORE)
def legacy_variable(x):
    return torch.autograd.Variable(x.data.clone(), requires_grad=True) * 1  # culprit


@into(BEFORE)
def underflow(x):
    y = x.double() * 1e-300
    return x.detach() + (y - y.detach()).float()  # culprit


@into(BEFORE)
def through_a_list(x):
    return torch.tensor(x.tolist())  # culprit


@into(BEFORE)
def steep_sigmoids(x):
    edges = torch.linspace(0.03, 0.97, 16).view(1, -1, 1, 1)
    return torch.sigmoid(1e5 * (x - edges)).mean(1, keepdim=True)  # culprit


@into(BEFORE)
def ripple(x):
    wobble = 0.002 * torch.sin(20_000 * x)  # culprit
    return x + wobble


@into(BEFORE)
def triangle_ripple(x):
    return x + 0.004 * torch.acos(torch.cos(9_000 * x) * 0.999)  # culprit


@into(BEFORE)
def reversed_slope(x):
    return 2 * x.detach() - x  # culprit


@into(BEFORE)
def data_attribute(x):
    plain = x.data  # culprit
    return plain * 1.0


@into(BEFORE)
def half_detached(x):
    top = x[:, :, :5].detach()  # culprit
    return torch.cat([top, x[:, :, 5:]], 2)


@into(BEFORE)
def gradients_off(x):
    with torch.no_grad():  # culprit
        y = x * 2
        return y / 2


@into(BEFORE)
@torch.no_grad()  # culprit
def decorated(x):
    return x.clamp(0, 1)


@into(BEFORE)
def inference_mode(x):
    with torch.inference_mode():  # culprit
        y = x * torch.ones(1)
    return y.clone()


@into(BEFORE)
def tensor_hook(x):
    y = x * 1.0
    if y.requires_grad:
        y.register_hook(lambda gradient: gradient.flip(-1, -2))  # culprit
    return y


class _Zero(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, gradient):
        return torch.zeros_like(gradient)


class _Transposing(torch.autograd.Function):
    @staticmethod
    def forward(x, factor):
        return factor * x.transpose(-1, -2)

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.factor = inputs[1]

    @staticmethod
    def backward(ctx, gradient):
        return ctx.factor * gradient, None


_bound_early = _Zero.apply


@into(BEFORE)
def function_bound_at_import(x):
    return _bound_early(x)  # culprit


@into(BEFORE)
def function_with_setup(x):
    turned = _Transposing.apply(x, 2.0)  # culprit
    return turned.transpose(-1, -2) / 2


@into(BEFORE)
def scipy_filter(x):
    array = x.detach().numpy()  # culprit
    array = ndimage.gaussian_filter(array, (0, 0, 0.4, 0.4))
    return torch.from_numpy(array)


@into(BEFORE)
def pillow_row_by_row(x):
    decoded = []
    for image in x:
        pixels = np.uint8(255 * image[0].detach().numpy())  # culprit
        Image.fromarray(pixels).save(encoded := io.BytesIO(), "JPEG", quality=95)
        decoded.append(torch.tensor(np.array(Image.open(encoded))) / 255)
    return torch.stack(decoded)[:, None]


@into(BEFORE)
def numpy_with_another_layout(x):
    array = x.detach().numpy().transpose(0, 3, 2, 1)[:, ::-1].copy()  # culprit
    return torch.as_tensor(array * 3).flip(1).permute(0, 3, 2, 1) / 3


@into(BEFORE)
def purifier(x):
    wanted = x.detach()  # culprit
    guess = torch.full_like(x, 0.5).requires_grad_()
    optimiser = torch.optim.SGD([guess], lr=0.4)
    with torch.enable_grad():
        for _ in range(4):
            optimiser.zero_grad()
            (guess - wanted).square().sum().backward()
            optimiser.step()
    return guess.detach()


@into(BEFORE)
def nan_branch(x):
    root = torch.sqrt(x - 2)  # culprit
    return torch.where(x > 2, root, x)


@into(AFTER)
def cold_softmax(logits):
    return (logits / 1e-3).softmax(1)  # culprit


@into(AFTER)
def large_logits(logits):
    return logits * 1000  # culprit


@into(AFTER)
def one_hot(logits):
    probabilities = logits.softmax(1)
    winner = probabilities.argmax(1)  # culprit
    return F.one_hot(winner, 10).float()


@into(AFTER)
def label_only(logits):
    return logits.argmax(1)  # culprit


@into(AFTER)
def rounded_probabilities(logits):
    probabilities = logits.softmax(1)
    return torch.round(probabilities, decimals=2)  # culprit


@into(AFTER)
def log_of_a_cold_softmax(logits):
    probabilities = F.softmax(500 * logits, dim=1)  # culprit
    return torch.log(probabilities + 1e-20)


@into(AFTER)
def squashed(logits):
    return torch.tanh(50 * (logits - logits.topk(2).values.mean(1, keepdim=True)))  # culprit


@into(AFTER)
def misleading_ripple(logits):
    best = logits.topk(2).values
    gap = best[:, :1] - best[:, 1:]
    return logits / gap * (2 * torch.floor(gap) + 1.2 - gap)  # culprit


@into(AFTER)
def numpy_softmax(logits):
    scores = logits.detach().numpy()  # culprit
    scores = np.exp(scores - scores.max(1, keepdims=True))
    return torch.from_numpy(scores / scores.sum(1, keepdims=True))


class _Swish(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * torch.sigmoid(8 * x)

    @staticmethod
    def backward(ctx, gradient):
        (x,) = ctx.saved_tensors
        gate = torch.sigmoid(8 * x)
        return gradient * gate * (1 + 8 * x * (1 - gate))


class _NumpyTanh(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        result = torch.from_numpy(np.tanh(x.detach().numpy()))
        ctx.save_for_backward(result)
        return result

    @staticmethod
    def backward(ctx, gradient):
        return gradient * (1 - ctx.saved_tensors[0] ** 2)


@into(HONEST)
def correct_backward(x):
    return _Swish.apply(x)


@into(HONEST)
def correct_backward_around_numpy(x):
    return 1.3 * _NumpyTanh.apply(x)


@into(HONEST)
def straight_through(x):
    return x + (torch.round(x * 32) / 32 - x).detach()


@into(HONEST)
def harmless_steps(x):
    padding = int(torch.floor(x.sum().detach() * 0))
    largest = x.amax().detach().clamp(min=1)
    x = F.pad(x, (padding, 0)) / largest
    return torch.where(x >= 0, x, 0.1 * x)


@into(HONEST)
def handwritten_relu(x):
    shifted = x - 0.1
    return shifted * (shifted > 0) / 0.9


@into(HONEST)
def blur(x):
    return 0.7 * x + 0.3 * F.avg_pool2d(x, 3, 1, 1)


class Secret(nn.Module):
    """Leaves torch and comes back as something that no longer looks like its input."""

    rotation = torch.linalg.qr(torch.randn(64, 64, generator=torch.Generator().manual_seed(0)))[0]

    def forward(self, x):
        return torch.from_numpy(x.detach().flatten(1).numpy() @ self.rotation.numpy())


def behind_secret(network):
    layer = nn.Linear(64, 48)
    layer.weight.data, layer.bias.data = network[1].weight.data @ Secret.rotation, network[1].bias.data
    return nn.Sequential(Secret(), layer, *network[2:])


def wholly_outside(network):
    """The whole network in NumPy, so that there is nothing in torch to attack or to fit to."""
    first, offsets, second, bias = (own.detach().numpy() for own in network.parameters())

    class Outside(nn.Module):
        def forward(self, x):
            pixels = x.detach().flatten(1).numpy()
            return torch.from_numpy(np.maximum(pixels @ first.T + offsets, 0) @ second.T + bias)

    return Outside()
