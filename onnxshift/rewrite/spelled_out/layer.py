"""What each matcher hands back."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from onnxshift.errors import Declined
from onnxshift.rewrite.limits import require_supported


@dataclass(frozen=True)
class Layer:
    """A proved layer. Nothing is edited until `replace`, which returns our node."""

    form: str
    values: list[ir.Value]  # What it computes on the way, and no other node may read.
    nodes: Collection[ir.Node | None]
    replace: Callable[[], ir.Node]


def require_deformable(
    dtype: ir.DataType, kernel: list[int], geometry: dict[str, Any], x: ir.Value, *fields: ir.Value | None
) -> None:
    """Declines what DeformConv cannot take."""
    require_supported(dtype, kernel, geometry["strides"] + geometry["dilations"] + geometry["pads"], x)
    if any(value is not None and value.dtype not in (None, dtype) for value in (x, *fields)):
        raise Declined("its image, offsets, mask and weights do not have one element type")
