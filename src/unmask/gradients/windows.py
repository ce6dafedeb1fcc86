"""Find, by probing, whether an opaque stage slides a window over its input, as a spectrogram or a filter does."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from unmask.threats import Space

Stage = Callable[[Tensor], tuple[Tensor, Tensor]]  # the model's flat rows -> the stage's input and output

MOST_HOPS = 256  # that are tried for one axis of the output
MISMATCH = 0.2  # between the output of a shifted input and the shifted output, as a share of what a shift changes
REACH, PROBES = 8, 128  # the window is looked for within this many hops of its frame, in so many blocks
FELT = 0.02  # of the strongest block's effect


class Slide(NamedTuple):
    """How the window moves along one axis of the input."""

    output_axis: int
    frames: int
    hop: int
    offset: int  # of the first window, which may begin before the input does
    length: int


@dataclass(frozen=True)
class Windows:
    """Cuts a stage's input into the windows that its output's frames depend on. Without slides there is one."""

    slides: tuple[Slide, ...]  # for the last axes of the input
    output_shape: tuple[int, ...]  # of one row

    def cut(self, x: Tensor) -> Tensor:
        """The input as (rows, frames, values in a window)."""
        first = x.ndim - len(self.slides)
        for axis, slide in enumerate(self.slides, first):
            after = slide.offset + (slide.frames - 1) * slide.hop + slide.length - x.shape[axis]
            padded = F.pad(x.movedim(axis, -1), (-slide.offset, after)).movedim(-1, axis)
            x = padded.unfold(axis, slide.length, slide.hop)
        frames = range(first, first + len(self.slides))
        return x.movedim([*frames], [*range(1, 1 + len(frames))]).reshape(len(x), self.frames, -1)

    @property
    def frames(self) -> int:
        return math.prod(slide.frames for slide in self.slides)

    def framed(self, output: Tensor) -> Tensor:
        """The output as (rows, frames, values in a frame)."""
        return output.movedim(*self._axes()).reshape(len(output), self.frames, -1)

    def unframed(self, frames: Tensor) -> Tensor:
        own, leading = self._axes()
        shape = torch.empty(0, *self.output_shape).movedim(own, leading).shape[1:]
        return frames.reshape(len(frames), *shape).movedim(leading, own)

    def _axes(self) -> tuple[list[int], list[int]]:
        return [slide.output_axis for slide in self.slides], [*range(1, 1 + len(self.slides))]


def find_windows(stage: Stage, row: Tensor, space: Space, generator: torch.Generator) -> Windows:
    """Tries the last axis of the model's input, or the last two of an image, if the stage's input has them too."""
    x = space.clip(row + row.std().clamp(min=1e-3) * space.around(row, 0).uniform(generator))
    source, output = stage(x)
    axes = (-2, -1) if len(space.shape) > 2 else (-1,)
    found = [_slide(stage, x.view(1, *space.shape), axis, output) for axis in axes]
    slides = tuple(filter(None, found))
    slides_fit = len({slide.output_axis for slide in slides}) == len(axes) < source.ndim
    same_axes = source.shape[-len(axes) :] == space.shape[-len(axes) :]
    return Windows(slides if slides_fit and same_axes else (), tuple(output.shape[1:]))


def _slide(stage: Stage, x: Tensor, axis: int, output: Tensor) -> Slide | None:
    size, best = x.shape[axis], (MISMATCH, 0, 0)
    for output_axis, frames in enumerate(output.shape):
        if frames < 4 or frames > 2 * size:
            continue
        most = max(1, size // (frames - 1))
        hops, middle = range(max(1, most // 2, most - MOST_HOPS), most + 1), (frames // 4, frames // 2)
        shifted = stage(torch.cat([x.roll(-hop, axis) for hop in hops]).flatten(1))[1].narrow(output_axis, *middle)
        here, following = (output.narrow(output_axis, middle[0] + step, middle[1]) for step in (0, 1))
        errors = (shifted - following).abs().flatten(1).mean(1) / (here - following).abs().mean().clamp(min=1e-30)
        best = min(best, (float(errors.min()), output_axis, hops[int(errors.argmin())]))
    _, output_axis, hop = best
    return _window(stage, x, axis, output, output_axis, hop) if hop else None


def _window(stage: Stage, x: Tensor, axis: int, output: Tensor, output_axis: int, hop: int) -> Slide:
    """Finds the stretch of the input that moves the middle frame."""
    size, frame = x.shape[axis], output.shape[output_axis] // 2
    low, high = max(0, (frame - REACH) * hop), min(size, (frame + REACH + 1) * hop)
    block = -(-(high - low) // PROBES)
    starts, other = range(low, high, block), x - x.std() * (x - x.mean()).sign()
    probes = x.repeat_interleave(len(starts), 0)
    for probe, start in zip(probes.split(1), starts, strict=True):
        stretch = axis, start, min(block, size - start)
        probe.narrow(*stretch).copy_(other.narrow(*stretch))
    change = (stage(probes.flatten(1))[1] - output).narrow(output_axis, frame, 1).abs().flatten(1).mean(1)
    felt = (change >= FELT * change.max()).nonzero()[:, 0]
    first, last = starts[int(felt[0])], starts[int(felt[-1])] + block
    return Slide(output_axis, output.shape[output_axis], hop, first - frame * hop, last - first)
