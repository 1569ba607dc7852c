"""A depthwise ConvTranspose, or inserted zeros and a blur, with their padding and crop: a BlurUpsample."""

import contextlib

import numpy as np
import onnx_ir as ir

from onnxshift.errors import Declined
from onnxshift.graph.build import Builder
from onnxshift.graph.edit import replace_value, take_over
from onnxshift.graph.read import producer
from onnxshift.graph.sizes import Sizes
from onnxshift.graph.window import Padding
from onnxshift.rewrite.circular import read_circular
from onnxshift.rewrite.depthwise import read_depthwise, require_float_region, resembles_blur
from onnxshift.rewrite.fold import CHANNELS
from onnxshift.rewrite.journal import Journal, rewrite_each
from onnxshift.rewrite.limits import declining, require_supported
from onnxshift.rewrite.sizes import OurSizes
from onnxshift.rewrite.spelled_out.upsample_chain import may_upsample, read_upsampling
from onnxshift.rewrite.spelled_out.views import reshape
from onnxshift.spec import DOMAIN, BlurUpsample


def apply(model: ir.Model, journal: Journal) -> None:
    """Runs before the blurs are read, since those would take the Conv and leave the zeros."""
    sizes = OurSizes(model)

    def rewrite(conv: ir.Node, journal: Journal) -> None:
        if may_upsample(conv) and resembles_blur(conv):
            _rewrite(sizes, conv, journal)

    rewrite_each(model, journal, rewrite, "ConvTranspose", "Conv")


def _rewrite(sizes: Sizes, conv: ir.Node, journal: Journal) -> None:
    own = read_depthwise(conv)
    chain = read_upsampling(sizes, conv, own)
    if chain is None or chain.inner is None:
        if conv.op_type == "Conv":
            return
        raise Declined("its output's size does not follow from its input's rank, its strides and its pads")
    blur, last = chain.filter, chain.nodes[-1]
    x, inner, wraps = _through_wraps(chain.x, chain.inner)
    require_supported(own.dtype, x=x)
    require_float_region(x, last)
    attributes = {
        "kernel_shape": blur.kernel,
        "taps": np.concatenate([taps[::-1] for taps in blur.taps]).tolist(),
        "strides": chain.strides,
        "pads": inner.sides.ravel().tolist(),
        "crops": (np.subtract(blur.kernel, 1) - chain.padding.sides).ravel().tolist(),
        "border": inner.border,
    }
    with declining():
        known = [size if isinstance(size, int) else None for size in sizes.shape(x) or ()]
        BlurUpsample.create(attributes).output_shape(tuple(known), None, None)
    fused = Builder(last).node("BlurUpsample", [x, blur.scale, chain.bias], attributes, DOMAIN)
    fused.outputs[0].dtype = own.dtype
    fused.meta[CHANNELS] = chain.channels
    take_over(fused, conv)
    replace_value(last.outputs[0], reshape(last, fused.outputs[0], chain.target))
    journal.fuse(fused, *(node.op_type for node in (*wraps, *chain.nodes)))


def _through_wraps(x: ir.Value, padding: Padding) -> tuple[ir.Value, Padding, list[ir.Node]]:
    """Takes in the wrap border that legacy torch spells with a Concat for each axis."""
    rank, concats = padding.sides.shape[1], list[ir.Node]()
    with contextlib.suppress(Declined):
        while (node := producer(x, "Concat")) and (
            step := read_circular(node, list(range(2, 2 + rank)), [1] * rank)
        ):
            x, padding, concats = step[0], padding.after(step[1]), [node, *concats]
    return x, padding, concats
