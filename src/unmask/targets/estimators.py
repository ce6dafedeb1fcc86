"""How an estimator is asked. Its `predict` is what a service would answer, so that decides; its scores only guide."""

import copy
import functools
from collections.abc import Callable
from typing import Any, cast

import numpy as np

from unmask.criteria.values import ValueCriterion
from unmask.data.npz import Array
from unmask.errors import InputError
from unmask.options import Setup
from unmask.targets.outputs import Screened

# Scores before a softmax saturate least.
SCORING = ("decision_function", "predict_proba")
# The classifiers of these modules predict the class with the highest score, so one call is enough.
BY_TOP_SCORE = (
    *("sklearn.linear_model.", "sklearn.tree.", "sklearn.neural_network.", "sklearn.naive_bayes"),
    *("sklearn.ensemble._forest", "sklearn.ensemble._gb", "sklearn.ensemble._hist", "sklearn.discriminant_analysis"),
    *("xgboost.sklearn", "lightgbm.sklearn", "catboost.core"),
)
# Under any other objective, LightGBM's raw scores are not cut at 0.
LIGHTGBM_OBJECTIVES = ("binary", "cross_entropy", "xentropy", "multiclass", "softmax", "multiclassova")


def estimator_method(estimator: Any, setup: Setup) -> Callable[[Any], Any] | None:
    """The estimator's method to call with a batch, or None for an object that is no estimator."""
    if isinstance(setup.criterion, ValueCriterion):
        name = next((name for name in setup.criterion.methods if hasattr(estimator, name)), None)
        return None if name is None else _as_one_matrix(getattr(estimator, name))
    name = next((name for name in SCORING if hasattr(estimator, name)), None)
    predict: Callable[[Any], Any] | None = getattr(estimator, "predict", None)
    if setup.criterion is not None and setup.criterion.reads_probabilities and name is not None:
        if not hasattr(estimator, "predict_proba"):
            raise InputError(f"a {setup.criterion.name} needs probabilities, but the estimator has no predict_proba")
        return cast(Callable[[Any], Any], estimator.predict_proba)
    if name is None or _scores_mislead(_nested(estimator)[-1]):
        return predict
    scoring: Callable[[Any], Any] = getattr(estimator, name)
    if (predict is not None or callable(estimator)) and not _predicts_top_score(estimator):
        return DecidedScores(estimator, name, setup)
    # This estimator alone gives a score of exactly 0 to its second class.
    if type(_nested(estimator)[-1]).__name__ == "GradientBoostingClassifier":
        return functools.wraps(scoring)(lambda x: (scores := scoring(x)) + 1e-30 * (scores == 0) * (scores.ndim == 1))
    return scoring


