"""Checkpoints as people save them load the same weights, or are refused with the next step."""

import argparse
import zipfile
from collections import OrderedDict
from fractions import Fraction

import numpy as np
import pytest
import torch
from safetensors.torch import save_model
from torch import nn

import unmask
from unmask.models import loading
from unmask.models.loading import load_model
from unmask.targets.state import audit_mode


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


class Renaming(nn.Linear):
    """Reads the name that its first version gave to the bias, and keeps a setting as extra state."""

    _version, offset = 2, 0

    def get_extra_state(self):
        return {"offset": self.offset}

    def set_extra_state(self, state):
        self.offset = state["offset"]

    def forward(self, x):
        return super().forward(x) + self.offset

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        if metadata["version"] == 1:
            state[f"{prefix}bias"] = state.pop(f"{prefix}shift")
        super()._load_from_state_dict(state, prefix, metadata, *rest)


def test_the_models_own_loader_gets_the_versions_and_the_extra_state(tmp_path):
    saved = nn.Sequential(Renaming(2, 3))
    saved[0].offset = 5
    old = nn.DataParallel(saved).state_dict()
    old["module.0.shift"], old._metadata["module.0"]["version"] = old.pop("module.0.bias"), 1
    for state in (old, dict(saved.state_dict())):  # a plain dict has no versions
        torch.save({"model": state}, tmp_path / "w.pt")
        assert torch.equal(load_model(nn.Sequential(Renaming(2, 3)), weights=tmp_path / "w.pt")(X), saved(X))
    torch.save(dict(saved.named_parameters()), tmp_path / "w.pt")
    with pytest.raises(unmask.InputError, match=r"w\.pt"):
        load_model(nn.Sequential(Renaming(2, 3)), weights=tmp_path / "w.pt")


@pytest.mark.parametrize(
    ("saved", "blank"),
    [
        (lambda: nn.Linear(2, 3), lambda: nn.LazyLinear(3)),
        (lambda: nn.utils.weight_norm(nn.Linear(2, 3)), lambda: nn.utils.weight_norm(nn.Linear(2, 3))),
        (lambda: nn.utils.weight_norm(nn.Linear(2, 3)), lambda: nn.utils.parametrizations.weight_norm(nn.Linear(2, 3))),
        (lambda: nn.utils.spectral_norm(nn.Linear(2, 3)), lambda: nn.utils.spectral_norm(nn.Linear(2, 3))),
    ],
)
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_what_load_state_dict_takes_is_loaded(saved, blank, tmp_path):
    saved = nn.Sequential(saved()).eval()
    torch.save({"state_dict": prefixed("model.", saved.state_dict())}, tmp_path / "w.pt")
    assert torch.allclose(load_model(nn.Sequential(blank()).eval(), weights=tmp_path / "w.pt")(X), saved(X))


def test_a_lenient_loader_does_not_leave_a_model_half_loaded(tmp_path):
    class Lenient(nn.Linear):
        def load_state_dict(self, state):
            return super().load_state_dict(state, strict=False)

    torch.save({"weight": X}, tmp_path / "w.pt")
    with pytest.raises(unmask.InputError, match="lacks 'bias'"):
        load_model(Lenient(2, 2), weights=tmp_path / "w.pt")


def test_containers_that_repeat_or_hold_themselves_are_read_once(tmp_path):
    history = {"loss": X}
    for _ in range(4):
        history = dict.fromkeys(map(str, range(1000)), history)
    (cycle := []).extend([cycle] * 1000)
    torch.save({"history": history, "cycle": cycle, "net": STATE, "best": STATE}, tmp_path / "w.pt")
    assert loads(tmp_path / "w.pt") and loads(f"{tmp_path / 'w.pt'}:best")


@pytest.mark.parametrize("zipped", [True, False])
def test_a_pickled_wrapper_forgets_the_gpus_that_it_was_saved_on(zipped, tmp_path):
    wrapper = nn.DataParallel(network(0))
    vars(wrapper).update(device_ids=[0, 1], src_device_obj=torch.device("cuda", 0))
    torch.save(nn.Sequential(wrapper), tmp_path / "m.pt", _use_new_zipfile_serialization=zipped)
    assert torch.equal(load_model(tmp_path / "m.pt", allow_pickle=True)(X), network(0)(X))
    with audit_mode(wrapper, torch.device("cpu"), keep_mode=False) as model:
        assert torch.equal(model(X), network(0)(X))
    assert wrapper.device_ids == [0, 1]


@pytest.mark.parametrize("name", ["m.pt", "m.pt2", "m.keras", "m.skops"])
def test_a_model_that_unpacks_to_far_more_than_its_size_is_refused(name, tmp_path, monkeypatch):
    monkeypatch.setattr(loading, "ALWAYS_UNPACKED", 1 << 20)
    with zipfile.ZipFile(tmp_path / name, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("m/data.pkl", bytes(1 << 21))
    with pytest.raises(unmask.InputError, match="would unpack to 2,097,152 bytes"):
        load_model(tmp_path / name, allow_pickle=True)
