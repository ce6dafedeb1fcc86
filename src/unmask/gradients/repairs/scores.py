"""Repairs for scores that are too flat or too large to guide an attack."""

from dataclasses import replace

from unmask.checks.places import Place
from unmask.gradients import operations as ops
from unmask.gradients.base import Readout, Repair
from unmask.gradients.experiment import Experiment, Solution
from unmask.gradients.graph import Graph, first_break
from unmask.gradients.repairs.elementwise import Saturation
from unmask.targets.outputs import Form, Reader

UNDERFLOW = 100  # past this margin, the float32 gradient of cross-entropy is zero


class EarlyScores(Readout):
    kind, fault, remedy = "vanishing", "a last stage that flattens the scores", "read the scores before it"

    @classmethod
    def nominate(cls, graph: Graph) -> list[Repair]:
        """Returns a readout, earliest first, for each boundary whose values decide as the output does."""
        target, nodes, final, found = graph.case.target, graph.nodes, graph.trace.scores, list[Repair]()
        if not target.criterion.goes_by_order:  # values before a last stage are not those that are judged
            return []
        labels_only, classes = target.reader.form == "labels", int(graph.case.labels.max()) + 1
        for start, end in reversed(graph.stages):
            if end == graph.output and nodes[end].parents == [start] and not nodes[start].untraced:
                continue  # the output itself, before the copy that `returned` makes
            if nodes[start].name in ops.CUTS:
                continue
            values = nodes[start].value
            if values is None or len(values) != len(final) or sum(size > 1 for size in values.shape[1:]) > 1:
                break
            flat = values.reshape(len(values), -1)
            sums_to_one = flat.shape[1] == 1 or bool(((flat.sum(1) - 1).abs() < 1e-3).all())
            form: Form = "probabilities" if sums_to_one and ((flat >= 0) & (flat <= 1)).all() else "logits"
            scores = Reader(form).read(flat, flat)
            scores = target.criterion.decision_scores(scores) if scores.shape[1] == final.shape[1] else scores
            fits = scores.shape[1] >= classes if labels_only else scores.shape[1] == final.shape[1]
            chosen = target.criterion.answer(scores)[:, None].clamp(max=final.shape[1] - 1)
            agrees = final.gather(1, chosen)[:, 0] == final.amax(1)
            if target.abstains:  # the labels' last two columns are for the classes without a name, and for rejection
                agrees |= (final[:, -1] > 0) | ((final[:, -2] > 0) & (chosen[:, 0] >= final.shape[1] - 2))
            agreement = agrees.float().mean()
            if fits and agreement >= (0.7 if target.random else 1) and start > 0:
                place, gap = first_break(graph.between(start, end)), target.criterion.typical_gap(scores)
                found.insert(0, cls(place, nodes[start].key, position=start, gap=gap, form=form))
            elif flat.shape[1] > 1:
                break
        return found


class LargeScores(Repair):
    """Reports scores on which a stock attack's loss underflows. Our attacks use the margin, so nothing changes."""

    kind, fault = "vanishing", "scores so large that cross-entropy has no gradient"
    remedy = "use the margin as the loss"
    evidence = f"at least a quarter of the sampled rows have a margin above {UNDERFLOW}"

    @classmethod
    def wrap(cls, solution: Solution, experiment: Experiment) -> Solution:
        sample = experiment.sample
        if any(isinstance(repair, Readout | Saturation) for repair in solution.gains):
            return solution
        if not experiment.target.criterion.has_classes:
            return solution
        if sample.glance and (sample.margins_at_start < UNDERFLOW / 2).all():  # those points are near the rows
            return solution
        if (sample.margins(experiment.target.scores(sample.x)) > UNDERFLOW).float().mean() < 0.25:
            return solution
        small = [readout.place for readout in experiment.readouts if readout.gap < UNDERFLOW / 2]
        return replace(solution, gains=solution.gains | {cls(small[-1] if small else Place()): 1.0})
