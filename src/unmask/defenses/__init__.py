"""An ordered chain of defences around a model.

service = Chain(model, [Resize(224), JPEG(75), FeatureSqueezing(), LabelOnly()])
"""

from unmask.defenses.chain import Chain
from unmask.defenses.detectors import ConfidenceThreshold, Detector, FeatureSqueezing
from unmask.defenses.postprocessors import LabelOnly, Postprocessor, Rounding, ScoreNoise, TopK
from unmask.defenses.preprocessors import JPEG, BitDepth, GaussianNoise, MedianSmoothing, Preprocessor, Resize
from unmask.defenses.training import AdversarialTraining
from unmask.defenses.transformers import Distillation, Quantisation

__all__ = [
    "JPEG",
    "AdversarialTraining",
    "BitDepth",
    "Chain",
    "ConfidenceThreshold",
    "Detector",
    "Distillation",
    "FeatureSqueezing",
    "GaussianNoise",
    "LabelOnly",
    "MedianSmoothing",
    "Postprocessor",
    "Preprocessor",
    "Quantisation",
    "Resize",
    "Rounding",
    "ScoreNoise",
    "TopK",
]
