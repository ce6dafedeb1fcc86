"""The table that `unmask demo` audits: made-up network flows, a detector of floods, and what a sender can do."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

THREAT = """\
# The sender can pad a flow, add packets and slow it down, but not change its route.
label = "label"
evade = "flood"
rules = ["bytes >= 40 * packets", "bytes <= 1500 * packets"]

[features]
bytes = { type = "integer", direction = "increase", cost = 0.001 }
packets = { type = "integer", direction = "increase", cost = 0.1 }
seconds = { type = "real", direction = "increase", cost = 1.0, max = 60 }

[derived]
mean_size = "floor(bytes / packets)"
"""


def flows(count: int, seed: int) -> Any:
    rng = np.random.default_rng(seed)
    flood = rng.random(count) < 0.3
    packets = 1 + rng.poisson(np.where(flood, 30, 18) * rng.lognormal(0, 0.5, count))
    sizes = (np.where(flood, 150, 450) * rng.lognormal(0, 0.6, count)).clip(40, 1500)
    columns = {
        "protocol": np.where(rng.random(count) < np.where(flood, 0.8, 0.3), "udp", "tcp"),
        "hops": rng.poisson(np.where(flood, 20, 10)),
        "reply_share": rng.beta(np.where(flood, 2, 5), np.where(flood, 6, 4)).round(3),
        "packets": packets,
        "bytes": (total := (packets * sizes).astype(int)),
        "seconds": (np.where(flood, 0.8, 1.6) * rng.lognormal(0, 0.9, count)).clip(0.01, 60).round(3),
        "mean_size": total // packets,
    }
    return pd.DataFrame({**columns, "label": np.where(flood, "flood", "normal")})


def detector() -> Any:
    train = flows(4000, seed=1)
    encode = make_column_transformer((OneHotEncoder(sparse_output=False), ["protocol"]), remainder="passthrough")
    trees = HistGradientBoostingClassifier(max_iter=25, max_depth=4, learning_rate=0.2, random_state=0)
    return make_pipeline(encode, trees).fit(train.drop(columns="label"), train["label"])


def write_files(folder: Path) -> None:
    flows(200, seed=0).to_csv(folder / "flows.csv", index=False)
    (folder / "threat.toml").write_text(THREAT, encoding="utf-8")
