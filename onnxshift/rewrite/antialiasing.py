"""The BlurPool paper's three replacements (Zhang 2019), applied to an existing network.

A strided layer keeps every `stride`-th output of the same layer at stride 1. So it runs at stride 1 with its
own padding, and a blur that is centred on those same outputs does the striding. That keeps each shape for
every input size, and keeps the branches of a residual aligned.
"""

import contextlib
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from onnxshift import opset
from onnxshift._errors import OnnxShiftError
from onnxshift._files import ModelSource, load_model, to_proto
from onnxshift.opset._nodes import fix_names
from onnxshift.rewrite.constants import constant, static_dim
from onnxshift.rewrite.filters import factor
from onnxshift.rewrite.graph import (
    attribute,
    input_at,
    is_op,
    producer,
    replace_node,
    require_supported,
    set_attributes,
)
from onnxshift.rewrite.padding import window_pads
from onnxshift.rewrite.pointwise import pointwise_tail
from onnxshift.rewrite.prepare import prepare
from onnxshift.rewrite.report import Declined, Report

_FILTER_SIZES = range(2, 8)
_OLDEST_OPSET = 11
_CONVOLUTIONS = ("Conv", "ConvBlurPool", "ConvInteger", "DeformConv", "QLinearConv")


def antialias(
    model: ModelSource, filter_size: int = 3, *, stem: bool = False, patch_embeddings: bool = False
) -> onnx.ModelProto:
    """Returns the model with a binomial blur before each subsampling. This changes what it computes.

    `stem` includes the first convolution, and `patch_embeddings` those whose kernel is their stride.
    """
    return to_proto(
        antialias_with_report(model, filter_size, stem=stem, patch_embeddings=patch_embeddings)[0]
    )


def antialias_with_report(
    source: ModelSource, filter_size: int = 3, *, stem: bool = False, patch_embeddings: bool = False
) -> tuple[ir.Model, Report]:
    """As `antialias`. Every strided layer is in the report, as fused or as declined."""
    if filter_size not in _FILTER_SIZES:
        raise OnnxShiftError(f"expected a filter size from 2 to 7, got {filter_size}")
    model, report = _at_supported_opset(load_model(source)), Report()
    opset.check_version(model)
    prepare(model)
    stems = set() if stem else _stems(model)
    for node in [node for node in model.graph.all_nodes() if _subsamples(node)]:
        try:
            _require_replaceable(node)
            if node.op_type == "Conv":
                _require_ordinary_conv(node, node in stems, patch_embeddings)
            _REPLACEMENTS[node.op_type](node, filter_size, report)
        except Declined as refusal:
            report.decline(node, str(refusal))
    if not report.fused:
        return load_model(source), report
    fix_names(model)
    model.opset_imports.setdefault(opset.DOMAIN, opset.VERSION)
    opset.embed(model)
    return model, report


def _at_supported_opset(model: ir.Model) -> ir.Model:
    """The ONNX Model Zoo's classifiers have opsets 7 to 10. What stays older is refused by `opset.embed`."""
    # onnx's converter changes where a resize samples.
    resizes = any(is_op(node, "Resize", "Upsample") for node in model.graph.all_nodes())
    if model.opset_imports.get("", _OLDEST_OPSET) < _OLDEST_OPSET and not resizes:
        with contextlib.suppress(RuntimeError, onnx.version_converter.ConvertError):
            return load_model(onnx.version_converter.convert_version(to_proto(model), _OLDEST_OPSET))
    return model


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
    if len(kernel := _kernel(node)) > 3:
        raise Declined("it has more than 3 spatial axes")
    require_supported(_dtype(node), () if node.op_type == "Conv" else kernel, attribute(node, "strides"))
    if node.op_type == "Conv":
        return
    if max(attribute(node, "dilations", [1])) > 1:
        raise Declined("its window is dilated")
    if any(indices.uses() or indices.is_graph_output() for indices in node.outputs[1:]):
        raise Declined("its indices are used")
    if all((static_dim(node.inputs[0], 2 + axis) or np.inf) <= size for axis, size in enumerate(kernel)):
        raise Declined("it pools the whole map")


def _require_ordinary_conv(node: ir.Node, is_stem: bool, patch_embeddings: bool) -> None:
    kernel = _kernel(node)
    weight = constant(node.inputs[1]) if static_dim(node.inputs[1], 1) == 1 else None
    shared = factor(weight) if weight is not None and len(weight) == attribute(node, "group", 1) else None
    if shared and max(kernel) > 1 and all((taps > 0).all() or (taps < 0).all() for taps in shared.taps):
        raise Declined("it is a blur already")
    if kernel == attribute(node, "strides"):
        if not patch_embeddings:
            raise Declined("it is a patch embedding (--patch-embeddings includes it)")
    elif is_stem:
        raise Declined("it is the stem (--stem includes it)")


