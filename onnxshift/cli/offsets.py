"""`onnxshift offsets`."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from onnxshift.cli import _options
from onnxshift.cli._output import figure, progress, say, say_json, table

if TYPE_CHECKING:
    from onnxshift.analysis import OffsetReport, Preprocessing


@_options.with_preprocessing
def offsets(
    model: _options.Model,
    image: Annotated[Path, typer.Option(help="The image to run on.")],
    at: Annotated[
        list[str] | None,
        typer.Option(
            metavar="X,Y", help="An output's or query's position, in the image's pixels. Repeat for more."
        ),
    ] = None,
    query: Annotated[
        list[int] | None, typer.Option(help="The index of a query of deformable attention. Repeat for more.")
    ] = None,
    layer: Annotated[
        str, typer.Option(metavar="INDEX|NAME", help="The layer whose outputs to follow.")
    ] = "-1",
    depth: Annotated[
        int | None, typer.Option(help="How many layers to follow them through. Default: up to 3.")
    ] = None,
    group: Annotated[int | None, typer.Option(help="Draw one offset group or head. Default: all.")] = None,
    plot: _options.Plot = None,
    no_plot: _options.NoPlot = False,
    as_json: _options.Json = False,
    *,
    preprocessing: "Preprocessing",
) -> None:
    """Show where a model's deformable layers sample an image."""
    from onnxshift import analysis
    from onnxshift.cli._plotting import plot_path, write_plot

    positions = [(x, y) for x, y in (_options.numbers("--at", text, float, (2,)) for text in at or ())]
    plot = None if no_plot else plot_path(plot, None if as_json else "offsets", [image])
    with progress(f"Running {model}"):
        report = analysis.offsets(
            model,
            image,
            positions=positions or None,
            queries=query,
            layer=int(layer) if re.fullmatch(r"-?\d+", layer) else layer,
            depth=depth,
            group=group,
            preprocessing=preprocessing,
        )
    if plot:
        write_plot(analysis.plot_offsets(report), plot)
    if as_json:
        say_json({name: value for name, value in vars(report).items() if name != "pixels"})
        return
    say(f"{report.image}, normalization: {report.normalization}")
    if report.layers:
        _print_convolutions(report)
    if report.attention:
        _print_attention(report)
    if plot:
        say(f"Wrote {plot}")


def _print_convolutions(report: "OffsetReport") -> None:
    has_groups = any(each.offset_groups > 1 for each in report.layers)
    table(
        ["layer", "kernel", "groups", "stride", "mean", "95%", "max", "outside", "regular", "mask"],
        (
            [
                f"{index} {each.name}",
                "x".join(map(str, each.kernel)),
                each.offset_groups if has_groups else None,
                f"{each.stride:g}",
                *(f"{length:.2f}" for length in (each.mean, each.percentile_95, each.largest)),
                *(f"{share:.1%}" for share in (each.outside, each.outside_regular)),
                figure(each.mean_mask, ".2f"),
            ]
            for index, each in enumerate(report.layers)
        ),
    )
    say("mean, 95%, max: the offsets' lengths, in cells of `stride` input pixels.")
    say("outside: samples that miss the map. regular: the same with no offsets.")


def _print_attention(report: "OffsetReport") -> None:
    table(
        ["attention layer", "queries", "heads", "points", "weight by level", "reach", "outside"],
        (
            [
                f"{index} {each.name}",
                each.queries,
                each.heads,
                " ".join(map(str, each.points)),
                " ".join(f"{share:.0%}" for share in each.level_weights),
                f"{each.reach:.1f}",
                f"{each.outside:.1%}",
            ]
            for index, each in enumerate(report.attention)
        ),
    )
    say("reach: the weighted mean distance from a query to its points, in the image's pixels.")
    say("outside: the weight on points that miss their level.")
    for each in report.queries:
        say("Query {} of layer {} is at {:.0f},{:.0f}.".format(each.query, each.layer, *each.position))
