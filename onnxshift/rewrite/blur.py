"""A depthwise Conv with one separable filter, its padding and a dense MaxPool before it: a BlurPool."""

import contextlib
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxshift.errors import Declined
from onnxshift.graph.build import Builder
from onnxshift.graph.edit import replace_value, take_over
from onnxshift.graph.read import attribute, input_at, is_needed, is_op
from onnxshift.graph.sizes import Sizes
from onnxshift.graph.window import Padding, Window, read_pad, read_window
from onnxshift.rewrite import conv_blur_pool
from onnxshift.rewrite.circular import read_circular
from onnxshift.rewrite.depthwise import read_depthwise, require_float_region, resembles_blur
from onnxshift.rewrite.fold import CHANNELS
from onnxshift.rewrite.journal import Journal, rewrite_each
from onnxshift.rewrite.layout import comes_from, insert_transpose, is_transpose
from onnxshift.rewrite.limits import require_supported
from onnxshift.rewrite.sizes import OurSizes
from onnxshift.rewrite.spelled_out.blur_chain import Chain, read_chains
from onnxshift.rewrite.spelled_out.search import used_elsewhere
from onnxshift.rewrite.spelled_out.views import reshape
from onnxshift.spec import DOMAIN

# The runtime blocks a depthwise Conv whose channels are a multiple of this.
_BLOCKED_CHANNELS = 4
STAYS_BLOCKED = "the runtime runs a zero-border blur after a Conv faster in its own layout"


@dataclass
class _Input:
    """What a blur reads once the nodes before its Conv, `absorbed`, are part of it."""

    x: ir.Value
    padding: Padding
    channels_last: bool = False
    max_stage: dict[str, list[int]] = field(default_factory=dict)
    absorbed: tuple[ir.Node, ...] = ()


def apply(model: ir.Model, journal: Journal, fuse_blocked: bool = False) -> None:
    """Rewrites each blur. `fuse_blocked` also takes those of the main graph that stock runs blocked."""
    sizes = OurSizes(model)

    def rewrite(conv: ir.Node, journal: Journal) -> None:
        if resembles_blur(conv):
            _rewrite(sizes, conv, journal, fuse_blocked and conv.graph is model.graph)

    rewrite_each(model, journal, rewrite, "Conv")


def _rewrite(sizes: Sizes, conv: ir.Node, journal: Journal, fuse_blocked: bool) -> None:
    own = read_depthwise(conv)
    chain, source = _choose(conv, own.window, read_chains(sizes, conv, own))
    window, dtype, channels, last = own.window, own.dtype, chain.channels, chain.nodes[-1]
    blur, bias, kernel, strides = chain.filter, chain.bias, chain.filter.kernel, chain.strides
    pads = source.padding.sides.ravel().tolist()
    require_supported(dtype, source.max_stage.get("max_kernel_shape", ()), strides + pads, source.x)
    require_float_region(source.x, last)
    stock_is_blocked = (
        (dtype, len(kernel), source.padding.border) == (ir.DataType.FLOAT, 2, "zero")
        and len(chain.nodes) == 1
        and own.channels % _BLOCKED_CHANNELS == 0
        and comes_from(source.x, lambda node: is_op(node, "Conv"), "Transpose")
    )
    if stock_is_blocked and not fuse_blocked and not source.max_stage:
        reader = source.absorbed[0] if source.absorbed else conv
        if blur.scale is not None or bias is not None or conv_blur_pool.match(source.x, reader) is None:
            raise Declined(STAYS_BLOCKED)

    attributes: dict[str, Any] = {
        "kernel_shape": kernel,
        "taps": np.concatenate(blur.taps).tolist(),
        "strides": strides,
        "pads": pads,
        "border": source.padding.border,
        **source.max_stage,
    }
    if window.pads_by_size:
        attributes["auto_pad"] = window.same
    # The op starts channels first, like the Conv. The layout pass then removes what Transposes it can.
    x = insert_transpose(last, source.x, len(kernel)) if source.channels_last else source.x
    op_type = "MaxBlurPool" if source.max_stage else "BlurPool"
    fused = Builder(last).node(op_type, [x, blur.scale, bias], attributes, DOMAIN)
    fused.outputs[0].dtype = dtype
    fused.meta[CHANNELS] = channels
    take_over(fused, conv)
    replace_value(last.outputs[0], reshape(last, fused.outputs[0], chain.target))
    journal.fuse(fused, *(node.op_type for node in (*source.absorbed, *chain.nodes)))


def _choose(conv: ir.Node, window: Window, chains: list[Chain]) -> tuple[Chain, _Input]:
    """A longer chain may have a border that the padding before it does not agree with."""
    while len(chains[0].nodes) > 1:
        chain = chains.pop(0)
        with contextlib.suppress(Declined):
            return chain, _read_input(conv, window, chain)
    return chains[0], _read_input(conv, window, chains[0])


def _read_input(conv: ir.Node, window: Window, chain: Chain) -> _Input:
    """Walks up from the chain through padding and layout changes, as far as a MaxPool."""
    rank, x = window.rank, chain.x
    if window.pads_by_size and np.greater(window.strides, window.kernel).any():
        raise Declined("runtimes disagree on SAME padding when the stride exceeds the filter")

    found = _Input(x, chain.padding)
    leading = [node.outputs[0] for node in chain.nodes[: chain.nodes.index(conv)]]
    channels_last, unshared = False, not used_elsewhere(leading, chain.nodes)
    passed: list[ir.Node] = []
    while (node := x.producer()) is not None and node.graph is conv.graph:
        unshared = unshared and (len(x.consumers()) == 1 or is_op(passed[0] if passed else None, "Concat"))
        passed.insert(0, node)
        operand = input_at(node, 0)
        spatial_axes = list(range(2 - channels_last, 2 - channels_last + rank))
        if operand is None:
            break
        is_copy = is_op(node, "Identity") or (is_op(node, "Cast") and attribute(node, "to") == operand.dtype)
        if is_copy or is_transpose(node, rank, to_last=channels_last):
            x, channels_last = operand, channels_last != is_op(node, "Transpose")
            continue
        if is_op(node, "MaxPool"):
            # A max that another node reads too would be computed twice.
            if unshared and not x.is_graph_output() and not channels_last and (stage := read_max(node, rank)):
                return _Input(operand, found.padding, False, stage, tuple(passed))
            break
        if is_op(node, "Pad"):
            step = operand, read_pad(node, spatial_axes)
        elif is_op(node, "Concat") and (circular := read_circular(node, spatial_axes, chain.filter.kernel)):
            step = circular
        else:
            break
        x, padding = step
        if window.pads_by_size and padding.sides.any():
            raise Declined("SAME padding follows another padding")
        found = _Input(x, found.padding.after(padding), channels_last, {}, tuple(passed))
    return found


def read_max(pool: ir.Node, rank: int) -> dict[str, list[int]]:
    """Returns the attributes for a MaxPool that is dense, and nothing for any other."""
    with contextlib.suppress(Declined):
        window = read_window(pool)
        inside = np.less(window.pads, window.kernel * 2).all()
        if window.is_dense and window.rank == rank and inside and not any(map(is_needed, pool.outputs[1:])):
            return {"max_kernel_shape": window.kernel, "max_pads": window.pads}
    return {}
