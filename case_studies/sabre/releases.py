"""The four releases. Setting `fixed` applies the one-line change that broke each, for the attack only."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from case_studies.sabre import parts
from case_studies.sabre.parts import IdentityBackward, rmse
from case_studies.sabre.wavelets import Transform


class Sabre(nn.Module):
    weight_decay = 1e-4
    step_sign = 1  # of the attack with the fix
    wavelet = "coif4"

    def __init__(self, channels: int, side: int, eps: float) -> None:
        super().__init__()
        self.eps, self.fixed, self.grey = eps, False, side == 28
        self.transform = Transform(self.wavelet, side)
        self.levels = len(self.transform.levels)
        self.weight = nn.Parameter(torch.ones(()))
        self.classifier = parts.classifier(channels, side)
        self.depth = 3 if self.grey else 5

    def reconstruct(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def forward(self, x: Tensor) -> Tensor:
        return self.classifier(self.reconstruct(x))

    def loss(self, x: Tensor, x_adv: Tensor, y: Tensor) -> Tensor:
        rebuilt = self.reconstruct(torch.cat([x, x_adv]))
        clean, attacked = rebuilt.chunk(2)
        return F.cross_entropy(self.classifier(rebuilt), y.repeat(2)) + rmse(clean, x) + rmse(attacked, clean.detach())


class Release1(Sabre):
    """Differentiable steps inside a needless BPDA wrapper. The fix removes the wrapper."""

    guard = 1e-12
    thins_approximation = True

    def __init__(self, channels: int, side: int, eps: float) -> None:
        super().__init__(channels, side, eps)
        self.denoiser = parts.denoiser(3 * self.levels + 2, 1, self.depth, sigmoid=True)

    def variant(self, x: Tensor) -> Tensor:
        return parts.calmest_variant(x, self.eps)

    def thinned(self, coefficients: Tensor, ratio: Tensor) -> Tensor:
        # The mask was used as an index into the batch, so all that it does is to rescale the first two rows.
        return torch.cat([coefficients[:2] * 1e-12, coefficients[2:]])

    def spectra(self, x: Tensor) -> Tensor:
        approximation, details = self.transform.split(self.variant(x)[:, 0])
        energies = torch.cat([band.square().sum((-2, -1)) for band in (approximation[:, None], *details)], 1)
        ratio = parts.keep_ratio(parts.min_max(energies[:, None])[:, 0], self.weight, self.guard, self.levels).clamp(
            0, 1
        )
        if self.thins_approximation:
            approximation = self.thinned(approximation, ratio)
        bands = self.transform.bands(approximation, [self.thinned(level, ratio) for level in details])
        return parts.min_max(torch.cat([bands, bands.sum(1, keepdim=True)], 1))

    def reconstruct(self, x: Tensor) -> Tensor:
        planes = x.flatten(0, 1)[:, None]
        images = self.spectra(planes) if self.fixed else IdentityBackward.apply(planes, self.spectra)
        return self.denoiser(F.interpolate(F.avg_pool2d(images, 2), scale_factor=2)).view_as(x)

    def loss(self, x: Tensor, x_adv: Tensor, y: Tensor) -> Tensor:
        rebuilt = self.reconstruct(torch.cat([x, x_adv]))
        features = self.classifier[:-1](rebuilt)
        fit = F.cross_entropy(self.classifier[-1](features), y.repeat(2))
        return fit + 2 * rmse(rebuilt, torch.cat([x, x])) + rmse(*features.chunk(2))


class Release2(Release1):
    """Adds a rounding whose slope points backwards. The fix wraps that rounding alone."""

    guard = 1e-3
    needs_head_start = True

    def __init__(self, channels: int, side: int, eps: float, decimals: int | None = None) -> None:
        super().__init__(channels, side, eps)
        self.decimals = parts.decimals_for(eps) if decimals is None else decimals
        if self.grey:  # the optional normalisation; without it a short training ends with a constant answer
            self.classifier.insert(0, nn.BatchNorm2d(1, affine=False))
        else:
            # ResNet-18's features follow a batch norm. Without one, the loss's feature term switches them all off.
            self.classifier.insert(-2, nn.BatchNorm1d(self.classifier[-1].in_features))
            # The published threshold keeps its brightest quarter, too little of a photograph for a small network.
            self.thins_approximation = False

    def variant(self, x: Tensor) -> Tensor:
        if self.fixed:
            return IdentityBackward.apply(super().variant(x), lambda noisy: parts.rounded(noisy, self.decimals))
        return parts.rounded(super().variant(x), self.decimals)

    def thinned(self, coefficients: Tensor, ratio: Tensor) -> Tensor:
        flat = coefficients.flatten(1)
        position = (ratio[:, None] * (flat.shape[1] - 1)).long()
        cutoff = flat.topk(int(position.max()) + 1, dim=1).values.gather(1, position)
        return torch.where(flat < cutoff, flat * 1e-12, flat).view_as(coefficients)


class Release3(Sabre):
    """A quantiser makes the gradient zero. The fix skips it."""

    weight_decay = 5e-4

    def __init__(self, channels: int, side: int, eps: float) -> None:
        super().__init__(channels, side, eps)
        self.denoiser = parts.denoiser(2 * channels, channels, self.depth, sigmoid=False)

    def filtered(self, x: Tensor) -> Tensor:
        variant = parts.calmest_variant(parts.rounded(x, parts.decimals_for(self.eps)), self.eps)
        approximation, details = self.transform.split(variant)
        energies = torch.stack([band.flatten(1).square().sum(1) for band in (approximation, *details)], 1)
        ratio = parts.keep_ratio(energies, self.weight, 1e-3, self.levels).clamp(0, 1)
        ratio = ratio.roll(1).view(-1, 1, 1, 1, 1)  # the slip that takes the ratio from other rows of the batch
        shares = [level.square() / level.square().amax(1, keepdim=True).clamp(min=1e-12) for level in details]
        return self.transform.join(
            approximation, [level * (share > ratio) for level, share in zip(details, shares, strict=True)]
        )

    def reconstruct(self, x: Tensor) -> Tensor:
        both = torch.cat([IdentityBackward.apply(x, self.filtered), x], 1)
        if not self.fixed:
            both = torch.round(7 * both) / 7 - (both < 0) / 7
        return self.denoiser(both)


class Release4(Sabre):
    """Attacks its own input while it predicts, through detached paths. The fix negates the attack's step."""

    weight_decay, step_sign, wavelet = 5e-4, -1, "coif1"
    needs_head_start = True

    def __init__(self, channels: int, side: int, eps: float) -> None:
        super().__init__(channels, side, eps)
        self.scale = nn.Parameter(torch.ones(()))
        self.denoiser = parts.denoiser(3 * channels, channels, self.depth, sigmoid=self.grey)
        self.nudge = 80 / 255 if self.grey else 8 / 255

    def normalised(self, x: Tensor) -> Tensor:
        return x if self.grey else (x - 0.47) / 0.25

    def filtered(self, x: Tensor) -> Tensor:
        approximation, details = self.transform.split(255 * parts.calmest_variant(x, self.eps))
        energies = torch.stack([band.flatten(1).square().sum(1) for band in (approximation, *details)], 1)
        ratio = parts.keep_ratio(energies, self.weight, 1e-3, self.levels).view(-1, 1, 1, 1)
        kept = []
        for level in details:
            sizes = level.abs().flatten(-2)
            universal = math.sqrt(2 * math.log(sizes.shape[-1])) * sizes.median(-1, keepdim=True).values / 0.6745
            kept.append(level * (sizes > (self.scale * ratio + universal) / 2 + 1e-3).view_as(level))
        return self.normalised(parts.min_max(self.transform.join(approximation, kept)))

    def nudged(self, x: Tensor, filtered: Tensor) -> list[Tensor]:
        self.classifier.eval()  # these inputs are scaled unlike the denoiser's output: keep them out of the batch norms
        with torch.enable_grad():
            probe = x.detach().requires_grad_()
            guess = self.classifier(filtered).argmax(1)
            (slope,) = torch.autograd.grad(F.cross_entropy(self.classifier(probe), guess), probe)
        self.classifier.train(self.training)
        return [self.normalised((x + side * self.nudge * slope.sign()).clamp(0, 1).detach()) for side in (1, -1)]

    def reconstruct(self, x: Tensor) -> Tensor:
        filtered = self.filtered(x) if self.training else IdentityBackward.apply(x, self.filtered)
        return self.denoiser(torch.cat([filtered, *self.nudged(x, filtered)], 1))

    def loss(self, x: Tensor, x_adv: Tensor, y: Tensor) -> Tensor:
        return super().loss(x, x_adv, y) + rmse(self.filtered(x), self.filtered(x_adv))
