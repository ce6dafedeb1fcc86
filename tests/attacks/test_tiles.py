import math

import numpy as np
import pytest
import torch

from unmask.attacks.tiles import Tiles
from unmask.core.spectrum import Spectrum


def tiles_of(x):
    return Tiles(Spectrum(x.flatten(1), x.shape[1:]))


@pytest.mark.parametrize("seed", range(12))
def test_tiles_nest_and_come_down_to_every_single_feature(seed):
    rng = np.random.default_rng(seed)
    shape = tuple(int(size) for size in rng.integers(1, 8, rng.integers(1, 4)))
    features = math.prod(shape)
    covered, has_twin = tiles_of(torch.tensor(rng.random((5, *shape)))).at(torch.arange(4 * features + 1))
    sizes = covered.sum(1)
    period = int((sizes == 0).nonzero()[1])
    assert sizes[:2].tolist() == [0, features] and torch.equal(covered[:period], covered[period : 2 * period])
    covered, sizes = covered[:period], sizes[:period]
    assert covered[sizes == 1].sum(0).tolist() == [1] * features
    overlaps = covered.long() @ covered.long().T
    assert ((overlaps == 0) | (overlaps == sizes.minimum(sizes[:, None]))).all()
    for first in has_twin[:period].nonzero()[:, 0]:
        assert (covered[:first] == (covered[first] ^ covered[first + 1])).all(1).any()


def test_tiles_are_smaller_where_the_rows_differ():
    x = torch.zeros(20, 1, 32, 32)
    x[..., :8, :8] = torch.rand(20, 1, 8, 8, generator=torch.Generator().manual_seed(0))
    eighths = tiles_of(x).at(torch.arange(8, 16))[0]
    assert eighths.sum(0).tolist() == [1] * 1024
    in_corner, far_away = (int(eighths[eighths[:, feature]].sum()) for feature in (0, -1))
    assert in_corner < far_away / 4
