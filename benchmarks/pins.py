"""Show that a change alters no result: python -m benchmarks.pins FOLDER [NAME...]

The first run writes a spread of small seeded audits into FOLDER. Each later run repeats them and compares report.json,
rows.csv and every example with what is there. Last digits differ between processors, so pin and compare on one machine.
"""

import argparse
import json
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from sklearn.datasets import load_digits
from sklearn.ensemble import GradientBoostingClassifier, RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from torch import nn

import unmask
from unmask import attacks, defenses

ROWS = 16


class Around(nn.Module):
    def __init__(self, function, network) -> None:
        super().__init__()
        self.function, self.network = function, network

    def forward(self, x):
        return self.function(self.network, x)


def digit_network():
    digits, generator = load_digits(), torch.manual_seed(0)
    x, y = torch.tensor(digits.images[:, None] / 16, dtype=torch.float32), torch.tensor(digits.target)
    network = nn.Sequential(nn.Conv2d(1, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(144, 10))
    optimiser = torch.optim.Adam(network.parameters(), 1e-2)
    for _ in range(60):
        optimiser.zero_grad()
        noisy = x[600:1200] + 0.15 * torch.randn(x[600:1200].shape, generator=generator)
        nn.functional.cross_entropy(network(noisy), y[600:1200]).backward()
        optimiser.step()
    return network.eval().requires_grad_(False), x, y


def array_audits():
    network, many, labels = digit_network()
    x, y, linf = many[:ROWS], labels[:ROWS], unmask.Linf(0.1)

    def case(model=network, threat=linf, rows=ROWS, **options):
        return model, x[:rows], y[:rows], {"threat": threat, "effort": "quick", **options}

    def around(function):
        return Around(function, network)

    def through_numpy(network, x):
        return network(torch.from_numpy(np.round(x.detach().numpy() * 16) / 16))

    def abstaining(rows):
        scores = network(torch.as_tensor(rows)).softmax(1)
        return torch.where(scores.amax(1) > 0.6, scores.argmax(1), -1).numpy()

    def rounded(rows):
        return network(torch.as_tensor(rows)).softmax(1).numpy().round(2)

    yield "linf", case(effort="standard")
    for threat in (unmask.L2(0.6), unmask.L1(2), unmask.L0(3)):
        yield threat.name, case(threat=threat)
    for threat in (unmask.Fog(2), unmask.Gabor(0.5), unmask.Snow(0.5), unmask.Elastic(0.5), unmask.JpegLinf(0.3)):
        yield threat.name, case(threat=threat, rows=8)
    yield "jpeg-l2", case(threat=unmask.JpegL2(2), rows=8, access="scores", max_queries=3000)
    yield "jpeg-l1", case(threat=unmask.JpegL1(8), rows=8, target_class="next")
    yield "scores", case(access="scores", max_queries=12_000, surrogate=network)
    yield "labels", case(access="labels", threat=unmask.L2(0.6), max_queries=6000)
    yield "rounded scores", case(rounded, max_queries=6000)
    yield "capped", case(max_queries=600)
    yield "targeted on a grid", case(target_class="random", levels=17, threat=unmask.Linf(0.2))
    yield "two shards", (network, many[:520], labels[:520], {"threat": linf, "effort": "quick"})
    yield "core-v1", case(attack="core-v1", rows=8)
    yield "fmn", case(attack=attacks.FMN(steps=20), threat=unmask.L2(0.6))
    yield "pgd", case(attack=attacks.PGD(steps=10, loss="dlr"), binarization=True, rows=4)
    yield "rounding", case(around(lambda network, x: network(torch.round(x * 16) / 16)))
    yield "saturation", case(around(lambda network, x: (100 * network(x)).softmax(1)))
    yield "detour", case(around(through_numpy))
    yield "random", case(around(lambda network, x: network(x + 0.1 * torch.randn_like(x))), rows=4, attack="fgsm")
    yield "batch mean", case(around(lambda network, x: network(x - 0.3 * x.mean(0))), rows=4)
    yield "adaptive", case(adaptive=unmask.Adaptive(loss=lambda s, y: -s.gather(1, y[:, None])[:, 0], examples=1 - x))
    yield "abstaining", case(abstaining, reject_label=-1, rejected_attack="success", max_queries=4000)
    chain = [defenses.BitDepth(4), defenses.FeatureSqueezing(bits=1, threshold=0.5)]
    yield "detector", case(defenses=chain, rows=8)
    yield "ablation", case(defenses=[defenses.BitDepth(4), defenses.LabelOnly()], rows=6, ablate=True)
    yield "served", case(served=rounded, max_queries=3000, rows=8)
    yield "pilot", case(access="scores", pilot=4, daily_cap=2000)


def table_audits():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"links": rng.integers(0, 21, 400), "size": rng.random(400).round(3) * 10})
    table["ratio"], table["region"] = table["links"] / (1 + table["size"]), rng.integers(0, 3, 400)
    features, labels = table.copy(), (table["links"] + table["size"] + rng.normal(0, 2, 400) > 15).astype(int)
    table["spam"] = labels
    whole = {"type": "integer", "min": 0, "max": 20, "cost": 1}
    real = {"type": "real", "min": 0, "max": 10, "cost": 2, "direction": "decrease"}
    file = {"label": "spam", "evade": 1, "rules": ["links >= size - 8"], "derived": {"ratio": "links / (1 + size)"}}
    file["features"] = {"links": whole, "size": real, "region": {"type": "category", "cost": 1.5}}
    listed = file | {"features": {"links": whole}, "goal": 0}
    linear = LogisticRegression(max_iter=500).fit(features, labels)
    layer = nn.Linear(4, 1).double().requires_grad_(False)
    layer.weight[:], layer.bias[:] = torch.tensor(linear.coef_), torch.tensor(linear.intercept_)

    def case(model, file=file, **options):
        usual = {"threat": unmask.TableThreat(file, 4), "effort": "quick", "rows": slice(0, 24), "relax": False}
        return model, table, None, usual | options

    def noisy(rows):
        return linear.decision_function(rows) + np.random.normal(0, 0.3, len(rows))

    def abstaining(rows):
        return np.where(np.abs(linear.decision_function(rows)) < 0.5, -1, linear.predict(rows))

    boosted = GradientBoostingClassifier(n_estimators=8, max_depth=2, random_state=0).fit(features, labels)
    yield "table, boosted", case(boosted)
    yield "table, forest", case(RandomForestClassifier(3, max_depth=3, random_state=0).fit(features, labels), listed)
    yield "table, relaxed", case(layer, relax=True)
    yield "table, capped", case(linear, max_queries=2500, relax=True)
    yield "table, core-v1", case(layer, attack="core-v1", access="labels")
    yield "table, random", case(noisy, listed, output="logits", rows=slice(0, 8), max_queries=6000)
    yield "table, abstaining", case(abstaining, reject_label=-1, max_queries=6000)


