"""The choice of a device and its settings. Audits run on CUDA where there is one, and on a stand-in for it."""

import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import unmask
from benchmarks import host_reads
from tests import on_device
from unmask import repeatable
from unmask.targets import devices, placement
from unmask.targets.base import Meter
from unmask.targets.state import audit_mode, random_state
from unmask.threats import Space

cuda = [pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]
OPERATIONS = (
    torch.backends.cuda.matmul,
    torch.backends.cudnn.conv,
    torch.backends.cudnn.rnn,
    torch.backends.mkldnn.matmul,
)
ROWS = torch.rand(2, 1, 8, 8)


def precisions():
    return [operation.fp32_precision for operation in OPERATIONS]


@pytest.mark.parametrize("name", [pytest.param(name, marks=cuda) for name in on_device.AUDITS])
def test_an_audit_on_cuda_replays_on_the_cpu(name):
    assert on_device.check(name, torch.device("cuda", 0)).complete


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=cuda)])
def test_cuda_has_the_cpus_levels(device):
    space = Space((1,), torch.zeros(1), torch.ones(1), torch.ones(1), torch.float32, levels=256)
    levels = torch.arange(256.0)[:, None] / 255
    assert torch.equal(space.to(torch.device(device)).on_grid(levels.to(device)).cpu(), levels)


@pytest.mark.slow
@pytest.mark.long
def test_a_numpy_stage_is_repaired_without_mixing_devices():
    command = [sys.executable, "-m", "tests.on_device", "numpy"]
    run = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, check=False)
    assert run.stdout.split() == ["numpy"], run.stderr


@pytest.mark.slow
def test_a_device_without_float64_runs_the_model_and_the_cpu_does_the_rest():
    names = ["proofs", "neighbours"]
    command = [sys.executable, "-m", "tests.on_device", "--no-float64", *names]
    run = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, check=False)
    assert run.stdout.split() == names, run.stderr


def turned(x):
    turn = x.new_tensor([[0.9, 0.3, 0], [-0.3, 0.9, 0]]).expand(len(x), 2, 3)
    return F.affine_grid(turn, (len(x), 1, 90, 90), align_corners=False)


UNORDERED = {
    "bilinear": lambda x: F.interpolate(x, (90, 70), mode="bilinear"),
    "bicubic": lambda x: F.interpolate(x, scale_factor=4.3, mode="bicubic", align_corners=True),
    "antialiased": lambda x: F.interpolate(x, scale_factor=0.7, mode="bilinear", antialias=True),
    "linear": lambda x: F.interpolate(x.flatten(2), 2001, mode="linear"),
    "grid": lambda x: F.grid_sample(x, turned(x), align_corners=False),
    "cudnn grid": lambda x: F.grid_sample(x, turned(x), align_corners=True),
    "index_select": lambda x: x.flatten(1).index_select(1, torch.arange(9000, device=x.device) % 7),
    "pooled": lambda x: F.adaptive_avg_pool2d(x, 11),
    "reflected": lambda x: F.pad(x, (9, 9, 9, 9), "reflect"),
    "replicated": lambda x: F.pad(x, (9, 9, 9, 9), "replicate"),
    "attention": lambda x: F.scaled_dot_product_attention(*[x.repeat(1, 1, 40, 1)] * 3),
}


@pytest.mark.parametrize("name", [pytest.param(name, marks=cuda) for name in UNORDERED])
def test_a_gradient_on_cuda_repeats_and_is_the_cpus(name):
    def gradient(device):
        leaf = torch.rand(8, 3, 16, 16, generator=torch.Generator().manual_seed(0)).to(device).requires_grad_()
        with audit_mode(None, torch.device(device), keep_mode=False):
            return repeatable.gradient_of((3 * UNORDERED[name](leaf)).sin().sum(), leaf).cpu()

    first, expected = gradient("cuda"), gradient("cpu")
    assert all(torch.equal(first, gradient("cuda")) for _ in range(10))
    assert (first - expected).abs().max() < 1e-3 * expected.abs().max()
    assert not torch.are_deterministic_algorithms_enabled()


@pytest.mark.parametrize("search", [pytest.param(name, marks=cuda) for name in host_reads.SEARCHES])
def test_a_step_waits_for_the_gpu_at_most_once(search):
    assert all(0 < host_reads.reads_a_step(host_reads.SEARCHES[search], threat) <= 1 for threat in host_reads.THREATS)


@pytest.mark.slow
def test_a_step_waits_for_a_simulated_gpu_at_most_once():
    each = "reads_a_step(search, threat, 64) for search in SEARCHES.values() for threat in THREATS"
    command = [sys.executable, "-c", f"from benchmarks.host_reads import *; print(*({each}))"]
    run = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, check=False)
    assert [0 < float(reads) <= 1 for reads in run.stdout.split()] == [True] * 12, run.stdout + run.stderr


