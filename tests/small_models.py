"""Untrained models of the small digits, and an ATA table for them."""

import torch
from torch import nn

MODEL = """
import torch
def build():
    return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 32), torch.nn.ReLU(), torch.nn.Linear(32, 10))
"""
TABLE = """
shape = [1, 8, 8]
classes = 10
steps = 8
[distortions]
linf = { sizes = [0.01, 0.02, 0.04, 0.08, 0.16, 0.32], ata = [98, 97, 95, 90, 70, 20] }
fog = { sizes = [0.25, 0.5, 1, 2, 4, 8], ata = [98, 97, 95, 94, 93, 90] }
"""


def fresh(*extra):
    torch.manual_seed(0)
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 96), *extra, nn.ReLU(), nn.Linear(96, 10))