def run(name: str, model, x, y, options: dict, folder: Path) -> None:
    """A capped audit is run twice, so that its second round is pinned too."""
    if "capped" in name:
        unmask.audit(model, x, y, out=folder, **options | {"max_queries": options["max_queries"] // 4})
    unmask.audit(model, x, y, out=folder, **options)
    stages = {name: options[name] for name in ("defenses", "served") if name in options}
    assert (result := unmask.verify(folder, model, x, y, **stages)), result.problems


def contents(folder: Path) -> dict:
    record = json.loads((folder / "report.json").read_text())
    del record["cost"]["seconds"], record["versions"], record["checksums"]  # those cover the paths of findings
    for finding in record["findings"]:
        finding["file"] = finding["file"] and Path(finding["file"]).name
    found = {f"report.json: {key}": value for key, value in record.items() if value is not None}
    found |= {path.name: path.read_bytes() for path in folder.glob("*.csv")}
    for path in folder.glob("*.npz"):
        with np.load(path) as arrays:
            found |= {f"{path.name}: {name}": arrays[name].tobytes() for name in arrays.files}
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", help="only the audits whose names hold one of these words")
    arguments, changed = parser.parse_args(), 0
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    for name, case in (*array_audits(), *table_audits()):
        if arguments.names and not any(word in name for word in arguments.names):
            continue
        if not (pinned := arguments.folder / name).exists():
            run(name, *case, pinned)
            print(f"{name}: pinned", flush=True)
            continue
        with tempfile.TemporaryDirectory() as folder:
            run(name, *case, Path(folder))
            before, now = contents(pinned), contents(Path(folder))
        differing = [key for key in sorted(before.keys() | now.keys()) if before.get(key) != now.get(key)]
        changed += bool(differing)
        print(f"{name}: {'CHANGED in ' + ', '.join(differing) if differing else 'the same'}", flush=True)
    sys.exit(bool(changed))


if __name__ == "__main__":
    main()
