"""How near the default audit's examples are to the smallest known: python -m benchmarks.optimality [--keep FILE]

The measure is AttackBench's local optimality (Cinà et al. 2025), and the rivals are from adv-lib (Rony and Ben Ayed),
at about 2,000 passes a row. Install it with `pip install --no-deps adv-lib`: it needs Visdom only for its plots.
"""

import argparse
import json
import math
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import torch

import unmask
from benchmarks.published import head, line, network_and_rows
from unmask import L0, L1, L2, Linf

ROWS = (6000, 6100)
STEPS = 1000
THREATS = {
    "mnist_fast_pgd": (Linf(0.3), L2(1), L1(2), L0(3)),
    "mnist_lenet5_standard": (Linf(0.1), L2(1.5), L1(8), L0(8)),
    "cifar10_resnet2b": (Linf(2 / 255), L2(0.25), L1(2), L0(3)),
}


def rivals(order: float) -> dict:
    """AttackBench's leader under the norm, and PDPGD too where it can do better."""
    sys.modules.setdefault("visdom", mock.MagicMock())
    from adv_lib import attacks
    from adv_lib.attacks.auto_pgd import minimal_apgd

    pdpgd = {"PDPGD": lambda *given: attacks.pdpgd(*given, order, num_steps=STEPS)}
    return {
        math.inf: {"APGD": lambda *given: minimal_apgd(*given, order, 0.5, binary_search_steps=10), **pdpgd},
        2: {"DDN": lambda *given: attacks.ddn(*given, steps=STEPS, levels=None), **pdpgd},
        1: pdpgd,
        0: {"σ-zero": lambda *given: attacks.sigma_zero(*given, num_steps=STEPS)},
    }[order]


def sizes_of(attack, model, x, y, order: float) -> list[float]:
    torch.manual_seed(0)
    examples = attack(model, x, y).detach()
    sizes = (examples - x).flatten(1).norm(p=order, dim=1)
    return sizes.masked_fill(model(examples).argmax(1) == y, math.inf).tolist()


def optimality(sizes: np.ndarray, best: np.ndarray) -> float:
    """The area between the clean accuracy and an attack's curve, over that of the best curve, up to where that ends."""
    end = best.max()
    return float((end - sizes.clip(max=end)).sum() / (end - best).sum())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keep", type=Path, help="where the rivals' sizes are stored")
    file = parser.parse_args().keep
    kept = json.loads(file.read_text()) if file and file.exists() else {}
    head("Network", "Budget", "Best rival", "Its optimality", "unmask's", "unmask's passes a row")
    for name, threats in THREATS.items():
        model, x, y = network_and_rows(name, *ROWS)
        right = model.requires_grad_(False)(x).argmax(1) == y
        x, y = x[right], y[right]
        for threat in threats:
            theirs = {}
            for rival, attack in rivals(threat.order).items():
                key = f"{name} {threat.name} {rival}"
                theirs[rival] = kept[key] = kept.get(key) or sizes_of(attack, model, x, y, threat.order)
                if file:
                    file.write_text(json.dumps(kept))
            report = unmask.audit(model, x, y, threat=threat, device="cpu")
            ours = np.array([row.size for row in report.rows])
            rival = min(theirs, key=lambda each: np.minimum(theirs[each], ours.max()).mean())
            best = np.minimum(ours, theirs[rival])
            scores = (f"{optimality(sizes, best):.3f}" for sizes in (np.array(theirs[rival]), ours))
            line(name, threat.in_short(), rival, *scores, (report.cost.forward + report.cost.backward) // len(x))


if __name__ == "__main__":
    main()
