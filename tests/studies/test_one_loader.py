"""Every command builds the model from the same options, and so means the same model."""

import inspect
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from small_models import TABLE

import unmask
from unmask.options import Loading, described

NET = """
from torch import nn

def build(width):
    return nn.Sequential(nn.Flatten(), nn.Linear(64, width), nn.ReLU(), nn.Linear(width, 10))
"""
CONFIG = """
model = "net.py:build"
data = "rows.npz"
threat = "l2"
eps = 0.05
mean = 2.0
std = 0.3
model_args = { width = 24 }
"""
BUILT = {"model_args": {"width": 24}, "mean": 2.0, "std": 0.3}


@pytest.fixture
def project(command, all_digits):
    Path("net.py").write_text(NET)
    Path("audit.toml").write_text(CONFIG)
    np.savez("rows.npz", x=all_digits[0][:600], y=all_digits[1][:600])


@pytest.mark.parametrize("function", ["audit", "train", "uar"])
def test_each_function_takes_every_option_that_builds_a_model(function):
    assert described(Loading).keys() <= inspect.signature(getattr(unmask, function)).parameters.keys()


@pytest.mark.slow
def test_training_hardens_the_model_that_the_config_audits(project, command):
    training = "--epochs", "40", "--steps", "1", "--learning-rate", "0.01", "--out", "new.safetensors"
    assert command("train", "--config", "audit.toml", *training)[0] == 0
    assert load_file("new.safetensors").keys() == {"1.weight", "1.bias", "3.weight", "3.bias"}
    auditing = "--weights", "new.safetensors", "--rows", "0:60", "--effort", "quick", "--out", "out"
    assert command("audit", "--config", "audit.toml", *auditing)[0] == 0
    clean = unmask.Report.load("out").clean_accuracy
    assert clean > 0.8

    Path("ata.toml").write_text(TABLE)
    scoring = {"table": "ata.toml", "distortions": ["linf"], "rows": slice(60), "weights": "new.safetensors"}
    scored = unmask.uar("net.py:build", "rows.npz", **scoring, **BUILT).models[0]
    assert (scored.clean_accuracy, scored.trained_against) == (pytest.approx(100 * clean), "l2")

    status, _, refusal = command("train", "--config", "audit.toml", *training, "--mean", "1.0")
    assert (status, "differs in options" in refusal) == (2, True)


def test_the_trained_module_keeps_its_normalisation(project, all_digits):
    trained = unmask.train("net.py:build", "rows.npz", threat=unmask.Linf(0), epochs=1, **BUILT)
    x = all_digits[0][:3]
    assert torch.allclose(trained(x), trained.model((x - 2.0) / 0.3))


def test_training_refuses_a_config_in_which_the_top_score_does_not_decide(project, command):
    Path("audit.toml").write_text(CONFIG + "lowest_score = true\n")
    status, _, refusal = command("train", "--config", "audit.toml")
    assert (status, "lowest-score" in refusal) == (2, True)


@pytest.mark.slow
def test_a_plan_builds_the_model_so_and_passes_that_on(project, command):
    plan = 'time = "1h"\nthreats = [{ threat = "l2", eps = 0.05 }]\n'
    Path("plan.toml").write_text(CONFIG.replace('threat = "l2"\neps = 0.05\n', plan))
    assert command("plan", "plan.toml", "--out", "plan")[0] == 0
    assert command("audit", "--config", "plan/undefended.toml", "--eps", "0", "--rows", "0:4", "--out", "out")[0] == 0
    subject = unmask.Report.load("out").subject
    assert (subject.model_args, subject.normalisation) == ({"width": 24}, ([2.0], [0.3]))