@pytest.mark.parametrize("name", repeatable.RESIZINGS)
@pytest.mark.parametrize(
    ("size", "corners", "scale"), [((9, 4), False, None), ((3, 11), True, None), ((8, 10), False, 1.7)]
)
def test_matrices_give_the_gradient_of_a_resizing(name, size, corners, scale):
    backward = getattr(torch.ops.aten, f"{name}_backward")
    arguments = torch.randn(2, 3, *size), size, (2, 3, 5, 6), corners, scale, scale
    assert torch.allclose(repeatable._by_matrices(backward, *arguments), backward(*arguments), atol=1e-5)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=cuda)])
@pytest.mark.parametrize("as_function", [False, True])
def test_a_mask_within_data_parallel_is_found(device, as_function):
    parallel = nn.DataParallel(on_device.plain(on_device.Calls(lambda x: (x * 16).round() / 16)).to(device))
    parallel.device_ids = [0, 0]  # which would run it in two threads
    model = on_device.Calls(lambda x: parallel(x)) if as_function else parallel
    report = unmask.audit(model, on_device.X[:12], on_device.Y[:12], threat=unmask.Linf(0.07), effort="quick")
    assert (report.verdict, ".round()" in report.findings[0].source, parallel.device_ids) == ("masked", True, [0, 0])


def test_the_trial_on_a_gpu_is_counted_and_leaves_no_trace(monkeypatch):
    monkeypatch.setattr(placement, "spare_gpu", lambda: torch.device("meta"))
    shared, sizes = nn.Linear(1, 1), []

    def adapting(x):
        sizes.append(len(x))
        shared.bias.data += 1 + np.random.rand()
        return x.numpy()

    model, meter = nn.Sequential(on_device.Calls(adapting), nn.Linear(8, 2)), Meter()
    before = shared.bias.item(), random_state(torch.device("cpu"))
    assert placement.choose_device(model, None, ROWS, meter).type == "cpu"
    assert (shared.bias.item(), random_state(torch.device("cpu")), [meter.forward]) == (*before, sizes)


def test_weights_in_a_list_move_with_their_model():
    model = nn.Identity()
    model.weights = [torch.ones(2), torch.ones(3)]
    with audit_mode(model, torch.device("meta"), keep_mode=False) as there:
        assert [weight.device.type for weight in there.weights + model.weights] == ["meta"] * 2 + ["cpu"] * 2


def test_the_report_has_the_share_of_time_in_the_model(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])

    def model(x):
        now[0] += 3
        return np.stack([x.sum(1), 1 - x.sum(1)], 1)

    def progress(done, total, activity):
        now[0] += 5

    rows = np.full((2, 2), 0.4, np.float32)
    cost = unmask.audit(model, rows, [0, 0], threat=unmask.Linf(0.01), effort="quick").cost
    assert (cost.seconds, cost.in_model) == (now[0], 1)
    slower = unmask.audit(model, rows, [0, 0], threat=unmask.Linf(0.01), effort="quick", progress=progress).cost
    assert slower.in_model == round(cost.seconds / slower.seconds, 3) < 1


@pytest.mark.parametrize(
    "choose",
    [
        lambda: None,
        lambda: torch.set_float32_matmul_precision("high"),
        lambda: setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32"),
        lambda: setattr(torch.backends.cudnn.conv, "fp32_precision", "ieee"),
    ],
)
def test_the_model_computes_in_full_whatever_the_user_chose_and_that_choice_comes_back(choose):
    seen = set()

    def model(x):
        seen.update(precisions())
        return np.stack([x.sum(1), 1 - x.sum(1)], 1)

    with devices.exact_arithmetic(None):  # which also undoes the choice
        choose()
        chosen = precisions()
        unmask.audit(model, np.full((2, 2), 0.4, np.float32), [0, 0], threat=unmask.Linf(0.01), effort="quick")
        assert (seen, precisions()) == ({"ieee"}, chosen)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    "form", [lambda model: model, torch.jit.script, lambda model: torch.export.export(model, (ROWS,)).module()]
)
def test_cudnn_is_off_for_a_recurrent_model_alone(form):
    with devices.exact_arithmetic(form(on_device.Recurrent())):
        assert not torch.backends.cudnn.enabled
    with devices.exact_arithmetic(form(nn.Sequential(nn.Conv2d(1, 2, 3)))):
        assert torch.backends.cudnn.enabled


def test_a_model_is_moved_with_its_plain_tensors_and_stays_if_something_ties_it_to_the_cpu(monkeypatch):
    monkeypatch.setattr(placement, "spare_gpu", lambda: torch.device("meta"))
    shift = torch.ones(8, 8)
    stages = on_device.Shifted(), on_device.Calls(lambda x: x - shift), on_device.Calls(lambda x: x.numpy())
    models = [nn.Sequential(stage, nn.Flatten(), nn.Linear(64, 2)) for stage in stages]
    assert [placement.choose_device(model, None, ROWS).type for model in models] == ["meta", "cpu", "cpu"]
    assert models[0][0].shift.device.type == "cpu"
    report = unmask.audit(models[1], ROWS, models[1](ROWS).argmax(1), threat=unmask.Linf(0.01), effort="quick")
    assert report.device == "cpu"
    assert any("ran on the CPU" in found.message for found in report.findings)
