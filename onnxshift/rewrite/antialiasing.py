"""The BlurPool paper's three replacements (Zhang 2019), applied to an existing network.

A strided layer keeps every `stride`-th output of the same layer at stride 1. So it runs at stride 1 with its
own padding, and a blur that is centred on those same outputs does the striding. That keeps each shape for
every input size, and keeps the branches of a residual aligned.
"""

from typing import Any

import numpy as np
import onnx_ir as ir

from onnxshift.errors import Declined, OnnxShiftError
from onnxshift.graph.build import Builder
from onnxshift.graph.constants import constant
from onnxshift.graph.edit import append_node, replace_node, set_attributes, set_input
from onnxshift.graph.read import attribute, dtype_of, is_needed, is_op, label, producer, static_dim
from onnxshift.graph.window import Window, read_window
from onnxshift.report import Report
from onnxshift.rewrite.filters import factor
from onnxshift.rewrite.journal import Journal
from onnxshift.rewrite.limits import require_supported
from onnxshift.rewrite.pointwise import pointwise_tail
from onnxshift.spec import DOMAIN

_FILTER_SIZES = range(2, 8)
_CONVOLUTIONS = ("Conv", "ConvBlurPool", "ConvInteger", "DeformConv", "QLinearConv")


def add_blurs(model: ir.Model, filter_size: int, stem: bool, patch_embeddings: bool) -> Report:
    """Edits a prepared model in place. Every strided layer is in the report, as fused or as declined."""
    if filter_size not in _FILTER_SIZES:
        raise OnnxShiftError(f"expected a filter size from 2 to 7, got {filter_size}")
    journal = Journal()
    stems = set() if stem else _stems(model)
    for node in [node for node in model.graph.all_nodes() if _subsamples(node)]:
        try:
            _require_replaceable(node)
            if node.op_type == "Conv":
                _require_ordinary_conv(node, node in stems, patch_embeddings)
            _REPLACEMENTS[node.op_type](node, filter_size, journal)
        except Declined as refusal:
            journal.decline(node, str(refusal))
    return journal.report(model)


def _subsamples(node: ir.Node) -> bool:
    strides = attribute(node, "strides")
    return isinstance(strides, list) and max(strides, default=1) > 1 and node.op_type != "ConvTranspose"


def _stems(model: ir.Model) -> set[ir.Node]:
    """The convolutions that no other convolution feeds."""
    stems: set[ir.Node] = set()
    features: set[ir.Value | None] = set()
    for node in model.graph.all_nodes():
        is_fed = not features.isdisjoint(node.inputs)
        if node.op_type in _CONVOLUTIONS and not is_fed:
            stems.add(node)
        if node.op_type in _CONVOLUTIONS or is_fed:
            features.update(node.outputs)
    return stems


def _require_replaceable(node: ir.Node) -> None:
    if node.op_type.endswith("BlurPool"):
        raise Declined("it is anti-aliased already")
    if not is_op(node, *_REPLACEMENTS):
        raise Declined("only Conv, MaxPool and AveragePool have a replacement")
    if any(producer(value, "DequantizeLinear") for value in node.inputs):
        raise Declined("it is quantized: anti-alias the float model, then quantize")
    window = read_window(node)
    if len(kernel := window.kernel) > 3:
        raise Declined("it has more than 3 spatial axes")
    require_supported(dtype_of(node), () if node.op_type == "Conv" else kernel, window.strides)
    if node.op_type == "Conv":
        return
    if max(window.dilations) > 1:
        raise Declined("its window is dilated")
    if any(map(is_needed, node.outputs[1:])):
        raise Declined("its indices are used")
    if all((static_dim(node.inputs[0], 2 + axis) or np.inf) <= size for axis, size in enumerate(kernel)):
        raise Declined("it pools the whole map")


def _require_ordinary_conv(node: ir.Node, is_stem: bool, patch_embeddings: bool) -> None:
    kernel = read_window(node).kernel
    weight = constant(node.inputs[1]) if static_dim(node.inputs[1], 1) == 1 else None
    shared = factor(weight) if weight is not None and len(weight) == attribute(node, "group", 1) else None
    if shared and max(kernel) > 1 and all((taps > 0).all() or (taps < 0).all() for taps in shared.taps):
        raise Declined("it is a blur already")
    if kernel == attribute(node, "strides"):
        if not patch_embeddings:
            raise Declined("it is a patch embedding (--patch-embeddings includes it)")
    elif is_stem:
        raise Declined("it is the stem (--stem includes it)")


