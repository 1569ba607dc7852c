"""Measures what each quantized layer loses on its own, so that a user knows which to keep in float."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxshift.graph.build import Builder
from onnxshift.graph.edit import prune
from onnxshift.graph.read import is_op
from onnxshift.graph.save import runnable
from onnxshift.library import register
from onnxshift.measure.runtime import open_session, quiet_options, runtime_errors
from onnxshift.quantization._pipeline import Rounded, finish
from onnxshift.quantization._standard import Progress
from onnxshift.rewrite.quantized.rounding import QUANTIZE, read_rounding
from onnxshift.samples import Sample


@dataclass(frozen=True)
class Loss:
    """`error` is the relative L2 error of the layer's output when all that comes before it is exact."""

    name: str
    op_type: str
    error: float


def layer_losses(
    rounded: Rounded, samples: Sequence[Sample], progress: Progress = lambda done, total: None
) -> list[Loss]:
    """The largest comes first. Call it before `finish`, which uses `rounded` up."""
    model, names = _side_by_side(rounded)
    sums = np.zeros((len(names), 2))
    with runnable(model) as source:
        session = open_session(source, register(quiet_options()))
        for done, sample in enumerate(samples, 1):
            with runtime_errors(f"the model fails on {sample.name}"):
                sums += np.reshape(session.run(None, sample.feeds()), sums.shape)
            progress(done, len(samples))
    errors: dict[str, float] = {}
    for name, (lost, whole) in zip(names, sums, strict=True):
        errors[name] = max(errors.get(name, 0), math.sqrt(lost / (whole or 1)))
    return sorted((Loss(name, rounded.layers[name], e) for name, e in errors.items()), key=lambda x: -x.error)


def _side_by_side(rounded: Rounded) -> tuple[ir.Model, list[str]]:
    """The float model, with each quantized layer beside its float twin and reading the same tensors.

    For each name, it has two outputs: the sum of the squared errors, and that of the squared values.
    """
    model, source = rounded.original.clone(), rounded.model.graph.clone()
    graph = model.graph
    exact = {value.name: value for value in (*graph.inputs, *(y for node in graph for y in node.outputs))}
    for node in graph:  # A name says which nodes `finish` converts.
        node.name = None
    nodes, weights = list(source), list(source.initializers.values())
    source.outputs.clear()
    source.initializers.clear()
    source.remove(nodes)
    graph.extend(nodes)
    for weight in weights:
        weight.name = f"{weight.name}/rounded"
        graph.register_initializer(weight)
    for value in source.inputs:
        value.replace_all_uses_with(exact[value.name])

    build, names, sums = Builder(graph), [], []
    for node, y in [(each, y) for each in nodes for y in each.outputs if y.name in exact]:
        if (twin := exact[y.name]).producer() is None or is_op(node, "DequantizeLinear"):
            continue
        rounders = [reader for reader in y.consumers() if is_op(reader, QUANTIZE)]
        y.replace_all_uses_with(twin)
        if node.name in rounded.layers:
            if rounders:
                rounding = read_rounding(rounders[0])
                y = rounding.dequantize(build, rounding.quantize(build, y))
            names.append(str(node.name))
            sums += [build.op("ReduceSumSquare", x, keepdims=0) for x in (build.op("Sub", y, twin), twin)]
    outputs = list(graph.outputs)
    graph.outputs[:] = sums
    for value in outputs:
        prune(value)
    for value in sums:
        value.dtype = ir.DataType.FLOAT
    return finish(dataclasses.replace(rounded, model=model, seams=set())), names
