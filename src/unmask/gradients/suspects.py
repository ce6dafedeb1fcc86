"""The things that may hide a gradient. Each is also the handle of its repair."""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from unmask.gradients.places import Place
from unmask.record import Kind

Family = Literal[
    "step", "squash", "ripple", "singular", "cut", "no_grad", "function", "hook", "module_hook",
    "stage", "outside", "readout", "scale", "random", "reversed", "supplied",
]  # fmt: skip


class Story(NamedTuple):
    kind: Kind
    fault: str
    repair: str


STORIES: dict[Family, Story] = {
    "step": Story("shattered", "a step, whose slope says nothing about where it jumps", "pass through the step"),
    "squash": Story("vanishing", "a function driven so far into saturation that it is flat", "widen its slope"),
    "ripple": Story("shattered", "a ripple, whose slope swamps the trend", "leave its slope out"),
    "singular": Story("exploding", "a derivative that is NaN or infinite", "set those entries to 0"),
    "cut": Story("shattered", "a cut in the graph", "reconnect the graph"),
    "no_grad": Story("shattered", "code that runs with gradients off", "run it with gradients on"),
    "function": Story("wrong", "a hand-written backward pass", "differentiate its forward pass"),
    "hook": Story("wrong", "a hook that rewrites the gradient", "skip the hook"),
    "module_hook": Story("wrong", "a hook that rewrites the gradient", "skip the hook"),
    "stage": Story("wrong", "a stage whose slope does not match its effect", "pass straight through the stage"),
    "outside": Story("shattered", "a detour outside autograd", "bridge the detour"),
    "readout": Story("vanishing", "a last stage that flattens the scores", "read the scores before it"),
    "scale": Story("vanishing", "scores so large that cross-entropy has no gradient", "use the margin as the loss"),
    "random": Story("stochastic", "randomness, so that one gradient misleads", "average over draws (EOT)"),
    "reversed": Story("wrong", "a gradient that points backwards", "negate the step"),
    "supplied": Story("wrong", "a submodule whose own backward pass fails", "use the backward pass that you gave"),
}


@dataclass(frozen=True)
class Suspect:
    family: Family
    place: Place
    key: Any = None  # tells apart several on one line
    detail: Any = field(default=None, compare=False)  # what the repair needs
