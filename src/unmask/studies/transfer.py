"""Findings about a matrix of UAR scores: negative transfer, and ranges of sizes that are too narrow."""

import numpy as np

from unmask.checks.codes import finding
from unmask.checks.statistics import beats
from unmask.data.npz import Array
from unmask.record import Finding
from unmask.record.uar import Scale, Score, ScoredModel
from unmask.studies.protocol import as_flags

UNDEFENDED = "nothing"
LEAST_FALL = 21  # points of ATA over the six sizes; the published Fog falls by just more


def _sizes_survived(score: Score) -> Array:
    return np.asarray(np.sum([as_flags(text) for text in score.right], 0))


def negative_transfer(models: list[ScoredModel]) -> list[Finding]:
    """Find the models that score below the undefended one, by a sign test over rows."""
    baseline = next((model for model in models if model.trained_against == UNDEFENDED), None)
    if baseline is None:
        message = f"No model is marked as trained against {UNDEFENDED!r}, so negative transfer was not looked for."
        return [finding("assumption", message)] * (len(models) > 1)
    found = []
    for model in models:
        losses = []
        for name, score in model.scores.items():
            gain = _sizes_survived(score) - _sizes_survived(plain := baseline.scores[name])
            if score.uar < plain.uar and beats(int((gain < 0).sum()), int((gain > 0).sum())):
                losses.append(f"{name} ({score.uar:.1f} against {plain.uar:.1f})")
        if losses:
            message = f"{model.name} scores below the undefended model on {', '.join(losses)}."
            found.append(finding("negative-transfer", message))
    return found


def narrow_ranges(scales: dict[str, Scale], models: list[ScoredModel]) -> list[Finding]:
    found = []
    for name, scale in scales.items():
        plain = [model for model in models if model.trained_against == UNDEFENDED]
        if (fall := scale.ata[0] - scale.ata[-1]) < LEAST_FALL:
            why = f"ATA falls by only {fall:.1f} points, so even the largest size is easy to train against"
        elif plain and (left := plain[0].scores[name].accuracies[-1]) > plain[0].clean_accuracy / 2:
            why = f"the undefended model keeps {left:.0f}% even at the largest size"
        elif scale.ata[0] < 0.8 * (best := max(model.clean_accuracy for model in models)):
            why = f"even the smallest size takes ATA down to {scale.ata[0]:.0f}%, from a clean {best:.0f}%"
        else:
            continue
        found.append(finding("narrow-range", f"The sizes of {name} support no conclusion about others: {why}."))
    return found
