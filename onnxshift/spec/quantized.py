"""The ops on 8-bit data. Each is 2-D and channels last, and has the geometry of a float op."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np

from onnxshift.errors import OnnxShiftError
from onnxshift.spec.blur_pool import BlurPool, MaxBlurPool
from onnxshift.spec.deform_conv import MAX_PIXELS, DeformConv
from onnxshift.spec.op import ActivatedOp, Input, Ints, Shape, product

MAX_DEPTH = 2**16  # products in one sum: 255 * 128 of each still fit in 32 bits
MAX_SIDE = 2**22  # a position in 128ths of a pixel fits in 30 bits
PIXEL = 128  # positions and corner weights count in these parts of one
GAIN = 256  # and a sample's gain in these
MAX_GAIN = 127 * GAIN

_WEIGHTS = (Input("X"), Input("W", "int8"), Input("w_scale", "float32"))
_BIAS = Input("B", "float32", required=False)


@dataclasses.dataclass(frozen=True)
class QuantizedOp(ActivatedOp):
    TYPES = ("uint8", "int8")
    FLOAT_OP: ClassVar[Any]
    GEOMETRY: ClassVar[tuple[str, ...]]  # the attributes that mean what they do in FLOAT_OP
    rank: ClassVar[int] = 2
    channels_last: ClassVar[int] = 1

    x_scale: float = 1.0
    x_zero_point: int = 0

    @property
    def float_op(self) -> Any:
        """The float op with the same geometry and activation. A blur's has the default taps."""
        shared = {name: getattr(self, name) for name in (*self.GEOMETRY, "activation", "alpha", "beta")}
        with self._own_errors():
            return self.FLOAT_OP.create(shared | {"channels_last": 1}, 2)

    def defaults(self, rank: int | None) -> dict[str, Any]:
        if rank not in (None, 2):
            raise self.error("X", "of rank 4", (rank or 0) + 2)
        filled = self.float_op
        return {name: getattr(filled, name) for name in self.GEOMETRY}

    def check(self) -> None:
        for tensor in self._quantized_tensors():
            if not 0 < (scale := getattr(self, f"{tensor}_scale")) < math.inf:
                raise self.error(f"{tensor}_scale", "positive and finite", scale)
        for name in ("alpha", "beta"):
            if math.isnan(getattr(self, name)):
                raise self.error(name, "a number", math.nan)
        self._check_zero_points(-128, 255)

    def check_type(self, dtype: np.dtype) -> None:
        self._check_zero_points(np.iinfo(dtype).min, np.iinfo(dtype).max)

    def _check_zero_points(self, low: int, high: int) -> None:
        for tensor in self._quantized_tensors():
            if not low <= (point := getattr(self, f"{tensor}_zero_point")) <= high:
                raise self.error(f"{tensor}_zero_point", f"from {low} to {high}", point)

    def _quantized_tensors(self) -> list[str]:
        return [tensor for tensor in ("x", "sample", "y") if hasattr(self, f"{tensor}_scale")]

    def float_shape(self, *shapes: Any) -> Shape:
        """What the float op makes of inputs of these shapes."""
        with self._own_errors():
            shape: Shape = self.float_op.output_shape(*shapes)
        if any((size or 1) > MAX_SIDE for size in shapes[0][1:3]):
            raise self.error("X", "of a height and width of at most 2^22", tuple(shapes[0]))
        return shape

    @contextlib.contextmanager
    def _own_errors(self) -> Iterator[None]:
        try:
            yield
        except OnnxShiftError as error:
            raise OnnxShiftError(f"{type(self).__name__}:{str(error).partition(':')[2]}") from None


@dataclasses.dataclass(frozen=True)
class _QuantizedConv(QuantizedOp):
    FLOAT_OP = DeformConv
    GEOMETRY: ClassVar[tuple[str, ...]] = ("strides", "dilations", "pads", "group")

    strides: Ints = ()
    dilations: Ints = ()
    pads: Ints = ()
    group: int = 1

    def conv_shape(self, x: Shape, w: Any, w_scale: Any, offset: Any, bias: Any, mask: Any) -> Shape:
        shape = self.float_shape(x, w, offset, bias, mask)
        if w is not None and (product(*w[1:]) or 0) > MAX_DEPTH:
            raise self.error("W", f"of at most {MAX_DEPTH} weights a filter", tuple(w))
        self.check_shape("w_scale", w_scale, shape[-1:])
        return shape


@dataclasses.dataclass(frozen=True)
class QuantizedConvToFloat(_QuantizedConv):
    INPUTS = (*_WEIGHTS, _BIAS)
    OUTPUT_TYPE = "float32"

    def output_shape(self, *shapes: Any) -> Shape:
        x, w, w_scale, bias = shapes
        return self.conv_shape(x, w, w_scale, None, bias, None)


@dataclasses.dataclass(frozen=True)
class QuantizedDeformConv(_QuantizedConv):
    INPUTS = (*_WEIGHTS, Input("offset", "float32"), _BIAS, Input("mask", "float32", required=False))
    GEOMETRY = (*_QuantizedConv.GEOMETRY, "offset_group", "offset_scale", "offset_order", "mask_in_offset")

    offset_group: int = 1
    offset_scale: float = 1.0
    offset_order: str = "yx"
    mask_in_offset: int = 0
    sample_scale: float = 1.0
    sample_zero_point: int = 0
    y_scale: float = 1.0
    y_zero_point: int = 0

    def output_shape(self, *shapes: Any) -> Shape:
        shape = self.conv_shape(*shapes)
        if self.offset_group * math.prod((size or 1) + 4 for size in shapes[0][1:3]) > MAX_PIXELS:
            raise self.error("X", "of under 2^31 pixels in all offset groups", tuple(shapes[0]))
        return shape


@dataclasses.dataclass(frozen=True)
class QuantizedBlurPool(QuantizedOp):
    INPUTS = (*_WEIGHTS, _BIAS, Input("w_zero_point", "int8", required=False))
    FLOAT_OP = BlurPool
    GEOMETRY: ClassVar[tuple[str, ...]] = ("kernel_shape", "strides", "pads", "auto_pad", "border")

    kernel_shape: Ints = ()
    strides: Ints = ()
    pads: Ints = ()
    auto_pad: str = "NOTSET"
    border: str = "reflect"
    y_scale: float = 1.0
    y_zero_point: int = 0

    def defaults(self, rank: int | None) -> dict[str, Any]:
        if len(self.kernel_shape) != 2:
            raise self.error("kernel_shape", "2 values", self.kernel_shape)
        return super().defaults(rank)

    def output_shape(self, *shapes: Any) -> Shape:
        x, w, w_scale, bias, w_zero_point = shapes
        shape = self.float_shape(x, None, None)
        self.check_shape("B", bias, shape[-1:])
        for name, given, rest in (
            ("W", w, (1, *self.kernel_shape)),
            ("w_scale", w_scale, ()),
            ("w_zero_point", w_zero_point, ()),
        ):
            is_shared = given is not None and given[:1] == (1,)
            self.check_shape(name, given, (1 if is_shared else shape[-1], *rest))
        return shape


@dataclasses.dataclass(frozen=True)
class QuantizedMaxBlurPool(QuantizedBlurPool):
    FLOAT_OP = MaxBlurPool
    GEOMETRY = (*QuantizedBlurPool.GEOMETRY, "max_kernel_shape", "max_pads")

    max_kernel_shape: Ints = ()
    max_pads: Ints = ()
