"""Keras, JAX, CatBoost and skops, each with the real library."""

import os

import numpy as np
import pandas as pd
import pytest
from exact import audit, codes, distance, linear_case, linear_distances
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

import unmask
from unmask.defenses import Chain

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::DeprecationWarning")]


@pytest.fixture
def keras():
    os.environ["KERAS_BACKEND"] = "torch"
    return pytest.importorskip("keras")


@pytest.mark.parametrize("name", ["m.keras", "m.h5"])
def test_a_keras_file_has_gradients(keras, name, tmp_path):
    module, x, y = linear_case(0, shape=(2, 2, 3))
    layers = keras.Input((2, 2, 3)), keras.layers.Flatten(), keras.layers.Dropout(0.5), keras.layers.Dense(4, "softmax")
    (model := keras.Sequential(layers)).set_weights(
        [module[1].weight.detach().numpy().T, module[1].bias.detach().numpy()]
    )
    model.save(tmp_path / name)
    report = audit(tmp_path / name, 0.1, x, y, out=tmp_path / "out")
    assert (report.access, report.verdict) == ("gradients", "consistent")
    assert report.counts.broken == (linear_distances(module, x, y, "linf") <= 0.1).sum() > 0
    assert unmask.verify(tmp_path / "out", tmp_path / name, x, y)


def test_keras_layers_for_training_are_off_as_in_predict(keras, tmp_path):
    module, x, y = linear_case(0, shape=(2, 2, 3))
    layers = keras.layers
    augmentation = keras.Sequential([layers.RandomFlip(), layers.RandomBrightness(0.5, (0, 1))])
    model = keras.Sequential([keras.Input((2, 2, 3)), augmentation, layers.Flatten(), layers.Dense(4)])
    model.layers[-1].set_weights([module[1].weight.detach().numpy().T, module[1].bias.detach().numpy()])
    model.save(tmp_path / "m.keras")
    forms = [(tmp_path / "m.keras", {}), (model, {}), (model, {"mean": 0, "std": 1}), (Chain(model, []), {})]
    for given, options in forms:
        report = audit(given, 0.1, x, y, attack="fgsm", **options)
        assert report.counts.clean_wrong == 0 and not codes(report) & {"random-target", "assumption"}


def test_keras_files_that_are_refused(keras, tmp_path):
    keras.Sequential([keras.Input((2,)), keras.layers.Lambda(lambda x: x * 2)]).save(tmp_path / "lambda.keras")
    first, second = keras.Input((2,), name="image"), keras.Input((2,), name="age")
    keras.Model([first, second], first + second).save(tmp_path / "two.keras")
    for name, message in {"lambda.keras": "--allow-pickle", "two.keras": r"2 inputs \(image, age\)"}.items():
        with pytest.raises(unmask.InputError, match=message):
            audit(tmp_path / name, 0.1)
    assert audit(tmp_path / "lambda.keras", 0.1, allow_pickle=True).counts.broken == 1


def test_a_jax_function_needs_no_gradient(tmp_path):
    jax = pytest.importorskip("jax")
    module, x, y = linear_case(0)
    weight, bias = (jax.numpy.array(own.detach().numpy()) for own in module[1].parameters())
    report = audit(model := jax.jit(lambda x: x @ weight.T + bias), 0.1, x, y, out=tmp_path)
    assert (report.access, report.verdict) == ("gradients", "consistent")
    assert report.counts.broken == (linear_distances(module, x, y, "linf") <= 0.1).sum() > 0
    assert unmask.verify(tmp_path, model, x, y)


def test_a_jax_function_that_leaves_jax_is_attacked_through_its_scores():
    jnp = pytest.importorskip("jax.numpy")
    report = audit(lambda x: jnp.asarray(0.8 - np.asarray(x).sum(1)), 0.11)
    assert (report.access, "no-gradients" in codes(report)) == ("scores", True)
    assert distance(report) == pytest.approx(0.1, abs=1e-3)


