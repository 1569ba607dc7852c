"""The shapes of ONNX Runtime's own ops, which are in the files that its optimizers and quantizers save.

A rule only moves sizes about, so it serves numbers, names and formulas alike.
"""

from collections.abc import Callable, Sequence
from typing import Any

import onnx_ir as ir

from onnxshift.graph.read import attribute, input_at

FUSED_DOMAIN = "com.microsoft"
_Sizes = Sequence[Any]


def is_runtime_op(node: ir.Node) -> bool:
    """FusedConv is not among them: it follows the rule of Conv."""
    has_statistics = node.domain == "" and len(node.outputs) > 1  # Those are left to onnx.
    return (node.domain, node.op_type) in _RULES and input_at(node, 0) is not None and not has_statistics


def output_type(node: ir.Node) -> ir.TypeProtocol | None:
    if node.op_type == "ReorderOutput":
        return ir.TensorType(ir.DataType.FLOAT)
    typed = input_at(node, 2 if node.op_type == "MatMulIntegerToFloat" else 0)
    return None if typed is None else typed.type


def output_shapes(node: ir.Node, shapes: Sequence[_Sizes | None]) -> dict[int, list[Any] | None]:
    """Gives the shape, or None, for the index of each output that has `output_type`."""
    try:
        shape = _RULES[node.domain, node.op_type](node, *(each and list(each) for each in shapes[:2]))
    except (TypeError, IndexError):  # A rank is not known, or the node is malformed.
        shape = None
    return dict.fromkeys((0, 3) if node.op_type.startswith("Skip") else (0,), shape)


def _same(_: ir.Node, x: _Sizes, *__: _Sizes) -> list[Any]:
    return list(x)


def _unblocked(node: ir.Node, _: _Sizes) -> list[Any]:
    """No rule follows the blocked layout, so only the channels are known where it ends."""
    channels = attribute(node, "channels")
    return [None, None, None, channels] if attribute(node, "channels_last") else [None, channels, None, None]


def _packed_product(node: ir.Node, x: _Sizes, _: _Sizes) -> list[Any]:
    return [*x[:-1], attribute(node, "N")]


def _product(node: ir.Node, *operands: _Sizes) -> list[Any] | None:
    if min(map(len, operands)) < 2:
        return None
    a, b = (_turned(node, name, each) for name, each in zip("AB", operands, strict=False))
    rank = max(len(a), len(b))
    pairs = zip(*([1] * (rank - len(each)) + each[:-2] for each in (a, b)), strict=True)
    return [*(y if x == 1 else x if y == 1 or x == y else None for x, y in pairs), a[-2], b[-1]]


def _turned(node: ir.Node, name: str, shape: _Sizes) -> list[Any]:
    if attribute(node, f"transBatch{name}"):
        shape = [*shape[1:-1], shape[0], shape[-1]]
    return [*shape[:-2], shape[-1], shape[-2]] if attribute(node, f"trans{name}") else list(shape)


_ELEMENTWISE = ("BiasGelu", "FastGelu", "Gelu", "QuickGelu")
_NORMS = ("SkipLayerNormalization", "SkipSimplifiedLayerNormalization")
_PRODUCTS = ("DynamicQuantizeMatMul", "FusedGemm", "FusedMatMul", "MatMulIntegerToFloat")
_RULES: dict[tuple[str, str], Callable[..., list[Any] | None]] = {
    **{(FUSED_DOMAIN, op_type): _same for op_type in _ELEMENTWISE + _NORMS},
    **{(FUSED_DOMAIN, op_type): _product for op_type in _PRODUCTS},
    **{(FUSED_DOMAIN, op_type): _packed_product for op_type in ("MatMulBnb4", "MatMulNBits")},
    ("com.microsoft.nchwc", "ReorderOutput"): _unblocked,
    # The runtime writes the first of these before opset 17 too, where onnx does not know it.
    **{("", op_type): _same for op_type in ("LayerNormalization", "SimplifiedLayerNormalization")},
}
