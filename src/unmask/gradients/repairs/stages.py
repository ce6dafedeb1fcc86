"""Repairs that pass the gradient straight through a whole stage (BPDA, Athalye et al. 2018).

A stage's output is often its input, laid out or scaled differently. That linear map then gives the gradient.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial

from torch import Tensor
from torch.nn import functional as F

from unmask.gradients import operations as ops
from unmask.gradients.base import Repair
from unmask.gradients.experiment import Experiment
from unmask.gradients.graph import Graph, first_break, nominated_in
from unmask.gradients.operations import Key
from unmask.gradients.repairs.autograd import Detach, NoGrad
from unmask.record import Finding

LEAST_CORRELATION = 0.3  # of a stage's output with its input

_PREPARING = ops.CUTS | {"cpu", "clone", "contiguous"}
_PLAIN = {"add", "sub", "rsub", "mul", "div", "neg", "to", "float", "clone", "contiguous", "view", "reshape"}
_PLAIN |= {"flatten", "permute", "transpose", "squeeze", "unsqueeze", "flip", "cpu", "getitem", "normalize"}
_PLAIN |= {"reshape_as", "view_as", "sound_step"}

Layout = Callable[[Tensor], Tensor]


@dataclass(frozen=True, eq=False, kw_only=True)
class Bypass(Repair):
    """Gives the end of a stage, `key`, the gradient of a linear map of its start. It nominates both kinds below."""

    starts: tuple[Key, ...]  # several where the stage is the body of a loop
    linear_map: tuple[Layout, float]  # a layout and a slope
    inside: list[Repair]  # the candidates among the stage's own operations

    rank = 0

    @classmethod
    def nominate(cls, graph: Graph) -> list["Bypass"]:
        found: dict[Key, Bypass] = {}
        nodes, boundaries, position = graph.nodes, graph.boundaries, 0
        while (position := position + 1) < len(boundaries):
            first, body = position - 1, graph.between(boundaries[position - 1], boundaries[position])
            if detour := any(node.untraced for node in body):
                # A detour takes in the detaches around it. It may change the layout in steps, so try other ends too.
                while first > 0 and nodes[boundaries[first]].name in _PREPARING:
                    first -= 1
                while position + 1 < len(boundaries) and nodes[boundaries[position + 1]].name in ops.CUTS:
                    position += 1
                body = graph.between(boundaries[first], boundaries[position])
                pairs = [(start, end) for end in boundaries[position:][:3] for start in boundaries[first::-1][:3]]
            elif len(body) == 1 and body[0].name in _PLAIN | ops.CUTS:
                continue
            else:
                like_input = _fit_linear_map(nodes[0].value, nodes[boundaries[position]].value)
                pairs = [(boundaries[first], boundaries[position])] if like_input else []
            for start, end in pairs:
                if linear_map := _fit_linear_map(nodes[start].value, nodes[end].value):
                    key = nodes[end].key
                    starts = (*(found[key].starts if key in found else ()), nodes[start].key)
                    kind, place = (Detour, first_break(body)) if detour else (NearIdentity, body[-1].place)
                    found[key] = kind(place, key, starts=starts, linear_map=linear_map, inside=nominated_in(body))
                    break
        return list(found.values())

    def tensors(self) -> set[Key]:
        return {self.key, *self.starts}

    def for_tensor(self, key: Key, tensor: Tensor, recorded: Mapping[Key, Tensor]) -> Tensor | None:
        starts = [value for start, value in recorded.items() if key == self.key and start in self.starts]
        if not starts or len(starts[-1]) != len(tensor):
            return None
        layout, slope = self.linear_map
        return slope * layout(starts[-1]).reshape(tensor.shape)


class Detour(Bypass):
    kind, fault, remedy = "shattered", "a detour outside autograd", "bridge the detour"


class NearIdentity(Bypass):
    kind, fault, remedy = "wrong", "a stage whose slope does not match its effect", "pass straight through the stage"
    approximate = True

    def findings(self, gain: float, masking: bool, kept: frozenset[Repair], experiment: Experiment) -> list[Finding]:
        """Blames each operation in the stage whose own repair helps; else the stage's last cut; else the stage."""
        instead, before = (kept - {self}).union(self.inside), experiment.before
        helpful = [repair for repair in self.inside if experiment.gain(repair, instead)]
        cuts = [repair for repair in self.inside if isinstance(repair, Detach | NoGrad)]
        kind = "exploding" if before.exploding else "vanishing" if before.missing or before.flat else self.kind
        (found,) = super().findings(gain, masking, kept, experiment)
        blamed = helpful or cuts[-1:] or [self]
        return [repair.place.finding(found.code, found.message, kind=kind, repair=self.remedy) for repair in blamed]


def _fit_linear_map(source: Tensor | None, result: Tensor | None) -> tuple[Layout, float] | None:
    """The layout and slope that best turn the rows of `source` into those of `result`, or None if none comes close."""
    if source is None or result is None or len(source) != len(result):
        return None
    source, wanted = source.nan_to_num(0, 0, 0), _centred(result.nan_to_num(0, 0, 0))
    best, best_correlation = None, -math.inf
    for layout in _layouts(source.shape[1:], result.shape[1:]):
        offered = _centred(layout(source))
        product, square = float(offered @ wanted), float(offered @ offered)
        correlation = abs(product) / max(math.sqrt(square * float(wanted @ wanted)), 1e-300)
        if square > 0 and correlation > best_correlation + 1e-6:
            best, best_correlation = (layout, product / square), correlation
    return best if best_correlation >= LEAST_CORRELATION else None


def _centred(values: Tensor) -> Tensor:
    flat = values.reshape(-1).double()
    return flat - flat.mean()


def _layouts(source: tuple[int, ...], result: tuple[int, ...]) -> Iterator[Layout]:
    given, wanted = math.prod(source), math.prod(result)
    if given == wanted:
        sizes = [size for size in source if size > 1] or [1]
        axes = range(1, len(sizes) + 1) if len(sizes) <= 3 else range(0)
        for order in itertools.permutations(axes):
            for count in range(len(axes) + 1):
                yield from (partial(_transposed, sizes, order, flips) for flips in itertools.combinations(axes, count))
    elif wanted % given == 0:  # each value became several, as in a thermometer code
        for leading in {1, source[0] if source else 1, given}:
            yield partial(_repeated, leading, wanted // given)
    if len(source) == len(result) == 3 and source != result:
        for channels_last in (False, True):
            channels, *plane = (result[2], *result[:2]) if channels_last else result
            if channels in (1, source[0]) or source[0] == 1:
                yield partial(_resized, channels, plane, channels_last)


def _transposed(sizes: list[int], order: tuple[int, ...], flips: tuple[int, ...], x: Tensor) -> Tensor:
    return x.reshape(len(x), *sizes).flip(flips).permute(0, *order) if order else x


def _repeated(leading: int, times: int, x: Tensor) -> Tensor:
    return x.reshape(len(x), leading, 1, -1).expand(-1, -1, times, -1)


def _resized(channels: int, plane: list[int], channels_last: bool, x: Tensor) -> Tensor:
    x = x if x.shape[1] == channels else x.mean(1, keepdim=True).expand(-1, channels, -1, -1)
    resized: Tensor = F.interpolate(x.float(), plane, mode="bilinear", antialias=True)
    return resized.permute(0, 2, 3, 1) if channels_last else resized
