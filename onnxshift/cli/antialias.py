"""`onnxshift antialias`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from onnxshift.cli import _options
from onnxshift.cli._output import complain, counted, progress, say, say_json, table

if TYPE_CHECKING:
    from onnxshift.analysis import Preprocessing

_REPLACEMENTS = {
    "MaxPool": "MaxBlurPool",
    "AveragePool": "BlurPool",
    "Conv": "Conv, then BlurPool",
    "shortcut Conv": "BlurPool, then Conv",
}
_CAUTION = (
    "The result computes something different from the original. Check its accuracy on your own data: "
    "the BlurPool paper's gains need fine-tuning."
)


@_options.with_preprocessing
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
    as_json: _options.Json = False,
    *,
    preprocessing: "Preprocessing",
) -> None:
    """Add a blur before each subsampling; this changes results.

    Applies the BlurPool paper's replacements for strided MaxPool, Conv and AveragePool.
    """
    from onnxshift import analysis
    from onnxshift.analysis import NoTopClass
    from onnxshift.cli._writing import output_path, say_declined, write_model
    from onnxshift.rewrite.antialiasing import antialias_with_report

    path = output_path(output)
    changed, report = antialias_with_report(model, filter_size, stem=stem, patch_embeddings=patch_embeddings)
    changes = [(each.name, each.sources[0], _REPLACEMENTS[each.sources[0]]) for each in report.fused]
    if not as_json:
        if changes:
            table(["changed", "was a strided", "is now"], changes, text_columns=3)
        say_declined("Skipped", report)
        say(_CAUTION if changes else "Changed no layer, so the result is a copy.")
    agrees: dict[str, float] = {}

    def compare_classes(staged: Path) -> None:
        if not image:
            return
        try:
            with progress("Comparing top classes") as advance:
                agrees.update(
                    analysis.agreement(model, staged, image, preprocessing=preprocessing, progress=advance)
                )
        except NoTopClass as error:
            complain(f"warning: {error}")
        if agrees and not as_json:
            say(f"The top class agrees with the original's {_how_often(list(agrees.values()))}.")

    write_model(changed, path, compare_classes, tell=complain if as_json else say)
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


def _how_often(shares: list[float]) -> str:
    images = counted(len(shares), "image")
    if set(shares) <= {0, 1}:
        return f"on {sum(shares):.0f} of {images}"
    return f"at {sum(shares) / len(shares):.1%} of the positions in {images}"
