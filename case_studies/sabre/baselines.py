"""What Sabre should have been compared with, and the front end that lets it hear."""

from collections.abc import Callable

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor, nn
from torch.nn import functional as F

from case_studies.sabre.parts import IdentityBackward


class Preprocessed(nn.Module):
    """A network behind a stage without gradients, trained on clean rows. The fix is BPDA with the identity."""

    weight_decay, step_sign = 1e-4, 1

    def __init__(self, stage: Callable[[Tensor], Tensor], network: nn.Module) -> None:
        super().__init__()
        self.stage, self.network, self.fixed = stage, network, False

    def forward(self, x: Tensor) -> Tensor:
        return self.network(IdentityBackward.apply(x, self.stage) if self.fixed else self.stage(x))

    def loss(self, x: Tensor, x_adv: Tensor, y: Tensor) -> Tensor:
        return F.cross_entropy(self(x), y)


def binarised(x: Tensor) -> Tensor:
    return x.round()


def squeezed(x: Tensor) -> Tensor:
    """Feature squeezing (Xu, Evans and Qi 2018): fewer bits, then a median filter."""
    steps, window = (1, 3) if x.shape[1] == 1 else (31, 2)
    pixels = np.round(x.detach().numpy() * steps) / steps
    return torch.from_numpy(ndimage.median_filter(pixels, (1, 1, window, window)))


def matrix_estimate(x: Tensor, keep: float = 0.6, rank: int = 10) -> Tensor:
    """ME-Net (Yang et al. 2019): drop pixels at random, then rebuild the image at low rank."""
    with torch.no_grad():
        wide = (2 * x - 1).transpose(1, 2).flatten(2)
        observed = wide * (torch.rand_like(wide) < keep) / keep
        basis = torch.linalg.eigh(observed @ observed.mT).eigenvectors[..., -rank:]
        rebuilt = (basis @ basis.mT @ observed).clamp(-1, 1)
        return (rebuilt.unflatten(2, (x.shape[1], -1)).transpose(1, 2) + 1) / 2


class Listening(nn.Module):
    """A release behind a 32 × 32 log spectrogram of one second of sound. The attack is on the waveform."""

    weight_decay, step_sign = 1e-4, 1

    def __init__(self, release: nn.Module) -> None:
        super().__init__()
        self.release = release

    @property
    def fixed(self) -> bool:
        return self.release.fixed

    @fixed.setter
    def fixed(self, value: bool) -> None:
        self.release.fixed = value

    def picture(self, wave: Tensor) -> Tensor:
        spectrum = torch.view_as_real(torch.stft(wave, 256, 256, window=torch.hann_window(256), return_complex=True))
        power = F.avg_pool2d(spectrum.square().sum(-1)[:, None, :128], (4, 1))
        return (((power + 1e-4).log10() + 4) / 7).clamp(0, 1)

    def forward(self, wave: Tensor) -> Tensor:
        return self.release(self.picture(wave))

    def loss(self, x: Tensor, x_adv: Tensor, y: Tensor) -> Tensor:
        return self.release.loss(self.picture(x), self.picture(x_adv), y)
