"""torch's exporter, followed by `optimize`."""

import math
import os
from typing import Any

import onnx
import onnx_ir as ir
import torch

from onnxshift.errors import OnnxShiftError
from onnxshift.graph.save import save_model, to_proto
from onnxshift.rewrite import optimize_ir
from onnxshift.rewrite.lowering.tailoring import embedder
from onnxshift.torch._deform_conv import StaticFilters, translation_table

_AXES = {3: ["length"], 4: ["height", "width"], 5: ["depth", "height", "width"]}


def export(
    model: torch.nn.Module,
    args: torch.Tensor | tuple[Any, ...],
    f: str | os.PathLike[str] | None = None,
    *,
    dynamic: bool = True,
    **options: Any,
) -> onnx.ModelProto:
    """Exports `model` in eval mode, with its blurs and deformable layers as our ops, and saves it to `f`.

    `args` are example inputs. With `dynamic`, each tensor's batch and spatial sizes are dynamic wherever the
    model allows it; axis 1 is taken for the channels. `options` go to `torch.onnx.export`, and its
    `dynamic_shapes` or `dynamic_axes` overrule `dynamic`.
    """
    if not options.get("dynamo", True):
        raise OnnxShiftError(
            "export uses the dynamo exporter. For the legacy one, call onnxshift.torch.register(), "
            "then torch.onnx.export and onnxshift.optimize"
        )
    args = (args,) if isinstance(args, torch.Tensor) else tuple(args)
    dynamic = dynamic and not (options.get("dynamic_shapes") or options.get("dynamic_axes"))
    if dynamic:
        options["dynamic_shapes"] = _dynamic_shapes(model, args, options.get("kwargs"))
    table = translation_table() | (options.pop("custom_translation_table", None) or {})
    options = {"dynamo": True, "opset_version": 19, "verbose": False, **options}

    modes = {module: module.training for module in model.modules()}
    try:
        with StaticFilters():
            program = torch.onnx.export(model.eval(), args, custom_translation_table=table, **options)
    finally:
        for module, training in modes.items():
            module.training = training
    assert program is not None
    if dynamic:
        _pin_fixed_axes(program)
        program.rename_axes(_axis_names(program.model))

    embed = embedder(program.model)
    optimize_ir(program.model)
    embed(program.model)
    if f is not None:
        save_model(program.model, f)
    return to_proto(program.model)


def _dynamic_shapes(model: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any] | None) -> Any:
    shapes = torch.export.ShapesCollection()
    pending = [*args, kwargs or {}]
    for value in pending:
        if isinstance(value, torch.Tensor):
            shapes[value] = {axis: torch.export.Dim.AUTO for axis in range(value.ndim) if axis != 1}
        elif isinstance(value, dict | list | tuple):
            pending += value.values() if isinstance(value, dict) else value
    return shapes.dynamic_shapes(model, args, kwargs)


def _pin_fixed_axes(program: Any) -> None:
    """torch leaves an axis dynamic even when the graph has its size built in, and is wrong for any other."""
    exported = program.exported_program
    largest = {str(symbol): bounds.upper for symbol, bounds in exported.range_constraints.items()}
    examples: dict[str, Any] = {
        str(size): size.node.hint
        for node in exported.graph.find_nodes(op="placeholder")
        for size in getattr(node.meta.get("val"), "shape", ())
        if isinstance(size, torch.SymInt)
    }
    # No range that torch reports ends below 2.
    fixed = {name: size for name, size in examples.items() if largest.get(name, math.inf) <= max(size, 2)}
    for value in (*program.model.graph.inputs, *program.model.graph.outputs):
        if value.shape is not None:
            value.shape = ir.Shape([fixed.get(str(size), size) for size in value.shape])


def _axis_names(model: ir.Model) -> dict[str | ir.SymbolicDim, str]:
    """Names for torch's `s77` and the like. Past the first input, they start with the input's own."""
    names: dict[str | ir.SymbolicDim, str] = {}
    for index, value in enumerate(model.graph.inputs):
        shape = list(value.shape or ())
        for size, name in zip(shape, ["batch", "channels", *_AXES.get(len(shape), ())], strict=False):
            if isinstance(size, ir.SymbolicDim) and str(size).isidentifier():
                names.setdefault(str(size), f"{value.name}_{name}" if index else name)
    return names
