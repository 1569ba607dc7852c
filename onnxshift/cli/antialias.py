"""`onnxshift antialias`."""

import hashlib
import pickle
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Annotated

import typer

from onnxshift.cli import _options
from onnxshift.cli._output import complain, counted, progress, say, say_json, table

if TYPE_CHECKING:
    from onnxshift.analysis import OutputChange
    from onnxshift.samples import Preprocessing, Sample

_REPLACEMENTS = {
    "MaxPool": "MaxBlurPool",
    "AveragePool": "BlurPool",
    "Conv": "Conv, then BlurPool",
    "shortcut Conv": "BlurPool, then Conv",
}
_CAUTION = (
    "The result computes something different from the original, so check its accuracy on your own data."
)
_UNCALIBRATED = (
    "It is not calibrated: the layers after each blur get weaker input than they were trained on, and a "
    "trained classifier will often change its answer. Unless you will fine-tune it, give a few real inputs "
    "with --data."
)


@_options.with_preprocessing
def antialias(
    model: _options.Model,
    output: _options.Output,
    data: _options.Data = None,
    image: Annotated[
        list[Path] | None,
        typer.Option(help="An image or a folder on which to judge the result. Default: a fifth of --data."),
    ] = None,
    filter_size: Annotated[int, typer.Option(help="Taps of the binomial filter, from 2 to 7.")] = 3,
    stem: Annotated[bool, typer.Option("--stem", help="Include the first convolution.")] = False,
    patch_embeddings: Annotated[
        bool, typer.Option("--patch-embeddings", help="Include convolutions whose kernel is their stride.")
    ] = False,
    max_samples: _options.MaxSamples = _options.MAX_SAMPLES,
    as_json: _options.Json = False,
    *,
    preprocessing: "Preprocessing",
) -> None:
    """Add a blur before each subsampling; this changes results.

    Applies the BlurPool paper's replacements for strided MaxPool, Conv and AveragePool. With --data, it then
    refits the weights so that the model keeps its answers. That needs no labels.
    """
    from onnxshift import analysis
    from onnxshift.calibration import antialias_with_report
    from onnxshift.cli._writing import output_path, say_declined, write_model

    path = output_path(output)
    calibration, judged = _read(model, data, image, preprocessing, max_samples)
    with progress("Calibrating" if calibration else "Adding blurs") as advance:
        changed, report = antialias_with_report(
            model,
            filter_size,
            stem=stem,
            patch_embeddings=patch_embeddings,
            data=calibration or None,
            progress=advance,
        )
    changes = [(each.name, each.sources[0], _REPLACEMENTS[each.sources[0]]) for each in report.fused]
    caution = _CAUTION if calibration else f"{_CAUTION} {_UNCALIBRATED}"
    if not as_json:
        if changes:
            table(["changed", "was a strided", "is now"], changes, text_columns=3)
        say_declined("Skipped", report)
        if normalization := next(filter(None, (each.normalization for each in calibration + judged)), None):
            say(f"Normalization of the images: {normalization} (--normalize changes it).")
        for note in report.notes:
            say(note)
        say(caution if changes else "Changed no layer, so the result is a copy.")
    outputs: list[OutputChange] = []

    def judge(staged: Path) -> None:
        if judged:
            with progress("Comparing with the original") as advance:
                outputs.extend(analysis.changes(model, staged, judged, progress=advance))
        if judged and not outputs:
            complain("warning: nothing was compared, as every output needs more inputs than an image")
        elif calibration and not judged:
            complain("warning: nothing was compared, as no sample is left that did not calibrate the result")
        elif outputs and not as_json:
            _say_changes(outputs, "image" if image else "sample", bool(calibration))

    write_model(changed, path, judge, tell=complain if as_json else say)
    if as_json:
        agrees = next((each.agreement for each in outputs if each.agreement), {})
        say_json(
            {
                "changed": [dict(zip(("name", "was", "now"), change, strict=True)) for change in changes],
                "skipped": report.declined,
                "notes": report.notes,
                "calibration": [sample.name for sample in calibration],
                "outputs": outputs,
                "agreement": fmean(agrees.values()) if agrees else None,
                "images": agrees,
                "caution": caution if changes else None,
            }
        )


def _read(
    path: Path, data: list[Path] | None, images: list[Path] | None, preprocessing: "Preprocessing", limit: int
) -> tuple[list["Sample"], list["Sample"]]:
    """The samples that calibrate, and others that judge. A copy under another name is the same sample."""
    from onnxshift.graph.load import load_model
    from onnxshift.samples import read_samples, split

    if not data and not images:
        return [], []
    model = load_model(path)
    with progress("Reading the data") as advance:
        samples = read_samples(model, data, preprocessing, limit=limit, progress=advance) if data else []
        judged = (
            read_samples(model, images, preprocessing, image_only=True, progress=advance) if images else []
        )
    distinct = {_digest(sample): sample for sample in samples}
    unseen = [sample for sample in judged if not distinct or _digest(sample) not in distinct]
    return (list(distinct.values()), unseen) if unseen else split(list(distinct.values()))


def _digest(sample: "Sample") -> bytes:
    return hashlib.sha256(pickle.dumps(sample.feeds())).digest()


def _say_changes(outputs: list["OutputChange"], noun: str, is_calibrated: bool) -> None:
    count = len(outputs[0].errors)
    say(
        f"Compared with the original on {counted(count, noun)}{' that did not calibrate it' * is_calibrated}:"
    )
    for each in outputs:
        shares, what = list(each.agreement.values()), repr(each.name)
        outcome = f"the relative error is {fmean(each.errors.values()):.2g}"
        if each.kind == "class scores":
            outcome = f"the top class agrees on {sum(shares):g} of {counted(count, noun)}, and {outcome}"
        elif each.kind == "class map":
            outcome = f"the top class agrees at {fmean(shares):.1%} of the positions, and {outcome}"
        elif each.kind == "candidates":
            what = f"The candidates' scores, {what}, from which the outputs are picked"
        say(f"  {what}: {outcome}.")