def _replace_conv(conv: ir.Node, size: int, journal: Journal) -> None:
    window = read_window(conv)
    tail, attributes = pointwise_tail(conv.outputs[0], window.rank), _blur(window, size)
    set_attributes(conv, strides=[1] * window.rank)
    # A shortcut's 1x1 projection commutes with the blur, and costs a quarter as much after it.
    if tail.is_affine and max(window.kernel) == 1 and not any(window.pads):
        blur = Builder(conv).node("BlurPool", conv.inputs[:1], attributes, DOMAIN)
        set_input(conv, 0, blur.outputs[0])
        journal.fuse(conv, "shortcut Conv")
    else:
        last: Any = tail.values[-1].producer()
        attributes["channels_last"] = int(tail.channels_last)
        blur = append_node(last, "BlurPool", attributes, DOMAIN).producer()  # type: ignore[assignment]
        journal.fuse(conv, "Conv")
    blur.name, blur.outputs[0].dtype = f"{label(conv)}/blur", dtype_of(conv)  # type: ignore[assignment]


def _replace_max_pool(pool: ir.Node, size: int, journal: Journal) -> None:
    window = read_window(pool)
    kernel, pads = window.kernel, _pool_pads(window)
    if not np.less(pads, kernel * 2).all():
        raise Declined("its padding is as wide as its window")
    attributes = _blur(window, size) | {"max_kernel_shape": kernel, "max_pads": pads}
    journal.fuse(replace_node(pool, "MaxBlurPool", pool.inputs, attributes, DOMAIN), "MaxPool")


def _replace_average_pool(pool: ir.Node, size: int, journal: Journal) -> None:
    window = read_window(pool)
    kernel, strides = window.kernel, window.strides
    if max(kernel + strides) > size:
        raise Declined(f"its window or stride is wider than the {size}-tap filter")
    # The blur takes the window's place too, so it also smooths an axis that is pooled at stride 1.
    taps = [size if max(pair) > 1 else 1 for pair in zip(kernel, strides, strict=True)]
    attributes: dict[str, Any] = {"kernel_shape": taps, "strides": strides}
    if window.same:
        attributes["auto_pad"] = window.same
    else:
        growth = np.subtract(_centred(taps), _centred(kernel))
        attributes["pads"] = (_pool_pads(window) + growth).tolist()
    journal.fuse(replace_node(pool, "BlurPool", pool.inputs, attributes, DOMAIN), "AveragePool")


_REPLACEMENTS = {"Conv": _replace_conv, "MaxPool": _replace_max_pool, "AveragePool": _replace_average_pool}


def _blur(window: Window, size: int) -> dict[str, Any]:
    """The blur that keeps the positions that the window kept."""
    taps = [size if stride > 1 else 1 for stride in window.strides]
    attributes = {"kernel_shape": taps, "strides": window.strides}
    # These windows keep outputs 0, 2, 4... of an odd size and 1, 3, 5... of an even one, as SAME_UPPER does.
    parity = {"SAME_UPPER": 1, "SAME_LOWER": 0}.get(window.same or "")
    if any(span > 1 and span % 2 == parity for span in window.spans):
        return attributes | {"auto_pad": "SAME_UPPER"}
    return attributes | {"pads": _centred(taps)}


def _centred(windows: list[int]) -> list[int]:
    """The pads that keep a map's size under these windows."""
    return [(size - 1) // 2 for size in windows] + [size // 2 for size in windows]


def _pool_pads(window: Window) -> list[int]:
    """The pads under which the pool at stride 1, subsampled, has the pool's own size."""
    begins, ends = window.pads[: window.rank], window.pads[window.rank :]
    if window.ceil_mode and not window.same:  # Rounding up admits every window that starts inside the map.
        ends = (np.minimum(np.add(ends, window.strides), window.kernel) - 1).tolist()
    return begins + ends
