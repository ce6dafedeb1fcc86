"""Do adversarial examples carry real features? python -m case_studies.nonrobust_features TEST.npz TRAIN.npz...

After Ilyas et al., "Adversarial examples are not bugs, they are features" (2019). Each training image is moved a little
towards a wrong class, and labelled with that class. To a person every label is then wrong. A fresh network learns from
these images alone, and is tested on real ones.
"""

import sys

import numpy as np
import torch
from torch import nn

import unmask

THREAT = unmask.L2(1.0)


class Centred(nn.Module):
    def forward(self, x):
        return 4 * (x - 0.5)


def network(shape, classes: int, seed: int) -> nn.Module:
    torch.manual_seed(seed)
    layers, channels = [Centred()], shape[0]
    for width in (32, 64, 64):
        layers += [nn.Conv2d(channels, width, 3, 2, 1), nn.BatchNorm2d(width), nn.ReLU()]
        channels = width
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(4 * channels, classes))


def experiment(
    x, y, test_x, test_y, *, threat=THREAT, epochs: int = 6, steps: int = 10
) -> dict[str, tuple[int, float]]:
    """For each training set, its size and the accuracy that it gives on the real test set."""
    classes, attack = int(y.max()) + 1, unmask.attacks.PGD(steps=steps, random_start=False)

    def learnt(rows, labels, seed: int):
        model = unmask.train(network(x.shape[1:], classes, seed), rows, labels, threat=unmask.Linf(0), epochs=epochs)
        with torch.no_grad():
            answers = torch.cat([model(part) for part in torch.as_tensor(test_x).split(500)]).argmax(1)
        return model, (len(rows), float((answers.numpy() == test_y).mean()))

    source, real = learnt(x, y, seed=0)
    wrong = (y + np.random.default_rng(0).integers(1, classes, len(y))) % classes
    moved = attack(source, x, y, threat, target_class=wrong, stop_early=False)
    hit = moved.success
    return {
        "real images, true labels": real,
        "adversarial examples, labelled with their targets": learnt(moved.x_adv[hit], wrong[hit], seed=1)[1],
        "the same images unchanged, with those labels": learnt(x[hit], wrong[hit], seed=1)[1],
    }


def read(*paths: str):
    files = [np.load(path) for path in paths]
    x, y = (np.concatenate([file[name] for file in files]) for name in "xy")
    return (x / np.float32(255) if x.dtype == np.uint8 else x), y


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    test = read(sys.argv[1])
    for name, (rows, accuracy) in experiment(*read(*sys.argv[2:]), *test).items():
        print(f"| {name} | {rows:,} | {accuracy:.1%} |")
    print(f"| chance | | {1 / (test[1].max() + 1):.1%} |")