def _replace_conv(conv: ir.Node, size: int, report: Report) -> None:
    assert conv.graph is not None
    kernel, strides = _kernel(conv), attribute(conv, "strides")
    tail = pointwise_tail(conv.outputs[0], len(kernel))
    name = f"{conv.name or conv.outputs[0].name}/blur"
    attributes = _blur(conv, size)
    set_attributes(conv, strides=[1] * len(strides))
    # A shortcut's 1x1 projection commutes with the blur, and costs a quarter as much after it.
    if tail.is_affine and max(kernel) == 1 and not any(attribute(conv, "pads", ())):
        blur = ir.node("BlurPool", conv.inputs[:1], attributes, domain=opset.DOMAIN, name=name)
        blur.outputs[0].name, blur.outputs[0].dtype = name, _dtype(conv)
        conv.graph.insert_before(conv, blur)
        conv.replace_input_with(0, blur.outputs[0])
        report.fuse(conv, "shortcut Conv")
        return
    dense, after = tail.values[-1], tail.values[-1].producer()
    assert after is not None
    attributes["channels_last"] = int(tail.channels_last)
    blur = ir.node("BlurPool", [None], attributes, domain=opset.DOMAIN, name=name)
    conv.graph.insert_after(after, blur)
    result = blur.outputs[0]
    result.name, result.shape, result.dtype = dense.name, dense.shape, _dtype(conv)
    dense.replace_all_uses_with(result, replace_graph_outputs=True)
    dense.name = f"{dense.name}/dense"
    blur.replace_input_with(0, dense)
    for value in tail.values:
        for output in value.producer().outputs:  # type: ignore[union-attr]
            output.shape = None
    report.fuse(conv, "Conv")


def _replace_max_pool(pool: ir.Node, size: int, report: Report) -> None:
    kernel, pads = _kernel(pool), _pool_pads(pool)
    if not all(0 <= pad < window for pad, window in zip(pads, kernel * 2, strict=True)):
        raise Declined("its padding is as wide as its window")
    attributes = _blur(pool, size) | {"max_kernel_shape": kernel, "max_pads": pads}
    report.fuse(replace_node(pool, "MaxBlurPool", pool.inputs, attributes), "MaxPool")


def _replace_average_pool(pool: ir.Node, size: int, report: Report) -> None:
    kernel, strides = _kernel(pool), attribute(pool, "strides")
    if any(window > size or stride > size for window, stride in zip(kernel, strides, strict=True)):
        raise Declined(f"its window or stride is wider than the {size}-tap filter")
    # The blur takes the window's place too, so it also smooths an axis that is pooled at stride 1.
    taps = [size if max(pair) > 1 else 1 for pair in zip(kernel, strides, strict=True)]
    attributes = {"kernel_shape": taps, "strides": strides}
    if (auto_pad := attribute(pool, "auto_pad", "NOTSET")).startswith("SAME"):
        attributes["auto_pad"] = auto_pad
    else:
        growth = np.subtract(_centred(taps), _centred(kernel))
        attributes["pads"] = (_pool_pads(pool) + growth).tolist()
    report.fuse(replace_node(pool, "BlurPool", pool.inputs, attributes), "AveragePool")


_REPLACEMENTS = {"Conv": _replace_conv, "MaxPool": _replace_max_pool, "AveragePool": _replace_average_pool}


def _blur(node: ir.Node, size: int) -> dict[str, Any]:
    """The blur that keeps the positions that `node` kept."""
    strides = attribute(node, "strides")
    taps = [size if stride > 1 else 1 for stride in strides]
    attributes = {"kernel_shape": taps, "strides": strides}
    dilations = attribute(node, "dilations", [1] * len(strides))
    spans = [(window - 1) * step + 1 for window, step in zip(_kernel(node), dilations, strict=True)]
    # These windows keep outputs 0, 2, 4... of an odd size and 1, 3, 5... of an even one, as SAME_UPPER does.
    parity = {"SAME_UPPER": 1, "SAME_LOWER": 0}.get(attribute(node, "auto_pad"))
    if any(span > 1 and span % 2 == parity for span in spans):
        return attributes | {"auto_pad": "SAME_UPPER"}
    return attributes | {"pads": _centred(taps)}


def _centred(windows: list[int]) -> list[int]:
    """The pads that keep a map's size under these windows."""
    return [(size - 1) // 2 for size in windows] + [size // 2 for size in windows]


def _pool_pads(pool: ir.Node) -> list[int]:
    """The pads under which the pool at stride 1, subsampled, has the pool's own size."""
    kernel = _kernel(pool)
    rank, pads = len(kernel), list(window_pads(pool, kernel))
    if attribute(pool, "ceil_mode", 0) and attribute(pool, "auto_pad", "NOTSET") == "NOTSET":
        # Rounding up admits every window that starts inside the map.
        for axis, (window, stride) in enumerate(zip(kernel, attribute(pool, "strides"), strict=True)):
            pads[rank + axis] = min(pads[rank + axis] + stride - 1, window - 1)
    return pads


def _kernel(node: ir.Node) -> list[int]:
    rank = len(attribute(node, "strides"))
    kernel = attribute(node, "kernel_shape") or [
        static_dim(input_at(node, 1), 2 + axis) for axis in range(rank)
    ]
    if None in kernel or len(kernel) != rank:
        raise Declined("its kernel size is not known")
    return kernel


def _dtype(node: ir.Node) -> Any:
    values = (*node.inputs, node.outputs[0])
    return next((value.dtype for value in values if value is not None and value.dtype), None)
