"""Leave a model and its data in a folder, as a user's own files would be, and audit those."""

import shlex
from pathlib import Path
from types import ModuleType

import numpy as np
import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn

from unmask.cli import demo_model
from unmask.cli.output import say
from unmask.cli.running import free_folder, run_audit
from unmask.errors import InputError
from unmask.report.report import FILES

TEST_ROWS = 300
EPS = 0.2
EPOCHS = 15
TABLE_BUDGET = 5


def run_demo(out: Path | None) -> bool:
    folder = _prepared(out, demo_model, ("digits.npz", "weights.npz"))
    print("Training a small network behind a rounding defence...", flush=True)
    digits = load_digits()
    order = np.random.default_rng(0).permutation(len(digits.target))
    x, y = (digits.images[order, None] / 16).astype(np.float32), digits.target[order]
    model = _trained(torch.from_numpy(x[TEST_ROWS:]), torch.from_numpy(y[TEST_ROWS:]))
    np.savez(folder / "weights.npz", **{name: value.numpy() for name, value in model.state_dict().items()})
    np.savez(folder / "digits.npz", x=x[:TEST_ROWS], y=y[:TEST_ROWS])
    complete = _audited(folder, "defended", "digits.npz", "linf", EPS)
    print("For a table under real constraints: unmask demo --table")
    return complete


def run_table_demo(out: Path | None) -> bool:
    from unmask.cli import demo_table

    demo_table.write_files(folder := _prepared(out, demo_table, ("flows.csv", "threat.toml")))
    return _audited(folder, "detector", "flows.csv", str(folder / "threat.toml"), TABLE_BUDGET)


def _prepared(out: Path | None, model: ModuleType, files: tuple[str, ...]) -> Path:
    """The folder, with the model's source in it."""
    folder, source = out or free_folder("unmask-demo"), Path(model.__file__ or "").read_bytes()
    earlier_demo = (model_file := folder / "model.py").is_file() and model_file.read_bytes() == source
    if not earlier_demo and any((folder / name).exists() for name in ("model.py", *files, *FILES)):
        raise InputError(f"{folder} holds files that the demo would replace: choose another folder")
    folder.mkdir(parents=True, exist_ok=True)
    model_file.write_bytes(source)
    return folder


def _audited(folder: Path, factory: str, data_file: str, threat: str, eps: float) -> bool:
    spec, data = f"{folder / 'model.py'}:{factory}", str(folder / data_file)
    say(shlex.join(["unmask", "audit", spec, data, "--threat", threat, "--eps", str(eps)]))
    say("")
    return run_audit({"model": spec, "data": data, "threat": threat, "eps": eps, "out": folder, "overwrite": True})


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
