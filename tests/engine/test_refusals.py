"""Models and data that cannot be audited. Each refusal names the cause and the next step."""

import numpy as np
import pandas as pd
import pytest
import torch
from exact import CENTRE, Calls, audit, r
from torch import nn

import unmask

TOKENS = torch.tensor([[5, 900, 7], [8, 2, 300]])
REVIEWS = pd.DataFrame({"review": [f"this is film number {n} of many" for n in range(4)], "label": [0, 1, 0, 1]})


class Words(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(1000, 2)

    def forward(self, x):
        return self.table(x.long()).mean(1)


@pytest.mark.parametrize(
    ("model", "x", "y", "options"),
    [
        (Words(), TOKENS, [0, 1], {}),
        (Words(), TOKENS, [0, 1], {"bounds": (0, 999)}),
        (nn.Sequential(nn.Embedding(1000, 2), nn.Flatten()), TOKENS.float(), [0, 1], {"bounds": (0, 999)}),
        (lambda x: x[:, :2], TOKENS, [0, 1], {}),
        (Words(), {"input_ids": TOKENS}, [0, 1], {}),
        (len, ["a good film", "a bad one"], [0, 1], {}),
        (len, REVIEWS.review, REVIEWS.label, {}),
        (len, REVIEWS, "label", {}),
    ],
)
def test_text_is_refused_as_such(model, x, y, options):
    with pytest.raises(unmask.InputError, match="cannot attack text"):
        audit(model, 1, x, y, **options)


def test_files_of_text_are_refused_as_such(tmp_path):
    np.savez(tmp_path / "tokens.npz", input_ids=TOKENS, attention_mask=TOKENS > 0, labels=[0, 1])
    for name in ("pos", "neg"):
        (tmp_path / "reviews" / name).mkdir(parents=True)
        (tmp_path / "reviews" / name / "1.txt").write_text("a film")
    for data in ("tokens.npz", "reviews"):
        with pytest.raises(unmask.InputError, match="cannot attack text"):
            audit(Words(), 1, tmp_path / data, None)
    with pytest.raises(unmask.InputError, match="cannot attack text"):
        unmask.draft_threat(REVIEWS)


def test_an_embedding_of_positions_is_no_sign_of_text():
    class Counts(Words):
        def forward(self, x):
            return x @ self.table(torch.arange(3))

    assert audit(Counts(), 1, TOKENS, [0, 1], bounds=(0, 999), attack="fgsm").complete


class TwoInputs(nn.Module):
    def forward(self, image, age):
        return image * age


@pytest.mark.parametrize(
    ("model", "x", "message"),
    [
        (TwoInputs(), CENTRE, r"further inputs \('age'\).*wrap the model"),
        (lambda image, age: image, CENTRE, r"further inputs \('age'\)"),
        (Calls(r), {"image": CENTRE, "age": CENTRE}, "changes one array"),
        (Calls(lambda x: x @ torch.ones(2, 2, dtype=torch.uint8)), CENTRE, "float32 batch.*cast them inside"),
        (nn.Conv2d(3, 2, 5), torch.rand(1, 3, 4, 4), r"shape \(1, 3, 4, 4\).*--size"),
    ],
)
def test_a_model_that_cannot_take_the_rows(model, x, message):
    with pytest.raises(unmask.InputError, match=message):
        audit(model, 0.1, x)
