"""What our ops can take."""

import contextlib
from collections.abc import Iterable, Iterator

import onnx_ir as ir

from onnxshift.errors import Declined, OnnxShiftError
from onnxshift.graph.constants import constant
from onnxshift.graph.read import FLOATS
from onnxshift.spec.op import MAX_KERNEL, MAX_SIZE, MAX_STEP


def require_supported(
    dtype: ir.DataType | None,
    kernel: Iterable[int] = (),
    steps: Iterable[int] = (),
    x: ir.Value | None = None,
) -> None:
    """Declines a type with no kernel, or a size past the limits. `steps` are strides, dilations and pads."""
    if dtype not in FLOATS:
        raise Declined(f"the element type is {dtype or 'unknown'}, not float32, float16 or float64")
    if not all(1 <= size <= MAX_KERNEL for size in kernel):
        raise Declined(f"a kernel size is outside 1 to {MAX_KERNEL}")
    if any(abs(step) > MAX_STEP for step in steps):
        raise Declined(f"a stride, dilation or pad is over {MAX_STEP}")
    sizes = list(x.shape)[1:] if x is not None and x.shape is not None else []
    if any(isinstance(size, int) and size > MAX_SIZE for size in sizes):
        raise Declined("an axis is longer than 2^29")


@contextlib.contextmanager
def declining() -> Iterator[None]:
    """Turns what an op's spec refuses into the reason to decline."""
    try:
        yield
    except OnnxShiftError as error:
        raise Declined(str(error)) from None


def without_zeros(bias: ir.Value | None, channels: int | None) -> ir.Value | None:
    """Returns None for the zeros that exporters write for a layer with no bias, and otherwise the bias."""
    values = constant(bias)
    return None if values is not None and values.shape == (channels,) and not values.any() else bias
