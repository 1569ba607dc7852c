"""Writes a network layer by layer, in standard ops or in ours, with the same weights either way."""

import dataclasses
import json
import math
from collections.abc import Sequence
from typing import Any, TypedDict

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import DTypeLike

from onnxshift import opset
from onnxshift.errors import OnnxShiftError
from onnxshift.graph.build import Builder
from onnxshift.graph.save import to_proto
from onnxshift.rewrite import lower_ir
from onnxshift.spec import SPECS

_EXAMPLE_SHAPES = "onnxshift.example_shapes"
EXAMPLE_ROUNDING = {"scale": 1 / 32, "zero_point": 128}  # what a uint8 tensor of a model here stands for
_EPSILON = 1e-5  # BatchNormalization's default
_STANDARD_ATTRIBUTES = {"strides", "dilations", "pads", "group", "offset_group"}


class Options(TypedDict, total=False):
    """What every builder takes."""

    fused: bool  # `ai.onnxshift` nodes with their bodies, in place of standard ops. Default: False.
    dynamic: bool  # A dynamic batch and image size. Default: False.
    dtype: DTypeLike  # Default: float32.
    seed: int  # Default: 0.


@dataclasses.dataclass(frozen=True)
class Feature:
    """A tensor of the graph. Its shape is the one that the example input gives it."""

    value: ir.Value
    shape: tuple[int, ...]
    channels_last: bool = False

    @property
    def channels(self) -> int:
        return self.shape[-1 if self.channels_last else 1]


def example_inputs(model: onnx.ModelProto, seed: int = 0, sigma: float = 2) -> dict[str, np.ndarray]:
    """Random inputs of the sizes that a model here was built with. Offsets have deviation `sigma`."""
    notes = {entry.key: entry.value for entry in model.metadata_props}
    if _EXAMPLE_SHAPES not in notes:
        raise OnnxShiftError("expected a model from onnxshift.models")
    shapes, rng = json.loads(notes[_EXAMPLE_SHAPES]), np.random.default_rng(seed)
    inputs = {}
    for value in model.graph.input:
        draw = rng.random if value.name == "mask" else rng.standard_normal
        array = draw(shapes[value.name], np.float32) * (sigma if value.name == "offset" else 1)
        if value.name == "rois":  # Boxes on the map, at spatial_scale 1.
            batch, _, height, width = shapes["input"]
            corners = np.sort(rng.random((len(array), 2, 2)), axis=1) * [width, height]
            array = np.column_stack([rng.integers(max(batch, 1), size=len(array)), corners.reshape(-1, 4)])
        if value.type.tensor_type.elem_type == onnx.TensorProto.UINT8:
            array = np.rint(array / EXAMPLE_ROUNDING["scale"] + EXAMPLE_ROUNDING["zero_point"]).clip(0, 255)
        inputs[value.name] = array.astype(
            onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)
        )
    return inputs