GRID = pd.DataFrame([(a, b) for a in range(12) for b in range(12)], columns=["a", "b"])
COSTS = {
    "features": {name: {"type": "integer", "min": 0, "max": 11, "cost": cost} for name, cost in (("a", 1), ("b", 1.5))}
}


def cheapest_by_trying_all(answers, labels):
    costs = np.abs(GRID.to_numpy()[:, None] - GRID.to_numpy()) @ [1, 1.5]
    return np.where(answers[None] != labels[:, None], costs, np.inf).min(1)


@pytest.mark.parametrize(("classes", "form"), [(2, "cbm"), (3, "json")])
def test_a_catboost_file_gets_proofs(classes, form, tmp_path):
    catboost = pytest.importorskip("catboost")
    y = np.array(["x", "y", "z"])[(GRID.a + GRID.b**2 // 9) // 8 % classes]
    settings = {"depth": 3, "verbose": 0, "thread_count": 1, "allow_writing_files": False}
    (model := catboost.CatBoostClassifier(20, 0.5, **settings).fit(GRID[["b", "a"]], y)).save_model(
        path := tmp_path / f"m.{form}", form
    )
    answers = model.predict(GRID[["b", "a"]]).ravel()
    options = {"threat": unmask.TableThreat(COSTS, 2), "effort": "quick", "relax": False, "rows": slice(0, 144, 5)}
    report = unmask.audit(path, GRID, answers, out=tmp_path / "out", **options)
    falls = cheapest_by_trying_all(answers, answers)[::5] <= 2
    assert [row.status == "broken" for row in report.rows] == falls.tolist()
    assert 0 < report.table.proofs.proved_safe == (~falls).sum() < len(falls)
    assert unmask.verify(tmp_path / "out", path, GRID, answers)
    catboost.CatBoostClassifier(19, 0.5, **settings).fit(GRID[["b", "a"]], y).save_model(path, form)
    assert "other weights" in unmask.verify(tmp_path / "out", path, GRID, answers).problems[0]


@pytest.mark.parametrize("unusual", ["categories", "threshold"])
def test_catboost_gets_no_proofs_where_its_copy_would_differ(unusual, tmp_path):
    catboost = pytest.importorskip("catboost")
    settings = {"cat_features": ["b"]} if unusual == "categories" else {}
    model = catboost.CatBoostClassifier(8, 0.3, 2, verbose=0, thread_count=1, allow_writing_files=False, **settings)
    model.fit(GRID, GRID.a + GRID.b > 10)
    model.set_probability_threshold(0.8 if unusual == "threshold" else 0.5)
    model.save_model(tmp_path / "m.cbm")
    answers = model.predict(GRID).astype(int)
    report = unmask.audit(
        tmp_path / "m.cbm",
        GRID,
        answers,
        threat=unmask.TableThreat(COSTS, 2),
        effort="quick",
        relax=False,
        rows=slice(0, 144, 11),
    )
    assert [row.status == "broken" for row in report.rows] == (
        cheapest_by_trying_all(answers, answers)[::11] <= 2
    ).tolist()
    assert "no-exact-search" in codes(report)


def test_a_skops_file_needs_no_flag_unless_it_has_unknown_types(tmp_path):
    skops = pytest.importorskip("skops.io")
    x = np.random.default_rng(0).random((200, 2))
    skops.dump(estimator := LogisticRegression().fit(x, x.sum(1) < 0.8), tmp_path / "m.skops")
    assert audit(tmp_path / "m.skops", 0.2, max_queries=800).rows == audit(estimator, 0.2, max_queries=800).rows
    skops.dump(
        make_pipeline(FunctionTransformer(doubled), LogisticRegression()).fit(x, x.sum(1) < 0.8), tmp_path / "m.skops"
    )
    with pytest.raises(unmask.InputError, match=r"doubled.*--allow-pickle"):
        audit(tmp_path / "m.skops", 0.2)
    assert audit(tmp_path / "m.skops", 0.2, allow_pickle=True, max_queries=800).counts.broken == 1


def doubled(x):
    return 2 * x
