"""Every kind of repair. Candidates of one rank keep the order of this list, and wrappers are applied in it."""

from unmask.gradients.base import Repair
from unmask.gradients.repairs import (
    autograd,
    elementwise,
    fitted_head,
    fitted_stage,
    loops,
    mean_draws,
    networks,
    scores,
    soft_vote,
    stages,
    wrappers,
)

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
    fitted_stage.FittedStage,
    networks.InnerNetwork,
    networks.BypassedNetwork,
    loops.Unrolled,
    loops.FirstScores,
    mean_draws.WithoutNoise,
    soft_vote.SoftVote,
    fitted_head.FittedHead,
]
