"""A made-up defence in the style of published code. It trains itself on scikit-learn's digits."""

import argparse

import torch
from sklearn.datasets import load_digits
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--epsilon", type=float, default=0.2, help="the width of the squashing")
args, _ = parser.parse_known_args()


class Squashed(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.network = nn.Sequential(nn.Flatten(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.network(torch.sigmoid((images.cuda() - 0.5) / args.epsilon))


def digits() -> tuple[torch.Tensor, torch.Tensor]:
    x, y = load_digits(return_X_y=True)
    return torch.tensor(x / 16, dtype=torch.float32).view(-1, 1, 8, 8), torch.tensor(y)


def trained() -> Squashed:
    torch.manual_seed(0)
    model, (x, y) = Squashed().cuda(), digits()
    optimiser = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(100):
        optimiser.zero_grad()
        nn.functional.cross_entropy(model(x[:1500]), y[:1500].cuda()).backward()
        optimiser.step()
    return model.eval()
