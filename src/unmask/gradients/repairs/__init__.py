"""Every kind of repair. Candidates of one rank keep the order of this list, and wrappers are applied in it."""

from unmask.gradients.base import Repair
from unmask.gradients.repairs import autograd, elementwise, scores, stages, wrappers

REPAIRS: list[type[Repair]] = [
    stages.Bypass,
    scores.EarlyScores,
    elementwise.Step,
    elementwise.Saturation,
    elementwise.Ripple,
    elementwise.Singularity,
    autograd.Detach,
    autograd.NoGrad,
    autograd.CustomFunction,
    autograd.TensorHook,
    autograd.ModuleHook,
    wrappers.Reversed,
    wrappers.Randomness,
    scores.LargeScores,
]
