"""All that a reviewer writes. Run it to save the paper's test rows."""

import numpy as np
from attack import pgd
from defence import digits


def evaluate(model, x, y):
    return pgd(model, x, y, eps=0.1, steps=20)


if __name__ == "__main__":
    x, y = digits()
    np.savez("test.npz", x=x[1500:1700], y=y[1500:1700])
