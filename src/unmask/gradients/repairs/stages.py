"""Repairs that pass the gradient straight through a whole stage (BPDA, Athalye et al. 2018)."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from torch import Tensor

from unmask.checks.symptoms import Symptoms
from unmask.gradients import operations as ops
from unmask.gradients.alignment import Alignment, align
from unmask.gradients.base import Repair
from unmask.gradients.experiment import Experiment
from unmask.gradients.graph import Graph, first_break, nominated_in
from unmask.gradients.operations import Key
from unmask.gradients.repairs.autograd import Detach, NoGrad
from unmask.record import Finding

_PREPARING = ops.CUTS | {"cpu", "clone", "contiguous"}
_PLAIN = {"add", "sub", "rsub", "mul", "div", "neg", "to", "float", "clone", "contiguous", "view", "reshape"}
_PLAIN |= {"flatten", "permute", "transpose", "squeeze", "unsqueeze", "flip", "cpu", "getitem", "normalize"}
_PLAIN |= {"reshape_as", "view_as", "sound_step"}


@dataclass(frozen=True, eq=False, kw_only=True)
class Bypass(Repair):
    """Gives the end of a stage, `key`, the gradient of a linear map of its start. It nominates both kinds below."""

    starts: tuple[Key, ...]  # several where the stage is the body of a loop
    alignment: Alignment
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
                like_input = align(nodes[0].value, nodes[boundaries[position]].value)
                pairs = [(boundaries[first], boundaries[position])] if like_input else []
            for start, end in pairs:
                if alignment := align(nodes[start].value, nodes[end].value):
                    key = nodes[end].key
                    starts = (*(found[key].starts if key in found else ()), nodes[start].key)
                    kind, place = (Detour, first_break(body)) if detour else (NearIdentity, body[-1].place)
                    found[key] = kind(place, key, starts=starts, alignment=alignment, inside=nominated_in(body))
                    break
        return list(found.values())

    def tensors(self) -> set[Key]:
        return {self.key, *self.starts}

    def for_tensor(self, key: Key, tensor: Tensor, recorded: Mapping[Key, Tensor]) -> Tensor | None:
        starts = [value for start, value in recorded.items() if key == self.key and start in self.starts]
        return self.alignment(starts[-1]) if starts and len(starts[-1]) == len(tensor) else None


class Detour(Bypass):
    kind, fault, remedy = "shattered", "a detour outside autograd", "bridge the detour"


class NearIdentity(Bypass):
    kind, fault, remedy = "wrong", "a stage whose slope does not match its effect", "pass straight through the stage"
    approximate = True

    def blamed(self, kept: frozenset[Repair], experiment: Experiment) -> list[Repair]:
        """The operations in the stage whose own repair does some of its work; else its last cut; else the stage."""
        instead = (kept - {self}).union(self.inside)
        helpful = [repair for repair in self.inside if experiment.gain(repair, instead)]
        cuts = [repair for repair in self.inside if isinstance(repair, Detach | NoGrad)]
        return [replace(self, place=repair.place) for repair in helpful or cuts[-1:] or [self]]

    def finding(self, gain: float, before: Symptoms, *, masking: bool) -> Finding:
        kind = "exploding" if before.exploding else "vanishing" if before.missing or before.flat else self.kind
        return super().finding(gain, before, masking=masking).model_copy(update={"kind": kind})