class Net:
    """Weights are scaled so that features keep a deviation near 1, however deep the network."""

    def __init__(
        self,
        name: str,
        *,
        fused: bool = False,
        dynamic: bool = False,
        dtype: DTypeLike = "float32",
        seed: int = 0,
    ) -> None:
        self.fused, self.dynamic, self.dtype = fused, dynamic, np.dtype(dtype)
        self.rng = np.random.default_rng(seed)
        self.graph = ir.Graph([], [], nodes=[], opset_imports={"": 19}, name=name)
        self._build = Builder(self.graph, ir.DataType.from_numpy(self.dtype))
        self._shapes: dict[str, Sequence[int]] = {}

    def input(self, name: str, shape: Sequence[int], channels_last: bool = False) -> Feature:
        x = Feature(ir.Value(), tuple(map(int, shape)), channels_last)
        self.graph.inputs.append(self._declare(x, name))
        self._shapes[name] = x.shape
        return x

    def finish(self, y: Feature, dtype: ir.DataType | None = None) -> onnx.ModelProto:
        """`dtype` is the output's, where that is not the network's."""
        self.graph.outputs.append(self._declare(y, "output"))
        if dtype is not None:
            y.value.dtype = dtype
        notes = {_EXAMPLE_SHAPES: json.dumps(self._shapes)}
        model = ir.Model(self.graph, ir_version=9, producer_name="onnxshift", metadata_props=notes)
        if opset.has_our_nodes(model):
            opset.embed(model) if self.fused else lower_ir(model, can_wrap=True)
        return to_proto(model)

    def node(
        self,
        op_type: str,
        x: Feature,
        *others: Feature | np.ndarray | None,
        shape: Any = None,
        **attributes: Any,
    ) -> Feature:
        """The output is like `x`, unless `shape` says otherwise. Arrays become weights."""
        operands = (each.value if isinstance(each, Feature) else each for each in others)
        y = self._build.op(op_type, x.value, *operands, **attributes)
        return Feature(y, tuple(shape or x.shape), x.channels_last)

    def ours(self, op_type: str, *inputs: Any, **attributes: Any) -> Feature:
        """One of our nodes. `finish` lowers it if the network is in standard ops."""
        shapes = [None if value is None else value.shape for value in inputs]
        shape = SPECS[op_type].create(attributes, len(shapes[0] or ()) - 2).output_shape(*shapes)
        return self.node(op_type, *inputs, shape=shape, domain=opset.DOMAIN, **attributes)

    def weights(self, *shape: int, gain: float = 1) -> np.ndarray:
        return self.rng.standard_normal(shape, np.float32) * (gain / math.sqrt(math.prod(shape[1:])))

    def bias(self, channels: int) -> np.ndarray:
        return self.weights(channels, gain=0.1)

    def batch_norm(self, channels: int) -> "BatchNorm":
        scale, variance = self.rng.uniform(0.8, 1.2, (2, channels))
        return BatchNorm(scale, self.bias(channels), self.bias(channels), variance)

    def activate(self, x: Feature, activation: str) -> Feature:
        """`none`, `relu` or `relu6`."""
        if activation == "relu6":
            return self.node("Clip", x, np.array(0.0), np.array(6.0))
        return self.node("Relu", x) if activation == "relu" else x

    def conv(
        self,
        x: Feature,
        filters: int,
        size: int = 1,
        stride: int = 1,
        activation: str = "none",
        *,
        group: int = 1,
        gain: float = 1,
    ) -> Feature:
        """A 2-D convolution with a bias, as exporters write a Conv and its batch norm."""
        gain *= 1 if activation == "none" else math.sqrt(2)
        w = self.weights(filters, x.channels // group, size, size, gain=gain)
        y = self._windowed(
            "Conv", x, w, self.bias(filters), filters=filters, size=size, stride=stride, group=group
        )
        return self.activate(y, activation)

    def max_pool(self, x: Feature, size: int, stride: int) -> Feature:
        return self._windowed("MaxPool", x, filters=x.channels, size=size, stride=stride)

    def blur(self, x: Feature, **attributes: Any) -> Feature:
        """BlurPool, or MaxBlurPool if there is a `max_kernel_shape`."""
        op_type = "MaxBlurPool" if "max_kernel_shape" in attributes else "BlurPool"
        return self.ours(op_type, x, None, None, **attributes)

    def deform(
        self,
        x: Feature,
        w: np.ndarray,
        offset: Feature,
        bias: np.ndarray | None,
        mask: Feature | None,
        **attributes: Any,
    ) -> Feature:
        """The standard form is the standard op at any rank, if that has these attributes."""
        y = self.ours("DeformConv", x, w, offset, bias, mask, **attributes)
        if not self.fused and attributes.keys() <= _STANDARD_ATTRIBUTES:
            self.graph[-1].domain = ""
        return y

    def deform_block(
        self,
        x: Feature,
        filters: int,
        size: int = 3,
        stride: int = 1,
        *,
        modulated: bool = True,
        offset_group: int = 1,
    ) -> Feature:
        """A Conv for the offsets, one with a sigmoid for the mask, DeformConv, batch norm and ReLU."""
        taps = offset_group * size * size
        offset = self.conv(x, 2 * taps, size, stride, gain=2)
        mask = self.node("Sigmoid", self.conv(x, taps, size, stride)) if modulated else None
        # Interpolation, the mask and the ReLU each shrink the features.
        w = self.weights(filters, x.channels, size, size, gain=3.4 if modulated else 1.9)
        norm = self.batch_norm(filters)
        attributes = {"strides": [stride] * 2, "pads": [size // 2] * 4, "offset_group": offset_group}
        if self.fused:
            scale, shift = norm.folded()
            return self.deform(
                x, w * scale[:, None, None, None], offset, shift, mask, activation="relu", **attributes
            )
        y = self.deform(x, w, offset, None, mask, **attributes)
        return self.node("Relu", self.node("BatchNormalization", y, *dataclasses.astuple(norm)))

    def classify(self, x: Feature, classes: int) -> Feature:
        pooled = self.node("Flatten", self.node("GlobalAveragePool", x))
        return self.node(
            "Gemm",
            pooled,
            self.weights(classes, x.channels),
            self.bias(classes),
            shape=(x.shape[0], classes),
            transB=1,
        )

    def _windowed(
        self,
        op_type: str,
        x: Feature,
        *weights: np.ndarray,
        filters: int,
        size: int,
        stride: int,
        **attributes: Any,
    ) -> Feature:
        counts = [(length + size // 2 * 2 - size) // stride + 1 for length in x.shape[2:]]
        attributes |= {"kernel_shape": [size] * 2, "strides": [stride] * 2, "pads": [size // 2] * 4}
        return self.node(op_type, x, *weights, shape=(x.shape[0], filters, *counts), **attributes)

    def _declare(self, x: Feature, name: str) -> ir.Value:
        dims: list[int | str] = list(x.shape)
        if self.dynamic:
            rank = len(dims) - 2
            prefix = "" if name == "input" else "output_"
            sizes = [prefix + axis for axis in ("depth", "height", "width")[3 - rank :]]
            dims = ["batch", *sizes, x.channels] if x.channels_last else ["batch", x.channels, *sizes]
        x.value.name, x.value.shape = name, ir.Shape(dims)
        x.value.dtype = ir.DataType.from_numpy(self.dtype)
        return x.value


@dataclasses.dataclass(frozen=True)
class BatchNorm:
    """In the order of BatchNormalization's inputs."""

    scale: np.ndarray
    bias: np.ndarray
    mean: np.ndarray
    variance: np.ndarray

    def folded(self) -> tuple[np.ndarray, np.ndarray]:
        """The scale and shift that it comes to."""
        scale = self.scale / np.sqrt(self.variance + _EPSILON)
        return scale, self.bias - self.mean * scale
