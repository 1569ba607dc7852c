"""Steps that the bodies share. They are inlined, so a model holds one function for each op.

One body serves every rank and layout: sizes are int64 vectors, and images are `[N, pixels, C]`. A Reshape
takes its batch from -1, which also serves an empty batch. An `if` tests attributes or constants, so the
runtime folds it as it loads the model.
"""

from onnx import TensorProto
from onnxscript import opset19 as op
from onnxscript import script


@script(default_opset=op)
def widen(x):
    """Casts to the type that sums are kept in. `embed` turns this cast to double where a node needs it."""
    return op.Cast(x, to=TensorProto.FLOAT)


@script(default_opset=op)
def product(sizes):
    return op.ReduceProd(sizes, keepdims=1)


@script(default_opset=op)
def column(values):
    return op.Unsqueeze(values, [1])


@script(default_opset=op)
def halves(pads):
    """The beginnings and the ends."""
    both = op.Reshape(pads, [2, -1])
    return op.Gather(both, 0), op.Gather(both, 1)


@script(default_opset=op)
def is_named(name, choice: str):
    """Compares strings. They share a tensor first, as onnx.reference takes each length for another type."""
    both = op.Concat(op.Reshape(name, [1]), op.Reshape(op.Constant(value_string=choice), [1]), axis=0)
    return op.Squeeze(op.Equal(op.Gather(both, [0]), op.Gather(both, [1])))


@script(default_opset=op)
def steps_of(sizes):
    """How far apart neighbours on each axis lie, in row-major order."""
    padded = op.Concat(sizes, [1, 1], axis=0)
    return op.Slice(padded, [1], [-1]) * op.Slice(padded, [2], [5])


@script(default_opset=op)
def coordinates(sizes):
    """`[rank, count]`: every index into a grid of these sizes, in row-major order."""
    flat = op.Range(0, op.Squeeze(product(sizes)), 1)
    return op.Mod(flat / column(steps_of(sizes)), column(sizes))


@script(default_opset=op)
def output_layout(channels_last: int, transpose_output: int):
    """1 if a convolution writes channels last."""
    return op.Abs(op.Constant(value_int=channels_last) - op.Constant(value_int=transpose_output))


@script(default_opset=op)
def in_layout(first, last, channels_last):
    """Picks between two vectors of sizes."""
    return first + (last - first) * channels_last


@script(default_opset=op)
def image_shape(batch, channels, sizes, channels_last):
    first = op.Concat(batch, channels, sizes, axis=0)
    return in_layout(first, op.Concat(batch, sizes, channels, axis=0), channels_last)


@script(default_opset=op)
def split_image(x, channels_last):
    """The channels and the spatial sizes."""
    channels = in_layout(op.Shape(x, start=1, end=2), op.Shape(x, start=-1), channels_last)
    sizes = in_layout(op.Shape(x, start=2), op.Shape(x, start=1, end=-1), channels_last)
    return channels, sizes


@script(default_opset=op)
def is_present(x):
    """An absent input has the shape `[0]`."""
    return op.ReduceSum(op.Shape(x), keepdims=0) > 0


@script(default_opset=op)
def checked_zero(x, expected):
    """Zero. The run fails instead if `x` is present, and its shape is not `expected`."""
    shape = op.Slice(op.Concat(op.Shape(x), expected, axis=0), [0], op.Shape(expected))
    distance = op.ReduceSum(
        op.Abs(op.Concat(shape - expected, op.Size(op.Shape(x)) - op.Shape(expected), axis=0))
    )
    return op.Gather([0], distance * op.Cast(is_present(x), to=TensorProto.INT64))


@script(default_opset=op)
def slide(padded, windows, strides):
    """How many windows fit on each axis. The run fails if none does."""
    spare = padded - windows
    return spare / strides + 1 + op.Gather([0], op.Max(op.Neg(spare), 0))


@script(default_opset=op)
def to_pixels(x, batch, channels, sizes, channels_last):
    """From either layout to `[N, pixels, C]`. The run fails if `x` has another shape."""
    expected = image_shape(batch, channels, sizes, channels_last)
    count = product(sizes) + checked_zero(x, expected)
    first = op.Concat([-1], channels, count, [1], axis=0)
    either = in_layout(first, op.Concat([-1], [1], count, channels, axis=0), channels_last)
    pixels = op.Transpose(op.Reshape(widen(x), either), perm=[0, 2, 1, 3])
    return op.Reshape(pixels, op.Concat([-1], count, channels, axis=0))


@script(default_opset=op)
def from_pixels(pixels, channels, sizes, channels_last):
    """The inverse of `to_pixels`."""
    first = op.Concat([-1], product(sizes), channels, [1], axis=0)
    last = op.Concat([-1], product(sizes), [1], channels, axis=0)
    y = op.Transpose(op.Reshape(pixels, in_layout(first, last, channels_last)), perm=[0, 2, 1, 3])
    return op.Reshape(y, image_shape([-1], channels, sizes, channels_last))


@script(default_opset=op)
def or_default(vector, default, channels):
    """An optional `[C]` input, widened, or `default` for each channel."""
    given = op.Reshape(widen(vector), op.Add(checked_zero(vector, channels), [-1]))
    missing = channels * op.Cast(op.Equal(op.Size(given), 0), to=TensorProto.INT64)
    return op.Reshape(op.Concat(given, op.Expand(widen(default), missing), axis=0), channels)


@script(default_opset=op)
def activate(y, activation: str, alpha: float, beta: float):
    name = op.Constant(value_string=activation)
    low = widen(op.Constant(value_float=alpha))
    if is_named(name, "relu"):
        y = op.Relu(y)
    if is_named(name, "leaky_relu"):
        y = op.Where(y < 0.0, y * low, y)  # ONNX Runtime has no LeakyRelu in float64.
    if is_named(name, "clip"):
        y = op.Clip(y, low, widen(op.Constant(value_float=beta)))
    return y
