"""Checkpoints as people save them load the same weights, or are refused with the next step."""

import argparse
from collections import OrderedDict
from fractions import Fraction

import numpy as np
import pytest
import torch
from safetensors.torch import save_model
from torch import nn

import unmask
from unmask.models.loading import load_model


def network(seed, classes=3):
    torch.manual_seed(seed)
    model = nn.Sequential(OrderedDict(body=nn.Linear(2, 4), norm=nn.BatchNorm1d(4), head=nn.Linear(4, classes)))
    model(torch.rand(5, 2))
    return model.eval()


STATE, OTHER, X = network(0).state_dict(), network(1).state_dict(), torch.eye(2)


def prefixed(prefix, state=STATE):
    return {prefix + name: value for name, value in state.items()}


def loads(given, model=None, **options):
    with torch.no_grad():
        return torch.equal(load_model(model or network(2), weights=given, **options)(X), network(0)(X))


SAVED = {
    "plain": STATE,
    "DataParallel": prefixed("module."),
    "compiled within DataParallel": prefixed("module._orig_mod."),
    "one compiled layer": {name.replace("body.", "body._orig_mod."): value for name, value in STATE.items()},
    "without counters": {name: value for name, value in STATE.items() if "tracked" not in name},
    "Lightning": {"state_dict": prefixed("model."), "optimizer_states": [{"state": {0: {"exp_avg": X}}}]},
    "with a script's notes": {"net": STATE, "args": argparse.Namespace(lr=0.1), "best": np.float64(0.9), "loss": X},
    "in a list": [STATE, 7],
    "twice alike": {"model": STATE, "best": prefixed("module.")},
    "averaged": {"n_averaged": torch.tensor(3), **prefixed("module.")},
}


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("form", SAVED)
def test_every_form_gives_the_same_model(form, zipped, tmp_path):
    torch.save(SAVED[form], path := tmp_path / "best.pth.tar", _use_new_zipfile_serialization=zipped)
    assert loads(path)


def test_a_wrapped_model_and_tied_weights(tmp_path):
    torch.save(STATE, tmp_path / "plain.pt")
    assert loads(tmp_path / "plain.pt", nn.Sequential(OrderedDict(module=network(2))))
    saved, blank = (nn.Sequential(layer := nn.Linear(2, 2), layer) for _ in range(2))
    save_model(saved, tmp_path / "tied.bin")
    assert torch.equal(load_model(blank, weights=tmp_path / "tied.bin")(X), saved(X))


@pytest.mark.parametrize(
    ("saved", "part"),
    [
        ({"state_dict": OTHER, "state_dict_ema": STATE}, "state_dict_ema"),
        ({"state_dict": prefixed("model.") | {"loss.weight": X}}, "state_dict.model"),
        (prefixed("student.") | prefixed("teacher.", OTHER), "student"),
    ],
)
def test_a_choice_is_left_to_the_user(saved, part, tmp_path):
    torch.save(saved, path := tmp_path / "last.ckpt")
    with pytest.raises(unmask.InputError, match=f"last.ckpt:{part}$"):
        loads(path)
    assert loads(f"{path}:{part}")
    with pytest.raises(unmask.InputError, match="has no part 'absent'"):
        loads(f"{path}:absent")


@pytest.mark.parametrize(
    ("saved", "words"),
    [
        ({"fc.weight": X}, "lacks 'body.weight', 'body.bias', 'norm.weight' and 5 more and has a stray 'fc.weight'"),
        (STATE | {"extra.weight": X}, "has a stray 'extra.weight': give weights"),
        (network(0, classes=10).state_dict(), r"head.weight.*\[10, 4\].*\[3, 4\]"),
        ({"epoch": 3}, "no named tensors"),
    ],
)
def test_a_mismatch_is_named(saved, words, tmp_path):
    torch.save(saved, tmp_path / "w.pt")
    with pytest.raises(unmask.InputError, match=words):
        loads(tmp_path / "w.pt")


@pytest.mark.parametrize("saved", [{"net": STATE, "rate": Fraction(1, 3)}, network(0)])
def test_other_objects_need_leave_to_unpickle(saved, tmp_path):
    torch.save(saved, tmp_path / "w.pt")
    with pytest.raises(unmask.InputError, match=r"holds a (fractions|torch\.nn).*--allow-pickle"):
        loads(tmp_path / "w.pt")
    assert loads(tmp_path / "w.pt", allow_pickle=True)


@pytest.mark.parametrize("contents", [b"", b"version https://git-lfs.github.com/spec/v1\n", b"PK\x03\x04cut"])
def test_a_damaged_checkpoint_is_bad_input(contents, tmp_path):
    (tmp_path / "w.pth").write_bytes(contents)
    with pytest.raises(unmask.InputError, match=r"w\.pth cannot be loaded"):
        loads(tmp_path / "w.pth")


def test_weights_in_the_place_of_a_model_point_to_the_option(tmp_path):
    torch.save(STATE, tmp_path / "w.pth")
    with pytest.raises(unmask.InputError, match="--weights"):
        load_model(tmp_path / "w.pth")
