"""`onnxshift optimize`."""

from collections import Counter

from onnxshift.cli import _options
from onnxshift.cli._output import say

_LISTED_IN_ORDER = 8


def optimize(
    model: _options.Model,
    output: _options.Output,
    check: _options.Check = True,
    shape: _options.Shapes = None,
    dim: _options.Dims = None,
) -> None:
    """Fuse blurs and deformable layers into fast ops.

    The result computes the same, and still runs in stock ONNX Runtime.
    """
    from onnxshift.cli._writing import check_against, output_path, say_declined, tally, write_model
    from onnxshift.rewrite import optimize_with_report

    sizes = _options.sizes(shape, dim)
    path = output_path(output)
    optimized, report = optimize_with_report(model)
    kinds = Counter((fusion.op_type, fusion.sources) for fusion in report.fused)
    for (op_type, op_types), count in kinds.items():
        sources = ", ".join(op_types) if len(op_types) <= _LISTED_IN_ORDER else tally(op_types)
        say(f"Fused {count} {op_type}, {'each ' if count > 1 else ''}from {sources}")
    if not kinds:
        say("Found nothing to fuse.")
    say_declined("Declined", report)
    for name in report.unknown:
        say(f"Left the unknown custom op {name} in place.")
    write_model(optimized, path, lambda staged: check_against(model, staged, sizes) if check else None)
