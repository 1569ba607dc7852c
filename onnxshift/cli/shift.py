"""`onnxshift shift`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from onnxshift.cli import _options
from onnxshift.cli._output import counted, figure, progress, say, say_json, table

if TYPE_CHECKING:
    from onnxshift.analysis import Preprocessing, ShiftReport

_ROUNDING = 0.005  # Float16 alone gives errors below this.


@_options.with_preprocessing
def shift(
    models: Annotated[list[Path], typer.Argument(metavar="MODEL...", help="ONNX files.", readable=False)],
    image: Annotated[list[Path], typer.Option(help="An image, or a folder of them. Repeat for more.")],
    max_shift: Annotated[
        int | None, typer.Option(help="The largest shift. Default: 32, or a quarter of a small input.")
    ] = None,
    direction: Annotated[
        str, typer.Option(metavar="NAME", help="diagonal, horizontal or vertical.")
    ] = "diagonal",
    layers: Annotated[bool, typer.Option("--layers", help="Measure each layer's equivariance too.")] = False,
    output_name: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="The model output to measure. Default: the first that fits."),
    ] = None,
    plot: _options.Plot = None,
    no_plot: _options.NoPlot = False,
    as_json: _options.Json = False,
    *,
    preprocessing: "Preprocessing",
) -> None:
    """Measure how a shifted image changes a model's output.

    Slides a crop across each image, a pixel at a time.
    """
    from onnxshift import analysis
    from onnxshift.cli._plotting import plot_path, write_plot
    from onnxshift.graph.load import load_model

    plot = None if no_plot else plot_path(plot, None if as_json else "shift", image)
    for model in models[1:]:  # A mistyped name should not wait for the models before it.
        load_model(model)
    reports = []
    for model in models:
        with progress(f"Shifting through {model}") as advance:
            report = analysis.shift(
                model,
                image,
                max_shift=max_shift,
                direction=direction,  # type: ignore[arg-type]
                layers=layers,
                output=output_name,
                preprocessing=preprocessing,
                progress=advance,
            )
        reports.append(report)
    if plot:
        write_plot(analysis.plot_shift(*reports), plot)
    if as_json:
        say_json({"models": reports})
        return
    for report in reports:
        if report.layers:
            _say_layers(report)
    _say_summary(reports)
    if plot:
        say(f"Wrote {plot}")


def _say_summary(reports: list["ShiftReport"]) -> None:
    normalizations = " and ".join(dict.fromkeys(report.normalization for report in reports))
    images = counted(len(reports[0].images), "image")
    say(f"{images}, {reports[0].direction} shifts, normalization: {normalizations}")
    is_one_kind = len({report.kind for report in reports}) == 1
    baseline = reports[0].jitter if len(reports) > 1 and is_one_kind else None
    rows = (
        [
            report.model,
            f"{report.output} ({report.kind})",
            f"0-{report.max_shift}",
            figure(report.consistency, ".1%"),
            figure(report.equivariance_error, ".4f"),
            f"{report.jitter:.4f}",
            f"{report.jitter / baseline:.2f}x" if baseline else None,
        ]
        for report in reports
    )
    table(["model", "measured", "shifts", "consistency", "equivariance error", "jitter", "ratio"], rows, 2)


def _say_layers(report: "ShiftReport") -> None:
    say(f"{report.model}: equivariance error by layer")
    rows = []
    for layer in report.layers:
        at_period = layer.errors[layer.period] if layer.period <= report.max_shift else None
        errors = (layer.errors[1], max(layer.errors[1 : layer.period], default=None), at_period)
        rows.append([layer.name, layer.op_type, layer.period, *(figure(error, ".3f") for error in errors)])
    table(["layer", "op", "period", "1 pixel", "worst", "at period"], rows, text_columns=2)
    if lost := next((layer for layer in report.layers if layer.errors[1] > _ROUNDING), None):
        say(f"Equivariance to a shift of 1 pixel is first lost at {lost.name}.")
    if (last := report.layers[-1]).period > 1:
        say(f"At {last.name}, the strides let it hold only at multiples of {last.period} pixels.")
    say()
