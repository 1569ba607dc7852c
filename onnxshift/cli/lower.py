"""`onnxshift lower`."""

from typing import Annotated

import typer

from onnxshift.cli import _options
from onnxshift.cli._output import counted, say


def lower(
    model: _options.Model,
    output: _options.Output,
    deform_conv: Annotated[
        bool, typer.Option(help="Use the standard DeformConv, or else GridSample and matrix products.")
    ] = True,
    check: _options.Check = True,
    shape: _options.Shapes = None,
    dim: _options.Dims = None,
) -> None:
    """Rewrite a model in standard ops only, for other runtimes."""
    from onnxshift.cli._writing import check_against, output_path, write_model
    from onnxshift.rewrite import load_lowered

    sizes = _options.sizes(shape, dim)
    path = output_path(output)
    lowered = load_lowered(model, deform_conv)
    op_types = [node.op_type for node in lowered.graph.all_nodes()]
    say(f"Lowered to {counted(len(op_types), 'standard node')} at opset {lowered.opset_imports.get('')}.")
    if count := op_types.count("DeformConv"):
        say(f"It has {count} DeformConv. For a runtime without that op, add --no-deform-conv.")
    write_model(
        lowered,
        path,
        lambda staged: check_against(model, staged, sizes, is_lowered=True) if check else None,
    )
