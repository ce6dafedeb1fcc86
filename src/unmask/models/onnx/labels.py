"""Read from a classifier's graph which output is its label, and which class each of its scores stands for."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from unmask.errors import imported

_PASSING = ("Identity", "Cast", "Reshape", "Squeeze", "Unsqueeze", "Flatten")
_LOOKUPS = ("ArrayFeatureExtractor", "Gather")  # their first input is the table
_CLASS_LIST = "class_labels"  # a further output that skl2onnx can write


def label_and_scores(graph: Any, outputs: Sequence[Any]) -> tuple[str, str] | None:
    """The names of the two outputs, if the graph gives a label beside its scores. `outputs` are ONNX Runtime's."""
    outputs = [output for output in outputs if output.name != _CLASS_LIST]
    if len(outputs) != 2:
        return None
    if "label" in outputs[0].name:
        return outputs[0].name, outputs[1].name
    for label, scores in (outputs, outputs[::-1]):
        is_label = re.match(r"tensor\((u?int|bool|string)", label.type) and re.search("label|pred|class", label.name)
        if is_label and re.search("float|double", scores.type) and not _is_top_score(graph, label.name, scores.name):
            return label.name, scores.name
    return None


def listed_classes(graph: Any, label: str, scores: str) -> list[Any] | None:
    """The class of each score, as the nodes that make the label or the scores list them."""
    onnx = imported("onnx", "onnx")
    constants = {tensor.name: tensor for tensor in graph.initializer}
    constants |= {node.output[0]: node.attribute[0].t for node in graph.node if node.op_type == "Constant"}
    for node in [*_makers(graph, scores), *_makers(graph, label)]:
        for attribute in node.attribute:
            if attribute.name.startswith("classlabels"):
                names = [*attribute.ints, *(name.decode() for name in attribute.strings)]
                return sorted(names) if node.op_type == "ZipMap" else names  # ONNX Runtime sorts a map
    last = [*_makers(graph, label)][-1:]
    if last and last[0].op_type in _LOOKUPS and last[0].input[0] in constants:
        table: list[Any] = onnx.numpy_helper.to_array(constants[last[0].input[0]]).ravel().tolist()
        return table if len(set(table)) == len(table) else None
    return None


def _is_top_score(graph: Any, label: str, scores: str) -> bool:
    """Whether the label only repeats which score is the highest, so that the scores alone tell the answer."""
    sources = {scores, *(node.input[0] for node in _makers(graph, scores) if "Softmax" in node.op_type)}
    return any(node.op_type == "ArgMax" and node.input[0] in sources for node in _makers(graph, label))


def _makers(graph: Any, value: str) -> Iterator[Any]:
    """The nodes that pass this value on, last first, back to the one that computes it."""
    for node in reversed(graph.node):
        if value in node.output:
            yield node
            if node.op_type not in _PASSING:
                return
            value = node.input[0]
