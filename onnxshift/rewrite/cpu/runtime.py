"""Gets a graph as ONNX Runtime would run it, with its convolutions in the channel-blocked layout."""

import functools
import tempfile
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import onnx_ir as ir
import onnxruntime

from onnxshift._files import load_model, runnable
from onnxshift._library import register
from onnxshift.rewrite.constants import constant
from onnxshift.rewrite.graph import is_op, weight_bytes

BLOCKED_DOMAIN = "com.microsoft.nchwc"
_MAX_WEIGHT_BYTES = 1 << 30


def optimize(model: ir.Model, files: ExitStack) -> ir.Model | None:
    """Returns the runtime's own optimization of the model, or None where that cannot be had.

    Its weights are on disk, until `files` closes.
    """
    if weight_bytes(model) > _MAX_WEIGHT_BYTES:
        return None
    options = register(onnxruntime.SessionOptions())
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    options.add_session_config_entry("session.disable_prepacking", "1")
    # Through data files the weights are copied twice. Through protobuf they would be copied six times.
    options.add_session_config_entry("session.optimized_model_external_initializers_file_name", "weights")
    try:
        folder = files.enter_context(tempfile.TemporaryDirectory(prefix="onnxshift-"))
        options.optimized_model_filepath = str(Path(folder, "optimized.onnx"))
        with runnable(model, in_file=True) as path:
            onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"], enable_fallback=0)
        optimized = load_model(options.optimized_model_filepath)
    except Exception:  # The real session has the caller's own ops, and reports what is really wrong.
        return None
    # The runtime numbers its new values in each graph anew, and then refuses a file with a name used twice.
    for index, graph in enumerate(optimized.graph.subgraphs()):
        for value in (*graph.initializers.values(), *(output for node in graph for output in node.outputs)):
            value.name = value.name and f"{value.name}/onnxshift/graph_{index}"
    return optimized


def unblock_filters(filters: np.ndarray, block: int) -> np.ndarray:
    """Turns filters stored as `[M/block][C/block][h][w][block of C][block of M]` into `[M][C][h][w]`."""
    count, channels, height, width = filters.shape
    blocks = filters.reshape(count // block, channels // block, height, width, block, block)
    return blocks.transpose(0, 5, 1, 4, 2, 3).reshape(filters.shape)


@functools.cache
def block_size() -> int | None:
    """Returns the runtime's block on this machine, or None where it has no layout that we recognize."""
    filters = np.arange(64 * 9, dtype=np.float32).reshape(1, 64, 3, 3)
    x = ir.val("x", ir.DataType.FLOAT, ir.Shape([1, 64, 8, 8]))
    weights = ir.val("w", const_value=ir.tensor(filters))
    conv = ir.node("Conv", [x, weights], outputs=[ir.val("y", ir.DataType.FLOAT)])
    graph = ir.Graph(
        [x], conv.outputs, nodes=[conv], initializers=[weights], opset_imports={"": 13}, name="probe"
    )
    with ExitStack() as files:
        optimized = optimize(ir.Model(graph, ir_version=8), files)
        for node in optimized.graph if optimized else ():
            # One filter is padded to a whole block.
            padded = constant(node.inputs[1]) if is_op(node, "Conv", domain=BLOCKED_DOMAIN) else None
            if padded is not None and np.array_equal(unblock_filters(padded, len(padded))[:1], filters):
                return len(padded)
    return None
