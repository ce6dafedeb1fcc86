"""ONNX files. ONNX Runtime gives every answer that counts; a graph converted to torch gives gradients, if it can."""

import hashlib
import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from unmask.data.npz import Array
from unmask.errors import InputError, first_line, imported
from unmask.models.exported import in_batches, reshaped
from unmask.targets.estimators import with_top_class
from unmask.targets.placeholder import Placeholder
from unmask.targets.traits import Traits

_TYPES = {"tensor(float)": torch.float32, "tensor(double)": torch.float64, "tensor(float16)": torch.float16}
CONVERTIBLE_OPSET = 17


class Runtime:
    """An ONNX model, run by ONNX Runtime on the CPU."""

    def __init__(self, path: Path, digest: str) -> None:
        runtime = imported("onnxruntime", "onnx")
        options = runtime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 4
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # it shares the cores with torch
        self.session = runtime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])
        inputs = self.session.get_inputs()
        if len(inputs) != 1 or inputs[0].type not in _TYPES or len(inputs[0].shape) < 2:
            found = ", ".join(f"{entry.name} ({entry.type} of shape {entry.shape})" for entry in inputs)
            raise InputError(
                f"{path} takes {found}: give a graph that takes one batch of floats, or call it in a function"
            )
        self.input, self.dtype = inputs[0].name, _TYPES[inputs[0].type]
        self.outputs = [entry.name for entry in self.session.get_outputs()]
        self.batch, *self.shape = (size if isinstance(size, int) and size > 0 else None for size in inputs[0].shape)
        self.traits = Traits(digest=partial(str, digest))
        self.classes_: list[Any] | None = None
        self.label: str | None = None  # the output that decides, where the scores only guide
        self._read_as_estimator()

    def without_gradients(self, reason: str) -> "Runtime":
        """Record in its traits why the graph gives no gradients."""
        self.traits = replace(self.traits, no_gradients=reason)
        return self

    def __deepcopy__(self, memo: object) -> "Runtime":
        return self

    def predict(self, x: Array) -> Any:
        return self.answer(torch.from_numpy(x))

    def answer(self, x: Tensor) -> Any:
        inputs = reshaped(x.detach().to("cpu", self.dtype), self.shape)
        return self.named(in_batches(self._run, inputs, self.batch or 1, self.batch))

    def named(self, outputs: Any) -> Any:
        outputs = outputs if isinstance(outputs, list | tuple) else [outputs]
        return outputs[0] if len(outputs) == 1 else dict(zip(self.outputs, outputs, strict=True))

    def probe(self, rows: int) -> Tensor:
        return torch.rand(rows, *(size or 64 for size in self.shape), generator=torch.Generator().manual_seed(0))

    def _run(self, x: Tensor) -> list[Any]:
        feed = {self.input: x.contiguous().numpy()}
        if self.label is None:
            return [_as_values(output) for output in self.session.run(self.outputs, feed)]
        answer, *outputs = self.session.run([self.label, *self.outputs], feed)
        labels, scores = np.ravel(answer).tolist(), np.asarray(_as_values(outputs[0]))
        known = {str(name): at for at, name in enumerate(self.classes_ or range(max(2, scores[0].size)))}
        if unscored := [label for label in labels if str(label) not in known]:
            raise InputError(f"the graph's label {unscored[0]!r} has no score: audit a function that returns labels")
        columns = np.array([known[str(label)] for label in labels])
        sum_to_one = bool((scores >= 0).all() and np.allclose(scores.reshape(len(x), -1).sum(1), 1, atol=1e-2))
        return [torch.from_numpy(with_top_class(scores, columns, probabilities=sum_to_one))]

    def _read_as_estimator(self) -> None:
        """Recognise a graph that gives a label and scores. The label decides; the scores guide if they mostly agree."""
        if len(self.outputs) != 2 or "label" not in self.outputs[0]:
            return
        labels, scores = self.session.run(None, {self.input: self.probe(self.batch or 32).to(self.dtype).numpy()})
        self.classes_ = list(scores[0]) if isinstance(scores, list) else None
        columns = np.asarray(_as_values(scores)).reshape(len(labels), -1).argmax(1)
        decided = np.array(self.classes_)[columns] if self.classes_ else columns
        agree = np.mean(decided.astype(str) == np.ravel(labels).astype(str)) >= 0.9
        self.label, self.outputs = (self.outputs[0], self.outputs[1:]) if agree else (None, self.outputs[:1])


