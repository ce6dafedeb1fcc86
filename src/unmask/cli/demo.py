"""Train a defence on scikit-learn's digits, leave it in the folder as a user's own files, and audit those."""

import shlex
from pathlib import Path

import numpy as np
import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn

from unmask.cli import demo_model
from unmask.cli.running import free_folder, run_audit
from unmask.errors import InputError

TEST_ROWS = 300
EPS = 0.2
EPOCHS = 15


def run_demo(out: Path | None) -> bool:
    folder = out or free_folder("unmask-demo")
    model_file, data_file = folder / "model.py", folder / "digits.npz"
    source = Path(demo_model.__file__).read_bytes()
    earlier_demo = model_file.is_file() and model_file.read_bytes() == source
    if not earlier_demo and any(
        (folder / name).exists() for name in ("model.py", "digits.npz", "weights.npz", "report.json")
    ):
        raise InputError(f"{folder} holds files that the demo would replace: choose another folder")
    folder.mkdir(parents=True, exist_ok=True)

    print("Training a small network behind a rounding defence...", flush=True)
    digits = load_digits()
    order = np.random.default_rng(0).permutation(len(digits.target))
    x, y = (digits.images[order, None] / 16).astype(np.float32), digits.target[order]
    model = _trained(torch.from_numpy(x[TEST_ROWS:]), torch.from_numpy(y[TEST_ROWS:]))
    model_file.write_bytes(source)
    np.savez(folder / "weights.npz", **{name: value.numpy() for name, value in model.state_dict().items()})
    np.savez(data_file, x=x[:TEST_ROWS], y=y[:TEST_ROWS])

    spec = f"{model_file}:defended"
    print(
        shlex.join(["unmask", "audit", spec, str(data_file), "--threat", "linf", "--eps", str(EPS)]) + "\n", flush=True
    )
    complete = run_audit({"model": spec, "data": str(data_file), "eps": EPS, "out": folder, "overwrite": True})
    print("Replay: " + shlex.join(["unmask", "verify", str(folder), spec, str(data_file)]))
    return complete


def _trained(x: Tensor, y: Tensor) -> nn.Module:
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        model = demo_model.RoundingDefence()
        optimiser = torch.optim.Adam(model.parameters(), 3e-3)
        for _ in range(EPOCHS):
            for batch in torch.randperm(len(x)).split(64):
                # Noise in training is why the defence looks convincing: it shrugs off random changes.
                noisy = (x[batch] + EPS * (2 * torch.rand_like(x[batch]) - 1)).clamp(0, 1)
                optimiser.zero_grad()
                nn.functional.cross_entropy(model(noisy), y[batch]).backward()
                optimiser.step()
    return model