def _as_one_matrix(method: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """For several labels, scikit-learn's `predict_proba` may give a matrix of two columns for each."""

    @functools.wraps(method)
    def joined(x: Any) -> Any:
        output = method(x)
        return np.column_stack([own[:, -1] for own in output]) if _is_matrices(output) else output

    return joined


def _is_matrices(output: Any) -> bool:
    return isinstance(output, list) and all(isinstance(own, np.ndarray) and own.ndim == 2 for own in output)


def finds_outliers(estimator: Any) -> bool:
    """Whether the estimator is one of scikit-learn's detectors, which answer -1 for an outlier and +1 otherwise."""
    final = _nested(getattr(estimator, "__self__", estimator))[-1]
    return any(kind.__name__ == "OutlierMixin" for kind in type(final).__mro__)


class DecidedScores:
    """An estimator's scores, changed where need be so that the class which its `predict` gives is on top."""

    def __init__(self, estimator: Any, scoring: str, setup: Setup) -> None:
        self.estimator, self.__name__, self.reject_label = estimator, scoring, setup.reject_label
        listed = (getattr(estimator, "classes_", None), setup.classes)
        self.spellings = [np.ravel(np.asarray(classes)).tolist() for classes in listed if classes is not None]
        self.probabilities = setup.output != "logits" if setup.output else scoring == "predict_proba"
        self.overruled = 0  # rows so far whose top score was not the answer

    def __call__(self, x: Any) -> Array | Screened:
        scores = np.array(getattr(self.estimator, self.__name__)(copy.deepcopy(x)))  # it may write into its input
        try:
            labels = np.asarray(getattr(self.estimator, "predict", self.estimator)(x))
        except Exception as error:  # without `predict`, calling the object gives its answer, if it takes these rows
            if hasattr(self.estimator, "predict") and not isinstance(error, NotImplementedError):
                raise
            return scores
        if labels.size != len(scores) or (labels.dtype.kind == "f" and (labels != labels.round()).any()):
            return scores  # its `predict` gives scores too
        table, known = scores.reshape(len(scores), -1), self._columns(max(2, scores.size // len(scores)))
        rejects = self.reject_label is not None and self.reject_label not in known
        answers = labels.ravel().tolist()
        rejected = np.array([rejects and str(answer) == str(self.reject_label) for answer in answers])
        if unknown := [answer for answer in labels.ravel()[~rejected].tolist() if answer not in known]:
            raise InputError(
                f"the model's predict answers {unknown[0]!r}, which has no column among its scores: if that is a "
                "rejection, name it with reject_label (--reject-label); else audit a function that calls predict"
            )
        columns = np.array([known.get(answer, -1) for answer in answers])
        decided = with_top_class(scores, columns, probabilities=self.probabilities)
        self.overruled += int((np.nan_to_num(decided.reshape(table.shape) - table) != 0).any(1).sum())
        return Screened(decided, rejected) if rejects else decided

    def _columns(self, width: int) -> dict[Any, int]:
        """The column of each answer. A word among numbers turns them all into text."""
        numbered = [] if hasattr(self.estimator, "classes_") else [list(range(width)), [-1, 1][: 2 * (width == 2)]]
        known = {name: at for names in reversed(numbered + self.spellings) for at, name in enumerate(names[:width])}
        known.pop(self.reject_label if numbered else None, None)
        return {str(name): at for name, at in known.items()} | known


def with_top_class(scores: Array, columns: Array, *, probabilities: bool) -> Array:
    """Raise each row's score in `columns` to the top. A column of -1 leaves its row alone.

    The raised score leads by more the nearer it was to the top, so that the scores still guide a search.
    """
    table = scores.reshape(len(scores), -1).astype(scores.dtype if scores.dtype.kind == "f" else np.float64)
    if single := table.shape[1] == 1:
        table = np.hstack([1 - table if probabilities else 0 * table, table])
    rows = np.flatnonzero((table.argmax(1) != columns) & (columns >= 0) & np.isfinite(table.max(1)))
    if not len(rows):
        return scores
    best = table[rows].max(1)
    lead = np.maximum(1e-2 / (1 + best - table[rows, columns[rows]]), 1e-4 * np.abs(best) + 1e-4)
    table[rows, columns[rows]] = best + lead
    if probabilities:
        table[rows] /= table[rows].sum(1, keepdims=True)
    if single:
        table = table[:, 1] if probabilities else table[:, 1] - table[:, 0]
    return np.asarray(table.reshape(scores.shape))


def _nested(estimator: Any) -> list[Any]:
    """The estimator, and each one within it down to the one that decides."""
    steps = getattr(estimator, "steps", None)
    inner = steps[-1][1] if isinstance(steps, list) else getattr(estimator, "best_estimator_", None)
    return [estimator] if inner is None else [estimator, *_nested(inner)]


def _scores_mislead(estimator: Any) -> bool:
    """Whether the estimator's scores are known to be cut at another threshold, or to be those of pairs of classes."""
    thresholded = type(estimator).__name__ in ("FixedThresholdClassifier", "TunedThresholdClassifierCV")
    return thresholded or getattr(estimator, "decision_function_shape", None) == "ovo"


def has_own_threshold(estimator: Any) -> bool:
    """Whether a binary CatBoost classifier has been set to change its answer elsewhere than at one half."""
    binary = hasattr(estimator, "get_probability_threshold") and len(estimator.classes_) == 2
    return binary and estimator.get_probability_threshold() != 0.5


def _predicts_top_score(estimator: Any) -> bool:
    *outer, final = parts = _nested(estimator)
    return (
        all(type(part).__module__.startswith(("sklearn.pipeline", "sklearn.model_selection._search")) for part in outer)
        and type(final).__module__.startswith(BY_TOP_SCORE)
        and not finds_outliers(final)
        and getattr(final, "objective_", "binary") in LIGHTGBM_OBJECTIVES
        and not has_own_threshold(final)
        and not any(vars(part).keys() & {"predict", *SCORING} for part in parts)
    )
