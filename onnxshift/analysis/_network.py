"""A model that takes one image, opened so that its inner values can be read."""

import os
from collections.abc import Iterable, Sequence

import numpy as np
import onnx_ir as ir
import onnxruntime

import onnxshift
from onnxshift import opset
from onnxshift.graph.load import ModelSource, load_model
from onnxshift.graph.read import reads
from onnxshift.graph.save import runnable
from onnxshift.measure.runtime import open_session, quiet_options, runtime_errors
from onnxshift.rewrite import optimize_ir
from onnxshift.samples.image_input import ImageInput
from onnxshift.samples.images import Preprocessing


class Network(ImageInput):
    """The optimized model, so that every dialect's layers are single nodes, and the input that it takes.

    What depends on any other input is left out, as no value for one could be trusted.
    """

    def __init__(self, source: ModelSource, preprocessing: Preprocessing | None = None) -> None:
        self.model = load_model(source)
        optimize_ir(self.model)
        opset.complete(self.model)
        name = os.fspath(source) if isinstance(source, str | os.PathLike) else "the model"
        super().__init__(self.model, preprocessing, name)
        self._output_names = [value.name for value in self.model.graph.outputs]
        remove_with_dependents(self.model.graph, self.other_inputs)

    def describe_outputs(self) -> str:
        """For a message: which outputs can be measured, and what the others lack."""
        kept = [value.name for value in self.model.graph.outputs]
        parts = [f"it has {', '.join(map(repr, kept))}"] if kept else []
        if lost := [name for name in self._output_names if name not in kept]:
            others = ", ".join(repr(value.name) for value in self.other_inputs)
            parts.append(f"{', '.join(map(repr, lost))} cannot be computed without {others}")
        return "; ".join(parts)

    def shapes(self, values: Iterable[ir.Value]) -> dict[ir.Value, tuple[int, ...]]:
        """The shape that each value has in a real run."""
        nodes = {value: ir.node("Shape", [value]) for value in values}
        graph = self.model.graph
        graph.extend(nodes.values())
        try:
            probe = Probe(self, [node.outputs[0] for node in nodes.values()], is_run_once=True)
            shapes = probe(np.zeros((*self.size, 3)))
        finally:
            graph.remove(nodes.values(), safe=True)
        return {value: tuple(shape.tolist()) for value, shape in zip(nodes, shapes, strict=True)}


def remove_with_dependents(graph: ir.Graph, inputs: list[ir.Value]) -> None:
    lost, nodes = set(inputs), []
    for node in graph:
        if not lost.isdisjoint(reads(node)):
            lost.update(node.outputs)
            nodes.append(node)
    for values in (graph.inputs, graph.outputs):
        values[:] = [value for value in values if value not in lost]
    graph.remove(nodes)


def ancestors(value: ir.Value | None) -> set[ir.Node]:
    """The nodes whose results, and not only their shapes, go into `value`."""
    found: set[ir.Node] = set()
    pending = [value]
    while pending:
        value = pending.pop()
        if value is not None and (node := value.producer()) is not None and node not in found:
            found.add(node)
            pending += reads(node) if node.op_type != "Shape" else ()
    return found


class Probe:
    """A session that returns chosen values of the main graph."""

    def __init__(self, network: Network, values: Sequence[ir.Value], is_run_once: bool = False) -> None:
        self._network = network
        options = onnxshift.register(quiet_options())
        # Analysis between runs needs the cores too.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        if is_run_once:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        outputs = network.model.graph.outputs
        declared = list(outputs)
        outputs[:] = dict.fromkeys(values)
        try:
            with (
                runnable(network.model) as source,
                runtime_errors(f"ONNX Runtime cannot load {network.name}"),
            ):
                self._session = open_session(source, options)
        finally:
            outputs[:] = declared
        self._names = [value.name for value in values]  # Saving has settled them.

    def __call__(self, pixels: np.ndarray) -> list[np.ndarray]:
        network = self._network
        height, width = network.size
        with runtime_errors(f"{network.name} cannot run on a {height}x{width} image"):
            return self._session.run(self._names, network.feeds(pixels))
