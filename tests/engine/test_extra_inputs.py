"""Further inputs in the data are refused or named, and never dropped in silence."""

import numpy as np
import pytest
import torch
from exact import audit, codes, linear_case, message
from torch import nn

import unmask

EPS = 0.06
LINEAR, X, Y = linear_case(3, shape=(6,), classes=3, rows=10)
LINEAR.requires_grad_(False)


class Masked(nn.Module):
    def forward(self, x, attention_mask=None):
        return LINEAR(x if attention_mask is None else x * attention_mask)


def with_extra(form, name, extra, folder):
    items = [{"x": row, name: own, "y": label} for row, own, label in zip(X, extra, Y, strict=True)]
    np.savez(folder / "data.npz", x=X, y=Y, **{name: extra})
    torch.save({"x": X, "y": Y, name: extra}, folder / "data.pt")
    tuples = torch.utils.data.TensorDataset(X, Y, extra)
    forms = {"dicts": items, "loader": torch.utils.data.DataLoader(items, 4), "tuples": tuples}
    return forms.get(form, folder / f"data.{form}")


@pytest.mark.parametrize("form", ["dicts", "loader", "tuples", "npz", "pt"])
def test_an_input_that_the_model_takes_is_never_dropped(form, tmp_path):
    masks, name = with_extra(form, "attention_mask", torch.ones_like(X), tmp_path), "entry 2|attention_mask"
    with pytest.raises(unmask.InputError, match=name):
        audit(Masked(), EPS, masks, None)
    assert "unused-input" in codes(audit(LINEAR, 0, masks, None, attack="fgsm"))
    report = audit(Masked(), 0, with_extra(form, "index", torch.arange(10), tmp_path), None, attack="fgsm")
    assert "unused-input" not in codes(report) and "not given" in message(report, "assumption")


def test_other_splits_are_no_inputs(tmp_path):
    np.savez(tmp_path / "data.npz", x_train=X, y_train=Y, x_test=X, y_test=Y, mean=X[0])
    assert not codes(audit(Masked(), 0, tmp_path / "data.npz", None, attack="fgsm")) & {"unused-input", "assumption"}


@pytest.mark.parametrize("name", ["mask", "lengths"])
def test_an_input_that_the_service_takes_by_another_name_is_refused(name):
    service = {"mask": lambda x, padding=None: LINEAR(x), "lengths": lambda x, seq_lens=None: LINEAR(x)}[name]
    data = torch.utils.data.TensorDataset(X, Y, torch.ones_like(X if name == "mask" else Y))
    with pytest.raises(unmask.InputError, match="entry 2"):
        audit(LINEAR, EPS, data, None, served=service)