class Differentiable(nn.Module):
    """An ONNX model whose torch conversion runs for gradients and for proofs, and never for the judge."""

    def __init__(self, runtime: Runtime, graph: nn.Module, batch: int | None) -> None:
        super().__init__()
        self.runtime, self.graph, self.batch, self.traits = runtime, graph, batch, runtime.traits
        self.classes_ = runtime.classes_

    def forward(self, x: Tensor) -> Any:
        if not torch.is_grad_enabled() and not isinstance(x, Placeholder):
            return self.runtime.answer(x)
        inputs = reshaped(x.to(self.runtime.dtype), self.runtime.shape)
        outputs = in_batches(self.graph, inputs, self.batch or 1, self.batch)
        several = isinstance(outputs, list | tuple)
        return self.runtime.named(outputs[-len(self.runtime.outputs) :] if several else outputs)


def from_onnx(path: Path) -> Runtime | Differentiable:
    model = imported("onnx", "onnx").load(str(path))
    runtime = Runtime(path, hashlib.sha256(model.SerializeToString()).hexdigest())
    convert, faults = imported("onnx2torch", "onnx").convert, []
    for variant in _variants(model, runtime.batch):
        for batch in dict.fromkeys([None, runtime.batch]):
            try:
                with warnings.catch_warnings(action="ignore"):
                    return _checked(Differentiable(runtime, convert(variant).eval(), batch))
            except Exception as error:
                faults.append(first_line(error))
    return runtime.without_gradients(f"its graph could not be converted to torch ({faults[0]})")


def _variants(model: Any, batch: int | None) -> Iterator[Any]:
    """Yield versions of the ONNX model to convert to torch, the likeliest to succeed first."""
    onnx, versions = imported("onnx", "onnx"), [model]
    with suppress(Exception):
        versions.append(onnx.version_converter.convert_version(_plain_reshapes(model, None), CONVERTIBLE_OPSET))
    for size in dict.fromkeys([batch, None]):
        yield from (_plain_reshapes(version, size) for version in versions)


def _plain_reshapes(model: Any, batch: int | None) -> Any:
    """A copy of an ONNX model whose reshapes keep the size of the batch, where they had it written in."""
    onnx = imported("onnx", "onnx")
    (copy := type(model)()).CopyFrom(model)
    constants = {tensor.name: tensor for tensor in copy.graph.initializer}
    constants |= {node.output[0]: node.attribute[0].t for node in copy.graph.node if node.op_type == "Constant"}
    for node in (node for node in copy.graph.node if node.op_type == "Reshape" and len(node.input) > 1):
        node.ClearField("attribute")  # allowzero, which the converter refuses and a classifier does not need
        if (tensor := constants.get(node.input[1])) is not None and tensor.dims:
            shape = onnx.numpy_helper.to_array(tensor).copy()
            if shape[0] == batch:
                shape[0] = 0 if -1 in shape else -1
                tensor.CopyFrom(onnx.numpy_helper.from_array(shape, tensor.name))
    return copy


def _checked(model: Differentiable) -> Differentiable:
    x = model.runtime.probe(3)
    with torch.inference_mode(False), torch.enable_grad():
        converted = model(x)
    tolerance = 2e-2 if model.runtime.dtype == torch.float16 else 1e-3
    expected = model.runtime.answer(x)
    for ours, theirs in zip(tree_leaves(converted), tree_leaves(expected), strict=True):
        if ours.shape != theirs.shape or (ours - theirs).abs().max() > tolerance * theirs.abs().max():
            raise ValueError("its answers differ from those of ONNX Runtime")
    return model


def _as_values(output: Any) -> Any:
    """A graph's output as a tensor, also from the dict of probabilities a row that scikit-learn's converter gives."""
    values = np.array([list(row.values()) for row in output]) if isinstance(output, list) else output
    return torch.from_numpy(values) if values.dtype.kind in "biuf" else values
