"""A 1-D BlurUpsample, an activation and the BlurPool after them: an AliasFreeActivation."""

import functools
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxshift.errors import Declined
from onnxshift.graph.build import Builder, Operand
from onnxshift.graph.constants import constant
from onnxshift.graph.edit import set_attributes, set_input
from onnxshift.graph.read import attribute, dtype_of, producer
from onnxshift.graph.sizes import Sizes
from onnxshift.opset import present, read_spec, written
from onnxshift.rewrite.fold import ACTIVATIONS, read_activation
from onnxshift.rewrite.journal import Journal, rewrite_each
from onnxshift.rewrite.sizes import OurSizes
from onnxshift.rewrite.spelled_out.search import used_elsewhere
from onnxshift.rewrite.spelled_out.snake import Factor, read_snake, without_copies
from onnxshift.spec import DOMAIN
from onnxshift.spec.resample import UPSAMPLING


def apply(model: ir.Model, journal: Journal) -> None:
    """Several activations may share one upsampling. Each repeats it, which costs less than reading it."""
    rewrite_each(model, journal, functools.partial(_rewrite, OurSizes(model)), "BlurPool", domain=DOMAIN)


def _is_plain(node: ir.Node) -> bool:
    has_epilogue = attribute(node, "activation", "none") != "none" or any(map(present, node.inputs[1:]))
    is_signal = len(attribute(node, "kernel_shape", ())) == 1 and not attribute(node, "channels_last")
    return is_signal and not has_epilogue


def _rewrite(sizes: Sizes, blur: ir.Node, journal: Journal) -> None:
    if not _is_plain(blur) or blur.inputs[0] is None:
        return
    between: list[ir.Node] = []
    u: Any = without_copies(sizes, blur.inputs[0], between)
    if activation := (node := producer(u, *ACTIVATIONS)) and read_activation(node):
        between.append(node)
        u = without_copies(sizes, node.inputs[0] or u, between)
    if snake := read_snake(sizes, u):
        u, between = snake.u, between + snake.nodes
    up = producer(u, "BlurUpsample", domain=DOMAIN)
    if up is None or not _is_plain(up) or not (snake or activation) or up.graph is not blur.graph:
        return
    factors = (snake.frequency, snake.amplitude) if snake else ()
    if (kept := used_elsewhere([node.outputs[0] for node in between], [*between, blur])) is not None:
        raise Declined(f"the activation before it is not fused, as {kept.name!r} is used elsewhere")
    dtype = dtype_of(up)
    folded = [_fold(factor, dtype) for factor in factors]
    channels = (sizes.shape(u) or (None, None))[1]
    vectors = [_vector(blur, up.inputs[0], channels, *pair) for pair in zip(factors, folded, strict=True)]

    upsampling = written(read_spec(up))
    blur.op_type = "AliasFreeActivation"
    blur.attributes.pop("channels_last", None)
    set_attributes(blur, **{f"up_{name}": upsampling[name] for name in UPSAMPLING}, **(activation or {}))
    steps = [node.op_type for node in reversed(dict.fromkeys(between))]
    journal.fuse(blur, *(journal.sources(up) or ["BlurUpsample"]), *steps, first=True)
    for index, vector in enumerate(vectors, start=1):
        set_input(blur, index, vector)
    set_input(blur, 0, up.inputs[0])


def _fold(factor: Factor, dtype: ir.DataType | None) -> np.ndarray | None:
    """The factor's values if they are constant. Merging several must not leave the range of the type."""
    above, below = ([constant(value) for value in values] for values in (factor.above, factor.below))
    is_merged = len(above) > 1 or below or factor.number != 1
    if dtype is None:
        raise Declined("the activation before it is not fused, as its element type is not known")
    if any(array is None for array in (*above, *below)):
        if is_merged and dtype == ir.DataType.FLOAT16:
            raise Declined("the activation before it is not fused, as its factors may not fit float16")
        return None
    with np.errstate(all="ignore"):
        top, bottom = map(_product, (above, below))
        values = (factor.number * top / bottom).astype(dtype.numpy())
    if is_merged and not np.isfinite(values).all():
        raise Declined("the activation before it is not fused, as its factors would not be finite")
    return values


def _product(arrays: list[Any]) -> np.ndarray:
    return functools.reduce(np.multiply, map(np.ravel, arrays), np.ones(1))


def _vector(
    before: ir.Node, x: ir.Value | None, channels: Any, factor: Factor, values: np.ndarray | None
) -> Operand:
    """The factor as an input of shape `[C]`."""
    if values is not None and isinstance(channels, int):
        return np.broadcast_to(values, channels)
    build = Builder(before, dtype_of(before))
    vector: Operand = np.array([float(factor.number)]) if values is None else values
    for op_type, operands in (("Mul", factor.above), ("Div", factor.below)) if values is None else ():
        for operand in operands:
            vector = build.op(op_type, vector, build.op("Reshape", operand, [-1]))
    count = [channels] if isinstance(channels, int) else build.op("Gather", build.op("Shape", x), [1])
    return build.op("Expand", vector, count)
