"""`onnxshift shift`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from onnxshift.cli import _options
from onnxshift.cli._output import counted, progress, say, say_json, table

if TYPE_CHECKING:
    from onnxshift.analysis import ShiftReport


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
    normalize: _options.Normalize = None,
    mean: _options.Mean = None,
    std: _options.Std = None,
    bgr: _options.Bgr = False,
    layout: _options.Layout = None,
    size: _options.Size = None,
    as_json: _options.Json = False,
) -> None:
    """Measure how a shifted image changes a model's output.

    Slides a crop across each image, a pixel at a time.
    """
    from onnxshift import analysis
    from onnxshift._files import load_model
    from onnxshift.cli._writing import check_plot_path, write_plot

    preprocessing = _options.preprocessing(normalize, mean, std, bgr, layout, size)
    check_plot_path(plot, image)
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
    say(f"{counted(len(reports[0].images), 'image')}, {reports[0].direction} shifts")
    columns = {
        "model": [report.model for report in reports],
        "shifts": [f"0 to {report.max_shift}" for report in reports],
        "consistency": [_figure(report.consistency, ".1%") for report in reports],
        "equivariance error": [_figure(report.equivariance_error, ".4f") for report in reports],
        "jitter": [_figure(report.jitter, ".4f") for report in reports],
    }
    if len(reports) > 1 and reports[0].jitter:
        columns["against the first"] = [f"{report.jitter / reports[0].jitter:.2f}x" for report in reports]
    columns = {heading: cells for heading, cells in columns.items() if set(cells) != {"-"}}
    table(list(columns), zip(*columns.values(), strict=True))


def _say_layers(report: "ShiftReport") -> None:
    say(f"{report.model}: equivariance error by layer")
    rows = []
    for layer in report.layers:
        at_period = layer.errors[layer.period] if layer.period <= report.max_shift else None
        errors = (layer.errors[1], max(layer.errors[1 : layer.period], default=None), at_period)
        rows.append([layer.name, layer.op_type, layer.period, *(_figure(error, ".3f") for error in errors)])
    table(["layer", "op", "period", "at 1 pixel", "worst between", "at the period"], rows, text_columns=2)
    say()


def _figure(value: float | None, style: str) -> str:
    return "-" if value is None else format(value, style)
