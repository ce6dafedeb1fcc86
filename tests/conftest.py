import gc
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits
from torch import nn

from benchmarks.published import SHARED
from unmask.checks.effort import LEAST_QUERIES
from unmask.cli.main import main
from unmask.core.effort import PRESETS
from unmask.targets import assumptions

torch.set_num_threads(1)  # the models here are too small to gain from more
gc.set_threshold(50_000)  # importing large libraries would set off thousands of collections


def pytest_collection_finish():
    gc.freeze()  # so that no collection walks through the imported libraries again


@pytest.fixture(autouse=True)
def fewer_queries(request, monkeypatch):
    """Shortens the random searches and the probes for randomness, which would be most of the suite's time.

    A test of their strength, or one that counts calls or compares with another process, is marked `all_queries`.
    """
    if not request.node.get_closest_marker("all_queries"):
        monkeypatch.setattr(assumptions, "RANDOMNESS_PROBES", assumptions.RANDOMNESS_PROBES // 8)
        for name, preset in PRESETS.items():
            table = preset.table._replace(queries=preset.table.queries // 2)
            monkeypatch.setitem(PRESETS, name, replace(preset, queries=preset.queries // 8, table=table))
        for access, least in LEAST_QUERIES.items():
            monkeypatch.setitem(LEAST_QUERIES, access, least // 8)


@pytest.fixture(scope="session")
def all_digits():
    digits = load_digits()
    order = np.random.default_rng(0).permutation(len(digits.target))
    return torch.tensor(digits.images[order, None] / 16, dtype=torch.float32), torch.tensor(digits.target[order])


@pytest.fixture(scope="session")
def digits(all_digits):
    """Held-out rows."""
    return all_digits[0][:40], all_digits[1][:40]


@pytest.fixture(scope="session")
def network(all_digits):
    """An honest, undefended network."""
    x, y = all_digits[0][300:], all_digits[1][300:]
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 48), nn.ReLU(), nn.Linear(48, 10))
    optimiser = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(200):
        optimiser.zero_grad()
        nn.functional.cross_entropy(model(x + 0.15 * torch.randn_like(x)), y).backward()
        optimiser.step()
    optimiser.zero_grad()
    return model.eval()


@pytest.fixture(scope="session")
def shared():
    if not (SHARED / "reference" / "networks.py").exists():
        pytest.skip("needs the published networks and data: set UNMASK_SHARED")
    return SHARED


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs `unmask` in an empty folder."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["unmask", *arguments])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capsys.readouterr()

    return run
