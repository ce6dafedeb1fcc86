"""The spectrum that the rows of a shard learn together."""

import pytest
import torch
from scipy import fft

from unmask.core.spectrum import Spectrum

SHAPE = (3, 24, 24)


@pytest.mark.parametrize("shape", [(1,), (5,), (3, 6, 7), (6, 7, 3), (1, 40), (2, 2, 2, 2, 2), (2, 5, 6, 5)])
def test_the_waves_of_any_shape_are_the_cosine_basis_and_each_is_drawn_once(shape):
    features = torch.Size(shape).numel()
    spectrum, generator = Spectrum(torch.zeros(1, features), shape), torch.Generator().manual_seed(0)
    waves = spectrum.strongest(torch.zeros(1, features), features + 5, generator)
    assert sorted(waves[0].tolist()) == list(range(features))
    coefficients = fft.dctn(spectrum.probes(waves).view(-1, *shape), axes=range(1, 1 + len(shape)), norm="ortho")
    assert torch.allclose(torch.tensor(coefficients).flatten(1), torch.eye(features)[waves[0]], atol=1e-4)


@pytest.mark.parametrize("by_duels", [False, True])
def test_the_rows_find_the_band_that_a_model_is_sensitive_to(by_duels):
    generator = torch.Generator().manual_seed(1)
    radius = torch.cartesian_prod(*map(torch.arange, SHAPE))[:, 1:].float().norm(dim=1)
    in_band = (radius > 12) & (radius < 18)
    slopes = torch.randn(30, len(radius), generator=generator) * torch.where(in_band, 1, 0.1)
    smooth_rows = (
        torch.rand(30, 3, 1, 1, generator=generator).expand(-1, *SHAPE).flatten(1)
    )  # they suggest no such band
    spectrum, known, shares = Spectrum(smooth_rows, SHAPE), torch.zeros_like(slopes), []
    for _ in range(8):
        waves = spectrum.strongest(known, 12, generator)
        shares.append(float(in_band[waves].float().mean()))
        powers = slopes.gather(1, waves).square()
        if by_duels:
            spectrum.learn_duels(waves[:, 0::2], waves[:, 1::2], powers[:, 0::2] > powers[:, 1::2])
        else:
            spectrum.learn_powers(waves, powers)
    assert shares[0] < 0.3 and shares[-1] > 0.75
