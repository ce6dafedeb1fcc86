"""Repairs that pass the gradient straight through a whole stage (BPDA, Athalye et al. 2018).

A stage's output is often its input, laid out or scaled differently. That linear map then gives the gradient.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor

from unmask.gradients import operations as ops
from unmask.gradients.base import Repair
from unmask.gradients.experiment import Experiment
from unmask.gradients.graph import Graph, first_break, nominated_in
from unmask.gradients.linear_maps import LinearMap, fit_linear_map
from unmask.gradients.operations import Key
from unmask.gradients.repairs.autograd import Detach, NoGrad
from unmask.record import Finding

_PLAIN = {"add", "sub", "rsub", "mul", "div", "neg", "to", "float", "clone", "contiguous", "view", "reshape"}
_PLAIN |= {"flatten", "permute", "transpose", "squeeze", "unsqueeze", "flip", "cpu", "getitem", "normalize"}
_PLAIN |= {"reshape_as", "view_as", "sound_step"}


@dataclass(frozen=True, eq=False, kw_only=True)
class Bypass(Repair):
    """Gives the end of a stage, `key`, the gradient of a linear map of its start. It nominates both kinds below."""

    starts: tuple[Key, ...]  # several where the stage is the body of a loop
    linear_map: LinearMap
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
                while first > 0 and nodes[boundaries[first]].name in ops.PREPARING:
                    first -= 1
                while position + 1 < len(boundaries) and nodes[boundaries[position + 1]].name in ops.CUTS:
                    position += 1
                body = graph.between(boundaries[first], boundaries[position])
                pairs = [(start, end) for end in boundaries[position:][:3] for start in boundaries[first::-1][:3]]
            elif len(body) == 1 and body[0].name in _PLAIN | ops.CUTS:
                continue
            else:
                like_input = fit_linear_map(nodes[0].value, nodes[boundaries[position]].value)
                pairs = [(boundaries[first], boundaries[position])] if like_input else []
            for start, end in pairs:
                if linear_map := fit_linear_map(nodes[start].value, nodes[end].value):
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
        return self.linear_map.slope * self.linear_map.layout(starts[-1]).reshape(tensor.shape)


class Detour(Bypass):
    kind, fault, remedy = "shattered", "a detour outside autograd", "bridge the detour"


class NearIdentity(Bypass):
    kind, fault, remedy = "wrong", "a stage whose slope does not match its effect", "pass straight through the stage"
    approximate = True

    def blamed(self, found: list[Finding], kept: frozenset[Repair], experiment: Experiment) -> list[Finding]:
        """Blames each operation in the stage whose own repair helps; else the stage's last cut; else the stage."""
        instead, before = (kept - {self}).union(self.inside), experiment.before
        helpful = [repair for repair in self.inside if experiment.gain(repair, instead)]
        cuts = [repair for repair in self.inside if isinstance(repair, Detach | NoGrad)]
        kind = "exploding" if before.exploding else "vanishing" if before.missing or before.flat else self.kind
        (about_stage,) = found
        blamed = helpful or cuts[-1:] or [self]
        return [
            repair.finding(about_stage.code, about_stage.message, kind=kind, repair=self.remedy) for repair in blamed
        ]
