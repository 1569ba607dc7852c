"""`onnxshift lower`."""

from collections import Counter
from typing import Annotated

import typer

from onnxshift.cli import _options
from onnxshift.cli._output import counted, say, say_json


def lower(
    model: _options.Model,
    output: _options.Output,
    deform_conv: Annotated[
        bool, typer.Option(help="Use the standard DeformConv, or else GridSample and matrix products.")
    ] = True,
    slice_pads: Annotated[
        bool, typer.Option("--slice-pads", help="Write reflect and wrap Pads with Slice and Concat.")
    ] = False,
    check: _options.Check = True,
    shape: _options.Shapes = None,
    dim: _options.Dims = None,
    as_json: _options.Json = False,
) -> None:
    """Rewrite a model in standard ops only, for other runtimes."""
    from onnxshift.cli._writing import output_path, write_checked
    from onnxshift.rewrite import load_lowered

    sizes = _options.sizes(shape, dim)
    path = output_path(output)
    lowered = load_lowered(model, deform_conv, slice_pads=slice_pads)
    ops, version = Counter(node.op_type for node in lowered.graph.all_nodes()), lowered.opset_imports.get("")
    if not as_json:
        say(f"Lowered to {counted(ops.total(), 'standard node')} at opset {version}.")
        if count := ops["DeformConv"]:
            say(f"It has {count} DeformConv. For a runtime without that op, add --no-deform-conv.")
    outcome = write_checked(lowered, path, model, sizes if check else None, as_json, is_lowered=True)
    if as_json:
        say_json({"opset": version, "nodes": ops.total(), "ops": ops} | outcome)
