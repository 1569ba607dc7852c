"""A model that takes one image, opened so that its inner values can be read."""

import os
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import onnx_ir as ir
import onnxruntime

import onnxshift
from onnxshift import opset
from onnxshift.analysis._images import Preprocessing
from onnxshift.errors import OnnxShiftError
from onnxshift.graph.load import ModelSource, load_model
from onnxshift.graph.read import static_dim, subgraphs
from onnxshift.graph.save import runnable
from onnxshift.measure.runtime import open_session, quiet_options, runtime_errors
from onnxshift.rewrite import optimize_ir

_DEFAULT_SIZE = (224, 224)


class Network:
    """The optimized model, so that every dialect's layers are single nodes, and the input that it takes.

    What depends on any other input is left out, as no value for one could be trusted.
    """

    def __init__(self, source: ModelSource, preprocessing: Preprocessing | None = None) -> None:
        self.name = os.fspath(source) if isinstance(source, str | os.PathLike) else "the model"
        self.model = load_model(source)
        optimize_ir(self.model)
        opset.complete(self.model)
        self.preprocessing = preprocessing or Preprocessing()
        inputs = [value for value in self.model.graph.inputs if not value.is_initializer()]
        self.input = image = self._choose_image(inputs)
        self._other_inputs = [value for value in inputs if value is not image]
        self._output_names = [value.name for value in self.model.graph.outputs]
        _remove_with_dependents(self.model.graph, self._other_inputs)

        assert image.dtype is not None
        self.dtype = image.dtype.numpy()
        self.batch, self._channels, height, width = self._dims(image)
        self.axes = (1, 2) if self._is_channels_last(image) or _is_unbatched(image) else (2, 3)
        wanted = self.preprocessing.size or _DEFAULT_SIZE
        self.size = (height or wanted[0], width or wanted[1])
        if self.preprocessing.size and self.size != tuple(wanted):
            raise OnnxShiftError(f"{self.name} has a fixed size: its input has shape {image.shape}")

    def _choose_image(self, inputs: list[ir.Value]) -> ir.Value:
        causes = {value: self._why_no_image(value) for value in inputs}
        images = [value for value in inputs if causes[value] is None]
        images = [value for value in images if self._dims(value)[1] == 3] or images  # The rest are masks.
        if len(images) > 1:
            names = ", ".join(repr(value.name) for value in images)
            raise OnnxShiftError(f"{self.name} takes {len(images)} images ({names}), not one")
        if not images:
            cause = "; ".join(f"its input {value.name!r} {causes[value]}" for value in inputs)
            raise OnnxShiftError(f"{self.name} does not take an image: {cause or 'it has no input'}")
        return images[0]

    def _why_no_image(self, value: ir.Value) -> str | None:
        if not isinstance(value.type, ir.TensorType) or value.type.dtype.numpy().kind not in "fiu":
            return f"is of type {value.type}"
        if value.shape is not None and len(value.shape) != 4 and not _is_unbatched(value):
            return f"has shape {value.shape}, not 4 axes"
        return None if self._dims(value)[1] in (1, 3) else f"has shape {value.shape}, not 1 or 3 channels"

    def _is_channels_last(self, image: ir.Value) -> bool:
        if _is_unbatched(image):
            return False
        if self.preprocessing.layout:
            return self.preprocessing.layout == "nhwc"
        return static_dim(image, 3) in (1, 3) and static_dim(image, 1) not in (1, 3)

    def _dims(self, image: ir.Value) -> tuple[int, int, int | None, int | None]:
        """The batch, channels, height and width."""
        axes = (-4, -1, -3, -2) if self._is_channels_last(image) else (-4, -3, -2, -1)
        batch, channels, height, width = (static_dim(image, axis) for axis in axes)
        return batch or 1, channels or 3, height, width

    def describe_outputs(self) -> str:
        """For a message: which outputs can be measured, and what the others lack."""
        kept = [value.name for value in self.model.graph.outputs]
        parts = [f"it has {', '.join(map(repr, kept))}"] if kept else []
        if lost := [name for name in self._output_names if name not in kept]:
            others = ", ".join(repr(value.name) for value in self._other_inputs)
            parts.append(f"{', '.join(map(repr, lost))} cannot be computed without {others}")
        return "; ".join(parts)

    def feed(self, pixels: np.ndarray) -> np.ndarray:
        """The input for `[H, W, 3]` pixels from 0 to 1. A fixed batch is filled with copies."""
        values = self.preprocessing.apply(pixels, self._channels, self.dtype)
        values = values if self._is_channels_last(self.input) else values.transpose(2, 0, 1)
        batch = np.stack([values] * self.batch)
        return batch[0] if _is_unbatched(self.input) else batch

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


def _is_unbatched(image: ir.Value) -> bool:
    """torchvision's and Detectron2's detectors take `[3, H, W]`."""
    return image.shape is not None and len(image.shape) == 3 and static_dim(image, 0) == 3


def _remove_with_dependents(graph: ir.Graph, inputs: list[ir.Value]) -> None:
    lost, nodes = set(inputs), []
    for node in graph:
        if not lost.isdisjoint(reads(node)):
            lost.update(node.outputs)
            nodes.append(node)
    for values in (graph.inputs, graph.outputs):
        values[:] = [value for value in values if value not in lost]
    graph.remove(nodes)


def reads(node: ir.Node) -> Iterator[ir.Value]:
    """The node's inputs, and those of the nodes in its subgraphs."""
    yield from (value for value in node.inputs if value is not None)
    for graph in subgraphs(node):
        for inner in graph:
            yield from reads(inner)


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
            return self._session.run(self._names, {network.input.name: network.feed(pixels)})
