"""A small table of mail, trees to fit on it, and its cheapest evasions by brute force."""

import itertools
import math

import numpy as np
import pandas as pd
import xgboost
from lightgbm import LGBMClassifier
from sklearn import ensemble
from xgboost import XGBClassifier

import unmask

BUDGET, REGIONS = 3, [7, 2, 11, 4]
FEATURES = {
    "links": {"type": "integer", "min": -6, "max": 12, "cost": 0.7},
    "words": {"type": "integer", "min": 0, "max": 6, "cost": 1.1},
    "region": {"type": "category", "values": REGIONS, "cost": 1.7},
}
KEEPS_CATEGORIES = tuple(map(int, xgboost.__version__.split(".")[:2])) >= (3, 1)


def mail(count, seed, *, classes=2, gaps=False):
    rng = np.random.default_rng(seed)
    x = pd.DataFrame({"links": rng.integers(-6, 13, count), "words": rng.integers(0, 7, count)})
    x["region"], x["age"] = rng.choice(REGIONS, count), rng.normal(0, 1, count).round(2)
    risk = 0.3 * x.links + 0.5 * np.sin(2 * x.words) + x.region.isin([2, 11]) + x.age + rng.normal(0, 0.8, count)
    if gaps:
        x = x.assign(**{name: x[name].where(rng.random(count) > 0.2) for name in ("words", "age")})
    return x, np.digitize(risk, [1] if classes == 2 else [0, 2.5])


def brute_force(predict, x, y):
    """For each row that the model gets right, the cost of its cheapest evasion within the budget, or infinity."""
    changes = []
    for at in np.flatnonzero(predict(x) == y):
        links, words, region, age = x.iloc[at]
        for new in itertools.product(range(-6, 13), [words] if math.isnan(words) else range(7), REGIONS):
            cost = 0.7 * abs(new[0] - links) + 1.1 * np.nan_to_num(abs(new[1] - words)) + 1.7 * (new[2] != region)
            changes += [(*new, age, at, cost)] if cost <= BUDGET else []
    tried = pd.DataFrame(changes, columns=[*x.columns, "row", "cost"])
    evades = predict(tried[x.columns]) != y[tried.row]
    return tried.cost.where(evades, math.inf).groupby(tried.row).min().to_dict()


def audit(model, x, y, features=FEATURES, **options):
    threat = unmask.TableThreat({"features": features}, BUDGET)
    return unmask.audit(model, x, y, threat=threat, **{"relax": False, "effort": "quick", **options})


def proofs(report):
    """What each proof claims that the cheapest evasion costs."""
    return {row.row: row.size if row.proof == "cheapest" else math.inf for row in report.rows if row.proof}


def xgb(**options):
    return XGBClassifier(**{"n_estimators": 5, "max_depth": 3, "learning_rate": 0.7, "n_jobs": 1, **options})


def lgb(**options):
    usual = {"n_estimators": 5, "num_leaves": 6, "learning_rate": 0.7, "n_jobs": 1, "verbose": -1}
    return LGBMClassifier(**usual | options)


def histogram(**options):
    usual = {"max_iter": 5, "max_depth": 3, "learning_rate": 0.7, "random_state": 0}
    return ensemble.HistGradientBoostingClassifier(**usual | options)


def as_given(model, form, folder):
    if form == "estimator":
        return model
    booster, name = (model.get_booster(), "m.json") if hasattr(model, "get_booster") else (model.booster_, "m.txt")
    booster.save_model(path := str(folder / name))
    return path if form == "file" else booster
