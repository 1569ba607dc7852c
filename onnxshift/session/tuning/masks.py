"""A DETR masks its padding in every layer, even where the export fixed the mask and it hides nothing."""

from collections.abc import Mapping

import onnx_ir as ir

from onnxshift.graph.constants import constant
from onnxshift.graph.read import is_op
from onnxshift.session.tuning.blocked import bypass


def remove_idle(model: ir.Model, shapes: Mapping[str, tuple[int | None, ...] | None]) -> None:
    """Follows the runtime's optimizer, which has computed the masks. `shapes` are from before it."""
    for node in [node for node in model.graph if is_op(node, "Where")]:
        mask, y = constant(node.inputs[0]), node.outputs[0]
        if mask is not None and mask.dtype == bool and (mask.all() or not mask.any()):
            x, shape = node.inputs[1 if mask.all() else 2], shapes.get(str(y.name))
            if x is not None and shape is not None and None not in shape and shapes.get(str(x.name)) == shape:
                bypass(y, x)
