"""`onnxshift antialias`."""

from pathlib import Path
from typing import Annotated

import typer

from onnxshift.cli import _options
from onnxshift.cli._output import complain, counted, progress, say, say_json, table

_REPLACEMENTS = {
    "MaxPool": "MaxBlurPool",
    "AveragePool": "BlurPool",
    "Conv": "stride 1, then BlurPool after its activation",
    "shortcut Conv": "BlurPool, then stride 1",
}
_CAUTION = (
    "The result computes something different from the original. Check its accuracy on your own data: "
    "the BlurPool paper's gains need fine-tuning."
)


def antialias(
    model: _options.Model,
    output: _options.Output,
    filter_size: Annotated[int, typer.Option(help="Taps of the binomial filter, from 2 to 7.")] = 3,
    stem: Annotated[bool, typer.Option("--stem", help="Include the first convolution.")] = False,
    patch_embeddings: Annotated[
        bool, typer.Option("--patch-embeddings", help="Include convolutions whose kernel is their stride.")
    ] = False,
    image: Annotated[
        list[Path] | None, typer.Option(help="An image or a folder on which to compare the top class.")
    ] = None,
    normalize: _options.Normalize = None,
    mean: _options.Mean = None,
    std: _options.Std = None,
    bgr: _options.Bgr = False,
    layout: _options.Layout = None,
    size: _options.Size = None,
    as_json: _options.Json = False,
) -> None:
    """Add a blur before each subsampling; this changes results.

    Applies the BlurPool paper's replacements for strided MaxPool, Conv and AveragePool.
    """
    from onnxshift import analysis
    from onnxshift._files import check_writable
    from onnxshift.cli._writing import say_declined, write_model
    from onnxshift.rewrite.antialiasing import antialias_with_report

    preprocessing = _options.preprocessing(normalize, mean, std, bgr, layout, size)
    check_writable(output)
    changed, report = antialias_with_report(model, filter_size, stem=stem, patch_embeddings=patch_embeddings)
    changes = [(each.name, each.sources[0], _REPLACEMENTS[each.sources[0]]) for each in report.fused]
    if not as_json:
        if changes:
            table(["changed", "was a strided", "is now"], changes, text_columns=3)
        say_declined("Skipped", report)
        say(_CAUTION if changes else "Found no strided layer to change.")
    agrees: dict[str, bool] = {}

    def compare_classes(staged: Path) -> None:
        if not image:
            return
        with progress("Comparing top classes") as advance:
            agrees.update(
                analysis.agreement(model, staged, image, preprocessing=preprocessing, progress=advance)
            )
        if not as_json:
            share = f"{sum(agrees.values())} of {counted(len(agrees), 'image')}"
            say(f"The top class agrees with the original's on {share}.")

    write_model(changed, output, compare_classes, tell=complain if as_json else say)
    if as_json:
        say_json(
            {
                "changed": [dict(zip(("name", "was", "now"), change, strict=True)) for change in changes],
                "skipped": report.declined,
                "agreement": sum(agrees.values()) / len(agrees) if agrees else None,
                "images": agrees,
                "caution": _CAUTION if changes else None,
            }
        )
