"""A model that takes one image, opened so that its inner values can be read."""

import os
from collections.abc import Iterable, Sequence

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import NameFixPass

import onnxshift
from onnxshift._errors import OnnxShiftError
from onnxshift._files import ModelSource, runnable
from onnxshift._measure.runtime import quiet_options, runtime_errors
from onnxshift.analysis._images import Preprocessing
from onnxshift.rewrite import optimize_with_report
from onnxshift.rewrite.constants import static_dim

_DEFAULT_SIZE = (224, 224)


class Network:
    """The optimized model, so that every dialect's layers are single nodes, and the input that it takes."""

    def __init__(self, source: ModelSource, preprocessing: Preprocessing | None = None) -> None:
        self.name = os.fspath(source) if isinstance(source, str | os.PathLike) else "the model"
        self.model = optimize_with_report(source)[0]
        self.preprocessing = preprocessing or Preprocessing()
        inputs = [value for value in self.model.graph.inputs if not value.is_initializer()]
        if len(inputs) != 1:
            names = ", ".join(repr(value.name) for value in inputs)
            raise self._takes_no_image(f"it has {len(inputs)} inputs ({names}), not one")
        self.input = image = inputs[0]
        if not isinstance(image.type, ir.TensorType) or image.type.dtype.numpy().kind not in "fiu":
            raise self._takes_no_image(f"its input {image.name!r} is of type {image.type}")
        self._dtype = image.type.dtype.numpy()
        if image.shape is not None and len(image.shape) != 4:
            raise self._takes_no_image(f"its input {image.name!r} has shape {image.shape}, not 4 axes")
        batch, *dims = (static_dim(image, axis) or None for axis in range(4))
        layout = self.preprocessing.layout
        self.channels_last = layout == "nhwc" if layout else dims[2] in (1, 3) and dims[0] not in (1, 3)
        self._batch, self._channels = batch or 1, dims.pop(2 if self.channels_last else 0) or 3
        if self._channels not in (1, 3):
            raise self._takes_no_image(
                f"its input {image.name!r} has shape {image.shape}, not 1 or 3 channels"
            )
        wanted = self.preprocessing.size or _DEFAULT_SIZE
        self.size = (dims[0] or wanted[0], dims[1] or wanted[1])
        if self.preprocessing.size and self.size != tuple(wanted):
            raise OnnxShiftError(f"{self.name} has a fixed size: its input has shape {image.shape}")

    def _takes_no_image(self, cause: str) -> OnnxShiftError:
        return OnnxShiftError(f"{self.name} does not take an image: {cause}")

    def feed(self, pixels: np.ndarray) -> np.ndarray:
        """The input for `[H, W, 3]` pixels from 0 to 1. A fixed batch is filled with copies."""
        values = self.preprocessing.apply(pixels, self._channels, self._dtype)
        return np.stack([values if self.channels_last else values.transpose(2, 0, 1)] * self._batch)

    def shapes(self, values: Iterable[ir.Value]) -> dict[ir.Value, tuple[int, ...]]:
        """The shape that each value has in a real run."""
        nodes = {value: ir.node("Shape", [value]) for value in values}
        graph = self.model.graph
        graph.extend(nodes.values())
        NameFixPass()(self.model)
        try:
            # Without the model's own outputs, the runtime would fold the shapes and run nothing.
            probe = Probe(self, [*(node.outputs[0] for node in nodes.values()), *graph.outputs])
            shapes = probe(np.zeros((*self.size, 3)))[: len(nodes)]
        finally:
            graph.remove(nodes.values(), safe=True)
        return {value: tuple(shape.tolist()) for value, shape in zip(nodes, shapes, strict=True)}


class Probe:
    """A session that returns chosen values of the main graph."""

    def __init__(self, network: Network, values: Sequence[ir.Value]) -> None:
        self._network, self._names = network, [value.name for value in values]
        outputs = network.model.graph.outputs
        declared = list(outputs)
        outputs[:] = dict.fromkeys(values)
        try:
            with (
                runnable(network.model) as source,
                runtime_errors(f"ONNX Runtime cannot load {network.name}"),
            ):
                self._session = onnxshift.InferenceSession(source, quiet_options(), ["CPUExecutionProvider"])
        finally:
            outputs[:] = declared

    def __call__(self, pixels: np.ndarray) -> list[np.ndarray]:
        network = self._network
        height, width = network.size
        with runtime_errors(f"{network.name} cannot run on a {height}x{width} image"):
            return self._session.run(self._names, {network.input.name: network.feed(pixels)})
