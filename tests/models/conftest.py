import pytest
import torch
from torch import nn


class Small(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(nn.Conv2d(1, 6, 3), nn.BatchNorm2d(6), nn.ReLU(), nn.MaxPool2d(2))
        self.head = nn.Linear(54, 10)

    def forward(self, x):
        features = self.features(x)
        return self.head((features - features.mean((2, 3), keepdim=True)).reshape(x.shape[0], -1))


@pytest.fixture(scope="module")
def small(digits):
    torch.manual_seed(0)
    model, x = Small().eval(), digits[0][:13]
    return model, x, model(x).argmax(1)
